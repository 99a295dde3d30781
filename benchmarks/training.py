"""Forward and backward to every weight, against eager PyTorch."""

import numpy as np

from benchmarks import command, runtimes
from benchmarks.gradients import OurStep, TorchStep, as_parameter_gradients
from benchmarks.models import sentences
from benchmarks.results import Row
from benchmarks.runtimes import Feeds
from benchmarks.timing import Call, Outputs, Schedule, compare, relative_error

SCHEDULE = Schedule(rounds=4, block_seconds=1.0)
OUTPUT_SHAPES = {"resnet50": (4, 1000), "minilm": (8, 96, 384)}


def batch(name: str) -> Feeds:
    rng = np.random.default_rng(0)
    if name == "minilm":
        return sentences(rng, 8, 96)
    return {"pixel_values": rng.standard_normal((4, 3, 224, 224), np.float32)}


def _output_and_all_gradients(outputs: Outputs) -> Outputs:
    return [outputs[0], np.concatenate([gradient.ravel() for gradient in outputs[1:]])]


def measure(name: str, quick: bool) -> Row:
    feeds = batch(name)
    theirs = TorchStep(name, feeds, inputs=[])
    weights: dict[str, np.ndarray] = {}

    def ours() -> Call:
        step = OurStep(name, feeds, OUTPUT_SHAPES[name], inputs=[])
        weights.update(step.weights)
        return step.call

    def error_of(actual: Outputs, expected: Outputs) -> float:
        actual = as_parameter_gradients(actual, weights, theirs.parameters)
        return relative_error(_output_and_all_gradients(actual), _output_and_all_gradients(expected))

    return compare(name, ours, {runtimes.PYTORCH: lambda: theirs.call}, SCHEDULE.shortened(quick), error_of=error_of)


BENCHMARK = command.Benchmark(
    "Forward and backward", "≥ 1.8× and 1.6× with AVX2, ≥ 2× with AVX-512", OUTPUT_SHAPES, measure
)

if __name__ == "__main__":
    command.main(__doc__, BENCHMARK)
