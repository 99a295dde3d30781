"""Check that libraries written for ONNX Runtime give the same answers after `opruntime.onnxruntime.install()`."""

import multiprocessing
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks import checks
from benchmarks.models import MODELS
from benchmarks.sources.decoders import tool
from benchmarks.timing import relative_error

TOLERANCE = 1e-3
SENTENCES = [
    "The harbour lights came on one by one.",
    "Nobody had expected rain before the weekend, least of all the people who had planned the fair.",
    "Why?",
]


def fastembed() -> list[np.ndarray]:
    from fastembed import TextEmbedding
    from huggingface_hub import snapshot_download

    with tempfile.TemporaryDirectory() as folder:
        snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns="*.json", local_dir=folder)
        shutil.copyfile(MODELS["minilm"].path(), f"{folder}/model.onnx")
        model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=folder)
        return [*model.embed(SENTENCES), *model.embed(SENTENCES, batch_size=1)]


def piper() -> list[np.ndarray]:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    settings = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json")
    voice = PiperVoice.load(MODELS["piper"].path(), settings)
    without_noise = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return [chunk.audio_float_array for chunk in voice.synthesize(" ".join(SENTENCES), without_noise)]


def faster_whisper() -> list[np.ndarray]:
    """Its voice detector, on Piper's sentences with silence between them."""
    from faster_whisper import vad
    from scipy.signal import resample_poly

    silence = np.zeros(3 * 22050, np.float32)
    audio = resample_poly(np.concatenate([part for speech in piper() for part in (silence, speech)]), 320, 441)
    audio = audio[: len(audio) // 512 * 512].astype(np.float32)
    spans = [(span["start"], span["end"]) for span in vad.get_speech_timestamps(audio.copy())]
    if len(spans) != len(SENTENCES):
        raise ValueError(f"it found {len(spans)} stretches of speech")
    return [vad.get_vad_model()(audio), np.array(spans)]


CLIENTS: dict[str, Callable[[], list[np.ndarray]]] = {
    "fastembed": fastembed,
    "piper": piper,
    "faster-whisper": faster_whisper,
}


def answers(name: str, packages: str, installs: bool) -> list[np.ndarray]:
    sys.path.append(packages)
    if installs:
        import opruntime.onnxruntime

        opruntime.onnxruntime.install()
    results = CLIENTS[name]()
    if sys.modules["onnxruntime"].__name__.startswith("opruntime") != installs:
        raise ValueError("the client ran on the wrong runtime")
    return results


def check(name: str) -> tuple[bool, str]:
    results = []
    for installs in (True, False):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results.append(process.submit(answers, name, tool("clients"), installs).result())
    error = relative_error(*results)
    return error <= TOLERANCE, f"error {error:.1e} over {len(results[0])} results (limit {TOLERANCE:.0e})"


if __name__ == "__main__":
    checks.main(__doc__, CLIENTS, check)
