"""Tiles that multiply a panel as it is packed: one row of floats at a time, or several rows of 8-bit activations."""

import functools
import operator
from typing import Literal

from opruntime.codegen.kinds.blocks.matrix import Format, Rows
from opruntime.codegen.kinds.integer_tile import I8, I16, IntegerTile, dot_instruction
from opruntime.codegen.kinds.tile import Tile
from opruntime.codegen.language import F32, I32, I64, U8, Expr, Function, Pointer, Variable
from opruntime.codegen.machine import CACHE_LINE, Machine

_AHEAD = 2048  # bytes of quantised values; panels follow one another, so this runs on into the next


class BlockTile(Tile):
    """Its parameters are the count of rows, their sums, a table of the rows' addresses, their length, and a panel's
    `Rows.pointers`. It takes the whole length, a group at a time, and scales each group's sum once.
    """

    format: Format
    parameter_count = 7

    @property
    def group(self) -> int:
        assert self.format.group is not None
        return self.format.group

    def _columns(self, k: Function) -> list[Rows]:
        panel = Rows.at(k, self.format, k.parameters[4:])
        return [panel.select(vector * self.lanes, self.lanes) for vector in range(self.vectors)]

    def _prefetch(self, panel: Rows, position: Expr) -> None:
        format_ = self.format
        ahead = position + _AHEAD * format_.per_byte // self.width
        words = (panel.words + ahead // format_.per_word * self.width).of(U8)
        for offset in range(0, self.group // format_.per_byte * self.width, CACHE_LINE):
            (words + offset).prefetch()
        scales = (panel.scales + ahead // format_.block_size * self.width).of(U8)
        for offset in range(0, self.width * format_.scale_dtype.itemsize, CACHE_LINE):
            (scales + offset).prefetch()


class RowTile(BlockTile):
    """For so few rows that dequantising the panel into memory would cost more than multiplying it."""

    def emit(self, k: Function) -> None:
        count, sums_at, table_at, length = k.parameters[:4]
        columns, whole = self._columns(k), length // self.group * self.group
        with k.loop(0, count) as row:
            a = k.at(k.at(table_at, I64)[row], F32)
            sums = [k.variable(k.constant(0, F32, self.lanes)) for _ in columns]
            with k.loop(0, whole, self.group) as first:
                self._prefetch(columns[0], first)
                self._add_group(a + first, columns, first, sums)
            # Taking zero points off last makes NaN of an infinite activation, so such a row starts again.
            failed = (functools.reduce(operator.add, (total.value for total in sums)) * 0).differs(0.0).any()
            for total in sums:
                total.value = k.select(failed, 0, total.value)
            with k.loop(k.select(failed, 0, whole), length) as position:
                for column, total in zip(columns, sums):
                    total.value = k.fma(a[position], column.across(position), total.value)
            for vector, total in enumerate(sums):
                (k.at(sums_at, F32) + (row * self.width + vector * self.lanes)).store(total.value)

    def _add_group(self, a: Pointer, columns: list[Rows], first: Expr, sums: list[Variable]) -> None:
        """Each place in a byte has a sum of its own, since each needs another factor."""
        k, format_, factors = a.k, self.format, [1.0] * self.format.per_byte
        parts = [[k.variable(k.constant(0, F32, self.lanes)) for _ in factors] for _ in columns]
        with k.loop(0, self.group // format_.per_word) as index:
            words = [column.word(first // format_.per_word + index) for column in columns]
            for position in range(format_.per_word):
                place, x = position % format_.per_byte, a[index * format_.per_word + position]
                for column, word, part in zip(columns, words, parts):
                    level, factors[place] = column.in_place(word, position)
                    part[place].value = k.fma(x, level, part[place].value)
        block, negated = first // format_.block_size, -a.load(self.group).fold(operator.add)
        for column, part, total in zip(columns, parts, sums):
            value = part[0].value
            for other, factor in zip(part[1:], factors[1:]):
                value = k.fma(other.value, factor, value)
            total.value = k.fma(k.fma(negated, column.zero(block), value), column.scale(block), total.value)


Instruction = Literal["vpdpbusd", "sdot", "vpmaddubsw"]


class ByteTile(BlockTile):
    """Its rows are those that `activations.QuantiseRows` writes. A group's products are summed exactly, as integers."""

    instruction: Instruction

    @property
    def _centres(self) -> bool:
        """Whether 8-bit values must be signed: for sdot, and because vpmaddubsw would saturate on larger ones."""
        return self.format.bits == 8 and self.instruction != "vpdpbusd"

    def _emit_rows(self, k: Function, rows: int) -> None:
        _, sums_at, table_at, length = k.parameters[:4]
        format_, columns, words = self.format, self._columns(k), self.group // 4
        starts = [k.at(k.at(table_at, I64)[row], I32) for row in range(rows)]
        # The registers go to the integer sums, so these wait in memory.
        sums = [
            [k.at(sums_at, F32) + (row * self.width + i) for i in range(0, self.width, self.lanes)]
            for row in range(rows)
        ]
        for place in (place for row in sums for place in row):
            place.store(k.constant(0, F32, self.lanes))
        with k.loop(0, (length + self.group - 1) // self.group) as group:
            self._prefetch(columns[0], group * self.group)
            a = [start + group * (words + 2) for start in starts]
            products, block = self._products(a, columns, group), group * self.group // format_.block_size
            zeros = [column.zero(block) - format_.half if self._centres else column.zero(block) for column in columns]
            scales = [column.scale(block) for column in columns]
            for row, own_products, places in zip(a, products, sums):
                scale, negated_sum = row.of(F32)[words], row.of(F32)[words + 1]
                for product, zero, other_scale, place in zip(own_products, zeros, scales, places):
                    exact = k.fma(negated_sum, zero, product.to(F32))
                    place.store(k.fma(exact, other_scale * scale, place.load(self.lanes)))

    def _products(self, a: list[Pointer], columns: list[Rows], group: Expr) -> list[list[Expr]]:
        k, format_, count = group.k, self.format, self.group // self.format.per_word
        in_halves = self.instruction == "vpmaddubsw" and format_.bits < 8
        zero = k.constant(0, I16, 2 * self.lanes) if in_halves else k.constant(0, I32, self.lanes)
        sums = [[k.variable(zero) for _ in columns] for _ in a]
        with k.loop(0, count) as index:
            for place in range(format_.per_byte):
                values = [self._bytes(column.word(group * count + index), place) for column in columns]
                for row, totals in zip(a, sums):
                    x = row[index * format_.per_byte + place].splat(self.lanes)
                    for value, total in zip(values, totals):
                        total.value = self.multiply_add(value, x, total.value)
        return [[_add_pairs(total.value) if in_halves else total.value for total in totals] for totals in sums]

    def _bytes(self, word: Expr, place: int) -> Expr:
        """The value at this place of each byte."""
        bits = self.format.bits
        if bits == 8:
            return word ^ self.format.top_bits if self._centres else word
        return word >> place * bits & 0x01010101 * ((1 << bits) - 1)

    def multiply_add(self, a: Expr, b: Expr, total: Expr) -> Expr:
        """`a` is the matrix's side."""
        if self.instruction != "vpmaddubsw":
            return IntegerTile(I32, self.rows, self.vectors, self.lanes, self.instruction).multiply_add(a, b, total)
        k, a, b = a.k, a.reinterpret(I8), b.reinterpret(I8)
        if self._centres:  # it takes one unsigned operand, so the other gets both signs
            b = k.select(a < 0, -b, b) if k.machine.has_avx512 else k.intrinsic("x86.avx2.psign.b", b, b, a)
            a = k.select(a < 0, -a, a)
        name = "x86.avx512.pmaddubs.w.512" if k.machine.has_avx512 else "x86.avx2.pmadd.ub.sw"
        pairs = k.intrinsic(name, k.constant(0, I16, 2 * self.lanes), a, b)
        return total + (_add_pairs(pairs) if self._centres else pairs)


def _add_pairs(halves: Expr) -> Expr:
    k, name = halves.k, "x86.avx512.pmaddw.d.512" if halves.lanes == 32 else "x86.avx2.pmadd.wd"
    return k.intrinsic(name, k.constant(0, I32, halves.lanes // 2), halves, k.constant(1, I16, halves.lanes))


def panel_tile(machine: Machine) -> Tile:
    """The tile for a dequantised panel. Its width is that of every packed matrix."""
    return Tile(F32, 6, machine.registers // 8, machine.lanes(F32))


def row_tile(machine: Machine, format_: Format) -> RowTile | None:
    shape = panel_tile(machine)
    return None if format_.group is None else RowTile(F32, shape.rows, shape.vectors, shape.lanes, format_)


def byte_tile(machine: Machine, format_: Format) -> ByteTile | None:
    """None where the processor has no product of bytes, or the matrix does not hold groups of integers."""
    instruction, shape = dot_instruction(machine), panel_tile(machine)
    if instruction == "portable" or format_.levels or (format_.group or 0) < 16:
        return None
    return ByteTile(
        F32, 4, shape.vectors, shape.lanes, format_, "vpmaddubsw" if instruction == "vpmaddwd" else instruction
    )
