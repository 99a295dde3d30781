"""Operators that keep or mark cells by their positions, as expressions."""

from collections.abc import Sequence

from opruntime.codegen.language import I32
from opruntime.codegen.recipes import Progression
from opruntime.ir import Node, dims, shapes
from opruntime.ir.dims import Dim
from opruntime.ir.types import BFLOAT16, INT64
from opruntime.lowering.context import Lowering, per_region
from opruntime.lowering.expressions import Expression, Pending, apply, load, scalar
from opruntime.lowering.registry import ELEMENTS, lowers
from opruntime.lowering.rules.movement import reshape
from opruntime.lowering.views import View


def positions(r: Lowering, sizes: Sequence[Dim], axis: int) -> Expression:
    """Each cell's place along an axis, as an int32."""
    length = sizes[axis]
    r.require(r.assumptions.at_least(2**31 - 1, length), "an axis longer than an int32 counts")
    table = _counted(r, length)
    return load(r.broadcast(table.along([0 if other == axis else None for other in range(len(sizes))]), sizes))


@per_region
def _counted(r: Lowering, length: Dim) -> View:
    return r.table(I32, [length], Progression(length, 0, 1, I32))


@lowers("Trilu", dtypes=ELEMENTS - {BFLOAT16}, kind="elementwise")
def _trilu(r: Lowering, node: Node) -> Pending:
    x, k, sizes = node.operands[0], node.input(1), node.output.dims
    edge = positions(r, sizes, x.rank - 2)
    offset = apply("subtract", positions(r, sizes, x.rank - 1), edge)
    diagonal = scalar(0, I32)
    if k is not None:
        r.require_same([dims.product(k.dims)], [1])
        given = load(r.view(k).permute([]))
        within = apply("at_most", apply("at_least", given, scalar(-sizes[-2], INT64)), scalar(sizes[-1], INT64))
        diagonal = load(r.broadcast(r.compute(Pending(within.cast(I32), ())), sizes))
    is_kept = apply("less_or_equal", *((diagonal, offset) if node.attrs["upper"] else (offset, diagonal)))
    return Pending(apply("where", is_kept, r.expression(x, sizes), scalar(0, x.dtype)), sizes)


@lowers("OneHot", dtypes=ELEMENTS - {BFLOAT16}, data_inputs=(0, 2))
def _one_hot(r: Lowering, node: Node) -> View:
    (indices, _, values), sizes = node.operands, node.output.dims
    axis = shapes.axis_index(node.attrs["axis"], len(sizes))
    index, depth = r.expression(indices, indices.dims).cast(INT64), scalar(sizes[axis], INT64)
    index = apply("where", apply("less", index, scalar(0, INT64)), apply("add", index, depth), index)
    index = apply("at_most", apply("at_least", index, scalar(-1, INT64)), depth)
    chosen = r.compute(Pending(index.cast(I32), indices.dims))
    chosen = r.broadcast(chosen.along([*range(axis), None, *range(axis, chosen.rank)]), sizes)
    pair = reshape(r, r.view(values), (2,))
    off, on = (load(r.broadcast(pair.slice(0, at, 1).permute([]), sizes)) for at in range(2))
    marks = Pending(apply("where", apply("equal", load(chosen), positions(r, sizes, axis)), on, off), sizes)
    return r.compute(marks, r.allocate(values.dtype, sizes))
