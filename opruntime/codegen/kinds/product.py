"""Matrix products and convolutions: cache blocking around the matrix tile, with an epilogue applied to the sums.

sums[batch, row, column] = sum over (tap, k) of a[batch, row, tap, k] * b[batch, tap, k, column], where batch, row and
tap may each be several axes with strides of their own. In a convolution the rows are output pixels, the taps are the
kernel's positions and k runs over channels. In its weight gradient the rows are channels and the rest are pixels.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from opruntime.codegen.arguments import P, S
from opruntime.codegen.fusion import COSTLY, Evaluator, FusedArguments, Fusion
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.kinds.borders import BorderArguments, is_not_finite, redo_border
from opruntime.codegen.kinds.tile import Tile
from opruntime.codegen.language import I64, Expr, Pointer
from opruntime.codegen.machine import CACHE_LINE
from opruntime.codegen.schedules import Cut
from opruntime.kernels.geometry import Window


class ProductArguments(FusedArguments[S, P]):
    """The epilogue's space is `batch_shape`, `result_shape` and the columns."""

    tile: S
    batch_shape: Sequence[S]
    row_shape: Sequence[S]
    tap_shape: Sequence[S]
    result_shape: Sequence[S]
    """The rows again, in as few axes as the epilogue's operands allow."""
    depth: S
    columns: S
    a: P
    a_batch: Sequence[S]
    a_rows: Sequence[S]
    a_taps: Sequence[S]
    a_step: S
    b: P
    """Packed."""
    b_batch: Sequence[S]
    windows: Sequence[Window]
    zeros: P
    border: BorderArguments[S, P] | None = None
    wide_tile: S | None = None
    """Where b has 16 bits: the tile for a chunk that has been converted."""


class ProductCut(Cut[S, P]):
    """A task is `block` rows by `group` panels, in each of `batches` matrices."""

    batches: S
    majors: S
    minors: S
    rows_major: S
    rows: S
    block: S
    panels: S
    group: S
    taps: S
    tap_chunk: S
    depth_chunk: S
    table_offset: S
    floats_offset: S
    """Where in scratch each chunk of a narrow or unpacked b is written, or 0 if the tile is to read b as it is."""
    sums_step: S
    prefetch_tiles: S
    prefetch_step: S
    prefetch_results: S
    row_step: S
    """If not 0, the tiles after the first `prefetch_tiles` prefetch the rows of a that follow, in steps of this."""


class Chunk(NamedTuple):
    """The part of one of b's panels that a block of rows is multiplied by next."""

    batch_coordinates: Sequence[Expr]
    panel: Expr
    tap: Expr
    tap_count: Expr
    start: Expr
    length: Expr
    is_last: Expr
    rows: tuple[Expr, Expr]
    panels: tuple[Expr, Expr]
    """Both are the task's own."""


Multiplier: TypeAlias = Callable[[Expr, Pointer, Expr, Pointer], None]
"""(count of rows, their sums, the address of what those start from or 0, the table of the rows) -> one tile's work."""

RowReader: TypeAlias = Callable[[Pointer], Sequence[Expr | Pointer | int]]
"""The table of a tile's rows -> the parameters by which the tile reads a chunk of them."""


class Product(Kernel):
    """With `padded`, the last row axes pair up with the tap axes, each under one of the `windows`. A tap that falls
    outside its window's axis reads the row of `zeros` instead.
    """

    tile: Tile
    epilogue: Fusion
    batch_rank: int
    row_rank: int
    tap_rank: int
    result_rank: int
    padded: bool = False
    border_rank: int = 0
    """If not 0, the spatial axes of an adjoint whose weights may not be finite: see borders.py."""
    last_columns: int = 0
    """If not 0, how many the last panel is known to have."""
    inlines_tile: bool = False
    """For so little depth that calling the tile and reading its sums back would show. It needs `last_columns`."""

    def emit(self, k: Task) -> None:
        cut = k.cut(ProductCut)
        run, major, minor = k.unravel(k.task, [0, cut.majors, cut.minors])
        with k.loop(run * cut.batches, (run + 1) * cut.batches) as batch:
            self._block(k, batch, major, minor)

    def _block(self, k: Task, batch: Expr, major: Expr, minor: Expr) -> None:
        """A block of rows times a group of b's panels. The loops, from the outside in, are over chunks of taps, chunks
        of the depth, panels and tiles of rows, so that each chunk of a panel is read from memory once for the block.
        """
        args, cut = k.arguments(ProductArguments), k.cut(ProductCut)
        tile = self.tile
        rows_major = cut.rows_major.differs(0)
        first_row, last_row = k.share(cut.rows, cut.block, k.select(rows_major, major, minor))
        first_panel, last_panel = k.share(cut.panels, cut.group, k.select(rows_major, minor, major))
        batch_coordinates = k.unravel(batch, args.batch_shape[: self.batch_rank])
        a = args.a.of(tile.dtype) + k.dot(batch_coordinates, args.a_batch[: self.batch_rank])
        evaluator = Evaluator(k, self.epilogue, tile.lanes)
        results = evaluator.rows(batch_coordinates)
        table, all_sums = (k.scratch + cut.table_offset).of(I64), k.scratch.of(tile.dtype)
        taps, depth, rows, panels = cut.taps, args.depth, (first_row, last_row), (first_panel, last_panel)

        with k.loop(0, taps, cut.tap_chunk) as tap:
            tap_count = k.at_most(taps - tap, cut.tap_chunk)
            self._list_rows(k, table, a, first_row, last_row, tap, tap + tap_count)
            with k.loop(0, depth, cut.depth_chunk) as start, k.loop(first_panel, last_panel) as panel:
                length = k.at_most(depth - start, cut.depth_chunk)
                is_first = (tap | start).equals(0)
                is_last = (tap + tap_count).equals(taps) & (start + length).equals(depth)
                chunk = Chunk(batch_coordinates, panel, tap, tap_count, start, length, is_last, rows, panels)
                multiply = self._multiplier(k, chunk)
                left = self._inlined_rows(k, chunk, results, table) if self.inlines_tile else first_row
                with k.loop(left, last_row, tile.rows) as row:
                    count = k.at_most(last_row - row, tile.rows)
                    sums = all_sums + ((panel - first_panel) * cut.block + row - first_row) * cut.sums_step
                    with k.when(cut.prefetch_results.differs(0)):
                        self._prefetch(k, evaluator, results, row, count, panel * tile.width)
                    multiply(count, sums, k.select(is_first, 0, sums.address), table + (row - first_row))
                    with k.when(is_last):
                        if self.border_rank:
                            self._mend_border(k, sums, batch, row, count, panel * tile.width)
                        self._finish(k, evaluator, results, sums, row, count, panel * tile.width)

    def _inlined_rows(self, k: Task, chunk: Chunk, results: list[Pointer], table: Pointer) -> Expr:
        """Do the whole tiles of rows here, with the epilogue applied to each register, and give the first row left.

        The last panel then multiplies only the vectors that it has, and needs no masks.
        """
        cut, tile, (first, last) = k.cut(ProductCut), self.tile, chunk.rows
        is_whole_depth = chunk.is_last & (chunk.tap | chunk.start).equals(0)
        stop = k.select(is_whole_depth, last - (last - first) % tile.rows, first)
        b, following = self._chunk_of_b(k, chunk)
        rows_of, prefetches = self._row_reader(k, chunk), self._shares(k, chunk, following)
        column = chunk.panel * tile.width

        def tiles(columns: int) -> None:
            lanes = [min(tile.lanes, columns - at) for at in range(0, columns, tile.lanes)]
            evaluators = [Evaluator(k, self.epilogue, count) for count in lanes]
            with k.loop(first, stop, tile.rows) as top:
                with k.when(cut.prefetch_results.differs(0)):
                    self._prefetch(k, evaluators[0], results, top, k.index(tile.rows), column)
                sums = tile.zeros(k, tile.rows, len(lanes))
                operands = (*rows_of(table + (top - first)), b, *prefetches())
                tile.add_products(k, sums, [k.index(x.address if isinstance(x, Pointer) else x) for x in operands])
                starts = [column + vector * tile.lanes for vector in range(len(lanes))]
                for row in range(tile.rows):
                    rows = self._result_rows(k, evaluators[0], results, top + row)
                    for vector, (evaluator, start) in enumerate(zip(evaluators, starts)):
                        evaluator.apply(rows, start, None, sums[row, vector].value.shuffle(range(evaluator.lanes)))

        if self.last_columns == tile.width:
            tiles(tile.width)
        else:
            k.either(chunk.panel + 1 < cut.panels, lambda: tiles(tile.width), lambda: tiles(self.last_columns))
        return stop

    def _chunk_of_b(self, k: Task, chunk: Chunk) -> tuple[Pointer, Pointer]:
        """Where it starts, and where the one that follows does."""
        args, cut, tile = k.arguments(ProductArguments), k.cut(ProductCut), self.tile
        panel, (first_panel, last_panel), panel_size = chunk.panel, chunk.panels, cut.taps * args.depth * tile.width
        b = args.b.of(tile.b_dtype) + k.dot(chunk.batch_coordinates, args.b_batch[: self.batch_rank])
        b += panel * panel_size + (chunk.tap * args.depth + chunk.start) * tile.b_step
        # What follows is the next panel's chunk or, after the group's last panel, the next chunk of its first, or else
        # the start of the next group.
        size = chunk.tap_count * chunk.length * tile.width
        after = k.select(chunk.is_last, 0, (first_panel - panel) * panel_size) + size
        return b, b + k.select(panel + 1 < last_panel, panel_size, after)

    def _multiplier(self, k: Task, chunk: Chunk) -> Multiplier:
        args, cut, tile = k.arguments(ProductArguments), k.cut(ProductCut), self.tile
        b, following = self._chunk_of_b(k, chunk)
        if tile.b_dtype == tile.dtype:
            return self._caller(k, chunk, args.tile, b, following)
        widens, floats = cut.floats_offset > 0, (k.scratch + cut.floats_offset).of(tile.dtype)
        with k.when(widens), k.loop(0, chunk.tap_count * chunk.length * tile.width, tile.width) as row:
            for offset in range(0, tile.width, tile.lanes):
                (floats + (row + offset)).store((b + (row + offset)).load(tile.lanes))
        return self._caller(
            k, chunk, k.select(widens, args.wide_tile, args.tile), k.select(widens, floats, b), following
        )

    def _caller(self, k: Task, chunk: Chunk, tile: Expr, b: Pointer, following: Pointer) -> Multiplier:
        rows_of, prefetches = self._row_reader(k, chunk), self._shares(k, chunk, following)
        return lambda count, sums, initial, table: k.call(tile, count, sums, initial, *rows_of(table), b, *prefetches())

    def _shares(self, k: Task, chunk: Chunk, following: Pointer) -> Callable[[], tuple[Expr, Expr]]:
        """Each call of the tile prefetches its share of what follows, from an address and in steps: of the next chunk
        of b, or once that is done, of the next block of rows.
        """
        cut, depth = k.cut(ProductCut), chunk.tap_count * chunk.length
        share = k.select(cut.row_step > 0, 0, chunk.rows[0] // self.tile.rows % cut.prefetch_tiles)
        ahead, step = k.variable(following.address + share * depth * cut.prefetch_step), k.variable(cut.prefetch_step)
        rows = (k.scratch + cut.table_offset).of(I64)[0] + cut.block * depth * self.tile.dtype.itemsize
        rows += chunk.panel * (cut.block // self.tile.rows - cut.prefetch_tiles) * depth * cut.row_step
        left = k.variable(k.select(cut.row_step > 0, cut.prefetch_tiles, 0))

        def next_share() -> tuple[Expr, Expr]:
            start, own = ahead.value, step.value
            left.value -= 1
            turns = left.value.equals(0)
            ahead.value, step.value = k.select(turns, rows, start + depth * own), k.select(turns, cut.row_step, own)
            return start, own

        return next_share

    def _row_reader(self, k: Task, chunk: Chunk) -> RowReader:
        block, step = k.cut(ProductCut).block, k.arguments(ProductArguments).a_step * self.tile.dtype.itemsize
        return lambda table: (table, block, chunk.tap_count, chunk.start * step, step, chunk.length)

    def _list_rows(self, k: Task, table: Pointer, a: Pointer, first: Expr, last: Expr, low: Expr, high: Expr) -> None:
        """table[tap, row] = the address of that row's k axis, listed a vector at a time along the last row axis."""
        args, cut = k.arguments(ProductArguments), k.cut(ProductCut)
        lanes, item = k.machine.lanes(I64), self.tile.dtype.itemsize
        shape, row_strides = args.row_shape[: self.row_rank], args.a_rows[: self.row_rank]
        row = k.variable(first)
        with k.repeat(lambda: row.value < last):
            *outer, inner = k.unravel(row.value, shape)
            count = k.at_most(shape[-1] - inner, last - row.value)
            with k.walk(low, high, args.tap_shape[: self.tap_rank]) as (tap, offsets), k.loop(0, count, lanes) as i:
                coordinates = [*outer, k.vector(range(lanes), I64) + (inner + i)]
                offset = k.dot(offsets, args.a_taps[: self.tap_rank]) + k.dot(coordinates, row_strides)
                addresses = a.address + offset * item
                for axis, coordinate in enumerate(coordinates[-self.tap_rank :] if self.padded else ()):
                    window = args.windows[axis]
                    shift = offsets[axis] * window.dilation - window.begin
                    inside = (coordinate * window.stride + shift).within(window.length)
                    addresses = k.select(inside, addresses, args.zeros.of(I64).address)
                place = table + ((tap - low) * cut.block + row.value - first + i)
                place.store(addresses, k.first_lanes(count - i, lanes))
            row.value += count

    def _mend_border(self, k: Task, sums: Pointer, group: Expr, first: Expr, count: Expr, column: Expr) -> None:
        border, lanes, width = k.arguments(ProductArguments).border, self.tile.lanes, self.tile.width
        assert border is not None
        first_row = functools.reduce(operator.add, ((sums + at).load(lanes) for at in range(0, width, lanes)))
        with k.when(is_not_finite(first_row), rarely=True), k.loop(0, count) as row:
            pixel = k.unravel(first + row, [0, *(window.count for window in border.windows[: self.border_rank])])
            columns = k.at_most(border.outputs - column, width)
            redo_border(k, border, pixel, group * border.outputs + column, columns, sums + row * width)

    def _result_rows(self, k: Task, evaluator: Evaluator, start: list[Pointer], row: Expr) -> list[Pointer]:
        args = k.arguments(ProductArguments)
        return evaluator.rows(k.unravel(row, args.result_shape[: self.result_rank]), start, self.batch_rank)

    def _prefetch(
        self, k: Task, evaluator: Evaluator, start: list[Pointer], first: Expr, count: Expr, column: Expr
    ) -> None:
        """Fetch the epilogue's operands for a tile while its sums are being made."""
        with k.loop(first, first + count) as row:
            rows = self._result_rows(k, evaluator, start, row)
            for offset in range(0, self.tile.width, CACHE_LINE // self.tile.dtype.itemsize):
                evaluator.prefetch(rows, column + offset)

    def _finish(
        self, k: Task, evaluator: Evaluator, start: list[Pointer], sums: Pointer, first: Expr, count: Expr, column: Expr
    ) -> None:
        """Apply the epilogue to a tile's finished sums."""
        args = k.arguments(ProductArguments)
        lanes, width = self.tile.lanes, self.tile.width

        def each_row(evaluator: Evaluator, along: Callable[[Callable[[Any, Expr | None], None]], None]) -> None:
            with k.loop(0, count) as row:
                rows, own = self._result_rows(k, evaluator, start, first + row), sums + row * width
                along(lambda at, mask: evaluator.apply(rows, column + at, mask, (own + at).load(evaluator.lanes)))

        def by_vectors() -> None:
            each_row(evaluator, lambda apply: k.vectors(0, k.at_most(args.columns - column, width), lanes, apply))

        def at_once() -> None:
            """As one long vector, whose parts' chains of dependent instructions overlap."""
            each_row(Evaluator(k, self.epilogue, width), lambda apply: apply(0, None))

        # AVX-512's exponential takes a single vector.
        if k.machine.has_avx512 or width == lanes or not any(each.op in COSTLY for each in self.epilogue.instructions):
            by_vectors()
        elif self.last_columns == width:
            at_once()
        else:
            k.either(column + width <= args.columns, at_once, by_vectors)
