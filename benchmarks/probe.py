"""The child's side of `fresh_process`: take one measurement and print it. It imports as little as it can."""

import sys
import time

import numpy as np

from benchmarks import runtimes
from benchmarks.first_result import peak_megabytes
from benchmarks.models import MODELS, sentences
from benchmarks.results import OURS


def load(runtime: str, name: str) -> runtimes.Model:
    path = MODELS[name].path()
    return runtimes.ours(path) if runtime == OURS else runtimes.onnx_runtime(path)


def training_memory(runtime: str, name: str) -> float:
    from benchmarks import gradients, training

    feeds = training.batch(name)
    if runtime == OURS:
        step = gradients.OurStep(name, feeds, training.OUTPUT_SHAPES[name], inputs=[]).call
    else:
        step = gradients.TorchStep(name, feeds, inputs=[]).call
    for _ in range(3):
        step()
    return peak_megabytes()


def decoder_memory(runtime: str, name: str) -> float:
    from benchmarks import decoders

    decoders.run_once(name, runtime)
    return peak_megabytes()


def lora_memory(runtime: str, name: str) -> float:
    from benchmarks import lora

    step = lora.our_step(name) if runtime == OURS else lora.peft_step()
    for _ in range(3):
        step()
    return peak_megabytes()


def mixed_lengths(runtime: str, name: str) -> float:
    """The total over 200 sentences of 4 to 127 tokens, after one run at a length that is not among them."""
    rng = np.random.default_rng(0)
    inputs = [sentences(rng, 1, length) for length in rng.integers(4, 128, 200)]
    model = load(runtime, name)
    model(sentences(rng, 1, 128))
    start = time.perf_counter()
    for feeds in inputs:
        model(feeds)
    return 1e3 * (time.perf_counter() - start)


PROBES = {probe.__name__: probe for probe in (training_memory, decoder_memory, lora_memory, mixed_lengths)}


if __name__ == "__main__":
    probe, runtime, name = sys.argv[1:]
    print(PROBES[probe](runtime, name))
