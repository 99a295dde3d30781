"""MatMul. Transposed and sliced operands are read where they lie."""

from opruntime.ir import Node, shapes
from opruntime.lowering.context import Lowering
from opruntime.lowering.launchers.products import multiply, pack_as_stored, pack_for_rows
from opruntime.lowering.registry import lowers
from opruntime.lowering.rules.movement import reshape
from opruntime.lowering.views import View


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


@lowers("MatMul")
def _matmul(r: Lowering, node: Node) -> View:
    a, b, batch_rank = as_matrices(r, *map(r.view, node.operands))
    target = r.allocate(a.dtype, (*a.dims[:-1], b.dims[-1]))
    multiply(r, a, (pack_for_rows if a.strides[-1] == 1 else pack_as_stored)(r, b, batch_rank), target)
    return reshape(r, target, node.output.dims)
