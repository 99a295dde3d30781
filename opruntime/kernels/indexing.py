"""Gathers and scatters. Each works out flat row numbers, and then moves whole rows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir.types import is_integer
from opruntime.kernels import memory
from opruntime.kernels.pool import GRAIN, parallel_for
from opruntime.kernels.precision import accumulator

REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")
_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "mean": np.add}
_CELLS_IN_CACHE = 1 << 15
_WIDE_ROW = 32


def from_front(indices: np.ndarray, length: int) -> np.ndarray:
    """The indices as int64 counted from the front, if all lie on an axis of this length."""
    indices = indices.astype(np.int64, copy=False)
    if indices.size == 0:
        return indices
    low, high = indices.min(), indices.max()
    if low < -length or high >= length:
        raise Error(f"index {high if high >= length else low} is out of range for an axis of size {length}")
    return np.where(indices < 0, indices + length, indices) if low < 0 else indices


def gather(x: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    indices = from_front(indices, x.shape[axis])
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    key: tuple[Any, ...] = (*[slice(None)] * axis, indices if indices.ndim else int(indices), ...)
    if indices.ndim == 0:
        return x[key]
    shape = (*before, *indices.shape, *after)
    memory.check_size(shape, x.dtype)
    if not x.flags.c_contiguous or math.prod(shape) < GRAIN:  # `take` would first copy all of a strided x
        return x.take(indices, axis) if x.flags.c_contiguous else x[key]
    table, rows = x.reshape(math.prod(before), x.shape[axis], -1), indices.ravel()
    y = memory.empty((len(table), rows.size, table.shape[2]), x.dtype)
    # The indices are checked already, and only the checking mode of `take` buffers its output.
    if len(table) == 1:
        parallel_for(rows.size, lambda some: table.take(rows[some], 1, y[:, some], "clip"), y.size)
    else:
        parallel_for(len(table), lambda some: table[some].take(rows, 1, y[some], "clip"), y.size)
    return y.reshape(shape)


def gather_gradient(dy: np.ndarray, indices: np.ndarray, shape: Sequence[int], axis: int) -> np.ndarray:
    """Zeros of this shape, with each slice of dy added where Gather read it."""
    outer, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    dx = memory.empty(shape, accumulator(dy.dtype)).reshape(outer * length, inner)
    parallel_for(len(dx), lambda some: dx[some].view(np.uint8).fill(0), dx.size)
    rows = (np.arange(outer)[:, None] * length + from_front(indices, length).ravel()).ravel()
    _combine(np.add, dx, rows, dy.reshape(rows.size, inner))
    return dx.reshape(shape).astype(dy.dtype, copy=False)


def element_rows(shape: Sequence[int], indices: np.ndarray, axis: int) -> np.ndarray:
    """The flat position, in a tensor of this shape, that each index of GatherElements or ScatterElements names."""
    strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
    grids: Sequence[np.ndarray] = np.indices(indices.shape, sparse=True)
    offsets = sum(grid * stride for i, (grid, stride) in enumerate(zip(grids, strides)) if i != axis)
    return from_front(indices, shape[axis]) * strides[axis] + offsets


def gather_elements(x: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    """Large tensors go in blocks of lines along the last axis, so that their flat positions stay in cache."""
    cells = x.ravel()
    if indices.size < GRAIN:
        return cells.take(element_rows(x.shape, indices, axis))
    width, stride = indices.shape[-1], math.prod(x.shape[axis + 1 :])
    lines, y = indices.reshape(-1, width), memory.empty(indices.shape, x.dtype)
    starts = element_rows(x.shape, np.zeros((*indices.shape[:-1], 1), np.int64), axis).reshape(-1, 1)
    columns = None if axis == x.ndim - 1 else np.arange(width)

    def fetch(some: slice) -> None:
        places = from_front(lines[some], x.shape[axis])
        places = (places if columns is None else places * stride + columns) + starts[some]
        cells.take(places, out=y.reshape(lines.shape)[some], mode="clip")

    parallel_for(len(lines), fetch, y.size, max(1, 2 * _CELLS_IN_CACHE // width))
    return y


def tuple_rows(shape: Sequence[int], indices: np.ndarray, batch_dims: int = 0) -> np.ndarray:
    """The position, among the flattened axes that they index, of each tuple of GatherND or ScatterND."""
    batch = indices.shape[:batch_dims]
    rows = np.arange(math.prod(batch)).reshape(batch + (1,) * (indices.ndim - 1 - batch_dims))
    for component in range(indices.shape[-1]):
        length = shape[batch_dims + component]
        rows = rows * length + from_front(indices[..., component], length)
    return np.broadcast_to(rows, indices.shape[:-1])


def scatter(x: np.ndarray, indexed_axes: int, rows: np.ndarray, updates: np.ndarray, reduction: str) -> np.ndarray:
    """A copy of x with updates at these positions among its first axes. With no reduction, the last update wins."""
    y = memory.empty(x.shape, x.dtype if reduction == "none" else _working_dtype(x.dtype, reduction))
    y[...] = x
    table = y.reshape(math.prod(x.shape[:indexed_axes]), math.prod(x.shape[indexed_axes:]))
    rows, updates = rows.ravel(), updates.reshape(rows.size, table.shape[1])
    if reduction != "none":
        _combine(_UFUNCS[reduction], table, rows, updates)
    elif table.shape[1] == 1:
        table.ravel().put(rows, updates)
    else:
        table[rows] = updates
    if reduction == "mean":
        counts = (np.bincount(rows, minlength=len(table)) + 1)[:, None].astype(y.dtype)
        (np.floor_divide if is_integer(x.dtype) else np.divide)(table, counts, out=table)
    return y.astype(x.dtype, copy=False)


def _working_dtype(dtype: np.dtype, reduction: str) -> np.dtype:
    """A mean fits its dtype even where the sum does not."""
    if reduction != "mean":
        return accumulator(dtype)
    if is_integer(dtype):
        return np.dtype(np.int64 if dtype.itemsize < 8 else object)
    return np.dtype(np.float64)


def _combine(ufunc: np.ufunc, table: np.ndarray, rows: np.ndarray, updates: np.ndarray) -> None:
    """Fold each row of updates into its row of the table, in order. `ufunc.at` is fast only on single cells."""
    width = table.shape[1]
    if width >= _WIDE_ROW and updates.size >= GRAIN:
        left = _combine_in_rounds(ufunc, table, rows, updates)
        rows, updates = rows[left], updates[left]
    columns, step = np.arange(width), max(1, _CELLS_IN_CACHE // max(width, 1))
    for start in range(0, rows.size, step):
        some = slice(start, start + step)
        cells = rows[some] if width == 1 else (rows[some, None] * width + columns).ravel()
        ufunc.at(table.ravel(), cells, updates[some].astype(table.dtype, copy=False).ravel())


def _combine_in_rounds(ufunc: np.ufunc, table: np.ndarray, rows: np.ndarray, updates: np.ndarray) -> np.ndarray:
    """Fold in every row's first update, then its second, and so on: within a round no two meet, so whole rows move.

    Stops when rounds get small, and gives the positions of the updates that are left.
    """
    width = table.shape[1]
    waiting = np.argsort(rows * rows.size + np.arange(rows.size))  # by row, then in the order given

    def fold(positions: np.ndarray, some: slice) -> None:
        targets = rows[positions[some]]
        block = table.take(targets, 0)
        table[targets] = ufunc(block, updates[positions[some]].astype(table.dtype, copy=False), out=block)

    while True:
        is_first = np.diff(rows[waiting], prepend=-1) != 0
        due = waiting[is_first]
        if due.size * width < max(_CELLS_IN_CACHE // 8, 4 * waiting.size):
            return waiting
        parallel_for(due.size, functools.partial(fold, due), due.size * width, -(-GRAIN // 2 // width))
        waiting = waiting[~is_first]
