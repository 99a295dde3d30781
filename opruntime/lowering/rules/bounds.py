"""CheckBounds."""

from opruntime.codegen.kinds.bounds import CheckBounds, CheckBoundsArguments
from opruntime.codegen.schedules import Evenly
from opruntime.ir import Node
from opruntime.ir.types import INT64
from opruntime.lowering.context import Lowering
from opruntime.lowering.launch import Launch
from opruntime.lowering.registry import lowers
from opruntime.lowering.views import View


@lowers("CheckBounds", dtypes={INT64})
def _check_bounds(r: Lowering, node: Node) -> View:
    x, limit = (r.dense(r.view(value)) for value in node.operands)
    r.require_same([limit.size], [1])
    y = r.allocate(INT64, x.dims)
    y.buffer.may_be_constant = False  # only a run can report a fault
    arguments = CheckBoundsArguments(x=x, y=y, limit=limit)
    r.launch(Launch(CheckBounds().shared(), arguments, Evenly(units=x.size, cycles_each=2)), [y])
    return y
