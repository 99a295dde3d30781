"""The product with a block-quantised matrix. The run's row count decides how it reads the one packed copy."""

from typing import Any

from opruntime.codegen.arguments import P, S
from opruntime.codegen.kernel import Routine, Task
from opruntime.codegen.kinds.blocks.matrix import Format, MatrixArguments, Rows
from opruntime.codegen.kinds.blocks.tiles import ByteTile
from opruntime.codegen.kinds.product import Chunk, Multiplier, Product, ProductArguments, ProductCut
from opruntime.codegen.kinds.product_schedule import ProductSchedule
from opruntime.codegen.language import F32, Expr, Function, Pointer
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import BoundCut
from opruntime.codegen.structs import Struct

_FEWEST_TASKS_PER_THREAD = 6
_LONG_BLOCK = 120  # rows
_FEW_ROWS = 3  # for more, a panel is worth dequantising into scratch


class Dequantise(Struct, Routine):
    """Writes part of a panel as the ordinary tile reads it. Its parameters are where to, the start and count of the
    positions, and the panel's `Rows.pointers`. The start is a multiple of the format's group.
    """

    format: Format
    parameter_count = 6

    def emit(self, k: Function) -> None:
        target_at, start, count, *addresses = k.parameters
        format_, lanes, target = self.format, k.machine.lanes(F32), k.at(target_at, F32)
        per_word, width, panel = format_.per_word, format_.width, Rows.at(k, format_, addresses)
        whole = count // per_word * per_word if format_.group else k.index(0)
        with k.loop(0, whole, per_word) as done:
            block = (start + done) // format_.block_size
            for first in range(0, width, lanes):
                rows = panel.select(first, lanes)
                word, scale = rows.word((start + done) // per_word), rows.scale(block)
                offset = -rows.zero(block) * scale
                for position in range(per_word):
                    level, factor = rows.in_place(word, position)
                    (target + ((done + position) * width + first)).store(k.fma(level, scale * factor, offset))
        with k.loop(whole, count) as done, k.loop(0, width, lanes) as column:
            (target + (done * width + column)).store(panel.select(column, lanes).across(start + done))


class BlockProductArguments(ProductArguments[S, P]):
    matrix: MatrixArguments[S, P]
    row_tile: S
    dequantise: S


class BlockProduct(Product):
    """a @ matrix.T if `transposed`, so that the matrix's panels are the product's, and otherwise a @ matrix.

    A `ByteTile` multiplies the panels as they are. An ordinary tile has each chunk dequantised into scratch, unless the
    rows are few and there is a `row_tile` for them.
    """

    format: Format  # type: ignore[misc]
    transposed: bool  # type: ignore[misc]

    def _multiplier(self, k: Task, chunk: Chunk) -> Multiplier:
        args, cut = k.arguments(BlockProductArguments), k.cut(ProductCut)
        panel, floats = Rows.of(self.format, args.matrix, chunk.panel), (k.scratch + cut.floats_offset).of(F32)

        def as_packed(tile: Expr) -> Multiplier:
            return lambda count, sums, _, table: k.call(tile, count, sums, table, args.depth, *panel.pointers)

        if isinstance(self.tile, ByteTile):
            return as_packed(args.tile)
        if not self.transposed:
            self._dequantise_rows(k, chunk, floats)
            return self._caller(k, chunk, args.tile, floats, floats)
        with k.when(cut.floats_offset > 0):
            k.call(args.dequantise, floats, chunk.start, chunk.length, *panel.pointers)
        following = panel.words + (args.matrix.words.strides[0] + chunk.start // self.format.per_word * self.tile.width)
        as_floats = self._caller(k, chunk, args.tile, floats, following)
        if self.format.group is None:
            return as_floats
        return lambda *tile: k.either(
            cut.floats_offset > 0, lambda: as_floats(*tile), lambda: as_packed(args.row_tile)(*tile)
        )

    def _dequantise_rows(self, k: Task, chunk: Chunk, target: Pointer) -> None:
        """Here the product's depth runs down the matrix's rows, and its panel is a few positions in each."""
        matrix, (lanes, width) = k.arguments(BlockProductArguments).matrix, (self.tile.lanes, self.tile.width)
        first = chunk.panel * width
        with k.loop(0, chunk.length, width) as done:
            panel = Rows.of(self.format, matrix, (chunk.start + done) // width)
            following = panel.words + (first + width) // self.format.per_word * width
            with k.loop(0, k.at_most(chunk.length - done, width)) as index:
                row = panel.select(index)
                (following + index * width // self.format.per_word).prefetch(level=2)
                for column in range(0, width, lanes):
                    (target + ((done + index) * width + column)).store(row.along(first + column, matrix.length, lanes))


class BlockProductSchedule(ProductSchedule):
    bits: int
    has_row_tile: bool

    @property
    def _dequantises(self) -> bool:
        return not isinstance(self.tile, ByteTile) and not (self.has_row_tile and self.rows <= _FEW_ROWS)

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        """Each block of rows dequantises the panels anew, so rows are cut less readily than in an ordinary product."""
        cut: Any = super().cut(machine, threads)
        block = cut.block
        while self._dequantises and block < min(self.rows, _LONG_BLOCK):
            longer = self._cut(machine, 1, self.rows, block := 2 * block, cut.group)
            if longer.tasks < _FEWEST_TASKS_PER_THREAD * threads:
                break
            cut = longer
        return cut

    def _writes_floats(self, block: int) -> bool:
        return self._dequantises

    def _longest_chunk(self, machine: Machine) -> int:
        return super()._longest_chunk(machine) if self._dequantises else self.depth

    def _depth_unit(self) -> int:
        """Whole words, and whole panels of the matrix's rows."""
        return max(32, self.tile.width)

    def _b_row_bytes(self) -> int:
        return self.tile.width * self.bits // 8
