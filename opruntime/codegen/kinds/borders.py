"""The border of a convolution's adjoint, where a weight is not finite.

The adjoint runs as a convolution over zero padding, but those zeros are no cells of its input, and their product with
an infinity must not be part of any sum. Such a weight spoils its channel in every pixel, so a kernel looks at one pixel
of each few that it has made, and only then calls `redo_border` for them all.
"""

import functools
import operator
from collections.abc import Sequence

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Task
from opruntime.codegen.language import Expr, Pointer
from opruntime.kernels.geometry import Window


class BorderArguments(Arguments[S, P]):
    x: P
    """(batch, spatial..., channels), without padding."""
    w: P
    """(groups, taps..., inputs, outputs), not packed."""
    windows: Sequence[Window]
    inputs: S
    outputs: S
    """The channels in a group."""


def is_not_finite(sums: Expr) -> Expr:
    return (sums - sums).differs(0.0).any()


def redo_border(
    k: Task, args: BorderArguments, pixel: Sequence[Expr], first_channel: Expr, channels: Expr, sums: Pointer
) -> None:
    """Add up again each NaN among the sums of a pixel (image, spatial...), leaving out the taps in the padding."""
    image, *position = pixel
    rank, windows = len(position), args.windows[: len(position)]
    x_strides, w_strides = args.x.strides[: rank + 2], args.w.strides[: rank + 3]
    with k.loop(0, channels) as channel, k.when(sums[channel].differs(sums[channel])):
        group, output = k.unravel(first_channel + channel, [0, args.outputs])
        total = k.variable(k.constant(0, sums.dtype))
        with k.nest([window.size for window in windows]) as taps:
            cells = [at * w.stride + tap * w.dilation - w.begin for at, tap, w in zip(position, taps, windows)]
            inside = functools.reduce(operator.and_, (cell.within(w.length) for cell, w in zip(cells, windows)))
            i = k.variable(k.index(0))
            # Stopping at a NaN keeps a run that is full of them quick.
            with k.repeat(lambda: inside & (i.value < args.inputs) & total.value.equals(total.value)):
                x = args.x.of(sums.dtype)[k.dot([image, *cells, group * args.inputs + i.value], x_strides)]
                weight = args.w.of(sums.dtype)[k.dot([group, *taps, i.value, output], w_strides)]
                total.value = k.fma(x, weight, total.value)
                i.value += 1
        sums[channel] = total.value
