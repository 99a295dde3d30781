"""Unfolding one axis into windows, and its adjoint."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.ir import shapes
from opruntime.kernels import geometry, memory, sliding
from opruntime.kernels.precision import widened

_SHORT_WINDOW = 8  # up to this size, copying tap by tap beats NumPy's loop over a short last axis


def check_unfolded(dy_shape: Sequence[Any], input_shape: Sequence[Any], dim: int, size: int, step: int) -> None:
    expected = geometry.unfolded_shape(input_shape, dim, size, step)
    shapes.same_shape(dy_shape, expected, "the shapes of dY and Unfold's output")


def unfold(x: np.ndarray, *, dim: int, size: int, step: int) -> np.ndarray:
    axis, window = geometry.unfold_window(x.shape, dim, size, step)
    y = memory.empty(geometry.unfolded_shape(x.shape, dim, size, step), x.dtype)
    if y.size == 0:
        return y
    cells = sliding.around(np.atleast_1d(x), [axis])
    source = np.lib.stride_tricks.sliding_window_view(cells, size, axis=1)[:, ::step]
    target = y.reshape(source.shape)
    parts: Sequence[Any] = range(size) if size <= _SHORT_WINDOW else [slice(None)]

    def copy_block(images: slice, rows: slice) -> None:
        for part in parts:
            target[images, rows, :, part] = source[images, rows, :, part]

    sliding.for_blocks(len(target), window.count, y.size, copy_block)
    return y


@widened
def unfold_backward(dy: np.ndarray, input_shape: np.ndarray, *, dim: int, size: int, step: int) -> np.ndarray:
    shape = input_shape.tolist()
    check_unfolded(dy.shape, shape, dim, size, step)
    if dy.size == 0:
        return memory.zeros(shape, dy.dtype)
    axis, window = geometry.unfold_window(shape, dim, size, step)
    dx = memory.empty(shape, dy.dtype)
    target = sliding.around(np.atleast_1d(dx), [axis])
    source = dy.reshape(len(target), window.count, target.shape[2], size)

    def spread_block(images: slice, rows: slice) -> None:
        outputs, part = sliding.for_inputs(window, rows)
        sliding.spread_along(source[images, outputs], 1, part, target[images, rows])

    sliding.for_blocks(len(target), window.length, max(dx.size, dy.size), spread_block)
    return dx
