"""Matrices that are quantised in blocks along their rows, and stay packed: only a few rows are ever dequantised."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opruntime.kernels import blas, indexing, memory
from opruntime.kernels.casting import bit_width
from opruntime.kernels.precision import accumulator

_TILE = 1 << 18  # elements dequantised at a time


def packed_bytes(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def pack(values: np.ndarray, bits: int) -> np.ndarray:
    """Each row of uint8 values as a stream of bits, with the first value lowest."""
    packed = np.zeros((len(values), packed_bytes(values.shape[1], bits)), np.uint8)
    for place, shift in enumerate(range(0, 8, bits)):
        part = values[:, place :: 8 // bits]
        packed[:, : part.shape[1]] |= part << shift
    return packed


def pack_narrow(values: np.ndarray) -> np.ndarray:
    """Rows of a 2-bit or 4-bit integer type, packed. Signed values are moved up by half of their range."""
    bits = bit_width(values.dtype)
    moved = values.view(np.uint8) ^ (0 if values.dtype.name.startswith("u") else 1 << bits - 1)
    return pack(moved & (1 << bits) - 1, bits)


def unpack(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` values of each row."""
    if bits == 8:
        return packed[:, :count]
    values = np.empty((*packed.shape, 8 // bits), np.uint8)
    for place, shift in enumerate(range(0, 8, bits)):
        values[..., place] = packed >> shift & (1 << bits) - 1
    return values.reshape(len(packed), packed.shape[1] * 8 // bits)[:, :count]


@dataclass(frozen=True)
class Layout:
    """The attributes that say how a matrix is stored. Its operands may have any shape that holds its rows in turn."""

    shape: tuple[int, ...]
    bits: int
    block_size: int
    levels: tuple[float, ...] | None = None

    @property
    def blocks(self) -> int:
        return -(-self.shape[1] // self.block_size)

    def default_zero(self, dtype: np.dtype) -> int:
        return 0 if self.levels or dtype.kind == "i" else 1 << self.bits - 1


class Matrix:
    def __init__(self, layout: Layout, data: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None) -> None:
        self._layout, rows = layout, layout.shape[0]
        self._data, self._scales = data.reshape(rows, -1), scales.reshape(rows, -1)
        self._zeros = None if zeros is None else zeros.reshape(rows, -1)

    def rows(self, which: slice | np.ndarray, dtype: np.dtype) -> np.ndarray:
        layout, length = self._layout, self._layout.shape[1]
        values = unpack(self._data[which], layout.bits, length)
        result = values.astype(dtype) if layout.levels is None else np.array(layout.levels, dtype)[values]
        if self._zeros is None:
            result -= layout.default_zero(self._data.dtype)
        else:
            zeros = self._zeros[which]
            result -= self._spread(unpack(zeros, layout.bits, layout.blocks) if zeros.itemsize == 1 else zeros, dtype)
        result *= self._spread(self._scales[which], dtype)
        return result

    def _spread(self, per_block: np.ndarray, dtype: np.dtype) -> np.ndarray:
        repeats = 1 if self._layout.blocks == 1 else self._layout.block_size
        return per_block.astype(dtype, copy=False).repeat(repeats, axis=1)[:, : self._layout.shape[1]]

    def product(self, a: np.ndarray, transposed: bool) -> np.ndarray:
        """a @ matrix.T if `transposed`, else a @ matrix."""
        dtype, (count, length) = accumulator(a.dtype), self._layout.shape
        flat = a.reshape(math.prod(a.shape[:-1]), a.shape[-1]).astype(dtype, copy=False)
        y = memory.zeros((len(flat), count if transposed else length), dtype)
        for part in self._tiles(count):
            if transposed:
                y[:, part] = blas.matmul(flat, self.rows(part, dtype).T)
            else:
                y += blas.matmul(flat[:, part], self.rows(part, dtype))
        return y.reshape(*a.shape[:-1], y.shape[1]).astype(a.dtype, copy=False)

    def gather(self, indices: np.ndarray, fills_outside: bool) -> np.ndarray:
        (count, length), dtype = self._layout.shape, self._scales.dtype
        outside = ((indices < -count) | (indices >= count)) & fills_outside
        wanted = indexing.from_front(np.where(outside, 0, indices), count).ravel()
        y = memory.empty((wanted.size, length), dtype)
        for part in self._tiles(wanted.size):
            y[part] = self.rows(wanted[part], accumulator(dtype))
        y[outside.ravel()] = 0
        return y.reshape(*indices.shape, length)

    def _tiles(self, count: int) -> Iterator[slice]:
        step = max(1, _TILE // self._layout.shape[1])
        return (slice(start, start + step) for start in range(0, count, step))
