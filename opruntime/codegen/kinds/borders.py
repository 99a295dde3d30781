"""Adding a convolution's sums up again, from its operands as they lie, where a quicker form has met an infinity or NaN.

An adjoint runs as a convolution over zero padding, but those zeros are no cells of its input, and their product with
an infinity must not be part of any sum. Such a weight spoils its channel in every pixel, so a kernel looks at one pixel
of each few that it has made, and only then calls `redo_border` for them all.

Winograd's form mixes the cells of a patch, so `redo_patch` replaces one whose sums are not all finite.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Task
from opruntime.codegen.language import BOOL, F32, Expr, Pointer
from opruntime.kernels.geometry import Window

_RUN = 32  # input channels whose weights are gathered at a time


class BorderArguments(Arguments[S, P]):
    x: P
    """(batch, spatial..., channels), without padding."""
    w: P
    """(groups, taps..., inputs, outputs), not packed."""
    windows: Sequence[Window]
    inputs: S
    outputs: S
    """The channels in a group."""


class DirectArguments(Arguments[S, P]):
    x: P
    """(batch, height, width, inputs), without padding."""
    w: P
    """(taps down, taps across, inputs, outputs), not packed."""
    windows: Sequence[Window]
    inputs: S
    multiplies_padding: S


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


def redo_patch(
    k: Task,
    args: DirectArguments,
    w_dtype: np.dtype,
    each_pixel: Callable[[Callable[[Sequence[Expr], Pointer], None]], None],
    first: Expr,
    count: Expr,
    lanes: int,
) -> None:
    """The direct sums of `count` output channels. `each_pixel` visits each (image, y, x) with the place of its sums."""
    windows, x_strides, w_strides = args.windows[:2], args.x.strides[:4], args.w.strides[:4]
    weights, zero = k.array(_RUN * lanes, F32), k.constant(0, F32, lanes)
    each_pixel(lambda _, sums: sums.store(zero))
    any_number = k.variable(k.constant(True, BOOL))  # stopping when all are NaN keeps a run that is full of them quick
    with k.nest([w.size for w in windows]) as taps, k.loop(0, args.inputs, _RUN) as start, k.when(any_number.value):
        length, any_number.value = k.at_most(args.inputs - start, _RUN), False
        with k.loop(0, lanes) as lane, k.loop(0, length) as i:
            place = k.dot([*taps, start + i, first + k.at_most(lane, count - 1)], w_strides)
            weights[i * lanes + lane] = args.w.of(w_dtype)[place]

        def add(pixel: Sequence[Expr], sums: Pointer) -> None:
            cells = [at * w.stride + tap * w.dilation - w.begin for at, tap, w in zip(pixel[1:], taps, windows)]
            inside = cells[0].within(windows[0].length) & cells[1].within(windows[1].length)
            x = args.x.of(F32) + k.select(inside, k.dot([pixel[0], *cells, start], x_strides), 0)
            part = k.variable(zero)
            with k.when(inside | args.multiplies_padding.differs(0)), k.loop(0, length) as i:
                factor = k.select(inside, x[i * x_strides[3]], 0.0)
                part.value = k.fma(factor, (weights + i * lanes).load(lanes), part.value)
            sums.store(total := sums.load(lanes) + part.value)
            any_number.value |= total.equals(total).any()

        each_pixel(add)
