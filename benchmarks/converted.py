"""Files from ONNX Runtime's optimisers and quantisers, against ONNX Runtime on the same file."""

from pathlib import Path

import numpy as np

from benchmarks import command, runtimes
from benchmarks.inference import SCHEDULE
from benchmarks.models import MODELS, Workload, Writer, downloaded
from benchmarks.results import Row
from benchmarks.timing import Outputs, compare, on_feeds, relative_error


def _source_of(name: str) -> Workload:
    return MODELS[name.rpartition("-")[0]]


def original_of(name: str) -> Workload:
    """The float32 model that a converted file goes back to."""
    return MODELS[_source_of(name).name.removesuffix("_int8")]


def _by(conversion: str) -> Writer:
    def write(workload: Workload, path: Path) -> None:
        from benchmarks.sources import conversions

        getattr(conversions, conversion)(_source_of(workload.name), path)

    return write


def _converted(name: str, write: Writer, tolerance: float = 1e-3) -> tuple[str, Workload]:
    return name, Workload(name, write, _source_of(name).make_feeds, tolerance)


# A name is its source's, then the kind. Quantised activations turn a last-bit difference into a whole level, so those
# files are held here only loosely to ONNX Runtime; `converted_agreement` holds both runtimes to the float32 original.
CONVERTED = dict(
    [
        _converted("minilm-fused", _by("fused_transformer")),
        _converted("minilm-optimised", _by("optimised")),
        _converted("minilm_int8-optimised", _by("optimised"), MODELS["minilm_int8"].tolerance),
        _converted("resnet50-optimised", _by("optimised")),
        _converted("piper-optimised", _by("optimised")),
        _converted("minilm-float16", _by("half_precision"), 5e-3),
        _converted("resnet50-float16", _by("half_precision"), 5e-3),
        _converted("minilm-4bit", _by("four_bit")),
        _converted("vit-4bit", _by("four_bit")),
        _converted("resnet50-int8", _by("operator_form_int8"), 6e-2),
        _converted("kokoro-quantised", downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx")),
    ]
)


def _finite(actual: Outputs, expected: Outputs) -> float:
    """For a model whose waveforms compare only with some values pinned, as `converted_agreement` has them."""
    return 0.0 if all(np.isfinite(output).all() for output in actual) else np.inf


def measure(name: str, quick: bool) -> Row:
    workload = CONVERTED[name]
    path, feeds = workload.path(), workload.feeds()
    peers = {runtimes.ORT: on_feeds(lambda: runtimes.onnx_runtime(path), feeds)}
    ours = on_feeds(lambda: runtimes.ours(path), feeds)
    error_of = _finite if name.startswith("kokoro") else relative_error
    return compare(name, ours, peers, SCHEDULE.shortened(quick), tolerance=workload.tolerance, error_of=error_of)


BENCHMARK = command.Benchmark("Converted files", "geometric mean ≥ 1.2×, none below 0.9×", CONVERTED, measure)

if __name__ == "__main__":
    command.main(__doc__, BENCHMARK)
