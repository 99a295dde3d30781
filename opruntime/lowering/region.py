"""A region: a stretch of nodes lowered together, which runs as one native call."""

from collections.abc import Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass

from opruntime.codegen.machine import Machine
from opruntime.ir import Node, Value
from opruntime.ir.assumptions import Assumptions
from opruntime.lowering.chains import form_chains
from opruntime.lowering.state import Lowering
from opruntime.lowering.steps import Launch, Step
from opruntime.lowering.views import Buffer, View


@dataclass
class Region:
    inputs: Mapping[Value, View]
    outputs: Mapping[Value, View]
    """Each input and output is a whole, dense buffer of its own."""
    launches: list[Launch]
    setup: list[Launch]
    """Launches that fill constant buffers, once."""


def lower_region(
    nodes: Sequence[Node],
    outputs: Sequence[Value],
    row_major: Collection[Value],
    orders: MutableMapping[Value, Sequence[int]],
    machine: Machine,
    bets: Assumptions,
) -> Region:
    """An output keeps the layout it has unless it is among `row_major`; `orders` tells later regions which that is."""
    r = Lowering(machine, bets, nodes, set(outputs), orders)
    for node in nodes:
        r.lower(node)
    placed: dict[Value, View] = {}
    taken: set[Buffer] = set()
    for value in outputs:
        view = r.view(value)
        order = list(range(view.rank)) if value in row_major else view.order
        if not view.is_whole(order) or view.buffer.writer is None or view.buffer in taken:
            own = r.allocate(view.dtype, view.dims, order)
            own.buffer.may_be_constant = False
            with r.on_behalf_of(value):
                view = r.copy(view, own)
        placed[value], orders[value] = view, order
        taken.add(view.buffer)
    live = set(taken)
    launches = form_chains(machine, _live_launches(r.steps, live), taken, bets.estimate)
    setup = _live_launches(r.setup, live)
    return Region({value: view for value, view in r.inputs.items() if view.buffer in live}, placed, launches, setup)


def _live_launches(steps: Sequence[Step], live: set[Buffer]) -> list[Launch]:
    """The launches that lead to the live buffers, without the stores that nothing reads."""
    launches = []
    for step in reversed(steps):
        step.drop_unread(live)
        if step.writes:
            launches.append(step.launch())
            live.update(view.buffer for view in launches[-1].reads)
    return launches[::-1]
