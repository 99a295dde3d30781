"""How generated code holds a block-quantised matrix, and reads its values.

The quantised values, the scales and the zero points each lie in panels of `width` of the matrix's rows. In a panel the
rows are side by side: first the first 32-bit word of each, then the second, so a vector of words serves that many
columns of a product. A width of 1 is the matrix as its file has it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.language import BOOL, F32, I32, I64, Expr, Function, Pointer
from opruntime.codegen.structs import Struct

ONE_BLOCK = 1 << 30
"""The block size of a matrix with one scale for each row, so that all lengths share their code."""

_LONGEST_GROUP = 32  # sums of this many 4-bit products fit 16 bits


class Format(Struct):
    """Signed values are read as if they and their zero points were higher by `half` their range."""

    bits: int
    block_size: int
    signed: bool
    zeros: Literal["none", "packed", "float"]
    levels: tuple[float, ...] | None
    scale_dtype: np.dtype
    width: int

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def half(self) -> int:
        return 1 << self.bits - 1

    @property
    def top_bits(self) -> int:
        """Of each value in a word, as an int32."""
        return sum(self.half << shift for shift in range(0, 32, self.bits)) - (1 << 32)

    @property
    def group(self) -> int | None:
        """How many values a kernel's loop takes at once: whole words, within one block. None if no such run exists."""
        size = min(self.block_size & -self.block_size, _LONGEST_GROUP)
        return size if size >= self.per_word else None

    @property
    def zero_dtype(self) -> np.dtype:
        return F32 if self.zeros == "float" else I32


class MatrixArguments(Arguments[S, P]):
    """Each view's axes are (panels, entries of a row, `width`)."""

    words: P
    scales: P
    zeros: P
    length: S
    """The values in a row."""


@dataclass(frozen=True)
class Rows:
    """Some neighbouring rows of one panel. With no `lanes`, a single row."""

    format: Format
    words: Pointer
    scales: Pointer
    zeros: Pointer
    lanes: int = 0

    @classmethod
    def of(cls, format_: Format, matrix: Any, panel: Expr) -> Rows:
        """The first row of that panel, from a kernel's `MatrixArguments`."""
        words = matrix.words.of(I32) + panel * matrix.words.strides[0]
        scales = matrix.scales.of(format_.scale_dtype) + panel * matrix.scales.strides[0]
        if format_.zeros == "none":
            return cls(format_, words, scales, words)
        return cls(format_, words, scales, matrix.zeros.of(format_.zero_dtype) + panel * matrix.zeros.strides[0])

    @classmethod
    def at(cls, k: Function, format_: Format, addresses: Sequence[Expr]) -> Rows:
        """In a routine that was passed `pointers`."""
        return cls(format_, *map(k.at, addresses, (I32, format_.scale_dtype, format_.zero_dtype)))  # type: ignore[arg-type]

    @property
    def pointers(self) -> tuple[Pointer, Pointer, Pointer]:
        return self.words, self.scales, self.zeros

    def select(self, first: Expr | int, lanes: int = 0) -> Rows:
        return Rows(self.format, self.words + first, self.scales + first, self.zeros + first, lanes)

    def word(self, index: Expr) -> Expr:
        return self._word(self.words, index)

    def scale(self, block: Expr) -> Expr:
        return self._entry(self.scales, block).to(F32)

    def zero(self, block: Expr) -> Expr:
        k, format_ = block.k, self.format
        if format_.zeros == "packed":
            return self._field(self.zeros, block).to(F32)
        if format_.zeros == "float":
            return self._entry(self.zeros, block) + format_.half if format_.signed else self._entry(self.zeros, block)
        return k.constant(0 if format_.levels else format_.half, F32, self.lanes)

    def level(self, quantised: Expr) -> Expr:
        """The number that a vector of quantised values stands for, before its zero point and scale."""
        k, levels, lanes = quantised.k, self.format.levels, quantised.lanes
        if levels is None:
            return quantised.to(F32)
        result = None
        for first in range(0, len(levels), lanes):
            part = k.vector(levels[first : first + lanes], F32).permute(quantised & lanes - 1)
            result = part if result is None else k.select(quantised >= first, part, result)
        assert result is not None
        return result

    def in_place(self, word: Expr, position: int) -> tuple[Expr, float]:
        """The level at this position of some words, and what to multiply it by. Masking a value where it lies in its
        byte saves a shift, and leaves it too large by a power of two.
        """
        format_, mask = self.format, (1 << self.format.bits) - 1
        if format_.levels:
            return self.level(word >> position * format_.bits & mask), 1
        byte, place = divmod(position, format_.per_byte)
        return self.level(word >> 8 * byte & mask << place * format_.bits), 2.0 ** (-place * format_.bits)

    def across(self, position: Expr) -> Expr:
        """The value at one position of each of these rows."""
        block = position // self.format.block_size
        return (self.level(self._field(self.words, position)) - self.zero(block)) * self.scale(block)

    def along(self, first: Expr, length: Expr, lanes: int) -> Expr:
        """One row's values from `first`, a multiple of `lanes`. Those past its `length` mean nothing."""
        k, format_, last = first.k, self.format, length - 1
        per_word, first = format_.per_word, k.at_most(first, last // lanes * lanes)
        words = self.word(first // per_word).splat(lanes)
        for later in range(per_word, lanes, per_word):
            is_later = k.vector([lane >= later for lane in range(lanes)], BOOL)
            words = k.select(is_later, self.word(k.at_most(first + later, last) // per_word), words)
        shifts = k.vector([lane % per_word * format_.bits for lane in range(lanes)], I32)
        if per_word > lanes:
            shifts += (first % per_word * format_.bits).to(I32)
        positions = first if format_.block_size % lanes == 0 else k.at_most(k.vector(range(lanes), I64) + first, last)
        block = positions // format_.block_size
        return (self.level(words >> shifts & (1 << format_.bits) - 1) - self.zero(block)) * self.scale(block)

    def _entry(self, base: Pointer, index: Expr) -> Expr:
        offset = index * self.format.width
        return base.gather(offset) if index.lanes else (base + offset).load(self.lanes)

    def _word(self, base: Pointer, index: Expr) -> Expr:
        word = self._entry(base, index)
        return word ^ self.format.top_bits if self.format.signed else word

    def _field(self, base: Pointer, position: Expr) -> Expr:
        format_ = self.format
        shift = (position % format_.per_word * format_.bits).to(I32)
        return self._word(base, position // format_.per_word) >> shift & (1 << format_.bits) - 1
