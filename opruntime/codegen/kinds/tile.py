"""The matrix tile: a few rows by a few vectors of sums, held in registers. Every product and convolution runs on it."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from opruntime.codegen.kernel import Routine
from opruntime.codegen.language import I64, U8, Expr, Function, Variable
from opruntime.codegen.machine import Machine
from opruntime.codegen.structs import Struct

MOST_ROWS = 8  # each row needs a general register for its address
_MOST_VECTORS = 4
_CHAINS = 8  # independent sums that keep two multiply-add units busy at a latency of four

Sums: TypeAlias = dict[tuple[int, ...], Variable]
"""By row and vector."""


class Tile(Struct, Routine):
    """sums[r, :] += a[tap][r][k * a_step] * b[tap, k, :], over all taps and k.

    `a` is a table of row addresses, so the rows of one tile may lie anywhere: that is what makes it a convolution.
    `b` is packed, `width` columns wide. Sums are always added in the order of (tap, k), however the work is cut.
    """

    dtype: np.dtype
    rows: int
    vectors: int
    lanes: int
    parameter_count = 12

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def b_dtype(self) -> np.dtype:
        return self.dtype

    @property
    def b_step(self) -> int:
        """The elements of `b` from one k to the next."""
        return self.width

    @property
    def products_per_element(self) -> int:
        return 1

    def emit(self, k: Function) -> None:
        for rows in range(self.rows, 0, -1):
            with k.when(k.parameters[0].equals(rows)):
                self._emit_rows(k, rows)

    def _emit_rows(self, k: Function, rows: int) -> None:
        _, sums_at, initial_at, *operands = k.parameters
        sums = self.zeros(k, rows, self.vectors)
        offsets = [row * self.width + vector * self.lanes for row, vector in sums]
        with k.when(initial_at.differs(0)):
            for total, offset in zip(sums.values(), offsets):
                total.value = (k.at(initial_at, self.dtype) + offset).load(self.lanes)
        self.add_products(k, sums, operands)
        for total, offset in zip(sums.values(), offsets):
            (k.at(sums_at, self.dtype) + offset).store(total.value)

    def zeros(self, k: Function, rows: int, vectors: int) -> Sums:
        return {place: k.variable(k.constant(0, self.dtype, self.lanes)) for place in np.ndindex(rows, vectors)}

    def add_products(self, k: Function, sums: Sums, operands: Sequence[Expr]) -> None:
        """The inner loops. `operands` are the routine's parameters from the table on."""
        table_at, table_step, taps, a_offset, a_step, depth, b_at, ahead_at, ahead_step = operands
        rows, vectors = (last + 1 for last in max(sums))
        b_place, ahead = k.variable(b_at), k.variable(ahead_at)
        with k.loop(0, taps) as tap:
            starts = [k.at((k.at(table_at, I64) + tap * table_step)[row], U8) for row in range(rows)]
            along = k.variable(a_offset)
            with k.loop(0, depth):
                packed = k.at(b_place.value, self.b_dtype)
                b = [(packed + v * self.lanes).load(self.lanes).to(self.dtype) for v in range(vectors)]
                # Weights stream from memory, so the next panel is fetched while this one is being multiplied.
                k.at(ahead.value, U8).prefetch(level=2)
                for row, start in enumerate(starts):
                    a = (start + along.value).of(self.dtype).load().splat(self.lanes)
                    for vector in range(vectors):
                        sums[row, vector].value = self.multiply_add(a, b[vector], sums[row, vector].value)
                along.value += a_step
                ahead.value += ahead_step
                b_place.value += self.width * self.b_dtype.itemsize

    def multiply_add(self, a: Expr, b: Expr, total: Expr) -> Expr:
        return a.k.fma(a, b, total)


class HalfTile(Tile):
    """Its `b` stays in float16 or bfloat16, which halves what a product of few rows waits for."""

    stored: np.dtype

    @property
    def b_dtype(self) -> np.dtype:
        return self.stored

    @property
    def wide(self) -> Tile:
        return Tile(self.dtype, self.rows, self.vectors, self.lanes)


@functools.cache
def choose_tile(machine: Machine, dtype: np.dtype, columns: int) -> Tile:
    """The tile that covers this many columns in the least time, given the registers and the two load ports."""
    lanes = machine.lanes(dtype)

    def tile(vectors: int) -> Tile:
        return Tile(dtype, min(MOST_ROWS, (machine.registers - vectors - 1) // vectors), vectors, lanes)

    def time_for_a_row(tile: Tile) -> float:
        sums, loads = tile.rows * tile.vectors, tile.rows + tile.vectors
        return -(-columns // tile.width) * (max(sums, loads, _CHAINS) + loads / 4) / tile.rows

    tiles = [tile(vectors) for vectors in range(_MOST_VECTORS, 0, -1)]
    return min((tile for tile in tiles if tile.rows >= 4), key=time_for_a_row)
