"""Cutting a product into tasks, and its depth into chunks that stay in cache."""

import dataclasses

import numpy as np

from opruntime.codegen.kinds.product import ProductCut
from opruntime.codegen.kinds.tile import Tile
from opruntime.codegen.machine import CACHE_LINE, Machine
from opruntime.codegen.schedules import BoundCut, Count, RowwiseSchedule, ceil_divide, task_count

_TILES_IN_BLOCK = 8  # enough rows to pay for bringing a panel in from the last-level cache
_MOST_TILES_IN_BLOCK = 40
_MOST_TAPS_IN_CHUNK = 64
_ROWS_WORTH_WIDENING = 48  # with fewer, the tile converts a 16-bit b as it reads it
_SHORT_DEPTH = 1024  # beyond this many products for each sum, waiting for the output's lines no longer shows


class ProductSchedule(RowwiseSchedule):
    tile: Tile
    epilogue_cycles: int
    batch: Count
    rows: Count
    taps: Count
    depth: Count
    columns: Count
    a_step: Count
    has_dense_rows: bool = False
    """Whether each row of a ends where the next begins."""
    has_batch_inside_rows: bool = False
    """Whether in memory a row holds its part of every result, as a pixel does of a convolution's groups."""

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        batch, rows, taps, depth, columns = self.batch, self.rows, self.taps, self.depth, self.columns
        tiles, panels = ceil_divide(rows, self.tile.rows), ceil_divide(columns, self.tile.width)
        # With only a few rows, the time goes into reading b.
        cycles = max(rows, self.tile.rows) * panels * self.tile.vectors * (taps * depth / 2 + self.epilogue_cycles)
        tasks = task_count(batch * cycles, threads)
        b_bytes = batch * panels * taps * depth * self._b_row_bytes()
        if self.has_batch_inside_rows and batch > 1 and tiles >= 2 * threads and b_bytes <= machine.level2_bytes // 2:
            # Threads then own the same rows as in the launches before and after, and no data moves between cores.
            tasks = min(tasks, max(2 * threads, tiles // (_TILES_IN_BLOCK // 2)))
            block = min(ceil_divide(tiles, tasks), 2 * _TILES_IN_BLOCK) * self.tile.rows
            return self.cut_rows(machine, 1, rows, block)
        wanted = ceil_divide(tasks, batch)
        blocks, groups = self._split(tiles, panels, wanted)
        block, group = ceil_divide(tiles, blocks) * self.tile.rows, ceil_divide(panels, groups)
        if taps * depth > self._longest_chunk(machine):  # the sums wait in scratch between chunks
            group = min(
                group, max(1, machine.level2_bytes // 8 // (block * self.tile.width * self.tile.dtype.itemsize))
            )
        return self._cut(machine, batch, rows, block, group)

    def cut_rows(self, machine: Machine, groups: int, rows: int, block: int) -> BoundCut:
        """With a single group, a task takes its rows from every matrix of the batch."""
        cut = self._cut(machine, groups, rows, block, ceil_divide(self.columns, self.tile.width))
        # In a chain the results are mostly in cache.
        return dataclasses.replace(cut, batches=self.batch // groups, prefetch_results=0)

    def _split(self, tiles: int, panels: int, wanted: int) -> tuple[int, int]:
        """How many blocks of rows and groups of panels make about the tasks that are wanted."""
        if self.rows >= self.columns:  # each thread keeps to its own rows, and reads all of b
            blocks = max(ceil_divide(tiles, 2 * _TILES_IN_BLOCK), min(wanted, ceil_divide(tiles, _TILES_IN_BLOCK)))
            groups = min(panels, ceil_divide(wanted, blocks))
        else:
            blocks, groups = ceil_divide(tiles, _MOST_TILES_IN_BLOCK), min(panels, wanted)
        return max(blocks, min(tiles, ceil_divide(wanted, groups))), groups

    def _longest_chunk(self, machine: Machine) -> int:
        item = self.tile.dtype.itemsize
        most = machine.level2_bytes // 4 // (self.tile.width * item)
        # Where every k is another line of a, those lines must stay in the first level.
        return min(most, 256) if self.a_step * item >= CACHE_LINE else most

    def _writes_floats(self, block: int) -> bool:
        return self.tile.b_dtype != self.tile.dtype and min(block, self.rows) >= _ROWS_WORTH_WIDENING

    def _depth_unit(self) -> int:
        """What a chunk's start is a multiple of."""
        return 1

    def _b_row_bytes(self) -> int:
        """From one k to the next in a panel."""
        return self.tile.width * self.tile.b_dtype.itemsize

    def _cut(self, machine: Machine, batch: int, rows: int, block: int, group: int) -> ProductCut[int, np.ndarray]:
        """Tasks of `block` rows by `group` panels, with the depth in chunks that stay in the second-level cache."""
        tile, item = self.tile, self.tile.dtype.itemsize
        taps, depth, columns, most = self.taps, self.depth, self.columns, self._longest_chunk(machine)
        unit = self._depth_unit()
        depth_chunk = min(depth, ceil_divide(depth, ceil_divide(depth, most) * unit) * unit)
        tap_chunk = ceil_divide(taps, ceil_divide(taps, min(max(most // depth, 1), _MOST_TAPS_IN_CHUNK)))
        one_chunk = tap_chunk == taps and depth_chunk == depth
        blocks, panels = ceil_divide(rows, block), ceil_divide(columns, tile.width)
        groups, rows_major = ceil_divide(panels, group), rows >= columns
        # The next chunk of b is fetched bit by bit, over all the tiles that use this one.
        prefetch_tiles = ceil_divide(
            rows if one_chunk and group == 1 and not rows_major else min(block, rows), tile.rows
        )
        # But a small b stays in cache from block to block, and then it is a that comes from memory.
        row_step, fewest = 0, ceil_divide(self._b_row_bytes(), CACHE_LINE)
        is_small = rows_major and panels * depth * self._b_row_bytes() <= 2 * machine.level2_bytes and blocks > 2
        fits_twice = block * depth * item <= machine.level2_bytes // 4
        if self.has_dense_rows and one_chunk and groups == 1 and is_small and fits_twice and block > fewest * tile.rows:
            prefetch_tiles, calls = fewest, panels * (block // tile.rows - fewest)
            row_step = min(CACHE_LINE, ceil_divide(block * item, calls))
        sums_bytes = (tile.rows if one_chunk else group * block) * tile.width * item
        scratch, floats_offset = sums_bytes + tap_chunk * block * 8, 0
        if self._writes_floats(block):
            floats_offset = ceil_divide(scratch, CACHE_LINE) * CACHE_LINE
            scratch = floats_offset + tap_chunk * depth_chunk * tile.width * item
        return ProductCut(
            tasks=batch * blocks * groups,
            scratch=scratch,
            floats_offset=floats_offset,
            batches=1,
            table_offset=sums_bytes,
            sums_step=0 if one_chunk else tile.width,
            rows=rows,
            taps=taps,
            panels=panels,
            block=block,
            group=group,
            rows_major=int(rows_major),
            majors=blocks if rows_major else groups,
            minors=groups if rows_major else blocks,
            tap_chunk=tap_chunk,
            depth_chunk=depth_chunk,
            prefetch_tiles=prefetch_tiles,
            row_step=row_step,
            prefetch_step=min(CACHE_LINE, ceil_divide(self._b_row_bytes(), prefetch_tiles)),
            prefetch_results=int(one_chunk and taps * depth <= _SHORT_DEPTH),
        )
