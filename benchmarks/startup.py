"""From process start to the first result, against ONNX Runtime: the time, and the peak resident memory. Linux only."""

import compileall
import functools
import os
import pickle
import tempfile
from pathlib import Path

import opruntime
from benchmarks import command, runtimes
from benchmarks.fresh_process import check_agreement, run_child
from benchmarks.models import MAIN_MODELS, MODELS
from benchmarks.results import OURS, Row
from benchmarks.runtimes import ORT
from benchmarks.timing import describe

ROWS = [*MAIN_MODELS, "detector", "audio1d", "frame_rnn"]  # five of them are under 20 MB
TIME, MEMORY = range(2)


@functools.cache
def costs(name: str, rounds: int) -> dict[str, list[float]]:
    """The lowest time and memory of the peer, and of ours with an "empty" cache and with the "warm" one that left."""
    compileall.compile_dir(os.path.dirname(opruntime.__file__), quiet=1)  # as pip has done for the peer
    path, feeds = MODELS[name].path(), MODELS[name].feeds()
    check_agreement(name, [feeds])
    seen: dict[str, list[list[float]]] = {ORT: [], "empty": [], "warm": []}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            (fed := Path(folder, "feeds")).write_bytes(pickle.dumps(feeds))
            for kind, results in seen.items():
                loader = runtimes.onnx_runtime if kind == ORT else runtimes.ours
                results.append(run_child("first_result", [loader.__name__, str(path), str(fed)], f"{folder}/cache"))
    return {kind: list(map(min, zip(*results))) for kind, results in seen.items()}


def measure(cache: str, figure: int, name: str, quick: bool) -> Row:
    try:
        found = costs(name, 1 if quick else 3)
    except Exception as failure:
        return Row(name, notes=[f"{OURS} not measured: {describe(failure)}"])
    return Row(name, found[cache][figure], {ORT: found[ORT][figure]})


BENCHMARKS = [
    command.Benchmark(title, target, ROWS, functools.partial(measure, cache, figure), ["ms", "MB"][figure])
    for title, target, cache, figure in (
        ("Start-up with a warm cache", "geometric mean ≥ 1×", "warm", TIME),
        ("Start-up with an empty cache", "geometric mean ≥ 0.4×", "empty", TIME),
        ("Peak memory with a warm cache", "geometric mean ≥ 0.91×", "warm", MEMORY),
        ("Peak memory with an empty cache", "geometric mean ≥ 0.91×", "empty", MEMORY),
    )
]

if __name__ == "__main__":
    command.main(__doc__, *BENCHMARKS)
