"""Launching the kernels that are built on `codegen.kinds.rows.RowKernel`."""

import dataclasses
from collections.abc import Callable
from typing import Any

from opruntime.codegen.fusion import Fusion
from opruntime.codegen.kinds.rows import RowArguments, RowKernel, RowSchedule
from opruntime.codegen.schedules import Schedule, parts_of
from opruntime.ir import dims
from opruntime.ir.dims import Dim
from opruntime.lowering.context import Lowering
from opruntime.lowering.drafts import FusedDraft
from opruntime.lowering.expressions import Expression, write_fusion
from opruntime.lowering.launch import Launch
from opruntime.lowering.views import View


def produce_rows(
    r: Lowering,
    make_kernel: Callable[[Fusion, int], RowKernel],
    arguments: RowArguments[Any, Any],
    target: View,
    read_cycles: Dim,
    extend: Callable[[RowSchedule], Schedule] | None = None,
) -> None:
    """Fill the target with a kernel's results, a vector of which takes `read_cycles` to fetch.

    The arguments' fusion and shape are filled in here. `extend` makes the schedule of a kernel that has its own.
    """

    def build(draft: FusedDraft) -> Launch:
        fusion, bound = write_fusion(draft.stores, range(target.rank))
        kernel = make_kernel(fusion, target.rank)
        rows = RowSchedule(
            kernel=kernel, rows=dims.product(target.dims[:-1]), length=target.dims[-1], read_cycles=read_cycles
        )
        return Launch(
            kernel, dataclasses.replace(arguments, fusion=bound, shape=target.dims), extend(rows) if extend else rows
        )

    r.produce(build, list(parts_of(arguments, View)), target, Expression("source", target.dtype))


def long_axes(view: View) -> list[int]:
    """The axes that are longer than 1, outermost in memory first. A single cell keeps its last axis."""
    return [axis for axis in view.order if view.dims[axis] != 1] or [view.rank - 1]
