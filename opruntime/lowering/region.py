"""A region: a run of nodes lowered together, which runs as one native call."""

from collections.abc import Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass

from opruntime.codegen.machine import Machine
from opruntime.ir import Node, Value
from opruntime.ir.assumptions import Assumptions
from opruntime.lowering import optimisations
from opruntime.lowering.chains import form_chains
from opruntime.lowering.context import Lowering
from opruntime.lowering.drafts import Draft
from opruntime.lowering.launch import Launch
from opruntime.lowering.registry import rule_of
from opruntime.lowering.requirements import RefusalError
from opruntime.lowering.views import Buffer, View


@dataclass
class Region:
    inputs: Mapping[Value, View]
    outputs: Mapping[Value, View]
    """Each input and output is a whole, dense buffer of its own."""
    orders: Mapping[Value, Sequence[int]]
    """The axes of those, outermost in memory first, where they may not be row-major."""
    launches: list[Launch]
    setup: list[Launch]
    """Launches that fill constant buffers, once."""
    refused: dict[Node, str]
    """The nodes that their rules handed to the NumPy tier, each with the reason."""
    left_over: list[Node]
    """The nodes that wait for a refused one, in order. They have not been lowered."""
    views: Mapping[Value, View]
    """Where each value lies that is not fused away."""
    nodes: Sequence[Node]
    """Those that it has lowered."""


def lower_region(
    nodes: Sequence[Node],
    outputs: Sequence[Value],
    row_major: Collection[Value],
    orders: MutableMapping[Value, Sequence[int]],
    machine: Machine,
    assumptions: Assumptions,
    residents: Mapping[Value, Value],
) -> Region:
    """An output keeps the layout it has unless it is among `row_major`; `orders` tells later regions which that is.

    The region's outputs are those of `outputs` that it makes, and what its refused and left-over nodes read from it.
    The `residents` are not among them, since they stay in a stream's buffers.
    """
    r = Lowering(machine, assumptions, nodes, set(outputs), orders, residents)
    refused, left_over = _lower_nodes(r, nodes)
    wanted = [*outputs, *(value for node in (*refused, *left_over) for value in node.operands)]
    placed: dict[Value, View] = {}
    taken = {r.view(value).buffer for value in residents if value in r.values.makers}
    for value in dict.fromkeys(value for value in wanted if value in r.values.makers and value not in residents):
        view = r.view(value)
        order = list(range(view.rank)) if value in row_major else view.order
        if not view.is_whole(order) or view.buffer not in r.drafts.writers or view.buffer in taken:
            own = r.allocate(view.dtype, view.dims, order)
            own.buffer.may_be_constant = False
            with r.drafts.on_behalf_of(r.values.makers[value]):
                view = r.copy(view, own)
        placed[value], orders[value] = view, order
        taken.add(view.buffer)
    live = set(taken)
    launches = live_launches(r.drafts.each_run, live)
    if optimisations.CHAINS:
        launches = form_chains(machine, launches, taken, assumptions.estimate)
    setup = live_launches(r.drafts.setup, live)
    inputs = {value: view for value, view in r.values.inputs.items() if view.buffer in live}
    lowered = [node for node in nodes if node.output in r.values.makers]
    return Region(inputs, placed, orders, launches, setup, refused, left_over, r.values.views | placed, lowered)


def _lower_nodes(r: Lowering, nodes: Sequence[Node]) -> tuple[dict[Node, str], list[Node]]:
    refused: dict[Node, str] = {}
    left_over: list[Node] = []
    missing: set[Value] = set()
    for node in nodes:
        if missing and not missing.isdisjoint(rule_of(node).data(node)):
            left_over.append(node)
            missing.update(node.outputs)
            continue
        try:
            r.lower(node)
        except RefusalError as refusal:
            refused[node] = str(refusal)
            missing.update(node.outputs)
    return refused, left_over


def live_launches(drafts: Sequence[Draft], live: set[Buffer]) -> list[Launch]:
    """The launches that lead to the live buffers, without the stores that nothing reads."""
    launches = []
    for draft in reversed(drafts):
        draft.drop_unread(live)
        if draft.writes:
            launches.append(draft.launch())
            live.update(view.buffer for view in launches[-1].reads)
    return launches[::-1]
