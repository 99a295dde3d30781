"""Holding the optimised plan to the NumPy one and to saved outputs, and finding the node where trouble starts."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Graph, Node, Value
from opruntime.ir.graph import needed_nodes
from opruntime.runtime import Session
from opruntime.tools import sizes
from opruntime.tools.comparison import describe_difference, distance, has_nan
from opruntime.tools.gradient_check import check_gradients
from opruntime.tools.saved_data import Case

_BATCH_CELLS = 2**27  # intermediate values are fetched in batches of about this many cells, to bound memory
_UNKNOWN_CELLS = 2**19  # what a value counts for when its size depends on data


@dataclass(frozen=True)
class Finding:
    passed: bool
    message: str


class Checker:
    def __init__(self, graph: Graph, tolerance: float, threads: int | None = None) -> None:
        self._graph, self._tolerance = graph, tolerance
        self._plain, self._optimised = Session(graph, threads, "numpy"), Session(graph, threads)

    def check(self, case: Case) -> Iterator[Finding]:
        feeds = self._with_random_values_fixed(case.feeds)
        nodes = needed_nodes(self._graph.nodes, self._graph.outputs, map(self._graph.value, feeds))
        names = list(dict.fromkeys([*(value.name for value in self._graph.outputs), *case.expected]))
        plain, optimised = _fetch(self._plain, names, feeds), _fetch(self._optimised, names, feeds)

        finding = self._compare(optimised, plain, "the optimised plan", "the NumPy plan")
        yield finding if finding.passed else Finding(False, f"{finding.message}. {self._locate(nodes, feeds)}")
        if case.expected:
            yield self._compare(optimised, case.expected, "the result", "the saved data")
        unexpected = [name for name in names if has_nan(plain[name]) and not has_nan(case.expected.get(name))]
        yield self._trace_nan(nodes, feeds, unexpected)

    def check_gradients(self, case: Case, wrt: Sequence[str] | None = None) -> Finding:
        """`wrt` defaults to the float feeds and every weight."""
        try:
            report = check_gradients(self._graph, case.feeds, wrt=wrt)
        except Error as error:
            return Finding(False, str(error))
        count, worst = len(report.errors), max(report.errors.values())
        subject = f"the gradients of {count} values match" if count > 1 else "the gradient matches"
        return Finding(True, f"{subject} finite differences, with a largest error of {worst:.1e}")

    def _with_random_values_fixed(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Two plans can only agree if they are given the same draws."""
        nodes = needed_nodes(self._graph.nodes, self._graph.outputs, map(self._graph.value, feeds))
        drawn = [value.name for node in nodes if node.is_random for value in node.outputs]
        return {**_fetch(self._plain, drawn, feeds), **feeds}

    def _compare(self, actual: Mapping[str, Any], expected: Mapping[str, Any], ours: str, theirs: str) -> Finding:
        values = [value for name, value in self._graph.values.items() if name in expected]
        errors = [distance(actual[value.name], expected[value.name]) for value in values]
        for value, error in zip(values, errors):
            if error > self._tolerance:
                origin = f", from {value.producer.label}," if value.producer else ""
                difference = describe_difference(actual[value.name], expected[value.name])
                return Finding(False, f"{ours} does not match {theirs}: {value.name!r}{origin} {difference}")
        return Finding(True, f"{ours} matches {theirs}, with a largest error of {max(errors):.1e}")

    def _locate(self, nodes: Sequence[Node], feeds: Mapping[str, Any]) -> str:
        for batch in self._batches(nodes, feeds):
            if found := self._first_difference(batch, feeds):
                return f"The first node that differs is {found}"

        # Fetching a value keeps its node from being fused. So fetch only what is live at a cut, and move the cut.
        def difference_at(cut: int) -> str | None:
            later = {*self._graph.outputs, *(value for node in nodes[cut + 1 :] for value in node.operands)}
            return self._first_difference([v for node in nodes[: cut + 1] for v in node.outputs if v in later], feeds)

        cut = bisect.bisect_left(range(len(nodes)), True, key=lambda cut: difference_at(cut) is not None)
        if found := difference_at(cut):
            return f"Only when it is fused with those before it, the first node that differs is {found}"
        return "A second run showed no difference"

    def _first_difference(self, values: Sequence[Value], feeds: Mapping[str, Any]) -> str | None:
        names = [value.name for value in values]
        actual, expected = _fetch(self._optimised, names, feeds), _fetch(self._plain, names, feeds)
        for value, name in zip(values, names):
            if value.producer and distance(actual[name], expected[name]) > self._tolerance:
                return f"{value.producer.label}: {name!r} {describe_difference(actual[name], expected[name])}"
        return None

    def _trace_nan(self, nodes: Sequence[Node], feeds: Mapping[str, Any], bad_outputs: Sequence[str]) -> Finding:
        given = {
            **{x.name: x.const for x in self._graph.constants if x.const is not None},
            **self._graph.defaults,
            **feeds,
        }
        tainted = {name for name, data in given.items() if has_nan(data)}
        for batch in self._batches(nodes, feeds):
            computed = _fetch(self._plain, [value.name for value in batch], feeds)
            tainted.update(name for name, data in computed.items() if has_nan(data))
        if not bad_outputs:
            first = next((node for node in nodes if any(value.name in tainted for value in node.outputs)), None)
            if first is None:
                return Finding(True, "no node makes a NaN")
            return Finding(True, f"no output has an unexpected NaN, though {first.label} gives one")
        # Follow the NaN back from the outputs, since others may be made earlier and masked on purpose.
        trail, first = set(bad_outputs), None
        for node in reversed(nodes):
            if any(value.name in trail for value in node.outputs):
                first = node
                trail.update(value.name for value in node.operands if value.name in tainted)
        sources = [value.name for value in first.operands if value.name in tainted] if first else bad_outputs
        if first and not sources:
            return Finding(False, f"{bad_outputs[0]!r} holds NaN. The first node that makes one is {first.label}")
        role = "the feed" if sources[0] in feeds else "the constant"
        reader = f", and {first.label} reads it" if first else ""
        return Finding(False, f"{bad_outputs[0]!r} holds NaN. It comes from {role} {sources[0]!r}{reader}")

    def _batches(self, nodes: Sequence[Node], feeds: Mapping[str, Any]) -> Iterator[list[Value]]:
        """The nodes' outputs, in order."""
        shapes = sizes.inferred_shapes(self._graph, feeds)
        batch, cells = [], 0
        for value in (value for node in nodes for value in node.outputs):
            batch.append(value)
            cells += math.prod(shapes[value.name]) if value.name in shapes else _UNKNOWN_CELLS
            if cells > _BATCH_CELLS:
                yield batch
                batch, cells = [], 0
        yield batch


def _fetch(session: Session, names: Sequence[str], feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return dict(zip(names, session.run(names, feeds))) if names else {}
