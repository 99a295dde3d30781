"""CumSum, CumProd and LinearRecurrence."""

from typing import Any

from opruntime.codegen.kinds.scan import RunningTotals, ScanArguments, ScanSchedule
from opruntime.ir import Node, dims, shapes
from opruntime.lowering.context import Lowering
from opruntime.lowering.launch import Launch
from opruntime.lowering.registry import NUMBERS, lowers, unless
from opruntime.lowering.views import View

_OPERATIONS: dict[str, Any] = {"CumSum": "add", "CumProd": "multiply", "LinearRecurrence": "recur"}
_unless_axis_is_known = unless(lambda node: node.operands[-1].const is not None, "its axis is only known in a run")


@lowers("CumSum", "CumProd", dtypes=NUMBERS, data_inputs=1, refuses=_unless_axis_is_known)
@lowers("LinearRecurrence", data_inputs=2, refuses=_unless_axis_is_known)
def _scan(r: Lowering, node: Node) -> View:
    *factors, x = map(r.view, node.operands[:-1])
    given: Any = node.operands[-1].const
    axis, order = shapes.axis_index(given.item(), x.rank), x.order
    sizes, position = [x.dims[each] for each in order], order.index(axis)
    outer, length, width = dims.product(sizes[:position]), sizes[position], dims.product(sizes[position + 1 :])

    def lines(view: View) -> View:
        r.require_same(view.dims, x.dims)
        view = r.dense(view, order).restride((outer, length, width), (length * width, width, 1))
        return view.flip(1) if node.attrs["reverse"] else view

    y = r.allocate(x.dtype, x.dims, order)
    is_wide = r.estimate(width) >= r.machine.lanes(x.dtype)
    kernel = RunningTotals(x.dtype, _OPERATIONS[node.op.name], bool(node.attrs.get("exclusive")), is_wide).shared()
    arguments = ScanArguments(
        x=lines(x), factors=lines(factors[0]) if factors else None, y=lines(y), length=length, width=width
    )
    r.launch(Launch(kernel, arguments, ScanSchedule(kernel=kernel, outer=outer, length=length, width=width)), [y])
    return y
