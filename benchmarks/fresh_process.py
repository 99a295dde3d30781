"""Rows whose every measurement needs a new process: start-up, peak memory, the first sight of a shape."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import runtimes
from benchmarks.models import MODELS
from benchmarks.results import OURS, Row
from benchmarks.runtimes import Feeds
from benchmarks.timing import describe, relative_error


def compare_processes(
    row_name: str, probe: str, model: str, peer: str, *, rounds: int, warm: bool, checked: Sequence[Feeds] = ()
) -> Row:
    """Alternate our process and the peer's, and keep the lowest of each. `probe` names a function of `probe.py`.

    Ours starts with a kernel cache that one earlier process has filled if `warm`, and with an empty one otherwise.
    """
    if model in MODELS:
        MODELS[model].path()  # a download must not fall into a measurement
    row = Row(row_name)
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as caches:
        try:
            check_agreement(model, checked)
            if warm:
                _run(probe, OURS, model, caches)
            for _ in range(rounds):
                theirs.append(_run(probe, peer, model, caches))
                ours.append(_run(probe, OURS, model, caches if warm else tempfile.mkdtemp(dir=caches)))
            row.ours = min(ours)
        except Exception as failure:
            row.notes.append(f"{OURS} not measured: {describe(failure)}")
        row.peers[peer] = min(theirs or [_run(probe, peer, model, caches)])
    return row


def check_agreement(model: str, inputs: Sequence[Feeds]) -> None:
    if not inputs:
        return
    workload = MODELS[model]
    ours, theirs = runtimes.ours(workload.path()), runtimes.onnx_runtime(workload.path())
    error = max(relative_error(ours(feeds), theirs(feeds)) for feeds in inputs)
    if error > workload.tolerance:
        raise ValueError(f"differs from {runtimes.ORT} by {error:.1e} of the largest entry")


def _run(probe: str, runtime: str, name: str, kernel_cache: str) -> float:
    return run_child("probe", [probe, runtime, name], kernel_cache)[0]


def run_child(module: str, arguments: Sequence[str], kernel_cache: str) -> list[float]:
    """The numbers on the last line that one of this package's modules prints."""
    child = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{module}", *arguments],
        env=os.environ | {"OPRUNTIME_CACHE_DIR": kernel_cache, "BENCHMARK_START_TIME": repr(time.time())},
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
    )
    if child.returncode:
        raise ChildProcessError(f"exit status {child.returncode}: {child.stderr.strip()[-250:]}")
    return list(map(float, child.stdout.splitlines()[-1].split()))
