"""The tile for products with very few columns, such as a layer that ends in one score or three colours."""

import operator

import numpy as np

from opruntime.codegen.kinds.tile import MOST_ROWS, Tile
from opruntime.codegen.language import I64, Expr, Function
from opruntime.codegen.machine import Machine

_LONG_SUM = 12  # vectors; from here on, adding up each sum's lanes hardly shows


class NarrowTile(Tile):
    """Its vectors run along k rather than along the columns, which would leave most lanes empty.

    Each row of `a` must be contiguous. `b` holds one whole column after another, `column_stride` apart.
    """

    columns: int
    column_stride: int

    @property
    def b_step(self) -> int:
        return 1

    def _emit_rows(self, k: Function, rows: int) -> None:
        _, sums_at, initial_at, table_at, table_step, taps, a_offset, _, depth, b_at, _, _ = k.parameters
        zero = k.constant(0, self.dtype, self.lanes)
        sums = [[k.variable(zero) for _ in range(self.columns)] for _ in range(rows)]
        with k.loop(0, taps) as tap:
            table, b = k.at(table_at, I64) + tap * table_step, k.at(b_at, self.dtype) + tap * depth
            starts = [k.at(table[row] + a_offset, self.dtype) for row in range(rows)]

            def step(along: Expr, mask: Expr | None) -> None:
                columns = [(b + (along + c * self.column_stride)).load(self.lanes, mask) for c in range(self.columns)]
                for start, totals in zip(starts, sums):
                    a = (start + along).load(self.lanes, mask)
                    for column, total in zip(columns, totals):
                        total.value = k.fma(a, column, total.value)

            k.vectors(0, depth, self.lanes, step)
        for row, totals in enumerate(sums):
            result = k.variable(zero)
            with k.when(initial_at.differs(0)):
                result.value = (k.at(initial_at, self.dtype) + row * self.width).load(self.lanes)
            for column, total in enumerate(totals):
                is_its_lane = k.vector([lane == column for lane in range(self.lanes)], np.dtype(bool))
                result.value += k.select(is_its_lane, total.value.fold(operator.add), zero)
            (k.at(sums_at, self.dtype) + row * self.width).store(result.value)


def narrow_tile(machine: Machine, dtype: np.dtype, taps: int, depth: int, columns: int) -> NarrowTile | None:
    """The tile for these sizes, if it is quicker than the ordinary one."""
    lanes = machine.lanes(dtype)
    most = lanes // 2 if taps * depth >= _LONG_SUM * lanes and depth >= 2 * lanes else lanes // 4
    if dtype.kind != "f" or columns > most or depth < lanes:
        return None
    rows = min(MOST_ROWS, (machine.registers - columns - 2) // columns)
    return NarrowTile(dtype, rows, 1, lanes, columns, taps * depth)
