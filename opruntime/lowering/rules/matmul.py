"""MatMul. Transposed and sliced operands are read where they lie."""

from opruntime.ir import Node, Value, dims, shapes
from opruntime.lowering import optimisations
from opruntime.lowering.context import Lowering, per_region
from opruntime.lowering.expressions import Pending, apply, load
from opruntime.lowering.launchers.products import (
    multiply,
    narrow_tile_for,
    pack_as_stored,
    pack_for_rows,
    unpacked,
)
from opruntime.lowering.registry import lowers
from opruntime.lowering.rules.movement import reshape
from opruntime.lowering.views import View

_FEW_ROWS = 64  # beyond these, packing b once is a small part of the product
_WIDE, _SLICES = 8192, 16
_PANELS = 192  # columns; a multiple of every tile's width


def as_matrices(r: Lowering, a: View, b: View) -> tuple[View, View, int]:
    """MatMul's operands as (batch..., rows..., depth) and (batch..., depth, columns), and how many axes are batch."""
    a = a.split(0, 1, a.dims[0]) if a.rank == 1 else a
    b = b.split(0, b.dims[0], 1) if b.rank == 1 else b
    batch = shapes.broadcast(a.dims[:-2], b.dims[:-2])
    a, b = r.broadcast(a, (*batch, *a.dims[-2:])), r.broadcast(b, (*batch, *b.dims[-2:]))
    batch_rank = len(batch)
    while batch_rank and b.strides[batch_rank - 1] == 0:  # axes that share one b are just more rows
        batch_rank -= 1
    return a, b.permute([*range(batch_rank), b.rank - 2, b.rank - 1]), batch_rank


def _column_slices(b: View, target: View) -> list[tuple[View, View]]:
    """A very wide operand, such as the gradient of logits, is packed in slices, so that it is not held twice."""
    columns = b.dims[-1]
    if b.buffer.is_constant or not isinstance(columns, int) or columns < _WIDE:
        return [(b, target)]
    width = -(-columns // (_SLICES * _PANELS)) * _PANELS
    spans = [(start, min(width, columns - start)) for start in range(0, columns, width)]
    return [(b.slice(b.rank - 1, *span), target.slice(target.rank - 1, *span)) for span in spans]


def _summed(r: Lowering, a: View, b: View, batch_rank: int) -> View:
    """As a reduction, which reads both operands once, along whichever axis is contiguous."""
    sizes = (*a.dims, b.dims[-1])
    b = b.along([*range(batch_rank), *[None] * (a.rank - 1 - batch_rank), batch_rank, batch_rank + 1])
    terms = apply("multiply", *(load(r.broadcast(view, sizes)) for view in (a.along([*range(a.rank), None]), b)))
    return r.reduce("sum", Pending(terms, sizes), [a.rank - 1])


def _turned(r: Lowering, a: View, b: View, batch_rank: int) -> View:
    """As the transpose of b's transpose times a's, so that the smaller operand is the one packed."""
    a, b = (view.move_axis(-1, -2) for view in (b, a))
    target = r.allocate(a.dtype, (*a.dims[:-1], b.dims[-1]))
    multiply(r, a, pack_for_rows(r, b, batch_rank), target)
    return r.dense(target.move_axis(-1, -2))


def _without_packing(r: Lowering, a: View, b: View, batch_rank: int) -> View | None:
    """The product, if it has too few rows or columns to pay for packing an operand on every run."""
    rows, (depth, columns) = dims.product(a.dims[batch_rank:-1]), b.dims[-2:]
    r.require_same(a.dims[-1:], [depth])
    if columns == 1:
        return None if a.is_unit(-1) else _summed(r, a, b, batch_rank)
    if b.buffer.is_constant or not dims.at_least(_FEW_ROWS, rows) or narrow_tile_for(r, b, batch_rank):
        return None
    # A reduction walks down narrow strips of such a b, which is slow once they come from memory.
    is_too_large = b.is_unit(-1) and r.estimate(depth * columns) * b.dtype.itemsize > r.machine.level3_bytes // 2
    if rows == 1 and not is_too_large:
        return _summed(r, a, b, batch_rank)
    if b.is_unit(-1):
        target = r.allocate(a.dtype, (*a.dims[:-1], columns))
        multiply(r, a, unpacked(r, b, batch_rank), target)
        return target
    if b.is_unit(-2) and min(r.estimate(columns), r.estimate(depth) // 2) >= 2 * r.estimate(rows):
        matrices = reshape(r, a, (*a.dims[:batch_rank], rows, depth))
        return _turned(r, matrices, b, batch_rank)
    return None


@per_region
def _is_reused(r: Lowering, b: Value) -> bool:
    """Whether one packed copy may serve all the turns of a loop, unrolled or not."""
    return r.is_body or sum(user.op.name == "MatMul" for user in r.users[b]) > 2


@lowers("MatMul")
def _matmul(r: Lowering, node: Node) -> View:
    a, b, batch_rank = as_matrices(r, *map(r.view, node.operands))
    may_skip_packing = optimisations.UNPACKED_OPERANDS and not _is_reused(r, node.operands[1])
    if may_skip_packing and (result := _without_packing(r, a, b, batch_rank)):
        return reshape(r, result, node.output.dims)
    target = r.allocate(a.dtype, (*a.dims[:-1], b.dims[-1]))
    packed = pack_for_rows if a.strides[-1] == 1 else pack_as_stored
    for part, place in _column_slices(b, target) if node.is_gradient else [(b, target)]:
        multiply(r, a, packed(r, part, batch_rank), place)
    return reshape(r, target, node.output.dims)
