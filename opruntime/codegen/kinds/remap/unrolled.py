"""The remap kernel for lines whose sizes are known when a plan is made.

The tabled kernel spends most of its time looking up which lanes go where. Here those answers are part of the code: each
pattern is a straight run of loads and constant shuffles. Rows are then cheap enough to take one at a time, so the
source is read, and the target written, from front to back.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.codegen.arguments import P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.kinds.remap.combining import Combine, join
from opruntime.codegen.kinds.remap.launching import RemapArguments, RemapCut, RemapSchedule, line_lengths
from opruntime.codegen.kinds.remap.patterns import Pattern
from opruntime.codegen.kinds.remap.streaming import Writer
from opruntime.codegen.kinds.remap.tables import ABSENT, row_runs, row_tables
from opruntime.codegen.language import I64, Expr, Pointer
from opruntime.codegen.machine import CACHE_LINE, Machine
from opruntime.codegen.schedules import (
    BoundCut,
    ceil_divide,
    own_units,
    share_evenly,
)

_LEAD_BYTES = 4096  # how far ahead the source is prefetched


class _Line(NamedTuple):
    start: Pointer
    weight: Expr

    def shifted(self, offset: Expr) -> "_Line":
        return _Line(self.start + offset, self.weight)


class UnrolledArguments(RemapArguments[S, P]):
    pieces: P
    """As `line_patterns` gives them."""
    piece_count: S


class UnrolledCut(RemapCut[S, P]):
    runs: P
    merged_offset: S


class UnrolledRemap(Kernel):
    """A unit is a row."""

    combine: Combine
    dtype: np.dtype
    taps: int
    """Source lines that are read side by side. A row that has more first merges the surplus in scratch."""
    patterns: tuple[Pattern, ...]
    is_cut: bool
    """Whether a line is more than one piece."""

    def emit(self, k: Task) -> None:
        args, cut = k.arguments(UnrolledArguments), k.cut(UnrolledCut)
        first, last = own_units(k)
        writer = Writer(k, args.target.of(self.dtype) + first * args.target_line)
        rows, left = cut.row.plane_rows, k.variable(last - first)
        plane, row = map(k.variable, k.unravel(first, [0, rows]))
        with k.repeat(lambda: left.value > 0):
            lines = self._lines(k, plane.value, row.value)
            row_divisor = cut.row.row_divisors.of(self.dtype)[row.value]
            length, step = (cut.runs.of(I64)[2 * row.value + column] for column in (0, 1))
            length = k.at_most(length, left.value)
            with k.loop(0, length) as member:
                self._write_row(k, [line.shifted(member * step) for line in lines], row_divisor, writer)
            ends_plane = row.value + length >= rows
            plane.value += k.select(rows.equals(1), length, ends_plane.to(I64))
            row.value = k.select(ends_plane, 0, row.value + length)
            left.value -= length
        writer.finish()

    def _write_row(self, k: Task, lines: Sequence[_Line], row_divisor: Expr, writer: Writer) -> None:
        args = k.arguments(UnrolledArguments)
        pieces = args.pieces.of(I64)
        with k.loop(0, args.piece_count if self.is_cut else 1) as piece:
            shifted = [line.shifted(pieces[2 * piece]) for line in lines]

            def write(pattern: Pattern) -> None:
                _PieceEmitter(k, self.combine, pattern, shifted, row_divisor).emit(writer.place)
                writer.advance(pattern.length)

            k.switch(pieces[2 * piece + 1], [functools.partial(write, pattern) for pattern in self.patterns])
            writer.flush_if_full()

    def _lines(self, k: Task, plane: Expr, row: Expr) -> list[_Line]:
        args, cut = k.arguments(UnrolledArguments), k.cut(UnrolledCut)
        source = args.source.of(self.dtype) + plane * cut.row.source_plane
        first, stop = (cut.row.tap_ends.of(I64)[row + end] for end in (0, 1))

        def line(tap: Expr) -> _Line:
            offset = cut.row.taps.of(I64)[tap]
            start = k.select(offset.equals(ABSENT), args.neutral.of(self.dtype), source + offset)
            return _Line(start, cut.row.tap_weights.of(self.dtype)[tap])

        *lines, last = (line(first + tap) for tap in range(self.taps))
        address, weight = k.variable(last.start.address), k.variable(last.weight)
        merged, lanes = (k.scratch + cut.merged_offset).of(self.dtype), k.machine.lanes(self.dtype)

        def merge(tap: Expr) -> None:
            pair = [_Line(k.at(address.value, self.dtype), weight.value), line(tap)]

            def vector(at: Expr, mask: Expr | None) -> None:
                (merged + at).store(_across(self.combine, pair, at, lanes, mask), mask)

            k.vectors(0, args.source_line, lanes, vector)
            address.value, weight.value = merged.address, 1

        with k.loop(first + self.taps, stop) as surplus:
            merge(surplus)
        return [*lines, _Line(k.at(address.value, self.dtype), weight.value)]


class UnrolledSchedule(RemapSchedule):
    kernel: UnrolledRemap

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        kernel, item = self.kernel, self.kernel.dtype.itemsize
        source_line, target_line = line_lengths(self.axes[-1], self.inner)
        row = row_tables(self.axes[:-1], source_line, 1, self.divisor, kernel.dtype, kernel.taps)
        rows = self.planes * row.plane_rows
        moved = (self.planes * row.source_plane + rows * target_line) * item
        staging_bytes = Writer.scratch_bytes(max(pattern.length for pattern in kernel.patterns) * item)
        has_surplus = np.diff(row.tap_ends).max() > kernel.taps
        scratch = staging_bytes + int(has_surplus) * source_line * item
        return UnrolledCut(
            **vars(share_evenly(threads, rows, moved / rows / 16 + 10, scratch)),
            row=row,
            streams=int(moved > machine.level3_bytes),
            runs=row_runs(row, kernel.taps),
            merged_offset=staging_bytes,
        )


def _across(combine: Combine, lines: Sequence[_Line], offset: Expr | int, lanes: int, mask: Expr | None) -> Expr:
    """The vector at this offset, combined over the lines."""
    first, *others = lines
    total = (first.start + offset).load(lanes, mask)
    if combine == "weighted":
        total *= first.weight
    for line in others:
        total = join(combine, total, (line.start + offset).load(lanes, mask), line.weight)
    return total


class _PieceEmitter:
    """A last, partial vector is moved back to end with the piece, so only a piece shorter than one needs masks."""

    def __init__(self, k: Task, combine: Combine, pattern: Pattern, lines: Sequence[_Line], row_divisor: Expr) -> None:
        self.k, self.dtype = k, row_divisor.dtype
        self.combine, self.pattern, self.lines, self.row_divisor = combine, pattern, lines, row_divisor
        self.lanes = self.k.machine.lanes(self.dtype)
        self.span = 1 + max(map(max, pattern.sources))
        self.segments: dict[int, Expr] = {}
        self.prefetched: set[int] = set()

    def emit(self, place: Pointer) -> None:
        k, pattern = self.k, self.pattern
        for start in range(0, pattern.length, self.lanes):
            at = self._moved_back(start, pattern.length)
            turns = [
                (sources, k.vector(self._vector(weights, at, 0), self.dtype))
                for turn, weights in zip(pattern.sources, pattern.weights)
                if max(sources := self._vector(turn, at, ABSENT)) != ABSENT
            ]
            total = self._neutral()
            for turn, (sources, weights) in enumerate(turns):
                value = self._collect(sources)
                first = value * weights if self.combine == "weighted" else value
                total = join(self.combine, total, value, weights) if turn else first
            if self.combine == "mean":
                total /= k.vector(self._vector(pattern.divisors, at, 1), self.dtype) * self.row_divisor
            (place + at).store(total, self._mask(pattern.length))

    def _neutral(self) -> Expr:
        args = self.k.arguments(UnrolledArguments)
        with self.k.at_entry():
            return args.neutral.of(self.dtype).load().splat(self.lanes)

    def _moved_back(self, start: int, length: int) -> int:
        return max(min(start, length - self.lanes), 0)

    def _mask(self, length: int) -> Expr | None:
        return None if length >= self.lanes else self.k.first_lanes(self.k.index(length), self.lanes)

    def _vector(self, numbers: Sequence[Any], at: int, filler: int) -> list[Any]:
        return [*numbers[at : at + self.lanes], *[filler] * self.lanes][: self.lanes]

    def _collect(self, sources: Sequence[int]) -> Expr:
        """These sources in these lanes, and the neutral value in the rest."""
        lanes = self.lanes
        if len(self.lines) == 1 and sources[0] != ABSENT and sources == list(range(sources[0], sources[0] + lanes)):
            return self._segment(sources[0])
        vector = self._neutral()
        for segment in sorted({source // lanes for source in sources if source != ABSENT}):
            start = self._moved_back(segment * lanes, self.span)
            picks = [lanes + at - start if at // lanes == segment else lane for lane, at in enumerate(sources)]
            vector = vector.shuffle(picks, self._segment(start))
        return vector

    def _segment(self, start: int) -> Expr:
        if start not in self.segments:
            self.segments[start] = _across(self.combine, self.lines, start, self.lanes, self._mask(self.span))
            item = self.dtype.itemsize
            if (cache_line := ceil_divide(start * item, CACHE_LINE)) not in self.prefetched:
                self.prefetched.add(cache_line)
                for line in self.lines:
                    (line.start + (cache_line * CACHE_LINE + _LEAD_BYTES) // item).prefetch()
        return self.segments[start]
