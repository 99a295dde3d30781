"""A recurrent layer's gradient: one launch runs the steps in reverse, and large products over all steps follow."""

from collections.abc import Sequence
from typing import Any

from opruntime.codegen.kinds.recurrence.backward import RESET_PRODUCT, ReverseRecurrence, ReverseRecurrenceArguments
from opruntime.codegen.language import F32, I32
from opruntime.codegen.recipes import Progression
from opruntime.codegen.schedules import parts_of
from opruntime.ir import Node
from opruntime.ir.dims import Dim
from opruntime.lowering.context import Lowering
from opruntime.lowering.expressions import Pending, apply, load, scalar
from opruntime.lowering.launch import Launch
from opruntime.lowering.launchers.products import multiply, pack
from opruntime.lowering.registry import lowers
from opruntime.lowering.rules.movement import reshape
from opruntime.lowering.rules.recurrent import (
    Problem,
    as_outputs,
    forward,
    is_short,
    or_zeros,
    padded_rows,
    problem_of,
    why_not,
    working_memory,
)
from opruntime.lowering.views import View
from opruntime.ops.recurrent.gradient import split_inputs
from opruntime.ops.recurrent.layer import Inputs


def _expands(node: Node) -> bool:
    return node.output.dtype != F32 or is_short(node) or why_not(node) is not None


@lowers("RecurrentGradient", dtypes={F32, I32}, refuses=why_not, expands=_expands)
def _recurrent_gradient(r: Lowering, node: Node) -> tuple[View, ...]:
    """The products for gradients that are not wanted are dropped, since nothing reads them."""
    problem = problem_of(node)
    given, axes = problem.inputs.map(r.view), problem.state_axes
    steps = _run_backwards(r, problem, [seed and r.view(seed) for seed in split_inputs(node.inputs)[1]])
    x, rows = given.X.permute(axes), given.W.dims[1]
    gates = steps.gates.slice(3, 0, rows)

    dx = r.allocate(F32, x.dims, axes)
    multiply(r, gates.permute([1, 2, 0, 3]), pack(r, given.W, batch_rank=0), dx)
    dw, dr, db = (r.allocate(F32, sizes) for sizes in (given.W.dims, given.R.dims, (given.W.dims[0], 2 * rows)))
    _sum_products(r, gates, _without_padding(r, x, steps.lengths), dw)
    _sum_rows(r, gates, db.slice(1, 0, rows))
    for start, count, gradient, state in _recurrent_parts(problem, steps):
        _sum_products(r, gradient, state, dr.slice(1, start, count))
        _sum_rows(r, gradient, db.slice(1, rows + start, count))
    found = Inputs(dx.permute(axes), dw, dr, db, None, *(state.permute(axes) for state in steps.initial))
    return as_outputs(r, [found[position] for position in node.attrs["wanted"]], node.outputs)


def _run_backwards(r: Lowering, problem: Problem, seeds: Sequence[View | None]) -> ReverseRecurrenceArguments[Any, Any]:
    kernel, ahead, schedule = forward(r, problem, True)
    (dy, *d_finals), gates, hidden = seeds, problem.layer.gates, ahead.hidden
    weights = pack(r, r.view(problem.inputs.R).split(1, gates, hidden), batch_rank=2)
    planes, progress = working_memory(r, ahead.tile, schedule.directions, ahead.batch, hidden)
    arguments = ReverseRecurrenceArguments[Any, Any](
        tile=ahead.tile,
        steps=ahead.steps,
        batch=ahead.batch,
        hidden=hidden,
        backwards_from=ahead.backwards_from,
        weights=weights.view,
        lengths=ahead.lengths,
        tape=ahead.tape,
        planes=planes,
        progress=progress,
        y=or_zeros(r, dy and dy.permute([2, 1, 0, 3] if problem.batch_first else [1, 0, 2, 3]), ahead.y.dims),
        gates=padded_rows(r, (*ahead.y.dims[:3], (gates + problem.is_linear) * hidden)),
        final=[or_zeros(r, d and d.permute(problem.state_axes), y.dims) for d, y in zip(d_finals, ahead.final)],
        initial=[r.allocate(F32, y.dims, problem.state_axes) for y in ahead.final],
    )
    reverse = ReverseRecurrence(kernel.tile, kernel.cell, kernel.activations, kernel.has_lengths, kernel.is_ragged)
    launch = Launch(reverse, arguments, schedule, flops=2 * ahead.y.size * gates * hidden)
    results = [arguments.gates, *arguments.initial, planes]
    written = {view.buffer for view in results}
    r.launch(launch, [*results, progress], [view for view in parts_of(arguments, View) if view.buffer not in written])
    return arguments


def _recurrent_parts(
    problem: Problem, steps: ReverseRecurrenceArguments[Any, Any]
) -> list[tuple[Dim, Dim, View, View]]:
    """Runs of R's rows: the first, their count, the gradient of their products, and the state that they multiplied."""
    gates, tape, hidden = steps.gates, steps.tape, steps.hidden
    assert tape is not None
    if problem.layer.name != "GRU":
        return [(0, gates.dims[3], gates, tape.hidden)]
    place, state = (RESET_PRODUCT, tape.hidden) if problem.is_linear else (2, tape.inner)
    return [
        (0, 2 * hidden, gates.slice(3, 0, 2 * hidden), tape.hidden),
        (2 * hidden, hidden, gates.slice(3, place * hidden, hidden), state),
    ]


def _without_padding(r: Lowering, x: View, lengths: View | None) -> View:
    """So that no NaN past a row's length reaches a gradient."""
    if lengths is None:
        return x
    times = r.table(I32, x.dims[:1], Progression(x.dims[0], 0, 1, I32))
    sides = (r.broadcast(view, x.dims) for view in (times.along([0, None, None]), lengths.along([None, 0, None])))
    kept = apply("where", apply("less", *map(load, sides)), load(x), scalar(0, F32))
    return r.compute(Pending(kept, x.dims), r.allocate(F32, x.dims))


def _as_rows(r: Lowering, view: View) -> View:
    """With the steps and the batch as one axis."""
    *leading, steps, batch, width = view.dims
    return reshape(r, view, (*leading, steps * batch, width))


def _sum_products(r: Lowering, gradient: View, operand: View, target: View) -> None:
    """A weight's gradient: the outer products of these two, summed over steps and batch."""
    left, right = _as_rows(r, gradient), _as_rows(r, operand)
    right = r.broadcast(right, (left.dims[0], *right.dims[-2:]))
    multiply(r, left.permute([0, 2, 1]), pack(r, right, batch_rank=1), target)


def _sum_rows(r: Lowering, gradient: View, target: View) -> None:
    rows = _as_rows(r, gradient)
    r.reduce("sum", Pending(load(rows), rows.dims), [1], target.along([0, None, 1]))
