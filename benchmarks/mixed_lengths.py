"""MiniLM over 200 inputs of mixed lengths, the first sight of each length included, against ONNX Runtime."""

import numpy as np

from benchmarks import command, runtimes
from benchmarks.fresh_process import compare_processes
from benchmarks.models import sentences
from benchmarks.results import Row


def measure(name: str, quick: bool) -> Row:
    rng = np.random.default_rng(0)
    checked = [sentences(rng, 1, length) for length in (4, 17, 64, 101, 17)]
    # An empty kernel cache, or code compiled for a length in an earlier round would come for free.
    return compare_processes(
        name, "mixed_lengths", name, runtimes.ORT, rounds=1 if quick else 3, warm=False, checked=checked
    )


BENCHMARK = command.Benchmark("200 inputs of mixed lengths", "≥ 1×", ["minilm"], measure)

if __name__ == "__main__":
    command.main(__doc__, BENCHMARK)
