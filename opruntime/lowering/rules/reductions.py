"""Reductions, and the places of extremes, as expressions."""

import functools

from opruntime.codegen.language import I32
from opruntime.ir import Node, Value, dims, shapes
from opruntime.ir.types import INT64
from opruntime.lowering.context import Lowering
from opruntime.lowering.expressions import Pending, apply, load, scalar
from opruntime.lowering.registry import FLOATS, NUMBERS, lowers, unless
from opruntime.lowering.requirements import MISFIT
from opruntime.lowering.rules.marking import positions
from opruntime.lowering.views import View

_LONG_REDUCTION = 1 << 14  # elements from which a reduction to one number is shared among threads


def _reduce(r: Lowering, op: str, x: Value, axes: tuple[int, ...]) -> View:
    pending = Pending(r.expression(x, x.dims), x.dims)
    moving = [axis for axis in range(x.rank) if x.dims[axis] != 1]
    if len(moving) > 1 and set(moving) <= set(axes) and r.estimate(dims.product(x.dims)) >= _LONG_REDUCTION:
        rows = r.reduce(op, pending, max(pending.expression.loads, key=lambda v: len(v.moving_axes)).order[-1:])
        pending = Pending(load(rows), rows.dims)
    return r.reduce(op, pending, axes)


def _without_reduced_axes(r: Lowering, view: View, output: Value) -> View:
    reshaped = view.reshape(output.dims)
    r.require(reshaped is not None and r.assumptions.equal(view.size, dims.product(output.dims)), MISFIT)
    assert reshaped is not None
    return reshaped


_unless_axes_are_known = unless(
    lambda node: all(axes.const is not None for axes in node.operands[1:]), "its axes are only known in a run"
)


_REDUCTIONS = {"ReduceMax": "largest", "ReduceMin": "smallest", "ReduceProd": "product"}
_reduces = functools.partial(lowers, data_inputs=1, refuses=_unless_axes_are_known, kind="reduction")


@_reduces("ReduceSum", "ReduceMax", "ReduceMin", dtypes=NUMBERS)
@_reduces("ReduceProd", dtypes=NUMBERS - FLOATS)  # whether a product of floats overflows depends on its order
@_reduces("ReduceMean")
def _reduction(r: Lowering, node: Node) -> View:
    x, listed = node.operands[0], node.input(1)
    axes = shapes.axis_indices(listed.items if listed else (), x.rank)  # type: ignore[arg-type]
    if not axes and not node.attrs["noop_with_empty_axes"]:
        axes = tuple(range(x.rank))
    view = _reduce(r, _REDUCTIONS.get(node.op.name, "sum"), x, axes)
    if node.op.name == "ReduceMean":
        count = scalar(dims.product(x.dims[axis] for axis in axes), x.dtype)
        view = r.compute(Pending(apply("divide", load(view), count), view.dims))
    return _without_reduced_axes(r, view, node.output)


def _first_extreme(r: Lowering, x: View, axis: int, op: str, is_last: bool = False) -> View:
    """Where along the axis the extreme is, or a NaN. The second sweep finds the row in cache."""
    length = x.dims[axis]
    if isinstance(length, int) and length <= r.machine.lanes(x.dtype) // 2:  # vectors had better run across the rows
        x = r.dense(x, [axis, *(other for other in x.order if other != axis)])
    cells, sizes = load(x), x.dims
    extreme = load(r.broadcast(r.reduce(op, Pending(cells, sizes), [axis]), sizes))
    is_found = apply("or", apply("equal", cells, extreme), apply("differ", cells, cells))
    places = apply("where", is_found, positions(r, sizes, axis), scalar(0 if is_last else sizes[axis], I32))
    return r.reduce("largest" if is_last else "smallest", Pending(places, sizes), [axis])


@lowers("ArgMax", "ArgMin", dtypes=NUMBERS, kind="reduction")
def _arg_extreme(r: Lowering, node: Node) -> View:
    x, op = r.view(node.operands[0]), "largest" if node.op.name == "ArgMax" else "smallest"
    places = _first_extreme(r, x, node.attrs["axis"] % x.rank, op, bool(node.attrs["select_last_index"]))
    # In the same launch, the wide cast would halve the lanes of both sweeps.
    wide = r.compute(Pending(load(places).cast(INT64), places.dims), may_join=False)
    return _without_reduced_axes(r, wide, node.output)


@lowers("Hardmax", kind="reduction")
def _hardmax(r: Lowering, node: Node) -> Pending:
    x = r.view(node.operands[0])
    axis = node.attrs["axis"] % x.rank
    first = load(r.broadcast(_first_extreme(r, x, axis, "largest"), x.dims))
    return Pending(apply("equal", first, positions(r, x.dims, axis)).cast(x.dtype), x.dims)


@lowers("SumToShape", data_inputs=1, kind="reduction")
def _sum_to_shape(r: Lowering, node: Node) -> View:
    x, target = node.operands[0], node.output.dims
    aligned = (1,) * (x.rank - len(target)) + target
    axes = tuple(axis for axis, size in enumerate(aligned) if size == 1 or not r.assumptions.equal(size, x.dims[axis]))
    r.require(len(aligned) == x.rank and all(r.assumptions.equal(aligned[axis], 1) for axis in axes), MISFIT)
    view = _reduce(r, "sum", x, axes) if axes else r.view(x)
    return view.restride(target, view.strides[x.rank - len(target) :])
