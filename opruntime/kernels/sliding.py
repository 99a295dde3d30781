"""A window's passes along one axis, and the cache-sized blocks that pooling and unfolding run them in.

These kernels see a tensor as [outer, *spatial, inner]. NCHW has its channels in `outer` and NHWC in `inner`, so the
same passes compute both orders where they lie.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opruntime.kernels.geometry import Window
from opruntime.kernels.pool import parallel_for

_BLOCK = 1 << 17  # elements; a block and its temporaries stay in a core's cache from one pass to the next


def around(x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """x as [outer, *spatial, inner], where `axes` are the spatial ones."""
    first, stop = axes[0], axes[-1] + 1
    return x.reshape(math.prod(x.shape[:first]), *x.shape[first:stop], math.prod(x.shape[stop:]))


def for_blocks(outer: int, rows: int, elements: int, body: Callable[[slice, slice], object]) -> None:
    """Call `body(images, rows)` on blocks that cover the first two axes. The split depends on the sizes alone."""
    if outer == 0 or rows == 0:
        return
    per_image = max(elements // outer, 1)
    if per_image <= _BLOCK:
        parallel_for(outer, lambda images: body(images, slice(0, rows)), elements, _BLOCK // per_image)
        return
    bands = cut(rows, _BLOCK * rows // per_image)

    def run_band(job: slice) -> None:
        image, band = divmod(job.start, len(bands))
        body(slice(image, image + 1), bands[band])

    parallel_for(outer * len(bands), run_band, elements, 1)


def cut(length: int, longest: int) -> list[slice]:
    """Slices of about equal length that cover range(length)."""
    count = -(-length // max(longest, 1))
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def for_outputs(window: Window, outputs: slice) -> Window:
    """The window that computes only these outputs, from the whole input."""
    begin = window.begin - outputs.start * window.stride
    return dataclasses.replace(window, begin=begin, count=outputs.stop - outputs.start)


def for_inputs(window: Window, cells: slice) -> tuple[slice, Window]:
    """The outputs that read any of these input cells, and the window between the two."""
    first = min(max(-((window.span - 1 - window.begin - cells.start) // window.stride), 0), window.count)
    outputs = slice(first, min(max((cells.stop - 1 + window.begin) // window.stride + 1, first), window.count))
    part = for_outputs(window, outputs)
    return outputs, dataclasses.replace(part, begin=part.begin + cells.start, length=cells.stop - cells.start)


def taps(window: Window) -> Iterator[tuple[int, slice, slice]]:
    """For each tap that meets the input: its number, the outputs for which it does, and the cells that they read."""
    return _lines(window.size, window.dilation, window.count, window.stride, window)


def positions(window: Window) -> Iterator[tuple[int, slice, slice]]:
    """For each output that meets the input: its number, the taps with which it does, and the cells that they read."""
    return _lines(window.count, window.stride, window.size, window.dilation, window)


def _lines(lines: int, spacing: int, points: int, step: int, window: Window) -> Iterator[tuple[int, slice, slice]]:
    """Point p of line l is the cell l * spacing + p * step - begin. Clip each line to the input."""
    first = max((window.begin - (points - 1) * step) // spacing, 0)
    for line in range(first, min(lines, (window.length + window.begin) // spacing + 1)):
        origin = line * spacing - window.begin
        low, high = max(-(origin // step), 0), min((window.length - 1 - origin) // step + 1, points)
        if low < high:
            yield line, slice(low, high), slice(origin + low * step, origin + (high - 1) * step + 1, step)


def reduce_along(x: np.ndarray, axis: int, window: Window, combine: np.ufunc, identity: Any, out: np.ndarray) -> None:
    """Combine the real cells of each window into `out`. A window with none gets `identity`."""
    source, target = x.swapaxes(0, axis), out.swapaxes(0, axis)
    if window.size > 4 * window.count:  # few wide windows: one call for each of them, rather than for each tap
        target[...] = identity
        for output, _, cells in positions(window):
            combine.reduce(source[cells], axis=0, out=target[output])
        return
    pending = sorted(taps(window), key=lambda tap: tap[1].start - tap[1].stop)
    covered = slice(0, 0)
    if pending:  # the widest taps write the output, so that it needs no pass to clear it
        _, covered, cells = pending.pop(0)
        if pending and pending[0][1] == covered:
            combine(source[cells], source[pending.pop(0)[2]], out=target[covered])
        else:
            target[covered] = source[cells]
    target[: covered.start] = target[covered.stop :] = identity
    for _, outputs, cells in pending:
        combine(target[outputs], source[cells], out=target[outputs])


def spread_along(shares: np.ndarray, axis: int, window: Window, out: np.ndarray) -> None:
    """The adjoint of reading windows: `out` gets the sum of the shares that fall on each cell.

    `shares` has the outputs on `axis`, and the taps on one more axis at the end.
    """
    source, target = shares.swapaxes(0, axis), out.swapaxes(0, axis)
    if window.size > 4 * window.count:
        target[...] = 0
        for output, chosen, cells in positions(window):
            target[cells] += np.moveaxis(source[output, ..., chosen], -1, 0)
        return
    # Taps less than a stride apart fall on different cells, so the first of them are copied and not added.
    copied = min(window.size, -(-window.stride // window.dilation))
    tiles = copied == window.stride and (window.dilation == 1 or window.stride == 1)
    if tiles:
        target[: max(-window.begin, 0)] = target[max(window.count * window.stride - window.begin, 0) :] = 0
    else:
        target[...] = 0
    for tap, outputs, cells in taps(window):
        if tap < copied:
            target[cells] = source[outputs, ..., tap]
        else:
            np.add(target[cells], source[outputs, ..., tap], out=target[cells])
