"""The window operators as plain loops over cells, written from docs/semantics.md. Images here are NCHW."""

import itertools
import math

import numpy as np


def pad_source(index, length, begin, end, mode):
    """The input cell that an output cell reads, or None for the fill."""
    cell = index - begin
    if mode == "constant":
        return cell if 0 <= cell < length else None
    if mode == "edge":
        return min(max(cell, 0), length - 1)
    if mode == "reflect":
        return -cell if cell < 0 else 2 * length - 2 - cell if cell >= length else cell
    kept = range(max(-begin, 0), length - max(-end, 0))
    return kept[(index - max(begin, 0)) % len(kept)]


def _pad_pairs(shape, pads, mode):
    axes = list(zip(shape, pads, pads[len(shape) :]))
    for index in np.ndindex(*map(sum, axes)):
        source = tuple(pad_source(i, *axis, mode) for i, axis in zip(index, axes))
        if None not in source:
            yield index, source


def pad(x, pads, mode, fill):
    y = np.full([sum(axis) for axis in zip(x.shape, pads, pads[x.ndim :])], fill, x.dtype)
    for index, source in _pad_pairs(x.shape, pads, mode):
        y[index] = x[source]
    return y


def _wide(x):
    return x.astype(np.float64) if "float" in x.dtype.name else x


def _add_back(dy, shape, pairs):
    wide = _wide(dy)
    dx = np.zeros(shape, wide.dtype)
    for index, source in pairs:
        dx[*source, ...] += wide[index]  # as an array, since integer scalars warn when they wrap
    return dx.astype(dy.dtype)


def pad_gradient(dy, shape, pads, mode):
    return _add_back(dy, shape, _pad_pairs(shape, pads, mode))


def _unfold_pairs(shape, dim, size, step):
    """The output's shape, and the input cell of each output cell."""
    if not shape:
        return (size,), [((0,), ())] * size
    dim %= len(shape)
    unfolded = (*shape[:dim], (shape[dim] - size) // step + 1, *shape[dim + 1 :], size)
    return unfolded, [(i, (*i[:dim], i[dim] * step + i[-1], *i[dim + 1 : -1])) for i in np.ndindex(*unfolded)]


def unfold(x, dim, size, step):
    shape, pairs = _unfold_pairs(x.shape, dim, size, step)
    y = np.zeros(shape, x.dtype)
    for index, source in pairs:
        y[index] = x[source]
    return y


def unfold_backward(dy, shape, dim, size, step):
    return _add_back(dy, shape, _unfold_pairs(shape, dim, size, step)[1])


def axis_windows(n, k, s, d, begin, end, auto_pad, ceil_mode):
    """For each output on one axis: the (tap, cell) pairs inside the input, and how many taps lie within the pads."""
    span = (k - 1) * d + 1
    if auto_pad == "VALID":
        begin = end = ceil_mode = 0
    if auto_pad.startswith("SAME"):
        count = math.ceil(n / s)
        total = max(0, (count - 1) * s + span - n)
        begin = total // 2 if auto_pad == "SAME_UPPER" else math.ceil(total / 2)
        end = total - begin
    else:
        count = (math.ceil if ceil_mode else math.floor)((n + begin + end - span) / s) + 1
        count -= bool(ceil_mode) and (count - 1) * s >= n + begin
    cells = [[output * s - begin + tap * d for tap in range(k)] for output in range(count)]
    return [
        ([(tap, cell) for tap, cell in enumerate(row) if 0 <= cell < n], sum(cell < n + end for cell in row))
        for row in cells
    ]


def windows(shape, kernel_shape, strides=None, dilations=None, pads=None, auto_pad="NOTSET", ceil_mode=0, **_):
    """The output's spatial shape, and for each output its place, its real (taps, cell) pairs and its padded size."""
    rank = len(kernel_shape)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    per_axis = zip(shape[2:], kernel_shape, strides, dilations, pads, pads[rank:])
    axes = [axis_windows(*axis, auto_pad, ceil_mode) for axis in per_axis]
    found = []
    for place in np.ndindex(*map(len, axes)):
        real, padded = zip(*(axis[output] for axis, output in zip(axes, place)))
        found.append((place, [tuple(zip(*pairs)) for pairs in itertools.product(*real)], math.prod(padded)))
    return tuple(map(len, axes)), found


def _share(total, real, padded, count_include_pad=0, divisor_override=None, **_):
    divisor = divisor_override or (padded if count_include_pad else max(len(real), 1))
    if total.dtype != np.int64:
        return total / divisor
    return np.sign(total) * np.sign(divisor) * (np.abs(total) // abs(divisor))


def average_pool(x, **attributes):
    lengths, found = windows(x.shape, **attributes)
    wide = _wide(x)
    y = np.zeros(x.shape[:2] + lengths, wide.dtype)
    for place, real, padded in found:
        total = sum((wide[:, :, *cell] for _, cell in real), y[:, :, *place])
        y[:, :, *place] = _share(total, real, padded, **attributes)
    return y.astype(x.dtype)


def average_pool_gradient(dy, shape, **attributes):
    wide = _wide(dy)
    dx = np.zeros(shape, wide.dtype)
    for place, real, padded in windows(shape, **attributes)[1]:
        for _, cell in real:
            dx[:, :, *cell] += _share(wide[:, :, *place], real, padded, **attributes)
    return dx.astype(dy.dtype)


def max_pool(x, dy=None, ties="first", **attributes):
    """The maxima, their flat indices, and the gradient for `dy`."""
    lengths, found = windows(x.shape, **attributes)
    y, dx = np.full(x.shape[:2] + lengths, -np.inf), np.zeros(x.shape)
    indices = np.full(y.shape, -1)
    for plane, (place, real, _) in itertools.product(np.ndindex(*x.shape[:2]), found):
        if cells := [plane + cell for _, cell in real]:
            y[plane + place] = np.max([x[cell] for cell in cells])
            winners = [cell for cell in cells if x[cell] == y[plane + place] or np.isnan(x[cell])]
            indices[plane + place] = np.ravel_multi_index(winners[0], x.shape)
            for cell in winners[: 1 if ties == "first" else None]:
                dx[cell] += 0 if dy is None else dy[plane + place]
    return y, indices, dx


def conv(x, w, group=1, **attributes):
    lengths, found = windows(x.shape, w.shape[2:], **attributes)
    y = np.zeros((len(x), len(w), *lengths))
    for place, real, _ in found:
        for taps, cell in real:
            for images, filters, out in zip(*(np.split(a, group, axis) for a, axis in ((x, 1), (w, 0), (y, 1)))):
                out[:, :, *place] += images[:, :, *cell] @ filters[:, :, *taps].T
    return y
