"""The product whose left operand lies by columns, as in the gradient of a weight.

Read in place, each step along the depth would be another cache line, and at the usual strides all those lines share a
few sets. So a task first copies each chunk of its rows into scratch, in the order in which the tile reads it.
"""

import itertools

import numpy as np

from opruntime.codegen.arguments import P, S
from opruntime.codegen.kernel import Task
from opruntime.codegen.kinds.product import Chunk, Product, ProductArguments, ProductCut, RowReader
from opruntime.codegen.kinds.product_schedule import ProductSchedule
from opruntime.codegen.kinds.tile import MOST_ROWS
from opruntime.codegen.language import I64, Expr, Pointer
from opruntime.codegen.machine import CACHE_LINE, Machine
from opruntime.codegen.schedules import TASKS_PER_THREAD, ceil_divide

_TILES, _PANELS = (1, 2, 3, 4, 6, 8, 12), (1, 2, 4, 8, 12, 16, 24, 32)  # in a task
_COPYING, _FETCHING = 0.5, 0.2  # a tile's rows and a panel, over the time to multiply them
_AHEAD = 64  # steps; a narrow block has only a few lines in each
_STEPS = 8  # along the depth, that are copied together: so many lines fit in one set of the first level


class TransposedCut(ProductCut[S, P]):
    copy_offset: S
    """Where in scratch each chunk of a is copied."""


class TransposedProduct(Product):
    def _row_reader(self, k: Task, chunk: Chunk) -> RowReader:
        cut, rows, item = k.cut(TransposedCut), self.tile.rows, self.tile.dtype.itemsize
        listed, copy = (k.scratch + cut.table_offset).of(I64), (k.scratch + cut.copy_offset).of(self.tile.dtype)
        depth = chunk.tap_count * chunk.length
        pitch = depth * rows + MOST_ROWS  # of a tile's copy, whose last store runs over
        with k.when(chunk.panel.equals(chunk.panels[0])):
            self._copy(k, chunk, listed, copy, pitch)
        table, place = k.array(MOST_ROWS, I64), k.variable(copy.address)

        def read(_: Pointer) -> tuple[Expr | Pointer | int, ...]:
            table.store(k.vector(range(0, MOST_ROWS * item, item), I64) + place.value)
            place.value += pitch * item
            return table, 0, 1, 0, rows * item, depth

        return read

    def _copy(self, k: Task, chunk: Chunk, listed: Pointer, copy: Pointer, pitch: Expr) -> None:
        """copy[tile, tap, k, row]. A tile's rows are nearly always neighbours, and then one vector."""
        block, a_step = k.cut(ProductCut).block, k.arguments(ProductArguments).a_step
        dtype, rows, count = self.tile.dtype, self.tile.rows, chunk.rows[1] - chunk.rows[0]
        lanes = 1 << (rows - 1).bit_length()
        neighbours = k.vector(range(0, lanes * dtype.itemsize, dtype.itemsize), I64)
        with k.loop(0, chunk.tap_count) as tap, k.loop(0, chunk.length, _STEPS) as low:
            high = k.at_most(low + _STEPS, chunk.length)
            with k.loop(0, (count + rows - 1) // rows) as tile:
                table, own = listed + (tap * block + tile * rows), k.at_most(count - tile * rows, rows)
                target, mask = copy + (tile * pitch + tap * chunk.length * rows), k.first_lanes(own, lanes)

                def source(row: Expr | int, at: Expr) -> Pointer:
                    return k.at(table[row], dtype) + (chunk.start + at) * a_step

                def together() -> None:
                    first = source(0, k.index(0))
                    with k.loop(low, high) as at:
                        (target + at * rows).store((first + at * a_step).load(lanes, mask))
                        (first + (at + _AHEAD) * a_step).prefetch(level=2)

                def singly() -> None:
                    with k.loop(0, own) as row, k.loop(low, high) as at:
                        target[at * rows + row] = source(row, at).load()

                k.either((table.load(lanes).differs(neighbours + table[0]) & mask).any(), singly, together)


class TransposedProductSchedule(ProductSchedule):
    def _split(self, tiles: int, panels: int, wanted: int) -> tuple[int, int]:
        """Every group copies a again, and every block reads b again. Against that, threads end half a task apart."""

        def time(split: tuple[int, int]) -> float:
            blocks, groups = split
            waiting = (wanted - 1) / (2 * TASKS_PER_THREAD * blocks * groups)
            return (1 + _COPYING * groups / panels + _FETCHING * blocks / tiles) * (1 + waiting)

        blocks = sorted({ceil_divide(tiles, size) for size in _TILES})
        groups = sorted({ceil_divide(panels, size) for size in _PANELS})
        return min(itertools.product(blocks, groups), key=time)

    def _cut(self, machine: Machine, batch: int, rows: int, block: int, group: int) -> ProductCut[int, np.ndarray]:
        cut = super()._cut(machine, batch, rows, block, group)
        offset, tiles = ceil_divide(cut.scratch, CACHE_LINE) * CACHE_LINE, ceil_divide(block, self.tile.rows)
        pitch = cut.tap_chunk * cut.depth_chunk * self.tile.rows + MOST_ROWS
        scratch = offset + tiles * pitch * self.tile.dtype.itemsize
        return TransposedCut(**vars(cut) | {"scratch": scratch}, copy_offset=offset)
