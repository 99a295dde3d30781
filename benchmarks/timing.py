"""The method: check each runtime's result, then alternate short blocks of each and keep its best block median.

Absolute times drift by a quarter and more on shared machines. Alternating exposes every runtime to the same drift.
"""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.results import OURS, Row
from benchmarks.runtimes import Feeds, Model

Outputs = Sequence[np.ndarray]
Call = Callable[[], Outputs]
Setup = Callable[[], Call]  # loads and compiles, untimed, and returns the call to time

PAUSE_SECONDS = 0.08  # for the last runtime's spinning workers to fall asleep


@dataclass(frozen=True)
class Schedule:
    rounds: int
    block_seconds: float
    min_calls: int = 2

    def shortened(self, quick: bool) -> "Schedule":
        return Schedule(2, self.block_seconds / 2, self.min_calls) if quick else self


def on_feeds(load: Callable[[], Model], feeds: Feeds) -> Setup:
    return lambda: partial(load(), feeds)


def relative_error(actual: Outputs, expected: Outputs) -> float:
    """The worst difference in any output, as a share of that output's largest entry. Infinite for a shape or a NaN."""
    if [(array.shape, array.dtype) for array in actual] != [(array.shape, array.dtype) for array in expected]:
        return math.inf
    errors = [np.abs(got - want).max() / (np.abs(want).max() or 1) for got, want in zip(actual, expected)]
    return float(max(errors)) if np.isfinite(errors).all() else math.inf


def best_medians(calls: Mapping[str, Callable[[], object]], schedule: Schedule) -> dict[str, float]:
    """Milliseconds for each call."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(schedule.rounds):
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            best[name] = min(best[name], 1e3 * _block_median(call, schedule))
    return best


def _block_median(call: Callable[[], object], schedule: Schedule) -> float:
    times: list[float] = []
    end = time.perf_counter() + schedule.block_seconds
    while len(times) < schedule.min_calls or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def compare(
    name: str,
    ours: Setup,
    peers: Mapping[str, Setup],
    schedule: Schedule,
    *,
    tolerance: float = 1e-3,
    error_of: Callable[[Outputs, Outputs], float] = relative_error,
    context: Mapping[str, Setup] | None = None,
    limits: Mapping[str, Callable[[], object]] | None = None,
) -> Row:
    """Time one row. The first peer gives the expected result; a runtime that fails or disagrees gets a note, no time.

    `context` is checked and timed but is no peer. `limits` do other work, and are only timed.
    """
    row = Row(name)
    context, limits = context or {}, limits or {}
    reference = next(iter(peers))
    calls = {reference: peers[reference]()}
    expected = calls[reference]()
    for runtime, setup in {OURS: ours, **peers, **context}.items():
        if runtime == reference:
            continue
        try:
            call = setup()
            # Twice, since a first run may plan and compile, and take another path than those that are timed.
            error = max(error_of(call(), expected) for _ in range(2))
        except Exception as failure:
            row.notes.append(f"{runtime} not timed: {describe(failure)}")
            continue
        if error <= tolerance:
            calls[runtime] = call
        else:
            row.notes.append(f"{runtime} not timed: differs from {reference} by {error:.1e} of the largest entry")
    del expected

    times = best_medians({**calls, **limits}, schedule)
    row.ours = times.get(OURS)
    row.peers = {runtime: times[runtime] for runtime in peers if runtime in times}
    row.context = {runtime: times[runtime] for runtime in (*context, *limits) if runtime in times}
    return row
