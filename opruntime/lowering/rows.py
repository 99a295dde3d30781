"""Launching the kernels that are built on `codegen.kinds.rows.RowKernel`."""

from collections.abc import Callable
from typing import Any

from opruntime.codegen.formula import Formula
from opruntime.codegen.kinds.rows import RowKernel
from opruntime.ir import dims
from opruntime.lowering.state import Lowering
from opruntime.lowering.steps import FormulaStep, Launch
from opruntime.lowering.terms import Term, write_formula
from opruntime.lowering.views import View


def produce_rows(
    r: Lowering,
    make_kernel: Callable[[Formula, int], RowKernel],
    arguments: dict[str, Any],
    target: View,
    *sizes: Any,
    schedule: Callable[..., dict[str, Any]] | None = None,
) -> None:
    """Fill the target with a kernel's results. `sizes` follow the number of rows and their length in its schedule.

    A `schedule` that replaces the kernel's own takes the kernel as its last argument.
    """

    def build(step: FormulaStep) -> Launch:
        formula, bound = write_formula(step.stores, range(target.rank))
        kernel = make_kernel(formula, target.rank)
        given = (dims.product(target.dims[:-1]), target.dims[-1], *sizes, *([kernel] if schedule else []))
        return Launch(kernel, {**arguments, **bound, "shape": target.dims}, schedule or kernel.schedule, given)

    r.produce(
        build, [view for view in arguments.values() if isinstance(view, View)], target, Term("source", target.dtype)
    )


def long_axes(view: View) -> list[int]:
    """The axes that are longer than 1, outermost in memory first. A single cell keeps its last axis."""
    return [axis for axis in view.order if view.dims[axis] != 1] or [view.rank - 1]
