"""Launching the stencil kernel, for depthwise convolution and pooling over channels-last images."""

from collections.abc import Sequence
from typing import Any

from opruntime.codegen.kinds.borders import BorderArguments
from opruntime.codegen.kinds.stencil import WIDEST_UNROLLED, Stencil, StencilArguments, StencilSchedule
from opruntime.codegen.schedules import parts_of
from opruntime.ir import dims
from opruntime.ir.dims import Dim
from opruntime.kernels.geometry import Window
from opruntime.lowering.context import Lowering
from opruntime.lowering.drafts import FusedDraft
from opruntime.lowering.expressions import Expression, write_fusion
from opruntime.lowering.launch import Launch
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
    expression: Expression | None = None,
    border: BorderArguments[Dim, View] | None = None,
) -> None:
    """Combine each window of x. It and the target are (batch, spatial..., channels); weights, (taps..., channels)."""
    x, channels, last = r.contiguous_last(x), x.dims[-1], windows[-1]
    r.require_same(x.dims, [target.dims[0], *(window.length for window in windows), target.dims[-1]])
    neutral = r.filled(float("-inf") if combine == "largest" else 0, x.dtype, channels)
    if weights is not None:
        r.require_same(weights.dims, [*(window.size for window in windows), channels])
        weights = r.dense(weights)
    unrolled = (last.size, last.stride, last.dilation) if dims.at_least(WIDEST_UNROLLED, last.size) else None
    window_rows = dims.product(window.size for window in windows[:-1])

    def build(draft: FusedDraft) -> Launch:
        fusion, bound = write_fusion(draft.stores, range(target.rank))
        kernel = Stencil(
            combine, x.dtype, fusion, len(windows), unrolled if isinstance(last.size, int) else None, border is not None
        ).shared()
        arguments = StencilArguments(
            fusion=bound,
            x=x,
            windows=windows,
            counts=target.dims[1:-1],
            channels=channels,
            neutral=neutral,
            weights=weights,
            border=border,
        )
        schedule = StencilSchedule(
            kernel=kernel,
            rows=dims.product(target.dims[:-2]),
            count=target.dims[-2],
            channels=channels,
            window_rows=window_rows,
            stride=last.stride,
            span=last.span,
        )
        flops = target.size * window_rows * last.size * (1 if weights is None else 2)
        return Launch(kernel, arguments, schedule, flops)

    inputs = [view for view in (x, neutral, weights) if view is not None]
    inputs += parts_of(border, View)
    r.produce(build, inputs, target, expression or Expression("source", x.dtype))
