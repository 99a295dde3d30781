"""Allreduce, which sums tensors over the ranks of an MPI job."""

from collections.abc import Sequence

from opruntime.ir import Builder, Node, Parameter, Schema, Value, register
from opruntime.ir.registry import as_tuple
from opruntime.ir.schema import FLOATS, INTEGERS
from opruntime.kernels import ranks
from opruntime.ops.batching import Operand
from opruntime.ops.common import zeros_like


def _gradient(b: Builder, node: Node, dys: Sequence[Value | None], wanted: Sequence[bool]) -> list[Value | None]:
    """A sum over ranks is its own adjoint, so this is the gradient of the sum of all ranks' objectives."""
    seeds = [dy or zeros_like(b, y) for dy, y, want in zip(dys, node.outputs, wanted) if want]
    sums = iter(as_tuple(b.Allreduce(*seeds)))
    return [next(sums) if want else None for want in wanted]


register(
    "Allreduce",
    Schema(
        "Sums each input over the ranks of the MPI job, and gives every rank the sums.",
        inputs=(Parameter("inputs", FLOATS | INTEGERS, arity="variadic"),),
        outputs=(Parameter("sums", arity="variadic"),),
        min_inputs=1,
    ),
    infer=lambda *inputs: [value.type for value in inputs],
    kernel=lambda *arrays: tuple(ranks.world().sum(arrays)),
    gradient=_gradient,
    random=True,  # not folded, and not merged with a twin
    runs_once=True,
    batch=lambda batch: tuple(map(Operand, batch.apply({}), batch.mapped)),  # an assumption may fail on one rank only
)
