"""Launches that are nothing but a fusion, or a transposing copy."""

import numpy as np

from opruntime.codegen.kinds.loops import Loops, LoopsArguments, LoopsSchedule
from opruntime.codegen.kinds.transpose import STRIP, CopyArguments, Tight, Transpose
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import Evenly
from opruntime.ir import dims
from opruntime.ir.dims import Dim
from opruntime.lowering.drafts import FusedDraft
from opruntime.lowering.expressions import write_fusion
from opruntime.lowering.launch import Launch, Rows, aligned_buffers
from opruntime.lowering.views import View, merge_axes

_MOST_INTERLEAVED = 4  # the shuffles grow with the square of this


def loops_launch(machine: Machine, draft: FusedDraft) -> Launch:
    axes = [axis for axis, size in enumerate(draft.space) if size != 1]
    operands = draft.operands
    kept_sizes, kept = merge_axes(draft.space, operands, [axis for axis in axes if axis not in draft.reduced])
    reduced_sizes, reduced = merge_axes(draft.space, operands, [axis for axis in axes if axis in draft.reduced])
    across_lanes = not reduced or axes[-1] in draft.reduced
    sizes, owner = (reduced_sizes, reduced) if reduced and across_lanes else (kept_sizes, kept)
    length, vector_axis = (sizes.pop(), owner.pop()) if owner else (1, None)
    fusion, bound = write_fusion(draft.stores, [*kept, *reduced, vector_axis])
    lanes = min(map(machine.lanes, {instruction.dtype for instruction in fusion.instructions}))
    if isinstance(length, int) and length < lanes and length in ((2, 4) if draft.reduced else (2, 3, 4)):
        lanes = length  # a short row is a whole short vector, since masked stores are slow
    elif not across_lanes and isinstance(length, int):
        # Several vectors side by side make independent sums, and read longer pieces of each row.
        lanes *= 4 if length >= 16 * lanes else 2 if length >= 4 * lanes else 1
    kernel = Loops(fusion, lanes, len(kept), len(reduced), across_lanes).shared()
    rows = dims.product(kept_sizes)
    schedule = LoopsSchedule(kernel=kernel, rows=rows, reduced=dims.product(reduced_sizes), length=length)
    launch = Launch(kernel, LoopsArguments(fusion=bound, shape=[*kept_sizes, *reduced_sizes, length]), schedule)
    if across_lanes and kept and (not draft.reduced or max(kept) < min(draft.reduced)):
        launch.rows = Rows(1, rows, aligned_buffers(operands))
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

    walked = [axes[position] for position in order]
    arguments = CopyArguments(source=source.along(walked), target=target.along(walked), shape=shape)
    strips = dims.product(outer) * dims.ceil_divide(written, most(written))
    pieces = dims.ceil_divide(read, STRIP)
    tight: Tight = "neither"
    if read in range(_MOST_INTERLEAVED + 1) and target.strides[axes[order[-2]]] == read == most(read):
        tight = "target"
    elif written in range(_MOST_INTERLEAVED + 1) and source.strides[axes[-1]] == written == most(written):
        tight = "source"
    elif source.dtype.itemsize < 4 and not machine.has_avx512:  # ragged blocks need masks on single bytes
        return None
    bits = source.dtype if source.dtype.itemsize >= 4 else np.dtype(f"u{source.dtype.itemsize}")
    kernel = Transpose(bits, len(outer), (most(read), most(written)), tight)
    return Launch(kernel, arguments, Evenly(units=strips * pieces, cycles_each=read * 4 // pieces + 20))
