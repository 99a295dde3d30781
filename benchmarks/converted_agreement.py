"""Check that on each converted file we lie as near the float32 original as ONNX Runtime does."""

import contextlib
from collections.abc import Sequence

import numpy as np

from benchmarks import checks, pinning, runtimes
from benchmarks.converted import CONVERTED, original_of
from benchmarks.runtimes import Feeds, Model
from benchmarks.timing import Outputs

# Two runtimes round different activations up and down, so their distances are equal only on average.
SLACK = 1.1
FLOAT32_NOISE = 1e-4


def distance(model: Model, all_feeds: Sequence[Feeds], expected: Sequence[Outputs]) -> float:
    """The norm of an output's error over that of the output, averaged over the outputs and the feeds."""
    pairs = [pair for feeds, outputs in zip(all_feeds, expected) for pair in zip(model(feeds), outputs, strict=True)]
    return float(np.mean([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs]))


def check(name: str) -> tuple[bool, str]:
    source = original_of(name)
    paths = [source.path(), CONVERTED[name].path()]
    all_feeds = [source.make_feeds(np.random.default_rng(seed), seed % 2) for seed in range(4)]
    with contextlib.ExitStack() as files:
        if source.name == "kokoro":
            values, shown = [pinning.KOKORO_FRAMES, pinning.KOKORO_PHASE], [pinning.KOKORO_DURATIONS]
            all_feeds = pinning.with_values(paths[0], values, all_feeds)
            paths = [files.enter_context(pinning.pinned(path, values, all_feeds[0], shown)) for path in paths]
        expected = list(map(runtimes.onnx_runtime(paths[0]), all_feeds))
        ours, theirs = (
            distance(load(paths[1]), all_feeds, expected) for load in (runtimes.ours, runtimes.onnx_runtime)
        )
    passed = ours <= max(SLACK * theirs, FLOAT32_NOISE)
    return passed, f"{ours:.2e} from the original, and {runtimes.ORT} {theirs:.2e}"


if __name__ == "__main__":
    checks.main(__doc__, CONVERTED, check)
