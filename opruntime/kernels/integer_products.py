"""Products of 8-bit tensors. They run in BLAS floats, which are exact while no partial sum passes 2**24."""

from collections.abc import Sequence

import numpy as np

from opruntime.kernels import blas, casting, convolution, elementwise
from opruntime.kernels.geometry import Window
from opruntime.kernels.quantisation import code_range

_EXACT_IN_FLOAT32 = 2**24


def _centred(x: np.ndarray, zero: np.ndarray | None) -> tuple[np.ndarray, int]:
    """x - zero in float32, and a bound on its magnitude."""
    low, high = map(int, code_range(x.dtype))
    if zero is None or not zero.any():
        return casting.convert(x, np.float32), max(-low, high)

    def subtract(part: np.ndarray, zero: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        return np.subtract(part, zero, out=out, dtype=np.float32)

    return elementwise.threaded(subtract, np.float32)(x, zero), max(int(zero.max()) - low, high - int(zero.min()))


def matmul(a: np.ndarray, b: np.ndarray, a_zero: np.ndarray | None, b_zero: np.ndarray | None) -> np.ndarray:
    """(a - a_zero) @ (b - b_zero) in int32, summed over stretches of the depth that are short enough to be exact."""
    (left, left_bound), (right, right_bound) = _centred(a, a_zero), _centred(b, b_zero)
    stretch = _EXACT_IN_FLOAT32 // (left_bound * right_bound)

    def product_from(start: int) -> np.ndarray:
        part = slice(start, start + stretch)
        product = blas.matmul(left[..., part], right[part] if right.ndim == 1 else right[..., part, :])
        return casting.convert(product, np.int32)

    total = product_from(0)
    for start in range(stretch, left.shape[-1], stretch):
        total += product_from(start)
    return total


def convolve(
    x: np.ndarray,
    w: np.ndarray,
    x_zero: np.ndarray | None,
    w_zero: np.ndarray | None,
    windows: Sequence[Window],
    group: int,
) -> np.ndarray:
    """The convolution of x - x_zero with w - w_zero in int32. Only filters that could overflow float32 need float64."""
    (images, bound), (filters, _) = _centred(x, x_zero), _centred(w, w_zero)
    heaviest_filter = np.abs(filters).sum(axis=tuple(range(1, w.ndim))).max(initial=0)
    if float(heaviest_filter) * bound <= _EXACT_IN_FLOAT32:
        return casting.convert(convolution.convolve(images, filters, windows, group), np.int32)
    exact = convolution.convolve(images.astype(np.float64), filters.astype(np.float64), windows, group)
    return exact.astype(np.int64).astype(np.int32)
