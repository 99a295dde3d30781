"""Launches for the steps that are nothing but a formula, or a transposing copy."""

import numpy as np

from opruntime.codegen.kernel import share_evenly
from opruntime.codegen.kinds.loops import Loops
from opruntime.codegen.kinds.transpose import Tight, Transpose
from opruntime.codegen.machine import Machine
from opruntime.ir import dims
from opruntime.ir.dims import Dim
from opruntime.lowering.steps import FormulaStep, Launch, Rows, aligned_buffers
from opruntime.lowering.terms import write_formula
from opruntime.lowering.views import View, merge_axes

_MOST_INTERLEAVED = 4  # the shuffles grow with the square of this


def loops_launch(machine: Machine, step: FormulaStep) -> Launch:
    axes = [axis for axis, size in enumerate(step.space) if size != 1]
    operands = step.operands
    kept_sizes, kept = merge_axes(step.space, operands, [axis for axis in axes if axis not in step.reduced])
    reduced_sizes, reduced = merge_axes(step.space, operands, [axis for axis in axes if axis in step.reduced])
    across_lanes = not reduced or axes[-1] in step.reduced
    sizes, owner = (reduced_sizes, reduced) if reduced and across_lanes else (kept_sizes, kept)
    length, vector_axis = (sizes.pop(), owner.pop()) if owner else (1, None)
    formula, arguments = write_formula(step.stores, [*kept, *reduced, vector_axis])
    lanes = min(machine.lanes(instruction.dtype) for instruction in formula.instructions)
    if not across_lanes and isinstance(length, int):
        # Several vectors side by side make independent sums, and read longer pieces of each row.
        lanes *= 4 if length >= 16 * lanes else 2 if length >= 4 * lanes else 1
    kernel = Loops(formula, lanes, len(kept), len(reduced), across_lanes).shared()
    counts = (dims.product(kept_sizes), dims.product(reduced_sizes), length)
    launch = Launch(kernel, {**arguments, "shape": [*kept_sizes, *reduced_sizes, length]}, kernel.schedule, counts)
    if across_lanes and kept and (not step.reduced or max(kept) < min(step.reduced)):
        launch.rows = Rows(1, counts[0], aligned_buffers(operands), kernel.cut_rows)
    return launch


def transpose_launch(machine: Machine, source: View, target: View) -> Launch | None:
    """A copy by blocks, where the two views are contiguous along different axes."""
    sizes, axes = merge_axes(target.dims, [source, target], target.moving_axes)
    read_along = [position for position, axis in enumerate(axes[:-1]) if source.strides[axis] == 1]
    if not read_along or target.strides[axes[-1]] != 1 or source.strides[axes[-1]] == 0:
        return None
    order = [*(p for p in range(len(axes) - 1) if p != read_along[0]), read_along[0], len(axes) - 1]
    *outer, written, read = shape = [sizes[position] for position in order]
    lanes = machine.lanes(source.dtype)

    def most(size: Dim) -> int:
        return min(size, lanes) if isinstance(size, int) else lanes

    arguments = {"source": source, "target": target, "shape": shape}
    for name, view in (("source", source), ("target", target)):
        arguments[f"{name}_strides"] = [view.strides[axes[position]] for position in order]
    strips = dims.product(outer) * dims.ceil_divide(written, most(written))
    tight: Tight = "neither"
    if read in range(_MOST_INTERLEAVED + 1) and target.strides[axes[order[-2]]] == read == most(read):
        tight = "target"
    elif written in range(_MOST_INTERLEAVED + 1) and source.strides[axes[-1]] == written == most(written):
        tight = "source"
    elif source.dtype.itemsize < 4 and not machine.has_avx512:  # ragged blocks need masks on single bytes
        return None
    bits = source.dtype if source.dtype.itemsize >= 4 else np.dtype(f"u{source.dtype.itemsize}")
    kernel = Transpose(bits, len(outer), (most(read), most(written)), tight)
    return Launch(kernel, arguments, share_evenly, (strips, read * 4 + 20))
