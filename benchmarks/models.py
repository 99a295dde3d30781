"""The table of benchmark models: how to get each file, and seeded inputs for it.

Files are downloaded or exported once, into `$OPRUNTIME_MODELS_DIR` (by default `~/.cache/opruntime-models`).
`python -m benchmarks.models` fetches them all.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.runtimes import Feeds

FeedMaker = Callable[[np.random.Generator, int], Feeds]
Writer = Callable[["Workload", Path], None]


def models_folder() -> Path:
    return Path(os.environ.get("OPRUNTIME_MODELS_DIR", "~/.cache/opruntime-models")).expanduser()


@dataclass(frozen=True)
class Workload:
    name: str
    write: Writer
    make_feeds: FeedMaker
    tolerance: float = 1e-3  # of the largest entry of each output

    def path(self) -> Path:
        """The ONNX file, made on first use."""
        folder = models_folder()
        path = folder / f"{self.name}.onnx"
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            # An interrupted export must not leave half a model under the final name.
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                draft = Path(scratch) / path.name
                self.write(self, draft)
                draft.replace(path)
        return path

    def feeds(self, variant: int = 0) -> Feeds:
        """Variant 0 is the timed input. Variant 1 has other values, and another shape where sizes are dynamic."""
        return self.make_feeds(np.random.default_rng(variant), variant)


def downloaded(repository: str, filename: str) -> Writer:
    def write(workload: Workload, path: Path) -> None:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(repository, filename), path)

    return write


def exported(dynamo: bool = True, **dynamic_axes: dict[int, str]) -> Writer:
    """Export the PyTorch module of the workload's name. Both of PyTorch's exporters are in use, so both appear here."""

    def write(workload: Workload, path: Path) -> None:
        from benchmarks.sources.export import export, torch_module

        # Variant 1 has no batch of one, which the exporter would take for a constant.
        export(torch_module(workload.name), workload.feeds(1), dynamic_axes, path, dynamo=dynamo)

    return write


def light_net(workload: Workload, path: Path) -> None:
    from benchmarks.sources.light import write_with_random_weights

    write_with_random_weights(workload.name, path)


def normal(name: str, *shapes: tuple[int, ...]) -> FeedMaker:
    """One float input, with a shape for each variant or one shape for both."""
    return lambda rng, variant: {name: rng.standard_normal(shapes[variant % len(shapes)], np.float32)}


def sentences(rng: np.random.Generator, batch: int, length: int) -> Feeds:
    """BERT's three inputs. Every sentence after the first ends in padding, so that the mask matters."""
    mask = np.ones((batch, length), np.int64)
    mask[1:, length - length // 4 :] = 0
    return {
        "input_ids": rng.integers(1000, 30000, (batch, length)),
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(mask),
    }


def minilm_feeds(rng: np.random.Generator, variant: int) -> Feeds:
    return sentences(rng, *[(1, 128), (3, 37)][variant])


def gpt2_feeds(rng: np.random.Generator, variant: int) -> Feeds:
    return {"input_ids": rng.integers(0, 50257, [(1, 64), (2, 23)][variant])}


def piper_feeds(rng: np.random.Generator, variant: int) -> Feeds:
    length = [40, 23][variant]
    return {
        "input": rng.integers(1, 130, (1, length)),
        "input_lengths": np.array([length], np.int64),
        "scales": np.array([0, 1, 0], np.float32),  # no noise, so that runs can be compared
    }


def kokoro_feeds(rng: np.random.Generator, variant: int) -> Feeds:
    phonemes = rng.integers(1, 170, (1, [20, 11][variant]))
    return {
        "input_ids": np.pad(phonemes, [(0, 0), (1, 1)]),
        "style": 0.1 * rng.standard_normal((1, 256), np.float32),
        "speed": np.ones(1, np.float32),
    }


def frame_feeds(rng: np.random.Generator, variant: int) -> Feeds:
    batch = [1, 3][variant]
    states = {name: 0.5 * rng.standard_normal((1, batch, 128), np.float32) for name in ("lstm_h", "lstm_c", "gru_h")}
    return {"frame": rng.standard_normal((batch, 64, 4), np.float32), **states}


def _by_name(*workloads: Workload) -> dict[str, Workload]:
    return {workload.name: workload for workload in workloads}


_BATCH = {0: "batch"}
_IMAGES = {0: "batch", 2: "height", 3: "width"}
_IMAGE = (1, 3, 224, 224)
_MINILM = "Xenova/all-MiniLM-L6-v2"

MAIN_MODELS = _by_name(
    Workload("resnet50", exported(pixel_values=_BATCH), normal("pixel_values", _IMAGE, (2, 3, 224, 224))),
    Workload("minilm", downloaded(_MINILM, "onnx/model.onnx"), minilm_feeds),
    Workload("squeezenet", light_net, normal("data_0", _IMAGE)),
    Workload("inception_v2", light_net, normal("data_0", _IMAGE)),
    Workload("densenet121", light_net, normal("data_0", _IMAGE)),
    Workload("shufflenet", light_net, normal("gpu_0/data_0", _IMAGE)),
    Workload("vit", exported(pixel_values=_BATCH), normal("pixel_values", _IMAGE, (2, 3, 224, 224))),
    Workload("distilgpt2", exported(input_ids={0: "batch", 1: "sequence"}), gpt2_feeds),
    Workload("whisper", exported(input_features=_BATCH), normal("input_features", (1, 80, 3000), (2, 80, 3000))),
    # A last-bit difference can move an activation to the next of 256 levels, and later layers spread that. ONNX Runtime
    # differs from itself by 3.3e-2 with its optimiser off, from OpenVINO by 4.7e-2, and from the float model by 6.8e-2.
    Workload("minilm_int8", downloaded(_MINILM, "onnx/model_quantized.onnx"), minilm_feeds, tolerance=6e-2),
    Workload(
        "piper", downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), piper_feeds
    ),
)

OTHER_KINDS = _by_name(
    Workload("mobilenet", exported(image=_IMAGES), normal("image", _IMAGE, (2, 3, 160, 192))),
    Workload("detector", exported(dynamo=False, image=_IMAGES), normal("image", (1, 3, 416, 416), (2, 3, 256, 320))),
    Workload("audio1d", exported(samples={0: "batch", 2: "time"}), normal("samples", (1, 1, 16000), (2, 1, 5000))),
    Workload(
        "frame_rnn",
        exported(dynamo=False, frame=_BATCH, lstm_h={1: "batch"}, lstm_c={1: "batch"}, gru_h={1: "batch"}),
        frame_feeds,
    ),
    Workload(
        "two_stage_detector",
        exported(dynamo=False, image={2: "height", 3: "width"}),
        normal("image", (1, 3, 480, 640), (1, 3, 352, 416)),
    ),
    Workload(
        "deformable_attention", exported(dynamo=False, cells=_BATCH), normal("cells", (1, 2100, 256), (2, 2100, 256))
    ),
)

AGREEMENT_ONLY = _by_name(
    Workload("kokoro", downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), kokoro_feeds),
)

MODELS = MAIN_MODELS | OTHER_KINDS | AGREEMENT_ONLY

if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        print(MODELS[name].path(), flush=True)
