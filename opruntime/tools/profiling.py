"""Where a run's time goes: by step of the plan, by operator, and as a Chrome trace."""

import collections
import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opruntime.ir import Graph
from opruntime.runtime import Session
from opruntime.runtime.executor.context import Timing
from opruntime.runtime.plan.launches import NodeInfo
from opruntime.tools import flops, sizes


@dataclass(frozen=True)
class Row:
    """The cost, in one run, of a step or of all the steps of one operator."""

    operator: str
    """For fused nodes, the operator that does the most work, then the others: "Conv+Add+Relu"."""
    nodes: str
    tier: str
    calls: int
    seconds: float
    flops: int
    bytes: int


@dataclass(frozen=True)
class Profile:
    seconds: float
    """The median of ordinary runs. Timing each step adds a little, so the steps may sum to more."""
    steps: list[Row]
    last_run: list[Timing]

    def by_operator(self) -> list[Row]:
        groups = collections.defaultdict(list)
        for step in self.steps:
            groups[step.operator.partition("+")[0], step.tier.partition(" ")[0]].append(step)
        return _slowest_first(
            Row(
                operator,
                "",
                tier,
                sum(step.calls for step in steps),
                sum(step.seconds for step in steps),
                sum(step.flops for step in steps),
                sum(step.bytes for step in steps),
            )
            for (operator, tier), steps in groups.items()
        )

    def chrome_trace(self) -> dict[str, Any]:
        """The last run, in the format of chrome://tracing and Perfetto."""
        origin = min((timing.start for timing in self.last_run), default=0.0)
        events = [
            {
                "name": _operator(timing),
                "cat": _tier(timing),
                "ph": "X",
                "ts": (timing.start - origin) * 1e6,
                "dur": timing.seconds * 1e6,
                "pid": 0,
                "tid": 0,
                "args": {"nodes": _node_names(timing)},
            }
            for timing in self.last_run
        ]
        return {"traceEvents": events, "displayTimeUnit": "ms"}


class Profiler:
    def __init__(self, graph: Graph, session: Session, feeds: Mapping[str, Any]) -> None:
        """Make a first run, which compiles and shows the sizes that depend on data."""
        self._session, self._feeds = session, feeds
        self._shapes = sizes.inferred_shapes(graph, feeds)
        session._trace(None, feeds, self._shapes)
        self._totals: list[float] = []
        self._traces: list[list[Timing]] = []

    def measure(self) -> None:
        """Make one ordinary run, and one with its steps timed."""
        start = time.perf_counter()
        self._session.run(None, self._feeds)
        self._totals.append(time.perf_counter() - start)
        self._traces.append(self._session._trace(None, self._feeds))

    def result(self) -> Profile:
        by_step = collections.defaultdict(list)
        for trace in self._traces:
            calls = collections.defaultdict(list)  # a step in a loop's body runs many times
            for timing in trace:
                calls[timing.kernel, id(timing.nodes)].append(timing)
            for key, timings in calls.items():
                by_step[key].append(timings)
        steps = _slowest_first(_row(runs, self._shapes) for runs in by_step.values())
        return Profile(statistics.median(self._totals), steps, self._traces[-1])


def _row(runs: Sequence[Sequence[Timing]], shapes: Mapping[str, Sequence[int]]) -> Row:
    timings = runs[-1]
    first, names = timings[0], _node_names(timings[0])
    if first.node is not None:
        work = len(timings) * (flops.count(first.node, shapes) or 0)
    else:
        work = sum(timing.flops for timing in timings)
    return Row(
        _operator(first),
        "".join(names[:1]) + f" and {len(names) - 1} more" * (len(names) > 1),
        _tier(first),
        len(timings),
        statistics.median(sum(timing.seconds for timing in run) for run in runs),
        work,
        sum(timing.bytes for timing in timings),
    )


def _leading_first(timing: Timing) -> list[NodeInfo]:
    return sorted(timing.nodes, key=lambda node: not callable(node.op.flops))


def _operator(timing: Timing) -> str:
    return "+".join(dict.fromkeys(node.operator for node in _leading_first(timing))) or "(copy)"


def _node_names(timing: Timing) -> list[str]:
    return list(dict.fromkeys(node.name for node in _leading_first(timing)))


def _tier(timing: Timing) -> str:
    return "numpy" if timing.kernel is None else f"generated {timing.kernel.removesuffix('Kernel').lower()}"


def _slowest_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row.seconds)
