"""Launching the stencil kernel, for depthwise convolution and pooling over channels-last images."""

from collections.abc import Sequence
from typing import Any

from opruntime.codegen.kinds.stencil import WIDEST_UNROLLED, Stencil
from opruntime.ir import dims
from opruntime.kernels.geometry import Window
from opruntime.lowering.state import Lowering
from opruntime.lowering.steps import FormulaStep, Launch
from opruntime.lowering.terms import Term, write_formula
from opruntime.lowering.views import View


def channels_last(view: View, order: str, spatial_rank: int) -> View:
    """An image's axes as (batch, spatial..., channels), wherever they lie in memory."""
    if view.rank == spatial_rank + 1:
        view = view.split(0, 1, view.dims[0])
    return view if order == "NHWC" else view.move_axis(1, -1)


def in_order(view: View, order: str, rank: int) -> View:
    """The inverse of `channels_last`."""
    view = view if order == "NHWC" else view.move_axis(-1, 1)
    return view.permute(range(view.rank - rank, view.rank))


def slide(
    r: Lowering,
    combine: Any,
    x: View,
    windows: Sequence[Window],
    target: View,
    weights: View | None = None,
    term: Term | None = None,
) -> None:
    """Combine each window of x. It and the target are (batch, spatial..., channels); weights, (taps..., channels)."""
    x, channels, last = r.contiguous_last(x), x.dims[-1], windows[-1]
    r.require_same(x.dims, [target.dims[0], *(window.length for window in windows), target.dims[-1]])
    arguments: dict[str, Any] = {
        "x": x,
        "x_strides": x.strides,
        "channels": channels,
        "neutral": r.filled(float("-inf") if combine == "largest" else 0, x.dtype, channels),
        "counts": target.dims[1:-1],
        "window": [window.size for window in windows],
        **{f"{name}s": [getattr(w, name) for w in windows] for name in ("stride", "dilation", "begin", "length")},
    }
    if weights is not None:
        r.require_same(weights.dims, [*arguments["window"], channels])
        arguments["weights"] = r.dense(weights)
    unrolled = (last.size, last.stride, last.dilation) if dims.at_least(WIDEST_UNROLLED, last.size) else None
    window_rows = dims.product(window.size for window in windows[:-1])

    def build(step: FormulaStep) -> Launch:
        formula, bound = write_formula(step.stores, range(target.rank))
        kernel = Stencil(
            combine, x.dtype, formula, len(windows), unrolled if isinstance(last.size, int) else None
        ).shared()
        sizes = (dims.product(target.dims[:-2]), target.dims[-2], channels, window_rows, last.stride, last.span)
        flops = target.size * window_rows * last.size * (1 if weights is None else 2)
        return Launch(kernel, {**arguments, **bound}, kernel.schedule, sizes, flops)

    inputs = [view for view in arguments.values() if isinstance(view, View)]
    r.produce(build, inputs, target, term or Term("source", x.dtype))
