"""Matrices that are quantised in blocks along their rows, and stay packed: only a few rows are ever dequantised."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opruntime.ir.packed import PackedArray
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
    """Rows of an integer type of at most 8 bits, packed in bytes that are signed if it is."""
    if (bits := bit_width(values.dtype)) == 8:
        return values
    packed = pack(values.view(np.uint8) & (1 << bits) - 1, bits)
    return packed if values.dtype.name.startswith("u") else packed.view(np.int8)


def packed_rows(values: np.ndarray | PackedArray, count: int, length: int) -> np.ndarray:
    """As `pack_narrow`. A packed array gives its own bytes, unless its rows begin in the middle of them."""
    if not isinstance(values, PackedArray) or length * values.bits % 8:
        return pack_narrow(np.asarray(values).reshape(count, length))
    return values.data.reshape(count, -1).view(np.uint8 if values.dtype.name.startswith("u") else np.int8)


def unpack(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` values of each row, signed if the bytes are."""
    if bits == 8:
        return packed[:, :count]
    values = np.empty((*packed.shape, 8 // bits), packed.dtype)
    for place, shift in enumerate(range(0, 8, bits)):
        values[..., place] = packed << 8 - bits - shift >> 8 - bits
    return values.reshape(len(packed), packed.shape[1] * 8 // bits)[:, :count]


@dataclass(frozen=True)
class Layout:
    """The attributes that say how a matrix is stored. Its operands may have any shape that holds its rows in turn."""

    shape: tuple[int, ...]
    bits: int
    block_size: int
    levels: tuple[float, ...] | None = None
    by_columns: int = 0

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Of the quantised values."""
        return self.shape[::-1] if self.by_columns else self.shape

    @property
    def blocks(self) -> int:
        return -(-self.shape[1] // self.block_size)

    def default_zero(self, dtype: np.dtype) -> int:
        return 0 if self.levels or dtype.kind == "i" else 1 << self.bits - 1


class Matrix:
    def __init__(self, layout: Layout, data: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None) -> None:
        self._layout, rows = layout, layout.shape[0]
        self._data, self._scales = data.reshape(layout.stored_shape[0], -1), scales.reshape(rows, -1)
        self._zeros = None if zeros is None else zeros.reshape(rows, -1)

    def rows(self, which: np.ndarray, dtype: np.dtype) -> np.ndarray:
        layout, per_byte = self._layout, 8 // self._layout.bits
        if layout.by_columns:
            shifts = (8 - layout.bits * (which % per_byte + 1)).astype(self._data.dtype)
            values = (self._data[:, which // per_byte] << shifts >> 8 - layout.bits).T
        else:
            values = unpack(self._data[which], layout.bits, layout.shape[1])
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
            rows = self.rows(np.arange(*part.indices(count)), dtype)
            if transposed:
                y[:, part] = blas.matmul(flat, rows.T)
            else:
                y += blas.matmul(flat[:, part], rows)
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
