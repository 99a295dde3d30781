"""Launching the stencil kernel, for pooling and for convolution in small groups, over channels-last images."""

from collections.abc import Sequence
from typing import Any

from opruntime.codegen.kinds.borders import BorderArguments
from opruntime.codegen.kinds.stencil import WIDEST_UNROLLED, Stencil, StencilArguments, StencilSchedule
from opruntime.codegen.schedules import parts_of
from opruntime.ir import dims
from opruntime.ir.dims import Dim
from opruntime.kernels.geometry import Window
from opruntime.lowering import optimisations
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


def fits_stencil(r: Lowering, w: View) -> bool:
    """Whether a convolution's groups are so small that they would leave most of the matrix tile empty."""
    groups, *_, inputs, outputs = w.dims
    if groups == 1:
        return False
    if inputs == outputs == 1:
        return True
    counts = [1 << power for power in range(r.machine.lanes(w.dtype).bit_length())]
    return optimisations.SMALL_GROUPS and inputs in counts and outputs in counts and dims.at_least(2 * outputs, inputs)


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
    """Combine each window of x, which like the target is (batch, spatial..., channels).

    The weights are (groups, taps..., inputs in a group, outputs in a group), of sizes that `fits_stencil`.
    """
    x, channels, last = r.contiguous_last(x), target.dims[-1], windows[-1]
    group: Any = (1, 1) if weights is None else weights.dims[-2:]
    groups = channels if weights is None else weights.dims[0]
    r.require_same(x.dims, [target.dims[0], *(window.length for window in windows), groups * group[0]])
    neutral = r.filled(float("-inf") if combine == "largest" else 0, x.dtype, x.dims[-1])
    if weights is not None:
        r.require_same([*weights.dims[1:-2], groups * group[1]], [*(window.size for window in windows), channels])
        weights = r.dense(weights.permute([weights.rank - 2, *range(1, weights.rank - 2), 0, weights.rank - 1]))
    unrolled = (last.size, last.stride, last.dilation) if dims.at_least(WIDEST_UNROLLED, last.size) else None
    lanes = r.machine.lanes(x.dtype)
    if isinstance(channels, int) and channels % (2 * lanes) == 0 and not r.machine.has_avx512:
        lanes *= 2  # two short vectors share the reading of each pixel's address
    window_rows = dims.product(window.size for window in windows[:-1])

    def build(draft: FusedDraft) -> Launch:
        fusion, bound = write_fusion(draft.stores, range(target.rank))
        kernel = Stencil(
            combine,
            x.dtype,
            lanes,
            fusion,
            len(windows),
            unrolled if isinstance(last.size, int) else None,
            border is not None,
            group,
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
        flops = target.size * window_rows * last.size * (1 if weights is None else 2 * group[0])
        return Launch(kernel, arguments, schedule, flops)

    inputs = [view for view in (x, neutral, weights) if view is not None]
    inputs += parts_of(border, View)
    r.produce(build, inputs, target, expression or Expression("source", x.dtype))
