"""Reading a float32 weight in 16 bits where that changes no number: half the memory, and half the wait for it."""

import numpy as np

from opruntime.ir.types import BFLOAT16, FLOAT16, FLOAT32, HALVES
from opruntime.kernels import mapped_files
from opruntime.lowering import optimisations
from opruntime.lowering.context import Lowering, per_region
from opruntime.lowering.drafts import FusedDraft
from opruntime.lowering.expressions import Pending, load
from opruntime.lowering.views import Buffer, View

_SMALLEST_NARROWED = 1 << 13  # elements
_FIRST_LOOK, _PART = 1 << 8, 1 << 17  # elements; most weights are ruled out by their first few


def as_stored(r: Lowering, view: View) -> View:
    """The same cells in 16 bits if they hold just the same numbers so, and else the view."""
    if not view.buffer.is_constant or view.dtype != FLOAT32:
        return view
    half = _before_widening(r, view.buffer) if view.buffer.data is None else _narrowed(r, view.buffer)
    return view if half is None else half.restride(view.dims, view.strides, view.offset)


def before_widening(r: Lowering, view: View) -> View:
    """The cells of the 16-bit weight that this one is a cast of, or else the view."""
    half = _before_widening(r, view.buffer) if view.buffer.is_constant and view.buffer.data is None else None
    return view if half is None else half.restride(view.dims, view.strides, view.offset)


def _before_widening(r: Lowering, buffer: Buffer) -> View | None:
    """The 16-bit weight that the setup would cast into this buffer, which is then never made."""
    drafts = (draft for draft in reversed(r.drafts.setup) if isinstance(draft, FusedDraft))
    for target, expression in (
        store for draft in drafts for store in draft.stores.items() if store[0].buffer is buffer
    ):
        source = expression.arguments[0].payload if expression.op == "cast" else None
        return (
            source if isinstance(source, View) and source.dtype in HALVES and source.strides == target.strides else None
        )
    return None


@per_region
def _narrowed(r: Lowering, buffer: Buffer) -> View | None:
    """Most float32 files of language models were made from 16-bit checkpoints, and so were the scales of 4-bit ones."""
    array = buffer.data
    if not optimisations.NARROWING or array is None or array.size < _SMALLEST_NARROWED:
        return None
    in_memory_order = array.transpose(np.argsort(array.strides)[::-1])
    if not in_memory_order.flags.c_contiguous or (dtype := _exact_half(in_memory_order.reshape(-1))) is None:
        return None
    whole = View.dense(buffer, [array.size])
    return r.compute(Pending(load(whole).cast(dtype), whole.dims))


def _exact_half(flat: np.ndarray) -> np.dtype | None:
    def fits(part: np.ndarray, dtype: np.dtype) -> bool:
        if dtype == BFLOAT16:
            return not np.bitwise_or.reduce(part.view(np.uint32)) & 0xFFFF
        with np.errstate(all="ignore"):
            return bool((part.astype(FLOAT16) == part).all())

    for dtype in (BFLOAT16, FLOAT16):
        if fits(flat[:_FIRST_LOOK], dtype):
            all_fit = all(fits(flat[start : start + _PART], dtype) for start in range(0, flat.size, _PART))
            mapped_files.evict(flat)
            if all_fit:
                return dtype
    return None
