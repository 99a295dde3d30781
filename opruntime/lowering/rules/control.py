"""If, Loop and Scan, whose subgraphs the planner has found fit to run inside one launch."""

from collections.abc import Sequence

import numpy as np

from opruntime.codegen.kernel import Kernel
from opruntime.codegen.kinds.control import (
    POSITION_WORDS,
    TURN,
    Branch,
    ControlArguments,
    ControlSchedule,
    Move,
    MoveArguments,
    Repeat,
)
from opruntime.codegen.schedules import Evenly, parts_of
from opruntime.ir import Graph, Node, Value, dims, shapes
from opruntime.ir.dims import Dim
from opruntime.ir.types import BOOL, INT64
from opruntime.lowering.bodies import Body, ControlNode, computing_nodes, split_invariant, values_read
from opruntime.lowering.context import Lowering
from opruntime.lowering.expressions import Pending, load
from opruntime.lowering.launch import Launch
from opruntime.lowering.registry import ELEMENTS, lowers
from opruntime.lowering.views import View
from opruntime.ops.control.scan_layout import Walk
from opruntime.ops.control.turns import Turns, turns_of

_FLOPS_IN_CALL, _FLOPS_IN_CELL = 1000, 16  # what takes about as long as calling a kernel, and as writing one number


def _refusal(node: Node) -> str | None:
    return node.refusal if isinstance(node, ControlNode) else "its subgraphs were not planned with it"


@lowers("If", dtypes=ELEMENTS, refuses=_refusal)
def _branch(r: Lowering, node: ControlNode) -> tuple[View, ...]:
    condition, *captured = node.operands
    results = tuple(_variable(r, value.dtype, value.dims) for value in node.outputs)
    wanted, flag = _wanted(r, node), _single(r, condition)
    targets = [results[position] for position in wanted]
    for graph, taken_on in zip(node.bodies, (True, False)):
        outputs = [graph.outputs[position] for position in wanted]
        body = Body(r, node, graph, _captures(r, graph, captured, outputs), outputs)
        members = body.launches(list(map(body.copy, outputs, targets)))
        _launch(r, Branch(taken_on), ControlArguments(position=_position(r), condition=flag), members, 1)
    return results


@lowers("Loop", "Scan", dtypes=ELEMENTS, refuses=_refusal)
def _repeat(r: Lowering, node: ControlNode) -> tuple[View, ...]:
    """The condition is carried like the other values. It comes first among them, where the body takes the turn."""
    turns, (graph,), position = turns_of(node), node.bodies, _position(r)
    carried = 1 + len(turns.initial)
    wanted = _with_states_behind(graph, carried, [0, *(1 + at for at in _wanted(r, node))])
    outputs = [graph.outputs[at] for at in wanted]
    places = [_variable(r, BOOL, ()), *(_variable(r, y.dtype, y.dims) for y in node.outputs[: carried - 1])]
    places += [_stack(r, y, walk) for y, walk in zip(node.outputs[carried - 1 :], turns.stacked)]
    for at, start in enumerate([turns.condition, *turns.initial]):
        if at in wanted:
            view = r.constant(np.array(True)) if start is None else r.view(start) if at else _single(r, start)
            r.copy(view, places[at])

    given = {graph.inputs[0]: position.slice(0, TURN, 1).permute([])}
    given |= zip(graph.inputs[1:carried], places[1:])
    read, before = _inputs_read(graph, outputs), []
    for value, (x, walk) in zip(graph.inputs[carried:], turns.scanned):
        if value in read:
            given[value] = _variable(r, value.dtype, value.dims)
            before.append(_move(position, *_first_row(_rows(r, r.view(x), walk)), given[value], 0))
    varying = {view.buffer for view in given.values()}
    body = Body(r, node, graph, given | _captures(r, graph, turns.captured, outputs), outputs)

    states, after = {view.buffer for view in places[:carried]}, []
    for at, value in reversed(list(zip(wanted, outputs))):  # the rows first, since one may be a state as it was
        if at >= carried:
            rows = _walked(places[at], turns.stacked[at - carried])
            after.append(_move(position, body.dense(value), 0, *_first_row(rows)))
        elif not (at == 0 and value.const is not None and value.const.all()):
            if (source := body.dense(value)).buffer in states:  # it would be overwritten too soon
                source = body.copy(value, _variable(r, value.dtype, value.dims))
            after.append(_move(position, source, 0, places[at], 0))
    invariant, repeated = split_invariant(body.launches([view for move in after for view in move.reads]), varying)
    for launch in invariant:
        for view in launch.writes:
            view.buffer.may_be_constant = False
        r.launch(launch, launch.writes, launch.reads)
    arguments = ControlArguments[Dim, View](position=position, condition=places[0], limit=_limit(r, turns))
    most = turns.most if turns.scanned or turns.stacked else 1  # any other limit may stand for none
    _launch(r, Repeat(), arguments, [*before, *repeated, *after], most or 1)
    return tuple(places[1:])


def _wanted(r: Lowering, node: Node) -> list[int]:
    return [at for at, value in enumerate(node.outputs) if r.users[value] or value in r.outputs]


def _inputs_read(graph: Graph, outputs: Sequence[Value]) -> set[Value]:
    return {*outputs, *(value for node in computing_nodes(graph, outputs) for value in values_read(node))}


def _with_states_behind(graph: Graph, carried: int, wanted: Sequence[int]) -> list[int]:
    """The positions of these outputs of a body, and of the carried values that they need in some turn."""
    found = set(wanted)
    while True:
        read = _inputs_read(graph, [graph.outputs[at] for at in found])
        if (more := {at for at in range(carried) if graph.inputs[at] in read}) <= found:
            return sorted(found)
        found |= more


def _captures(r: Lowering, graph: Graph, captured: Sequence[Value], outputs: Sequence[Value]) -> dict[Value, View]:
    read, pairs = _inputs_read(graph, outputs), zip(reversed(graph.inputs), reversed(captured))
    return {inner: r.view(outer) for inner, outer in pairs if inner in read and inner.const is None}


def _variable(r: Lowering, dtype: np.dtype, sizes: Sequence[Dim], order: Sequence[int] | None = None) -> View:
    view = r.allocate(dtype, sizes, order)
    view.buffer.may_be_constant = False
    return view


def _position(r: Lowering) -> View:
    return _variable(r, INT64, [POSITION_WORDS])


def _single(r: Lowering, value: Value) -> View:
    r.require(r.assumptions.equal(dims.product(value.dims), 1), "its condition or trip count is not one number")
    return r.view(value).permute([])


def _limit(r: Lowering, turns: Turns) -> View:
    if turns.limit is None or turns.most is not None:
        return r.filled(dims.LARGEST if turns.most is None else turns.most, INT64, 1)
    view = _single(r, turns.limit)
    return view if view.dtype == INT64 else r.compute(Pending(load(view).cast(INT64), ()))


def _stack(r: Lowering, y: Value, walk: Walk) -> View:
    axis = shapes.axis_index(walk.axis, y.rank)
    return _variable(r, y.dtype, y.dims, [axis, *(other for other in range(y.rank) if other != axis)])


def _walked(view: View, walk: Walk) -> View:
    """With the turns along its first axis."""
    view = view.move_axis(walk.axis, 0)
    return view.flip(0) if walk.backwards else view


def _rows(r: Lowering, x: View, walk: Walk) -> View:
    """A scanned tensor with the turns first, and each slice dense."""
    rows = _walked(x, walk)
    return rows if rows.strides[1:] == View.dense(rows.buffer, rows.dims[1:]).strides else r.dense(rows)


def _first_row(rows: View) -> tuple[View, Dim]:
    """And the bytes from one to the next."""
    return rows.permute(range(1, rows.rank)), rows.strides[0] * rows.dtype.itemsize


def _move(position: View, source: View, source_step: Dim, target: View, target_step: Dim) -> Launch:
    arguments = MoveArguments(
        source=source,
        target=target,
        length=target.size * target.dtype.itemsize,
        position=position,
        source_step=source_step,
        target_step=target_step,
    )
    return Launch(Move().shared(), arguments, Evenly(units=1, cycles_each=1), reads=[source], writes=[target])


def _launch(
    r: Lowering, kernel: Kernel, arguments: ControlArguments[Dim, View], members: Sequence[Launch], turns: Dim
) -> None:
    """All the buffers that the members write are the launch's own outputs, so that each keeps its place throughout."""
    writes = {view.buffer: view for member in members for view in member.writes}
    reads = {view.buffer: view for member in members for view in member.reads}
    reads |= {view.buffer: view for view in parts_of(arguments, View) if view != arguments.position}
    flops = sum(member.flops for member in members)
    work = flops + _FLOPS_IN_CELL * sum(view.size for view in writes.values()) + _FLOPS_IN_CALL * (1 + len(members))
    schedule = ControlSchedule(members=tuple(member.schedule for member in members), work=work)
    launch = Launch(kernel.shared(), arguments, schedule, flops * turns, members=members)
    r.launch(launch, [arguments.position, *writes.values()], list(reads.values()))
