"""Matrix products and convolutions: cache blocking around the matrix tile, with a formula applied to the sums.

sums[batch, row, column] = sum over (tap, k) of a[batch, row, tap, k] * b[batch, tap, k, column], where batch, row and
tap may each be several axes with strides of their own. In a convolution the rows are output pixels, the taps are the
kernel's positions and k runs over channels. In its weight gradient the rows are channels and the rest are pixels.
"""

from dataclasses import dataclass
from typing import Any

from opruntime.codegen.formula import Evaluator, Formula
from opruntime.codegen.kernel import Kernel, Task, ceil_divide, task_count
from opruntime.codegen.kinds.tile import Tile
from opruntime.codegen.language import I64, Expr, Pointer
from opruntime.codegen.machine import CACHE_LINE, Machine

_TILES_IN_BLOCK = 8  # enough rows to pay for bringing a panel in from the last-level cache
_MOST_TILES_IN_BLOCK = 40
_MOST_TAPS_IN_CHUNK = 64
_SHORT_DEPTH = 1024  # beyond this many products for each sum, waiting for the output's lines no longer shows


@dataclass(frozen=True)
class Product(Kernel):
    """Arguments: `tile`; `a` with `a_batch`, `a_rows`, `a_taps` and `a_step`; `b`, packed, with `b_batch`; the sizes
    `batch_shape`, `row_shape`, `tap_shape`, `depth` and `columns`; and the formula's, over the axes `batch_shape`,
    `result_shape` (the rows again, in as few axes as its operands allow) and the columns.

    With `padded`, the last row axes pair up with the tap axes. A tap whose position, row * `strides` + tap *
    `dilations` - `begins`, falls outside `lengths` reads the row of `zeros` instead.
    """

    tile: Tile
    formula: Formula
    batch_rank: int
    row_rank: int
    tap_rank: int
    result_rank: int
    padded: bool = False

    def emit(self, k: Task) -> None:
        stretch, major, minor = k.unravel(k.task, [0, k.size("majors"), k.size("minors")])
        with k.loop(stretch * k.size("batches"), (stretch + 1) * k.size("batches")) as batch:
            self._block(k, batch, major, minor)

    def _block(self, k: Task, batch: Expr, major: Expr, minor: Expr) -> None:
        """A block of rows times a group of b's panels. The loops, from the outside in, are over chunks of taps, chunks
        of the depth, panels and tiles of rows, so that each chunk of a panel is read from memory once for the block.
        """
        tile, size = self.tile, k.size
        rows_major = size("rows_major").differs(0)
        first_row, last_row = k.share(size("rows"), size("block"), k.select(rows_major, major, minor))
        first_panel, last_panel = k.share(size("panels"), size("group"), k.select(rows_major, minor, major))
        batch_coordinates = k.unravel(batch, k.sizes("batch_shape", self.batch_rank))
        a = k.pointer("a", tile.dtype) + k.dot(batch_coordinates, k.sizes("a_batch", self.batch_rank))
        b = k.pointer("b", tile.dtype) + k.dot(batch_coordinates, k.sizes("b_batch", self.batch_rank))
        evaluator = Evaluator(k, self.formula, tile.lanes)
        results = evaluator.rows(batch_coordinates)
        table, all_sums = (k.scratch + size("table_offset")).of(I64), k.scratch.of(tile.dtype)
        taps, depth, a_step = size("taps"), size("depth"), size("a_step") * tile.dtype.itemsize
        panel_size, first_tile = taps * depth * tile.width, first_row // tile.rows % size("prefetch_tiles")

        with k.loop(0, taps, size("tap_chunk")) as tap:
            tap_count = k.at_most(taps - tap, size("tap_chunk"))
            self._list_rows(k, table, a, first_row, last_row, tap, tap + tap_count)
            with k.loop(0, depth, size("depth_chunk")) as start, k.loop(first_panel, last_panel) as panel:
                length = k.at_most(depth - start, size("depth_chunk"))
                is_first = (tap | start).equals(0)
                is_last = (tap + tap_count).equals(taps) & (start + length).equals(depth)
                chunk = b + (panel * panel_size + (tap * depth + start) * tile.b_step)
                # Each tile prefetches its share of the chunk of b that follows: the next panel's or, after the group's
                # last panel, the next chunk of its first, or else the start of the next group.
                after = k.select(is_last, 0, (first_panel - panel) * panel_size) + tap_count * length * tile.width
                following = chunk + k.select(panel + 1 < last_panel, panel_size, after)
                ahead_span = tap_count * length * size("prefetch_step")
                ahead = k.variable(following.address + first_tile * ahead_span)
                with k.loop(first_row, last_row, tile.rows) as row:
                    count = k.at_most(last_row - row, tile.rows)
                    sums = all_sums + ((panel - first_panel) * size("block") + row - first_row) * size("sums_step")
                    with k.when(size("prefetch_results").differs(0)):
                        self._prefetch(k, evaluator, results, row, count, panel * tile.width)
                    k.call(
                        size("tile"),
                        *(count, sums, k.select(is_first, 0, sums.address)),  # the sums, and what they start from
                        *(table + (row - first_row), size("block"), tap_count, start * a_step, a_step, length),  # a
                        *(chunk, ahead.value, size("prefetch_step")),  # b, and what to prefetch
                    )
                    ahead.value += ahead_span
                    with k.when(is_last):
                        self._finish(k, evaluator, results, sums, row, count, panel * tile.width)

    def _list_rows(self, k: Task, table: Pointer, a: Pointer, first: Expr, last: Expr, low: Expr, high: Expr) -> None:
        """table[tap, row] = the address of that row's k axis, listed a vector at a time along the last row axis."""
        lanes, item = k.machine.lanes(I64), self.tile.dtype.itemsize
        shape, row_strides = k.sizes("row_shape", self.row_rank), k.sizes("a_rows", self.row_rank)
        row = k.variable(first)
        with k.repeat(lambda: row.value < last):
            *outer, inner = k.unravel(row.value, shape)
            count = k.at_most(shape[-1] - inner, last - row.value)
            with k.walk(low, high, k.sizes("tap_shape", self.tap_rank)) as (tap, offsets), k.loop(0, count, lanes) as i:
                coordinates = [*outer, k.vector(range(lanes), I64) + (inner + i)]
                offset = k.dot(offsets, k.sizes("a_taps", self.tap_rank)) + k.dot(coordinates, row_strides)
                addresses = a.address + offset * item
                for axis, coordinate in enumerate(coordinates[-self.tap_rank :] if self.padded else ()):
                    shift = offsets[axis] * k.size("dilations", axis) - k.size("begins", axis)
                    inside = (coordinate * k.size("strides", axis) + shift).within(k.size("lengths", axis))
                    addresses = k.select(inside, addresses, k.pointer("zeros", I64).address)
                place = table + ((tap - low) * k.size("block") + row.value - first + i)
                place.store(addresses, k.first_lanes(count - i, lanes))
            row.value += count

    def _result_rows(self, k: Task, evaluator: Evaluator, start: list[Pointer], row: Expr) -> list[Pointer]:
        return evaluator.rows(k.unravel(row, k.sizes("result_shape", self.result_rank)), start, self.batch_rank)

    def _prefetch(
        self, k: Task, evaluator: Evaluator, start: list[Pointer], first: Expr, count: Expr, column: Expr
    ) -> None:
        """Fetch the formula's operands for a tile while its sums are being made."""
        with k.loop(first, first + count) as row:
            rows = self._result_rows(k, evaluator, start, row)
            for offset in range(0, self.tile.width, CACHE_LINE // self.tile.dtype.itemsize):
                evaluator.prefetch(rows, column + offset)

    def _finish(
        self, k: Task, evaluator: Evaluator, start: list[Pointer], sums: Pointer, first: Expr, count: Expr, column: Expr
    ) -> None:
        """Apply the formula to a tile's finished sums."""
        lanes, width = self.tile.lanes, self.tile.width
        columns = k.at_most(k.size("columns") - column, width)
        with k.loop(0, count) as row:
            rows = self._result_rows(k, evaluator, start, first + row)

            def apply(offset: Any, mask: Expr | None) -> None:
                evaluator.apply(rows, column + offset, mask, (sums + (row * width + offset)).load(lanes))

            k.vectors(0, columns, lanes, apply)

    def schedule(
        self, machine: Machine, threads: int, batch: int, rows: int, taps: int, depth: int, columns: int, a_step: int
    ) -> dict[str, Any]:
        tiles, panels = ceil_divide(rows, self.tile.rows), ceil_divide(columns, self.tile.width)
        # With only a few rows, the time goes into reading b.
        cycles = max(rows, self.tile.rows) * panels * self.tile.vectors * (taps * depth / 2 + self.formula.cycles)
        wanted = ceil_divide(task_count(batch * cycles, threads), batch)
        if rows >= columns:  # each thread keeps to its own rows, and reads all of b
            blocks = max(ceil_divide(tiles, 2 * _TILES_IN_BLOCK), min(wanted, ceil_divide(tiles, _TILES_IN_BLOCK)))
            groups = min(panels, ceil_divide(wanted, blocks))
            blocks = max(blocks, min(tiles, ceil_divide(wanted, groups)))
        else:
            groups = min(panels, wanted)
            blocks = max(ceil_divide(tiles, _MOST_TILES_IN_BLOCK), min(tiles, ceil_divide(wanted, groups)))
        block, group = ceil_divide(tiles, blocks) * self.tile.rows, ceil_divide(panels, groups)
        if taps * depth > self._longest_chunk(machine, a_step):  # the sums wait in scratch between chunks
            group = min(
                group, max(1, machine.level2_bytes // 8 // (block * self.tile.width * self.tile.dtype.itemsize))
            )
        return self._cut(machine, batch, rows, taps, depth, columns, a_step, block, group)

    def cut_rows(self, machine: Machine, groups: int, rows: int, block: int, *sizes: int) -> dict[str, Any]:
        """With a single group, a task takes its rows from every matrix of the batch."""
        batch, _, taps, depth, columns, a_step = sizes
        panels = ceil_divide(columns, self.tile.width)
        return {
            **self._cut(machine, groups, rows, taps, depth, columns, a_step, block, panels),
            "batches": batch // groups,
            "prefetch_results": 0,  # in a chain they are mostly in cache
        }

    def _longest_chunk(self, machine: Machine, a_step: int) -> int:
        item = self.tile.dtype.itemsize
        most = machine.level2_bytes // 4 // (self.tile.width * item)
        # Where every k is another line of a, those lines must stay in the first level.
        return min(most, 256) if a_step * item >= CACHE_LINE else most

    def _cut(
        self,
        machine: Machine,
        batch: int,
        rows: int,
        taps: int,
        depth: int,
        columns: int,
        a_step: int,
        block: int,
        group: int,
    ) -> dict[str, Any]:
        """Tasks of `block` rows by `group` panels, with the depth in chunks that stay in the second-level cache."""
        tile, item = self.tile, self.tile.dtype.itemsize
        most = self._longest_chunk(machine, a_step)
        depth_chunk = ceil_divide(depth, ceil_divide(depth, most))
        tap_chunk = ceil_divide(taps, ceil_divide(taps, min(max(most // depth, 1), _MOST_TAPS_IN_CHUNK)))
        one_chunk = tap_chunk == taps and depth_chunk == depth
        blocks, panels = ceil_divide(rows, block), ceil_divide(columns, tile.width)
        groups, rows_major = ceil_divide(panels, group), rows >= columns
        # The next chunk of b is fetched bit by bit, over all the tiles that use this one.
        prefetch_tiles = ceil_divide(
            rows if one_chunk and group == 1 and not rows_major else min(block, rows), tile.rows
        )
        sums_bytes = (tile.rows if one_chunk else group * block) * tile.width * item
        return {
            "tasks": batch * blocks * groups,
            "scratch": sums_bytes + tap_chunk * block * 8,
            "batches": 1,
            "table_offset": sums_bytes,
            "sums_step": 0 if one_chunk else tile.width,
            "rows": rows,
            "taps": taps,
            "panels": panels,
            "block": block,
            "group": group,
            "rows_major": int(rows_major),
            "majors": blocks if rows_major else groups,
            "minors": groups if rows_major else blocks,
            "tap_chunk": tap_chunk,
            "depth_chunk": depth_chunk,
            "prefetch_tiles": prefetch_tiles,
            "prefetch_step": min(CACHE_LINE, ceil_divide(tile.width * item, prefetch_tiles)),
            "prefetch_results": int(one_chunk and taps * depth <= _SHORT_DEPTH),
        }
