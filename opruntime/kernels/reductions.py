"""Reductions over any axes, shared among threads along an axis that is kept."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.ir.types import BOOL, FLOAT32, FLOAT64, is_float
from opruntime.kernels import elementwise, memory
from opruntime.kernels.pool import GRAIN, parallel_for
from opruntime.kernels.precision import accumulator

Axes = tuple[int, ...]

_LONGEST_FLOAT32_RUN = 1 << 13  # terms that float32 can add one by one before the rounding shows
_SHORTEST_ROW = 256  # splitting the last axis finer than this starves NumPy's inner loop
_FEW = 8


def reduced_shape(shape: Sequence[Any], axes: Axes, keepdims: int = 1) -> tuple[Any, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keepdims or axis not in axes)


def along(
    function: Callable[[np.ndarray], Any], x: np.ndarray, axes: Axes, shape: Sequence[int], dtype: Any
) -> np.ndarray:
    """`function(x)`, which has this shape and dtype, computed on blocks of x that are whole along `axes`.

    The blocks depend only on the shape, so rounding does not vary with the number of threads.
    """
    kept = [axis for axis in range(x.ndim) if axis not in axes] if x.size >= GRAIN else []
    if not kept:
        return np.asarray(function(x), dtype)
    axis = next((axis for axis in kept if x.shape[axis] >= 4), max(kept, key=x.shape.__getitem__))
    out = memory.empty(shape, dtype)

    def compute(part: slice) -> None:
        block = (slice(None),) * axis + (part,)
        out[block] = function(x[block])

    shortest = -(-_SHORTEST_ROW // math.prod(x.shape[axis + 1 :]))
    parallel_for(x.shape[axis], compute, x.size, max(shortest, GRAIN * x.shape[axis] // x.size))
    return out


def _has_short_rows(x: np.ndarray, axes: Axes) -> bool:
    """Whether NumPy's inner loop would cover only a few elements, since it cannot join the last two axes."""
    if x.ndim < 2 or not x.flags.c_contiguous or (x.ndim - 1 in axes) == (x.ndim - 2 in axes):
        return False
    return 1 < x.shape[-1] <= _FEW < x.shape[-2]


def _reduce(ufunc: np.ufunc, x: np.ndarray, axes: Axes, dtype: np.dtype, **options: Any) -> np.ndarray:
    def reduce(block: np.ndarray) -> np.ndarray:
        if block.size >= elementwise.LARGE and _has_short_rows(block, axes):
            block = np.moveaxis(np.moveaxis(block, -1, 0).copy(), 0, -1)  # the last axis becomes outermost in memory
        return ufunc.reduce(block, axes, dtype, keepdims=True, **options)

    return along(reduce, x, axes, reduced_shape(x.shape, axes), dtype)


def _wide_sum(x: np.ndarray, axes: Axes) -> np.ndarray:
    dtype = accumulator(x.dtype)
    if dtype == FLOAT32 and x.size > _LONGEST_FLOAT32_RUN:
        # NumPy sums pairwise only along the axis that is contiguous, and one by one along the rest.
        run = math.prod(x.shape[axis] for axis in axes if x.strides[axis] != x.itemsize)
        dtype = FLOAT64 if run > _LONGEST_FLOAT32_RUN else dtype
    return _reduce(np.add, x, axes, dtype)


def total(x: np.ndarray, axes: Axes) -> np.ndarray:
    return _wide_sum(x, axes).astype(x.dtype, copy=False)


def mean(x: np.ndarray, axes: Axes) -> np.ndarray:
    count = math.prod(x.shape[axis] for axis in axes)
    if is_float(x.dtype):
        return np.asarray(_wide_sum(x, axes) / count, x.dtype)
    wide = np.dtype(f"{x.dtype.kind}8")
    return np.asarray(elementwise.divide_toward_zero(_reduce(np.add, x, axes, wide), np.array(count, wide)), x.dtype)


def product(x: np.ndarray, axes: Axes) -> np.ndarray:
    return _reduce(np.multiply, x, axes, accumulator(x.dtype)).astype(x.dtype, copy=False)


def maximum(x: np.ndarray, axes: Axes) -> np.ndarray:
    return _reduce(np.maximum, x, axes, x.dtype, initial=_range(x.dtype)[0])


def minimum(x: np.ndarray, axes: Axes) -> np.ndarray:
    return _reduce(np.minimum, x, axes, x.dtype, initial=_range(x.dtype)[1])


def first_extreme(x: np.ndarray, axis: int, largest: bool) -> np.ndarray:
    """The position of the first maximum or minimum along the axis, which is kept. NaN beats every number."""
    length = x.shape[axis]
    longest = _FEW if abs(x.strides[axis]) == x.itemsize else np.iinfo(np.uint8).max
    if length > longest or x.size < _SHORTEST_ROW * length or x.dtype.kind not in "fiu":
        return (np.argmax if largest else np.argmin)(x, axis, keepdims=True)
    # NumPy searches one lane at a time, which is slow for many short ones, so compare whole slices instead.
    slices = np.ascontiguousarray(np.moveaxis(x, axis, 0)).reshape(length, -1)
    wins = (slices == (slices.max(0) if largest else slices.min(0))) | (slices != slices)
    from_end = (wins * np.arange(length, 0, -1, dtype=np.uint8)[:, None]).max(0)
    return (length - from_end).astype(np.int64).reshape(reduced_shape(x.shape, (axis % x.ndim,)))


def _range(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype == BOOL:
        return False, True
    return (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
