"""Reading a 16-bit weight in place of its float32 copy, which is then never made."""

from opruntime.ir.types import FLOAT32, HALVES
from opruntime.lowering.context import Lowering
from opruntime.lowering.drafts import FusedDraft
from opruntime.lowering.views import View


def as_stored(r: Lowering, view: View) -> View:
    """The same cells of the weight that the setup would widen into this view, if there is one, and else the view."""
    buffer = view.buffer
    if not buffer.is_constant or buffer.data is not None or view.dtype != FLOAT32:
        return view
    drafts = (draft for draft in reversed(r.drafts.setup) if isinstance(draft, FusedDraft))
    stores = (store for draft in drafts for store in draft.stores.items() if store[0].buffer is buffer)
    target, expression = next(stores, (None, None))
    if target is None or expression is None or expression.op != "cast" or expression.arguments[0].op != "load":
        return view
    source = expression.arguments[0].payload
    if source.dtype not in HALVES or source.strides != target.strides:
        return view
    return source.restride(view.dims, view.strides, view.offset - target.offset)
