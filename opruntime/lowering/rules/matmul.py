"""MatMul. Transposed and sliced operands are read where they lie."""

from opruntime.ir import Node, shapes
from opruntime.lowering.context import Lowering
from opruntime.lowering.launchers.products import multiply, pack_as_stored, pack_for_rows
from opruntime.lowering.registry import lowers
from opruntime.lowering.rules.movement import reshape
from opruntime.lowering.views import View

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


@lowers("MatMul")
def _matmul(r: Lowering, node: Node) -> View:
    a, b, batch_rank = as_matrices(r, *map(r.view, node.operands))
    target = r.allocate(a.dtype, (*a.dims[:-1], b.dims[-1]))
    packed = pack_for_rows if a.strides[-1] == 1 else pack_as_stored
    for part, place in _column_slices(b, target) if node.is_gradient else [(b, target)]:
        multiply(r, a, packed(r, part, batch_rank), place)
    return reshape(r, target, node.output.dims)
