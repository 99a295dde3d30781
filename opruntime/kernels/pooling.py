"""Average and max pooling and their gradients, as one pass along each spatial axis."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import shapes
from opruntime.kernels import geometry, memory, sliding
from opruntime.kernels.geometry import Window
from opruntime.kernels.pool import parallel_for
from opruntime.kernels.precision import accumulator, widened


def check_pooled(dy_shape: Sequence[Any], input_shape: Sequence[Any], **attributes: Any) -> None:
    """A pool's gradient must have the whole shape of the pool's output."""
    shapes.same_shape(dy_shape, geometry.pooled_shape(input_shape, **attributes), "the shapes of dY and the output")


def check_divisor(divisor_override: int | None) -> None:
    if divisor_override == 0:
        raise Error("divisor_override must not be 0")


def counted_taps(window: Window, include_pad: int, outputs: np.ndarray | None = None) -> np.ndarray:
    """For each of these outputs, or of all, how many of its taps count toward the divisor."""
    low, high = (-window.begin, window.length + window.end) if include_pad else (0, window.length)
    starts = (np.arange(window.count) if outputs is None else outputs) * window.stride - window.begin
    first = np.maximum(-((starts - low) // window.dilation), 0)
    return np.maximum(np.minimum((high - 1 - starts) // window.dilation + 1, window.size) - first, 0)


def _divisors(windows: Sequence[Window], dtype: np.dtype, include_pad: int, override: int | None) -> np.ndarray:
    """The divisors as [*spatial, 1]. An empty window's is 1, since its sum is 0."""
    check_divisor(override)
    shape = (*(window.count for window in windows), 1)
    if override is None:
        counts = [np.maximum(counted_taps(window, include_pad), 1) for window in windows]
        if any(count.min() != count.max() for count in counts):
            return functools.reduce(np.multiply.outer, counts).astype(dtype).reshape(shape)
        override = math.prod(int(count[0]) for count in counts)
    return np.broadcast_to(np.array(override, dtype), shape)


def _divide(x: np.ndarray, divisors: np.ndarray, out: np.ndarray) -> None:
    if x.dtype.kind == "i":  # toward zero, and never through floats
        np.floor_divide(x - np.fmod(x, divisors), divisors, out=out)
    else:
        np.divide(x, divisors, out=out)


def _reduce(x: np.ndarray, windows: Sequence[Window], combine: np.ufunc, identity: Any, out: np.ndarray) -> None:
    """One block's passes. The first axis goes first: its rows are contiguous, and it leaves less for the others."""
    for axis, window in enumerate(windows, start=1):
        shape = geometry.with_lengths(x.shape, [axis], [window.count])
        result = out if axis == len(windows) else memory.empty(shape, out.dtype)
        sliding.reduce_along(x, axis, window, combine, identity, result)
        x = result


def _pool(
    x: np.ndarray, combine: np.ufunc, identity: Any, attributes: dict[str, Any], divisor_rule: Any = None
) -> np.ndarray:
    axes, windows = geometry.pooling_windows(x.shape, **attributes)
    y = memory.empty(geometry.pooled_shape(x.shape, **attributes), x.dtype)
    if y.size == 0:
        return y
    source, target = sliding.around(x, axes), sliding.around(y, axes)
    divisors = divisor_rule and _divisors(windows, x.dtype, *divisor_rule)

    def pool_block(images: slice, rows: slice) -> None:
        block = target[images, rows]
        _reduce(source[images], (sliding.for_outputs(windows[0], rows), *windows[1:]), combine, identity, block)
        if divisors is not None:
            _divide(block, divisors[rows], block)

    sliding.for_blocks(len(target), windows[0].count, max(x.size, y.size), pool_block)
    return y


@widened
def average_pool(
    x: np.ndarray, *, count_include_pad: int, divisor_override: int | None, **attributes: Any
) -> np.ndarray:
    return _pool(x, np.add, 0, attributes, (count_include_pad, divisor_override))


@widened
def average_pool_gradient(
    dy: np.ndarray, input_shape: np.ndarray, *, count_include_pad: int, divisor_override: int | None, **attributes: Any
) -> np.ndarray:
    shape = input_shape.tolist()
    check_pooled(dy.shape, shape, **attributes)
    axes, windows = geometry.pooling_windows(shape, **attributes)
    dx = memory.empty(shape, dy.dtype)
    if dx.size == 0:
        return dx
    source, target = sliding.around(dy, axes), sliding.around(dx, axes)
    divisors = _divisors(windows, dy.dtype, count_include_pad, divisor_override)

    def spread_block(images: slice, rows: slice) -> None:
        outputs, row_window = sliding.for_inputs(windows[0], rows)
        shares = memory.empty(source[images, outputs].shape, dy.dtype)
        _divide(source[images, outputs], divisors[outputs], shares)
        for axis, window in reversed(list(enumerate((row_window, *windows[1:]), start=1))):
            spread_shape = geometry.with_lengths(shares.shape, [axis], [window.length])
            result = target[images, rows] if axis == 1 else memory.empty(spread_shape, dy.dtype)
            sliding.spread_along(np.broadcast_to(shares[..., None], (*shares.shape, window.size)), axis, window, result)
            shares = result

    sliding.for_blocks(len(target), windows[0].length, max(dx.size, dy.size), spread_block)
    return dx


def lowest(dtype: np.dtype) -> Any:
    """The maximum of no cells."""
    return np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf


def max_pool(x: np.ndarray, *, storage_order: int, output_count: int | None, **attributes: Any) -> Any:
    wide = x.astype(accumulator(x.dtype), copy=False)
    y = _pool(wide, np.maximum, lowest(x.dtype), attributes)
    maxima = y.astype(x.dtype, copy=False)
    return (maxima, _indices(wide, y, storage_order, attributes)) if output_count == 2 else maxima


def _winners(x: np.ndarray, y: np.ndarray, windows: Sequence[Window], ties: str) -> Iterator[tuple[Any, Any, Any]]:
    """Some outputs, cells that they read, and which of those win: one tap at a time, or one wide window at a time."""
    if math.prod(window.size for window in windows) > 4 * math.prod(window.count for window in windows):
        return _winners_by_window(x, y, windows, ties)
    return _winners_by_tap(x, y, windows, ties)


def _winners_by_window(x: np.ndarray, y: np.ndarray, windows: Sequence[Window], ties: str) -> Iterator[Any]:
    for place in itertools.product(*map(sliding.positions, windows)):
        outputs = (slice(None), *(slice(along[0], along[0] + 1) for along in place))
        cells = (slice(None), *(along[2] for along in place))
        wins = (x[cells] == y[outputs]) | np.isnan(x[cells])
        if ties == "first":
            in_a_row = wins.reshape(len(x), math.prod(wins.shape[1:-1]), x.shape[-1])
            wins = (np.arange(in_a_row.shape[1])[:, None] == in_a_row.argmax(axis=1, keepdims=True)).reshape(wins.shape)
        yield outputs, cells, wins


def _winners_by_tap(x: np.ndarray, y: np.ndarray, windows: Sequence[Window], ties: str) -> Iterator[Any]:
    undecided = np.ones(y.shape, bool)
    has_nan = bool(np.isnan(y).any())
    for tap in itertools.product(*map(sliding.taps, windows)):
        outputs, cells = (slice(None), *(along[1] for along in tap)), (slice(None), *(along[2] for along in tap))
        wins = x[cells] == y[outputs]
        if has_nan:
            wins |= np.isnan(x[cells])
        if ties == "first":
            wins &= undecided[outputs]
            undecided[outputs] ^= wins
        yield outputs, cells, wins


def _indices(x: np.ndarray, y: np.ndarray, storage_order: int, attributes: dict[str, Any]) -> np.ndarray:
    """Each first maximum's place in the flattened NCHW input, whatever the order, and -1 for an empty window."""
    axes, windows = geometry.pooling_windows(x.shape, **attributes)
    indices = memory.empty(y.shape, np.int64)
    source, maxima, target = (sliding.around(array, axes) for array in (x, y, indices))
    outer, *lengths, inner = source.shape
    area = math.prod(lengths)
    within_plane = np.arange(area).reshape((1, *lengths, 1), order="F" if storage_order else "C")
    planes = np.arange(outer * inner).reshape(outer, *[1] * len(axes), inner) * area

    def index_block(images: slice) -> None:
        block = target[images]
        block[...] = -1
        for outputs, cells, wins in _winners(source[images], maxima[images], windows, "first"):
            found = np.where(wins, within_plane[cells], block[outputs])
            is_window = found.shape != block[outputs].shape
            block[outputs] = found.max(tuple(range(1, found.ndim - 1)), keepdims=True) if is_window else found
        np.add(block, planes[images], out=block, where=block >= 0)

    parallel_for(outer, index_block, x.size)
    return indices


@widened
def max_pool_gradient(x: np.ndarray, dy: np.ndarray, *, ties: str, **attributes: Any) -> np.ndarray:
    check_pooled(dy.shape, x.shape, **attributes)
    axes, windows = geometry.pooling_windows(x.shape, **attributes)
    dx = memory.empty(x.shape, dy.dtype)
    source, shares, target = (sliding.around(array, axes) for array in (x, dy, dx))

    def route_block(images: slice, _: slice) -> None:
        block, incoming = target[images], shares[images]
        maxima = memory.empty(incoming.shape, x.dtype)
        _reduce(source[images], windows, np.maximum, -np.inf, maxima)
        finite = np.isfinite(incoming).all()  # a product is much faster than a choice, but 0 * inf is NaN
        block[...] = 0
        for outputs, cells, wins in _winners(source[images], maxima, windows, ties):
            block[cells] += incoming[outputs] * wins if finite else np.where(wins, incoming[outputs], 0)

    sliding.for_blocks(len(target), 1, x.size, route_block)
    return dx


def max_unpool(x: np.ndarray, indices: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    y = memory.zeros(shape, x.dtype)
    if indices.size and not 0 <= indices.min() <= indices.max() < y.size:
        raise Error(f"indices must lie in [0, {y.size}), but range from {indices.min()} to {indices.max()}")
    y.ravel()[indices.ravel()] = x.ravel()
    return y
