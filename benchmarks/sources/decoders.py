"""Models that step with a cache, as their exporters write them. `python -m benchmarks.sources.decoders` makes them all.

The exporters and peers need other versions of some packages than the benchmarks do, so each has a folder of its own.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.models import models_folder

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_PACKAGES = {
    "genai": ["onnxruntime-genai"],
    "optimum": [
        *("optimum==2.1.0", "optimum-onnx", "transformers==4.55.4", "tokenizers<0.22", "huggingface_hub<1"),
        *("kernels==0.9.0", "requests", "urllib3", "charset_normalizer", "certifi"),
    ],
    "clients": [
        *("fastembed", "loguru", "mmh3", "py-rust-stemmers", "requests", "urllib3", "charset_normalizer", "certifi"),
        *("piper-tts", "pathvalidate", "faster-whisper", "av", "ctranslate2"),
    ],
    "llama": ["llama-cpp-python", "gguf", "diskcache"],
}
# llama.cpp is compiled for this processor, since published builds leave out its vector instructions.
_LIBRARY_ONLY = " ".join(
    f"-D{part}=OFF" for part in ("LLAVA_BUILD", *(f"LLAMA_BUILD_{x}" for x in ("EXAMPLES", "TOOLS", "SERVER", "TESTS")))
)


def made(path: Path, write: Callable[[Path], object]) -> Path:
    """The file or folder, written on first use. An interruption leaves nothing under its name."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            write(draft)
            draft.replace(path)
    return path


def _python(*arguments: object, **environment: str) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], env=os.environ | environment, check=True)


def tool(name: str) -> str:
    """The folder to put on the path for that exporter or peer."""

    def install(folder: Path) -> None:
        _python(
            "-m", "pip", "install", "-q", "--no-deps", "--target", folder, *_PACKAGES[name], CMAKE_ARGS=_LIBRARY_ONLY
        )

    return str(made(models_folder() / "tools" / name, install))


def snapshot(repository: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repository, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"]))


def _by_genai(precision: str) -> Callable[[Path], None]:
    def write(folder: Path) -> None:
        source = ("-i", snapshot(SMOLLM2), "-c", folder.parent / "cache")
        options = ("-p", precision, "-e", "cpu", "--extra_options", "hf_token=false")
        builder = "onnxruntime_genai.models.builder"
        _python("-m", builder, *source, "-o", folder, *options, PYTHONPATH=tool("genai"), ORT_DISABLE_TELEMETRY="1")

    return write


def _by_optimum(repository: str, task: str) -> Callable[[Path], None]:
    def write(folder: Path) -> None:
        options = ("-m", snapshot(repository), "--task", f"{task}-with-past")
        _python("-m", "optimum.exporters.onnx", *options, folder, PYTHONPATH=tool("optimum"))

    return write


_RECIPES = {
    "smollm2_int4": _by_genai("int4"),
    "smollm2_fp32": _by_genai("fp32"),
    "smollm2_standard": _by_optimum(SMOLLM2, "text-generation"),
    "whisper_tiny": _by_optimum("openai/whisper-tiny", "automatic-speech-recognition"),
    "t5_small": _by_optimum("google-t5/t5-small", "text2text-generation"),
}


def folder(name: str) -> Path:
    """A model's folder: its ONNX files, tokenizer and configuration."""
    return made(models_folder() / name, _RECIPES[name])


if __name__ == "__main__":
    for name in sys.argv[1:] or _RECIPES:
        print(folder(name), flush=True)
