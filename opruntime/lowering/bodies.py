"""Lowering a subgraph inside the region of its node, to launches that a control kernel runs."""

import collections
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from opruntime.codegen.recipes import Listed
from opruntime.ir import Graph, Node, Value
from opruntime.lowering.context import Lowering
from opruntime.lowering.launch import Launch
from opruntime.lowering.region import live_launches
from opruntime.lowering.registry import rule_for
from opruntime.lowering.requirements import RefusalError
from opruntime.lowering.views import Buffer, View


@dataclass(eq=False, slots=True, repr=False)
class ControlNode(Node):
    """An If, Loop or Scan of a plan, with its subgraphs simplified and in the plan's own sizes.

    A branch takes the captures. A loop's body takes the turn's number, the carried values, the slices and the captures,
    and gives the condition, the carried values and the rows to stack.
    """

    bodies: Sequence[Graph] = ()
    refusal: str | None = None
    """Why it has none."""


def computing_nodes(body: Graph, outputs: Collection[Value]) -> list[Node]:
    """Those whose data the outputs need. What follows from the sizes is not computed."""
    live, kept = set(outputs), []
    for node in reversed(body.nodes):
        if any(value in live and value.contents is None for value in node.outputs):
            kept.append(node)
            live.update(values_read(node))
    return kept[::-1]


def values_read(node: Node) -> Sequence[Value]:
    rule = rule_for(node)
    return node.operands if rule is None else rule.data(node)


class Body:
    """The launches for some outputs of a subgraph, whose inputs lie in `given` views of the region `r`."""

    def __init__(
        self, r: Lowering, node: Node, graph: Graph, given: Mapping[Value, View], outputs: Sequence[Value]
    ) -> None:
        nodes = computing_nodes(graph, outputs)
        self._outer, self._node = r, node
        self._inner = inner = Lowering(r.machine, r.assumptions, nodes, set(outputs), {}, {}, is_body=True)
        for value in dict.fromkeys([*outputs, *(value for part in nodes for value in values_read(part))]):
            if value in given:
                inner.values.place(value, given[value])
            elif value.const is None and value.items is not None:
                inner.values.place(value, r.table(value.dtype, value.dims, Listed(value.items, value.dims)))
        for part in nodes:
            try:
                inner.lower(part)
            except RefusalError as refusal:
                raise RefusalError(f"{part.label}: {refusal}") from None

    def dense(self, value: Value) -> View:
        """An output, in row-major order."""
        with self._inner.drafts.on_behalf_of(self._makers(value)):
            return self._inner.dense(self._inner.view(value))

    def copy(self, value: Value, target: View) -> View:
        view = self._inner.view(value)
        with self._inner.drafts.on_behalf_of(self._makers(value)):
            return self._inner.copy(view.restride(target.dims, view.strides), target)

    def launches(self, results: Collection[View]) -> list[Launch]:
        """Those that lead to the results. What works on constants alone joins the region's setup."""
        self._outer.drafts.setup += self._inner.drafts.setup
        return live_launches(self._inner.drafts.each_run, {view.buffer for view in results})

    def _makers(self, value: Value) -> list[Node]:
        return self._inner.values.makers.get(value, [self._node])


def split_invariant(launches: Sequence[Launch], varying: Collection[Buffer]) -> tuple[list[Launch], list[Launch]]:
    """The launches that would do the same in every turn, such as packing a fed weight, and the others."""
    writers = collections.Counter(buffer for launch in launches for buffer in {view.buffer for view in launch.writes})
    changing = {*varying, *(buffer for buffer, count in writers.items() if count > 1)}
    invariant, repeated = list[Launch](), list[Launch]()
    for launch in launches:
        if changing.isdisjoint(view.buffer for view in (*launch.reads, *launch.writes)):
            invariant.append(launch)
        else:
            repeated.append(launch)
            changing.update(view.buffer for view in launch.writes)
    return invariant, repeated
