"""The remap kernel for any sizes.

For one vector of a target line, it loads a segment from each of the row's source lines and combines them, then permutes
the lanes to where they belong. Tables say which lines, segments and lanes, so borders, strides and channel counts need
no code: see tables.py.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.codegen.arguments import Address, P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.kinds.remap.axis_maps import AxisMap
from opruntime.codegen.kinds.remap.combining import Combine, join
from opruntime.codegen.kinds.remap.launching import RemapArguments, RemapCut, RemapSchedule, line_lengths
from opruntime.codegen.kinds.remap.streaming import stream
from opruntime.codegen.kinds.remap.tables import ABSENT, LineTables, line_tables, row_tables
from opruntime.codegen.language import BOOL, I32, I64, Expr, Variable
from opruntime.codegen.machine import CACHE_LINE, Machine
from opruntime.codegen.schedules import (
    BoundCut,
    ceil_divide,
    own_units,
    share_evenly,
)

_PIECE = 2048  # elements
_STREAMED_PIECE = 512  # short enough that reading the source and streaming out the target overlap
_SHORT_LINE = 512  # elements; the processor cannot prefetch such lines when they are read side by side
_LEAD_BYTES = 2048  # how far ahead


class TabledCut(RemapCut[S, P]):
    line: LineTables[S, P]
    leads: P
    rows: S
    band: S
    piece_count: S
    kept_offset: S
    lines_offset: S


class Remap(Kernel):
    """A unit is one piece of the line, in a band of rows."""

    combine: Combine
    dtype: np.dtype
    height: int
    """Rows in a block. They share each look at the tables."""
    whole_vectors: int = 0
    """If not 0, cells are made of runs of so many vectors, which move as one and keep their lanes."""
    reuses: bool = False
    """Whether a segment is combined over its lines only once, and kept for the later windows that overlap it."""

    def lanes(self, machine: Machine) -> int:
        return machine.lanes(self.dtype) * max(self.whole_vectors, 1)

    def emit(self, k: Task) -> None:
        _Emitter(k, self).emit()


class TabledSchedule(RemapSchedule):
    kernel: Remap

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        kernel, height, item = self.kernel, self.kernel.height, self.kernel.dtype.itemsize
        source_line, target_line = line_lengths(self.axes[-1], self.inner)
        row = row_tables(self.axes[:-1], source_line, height, self.divisor, kernel.dtype)
        rows = self.planes * row.plane_rows
        moved = (self.planes * row.source_plane + rows * target_line) * item
        streams = moved > machine.level3_bytes
        piece = _STREAMED_PIECE if streams and not kernel.reuses else _PIECE
        line = line_tables(self.axes[-1], self.inner, kernel.lanes(machine), piece, kernel.dtype)
        _, lengths, shifts, _ = line.pieces.T
        # A band of uncut lines is one run of memory, and is made a whole number of cache lines.
        band = math.lcm(height, CACHE_LINE // math.gcd(CACHE_LINE, target_line * item) if len(lengths) == 1 else 1)
        units = ceil_divide(rows, band) * len(lengths)
        staging_bytes = ceil_divide((band + 1) * int(lengths.max()) * item, CACHE_LINE) * CACHE_LINE
        kept_bytes = kernel.reuses * line.place_count * height * kernel.lanes(machine) * item
        scratch = staging_bytes + kept_bytes + int(np.diff(row.tap_ends).max()) * height * 8
        source_block = row.source_plane * height // row.plane_rows
        return TabledCut(
            **vars(share_evenly(threads, units, moved / units / 16 + band * 10, scratch)),
            row=row,
            streams=int(streams),
            line=line,
            leads=self._leads(shifts, source_block) * (streams or source_line <= _SHORT_LINE),
            rows=rows,
            band=band,
            piece_count=len(lengths),
            kept_offset=staging_bytes,
            lines_offset=staging_bytes + kept_bytes,
        )

    def _leads(self, shifts: np.ndarray, source_block: int) -> np.ndarray:
        """For each piece, the distance from what it reads to what a later piece, perhaps of a later block, will."""
        pieces = len(shifts)
        run = source_block if pieces == 1 else source_block // (pieces * self.kernel.height)
        steps = ceil_divide(_LEAD_BYTES, max(run, 1) * self.kernel.dtype.itemsize)
        blocks, later = np.divmod(np.arange(pieces) + steps, pieces)
        return blocks * source_block + shifts[later] - shifts


def choose_remap(
    machine: Machine, combine: Combine, dtype: np.dtype, axes: Sequence[AxisMap], inner: Any, rows: int, line: int
) -> Remap:
    """A block fills half of the registers: a total and a segment for each vector of each of its rows.

    The number of `rows` and the length of a source `line` are guesses, on which only the speed depends.
    """
    vectors, lanes, last = machine.registers // 4, machine.lanes(dtype), axes[-1]
    keeps_lanes = isinstance(inner, int) and inner % lanes == 0 and not last.interleaves
    whole_vectors = math.gcd(inner // lanes, vectors // 2) if keeps_lanes else 0
    height = vectors // max(whole_vectors, 1)
    # Long lines tend to fall on the same cache sets.
    if line > _SHORT_LINE:
        height = min(height, 4)
    reuses = keeps_lanes and len(axes) > 1 and last.overlaps
    return Remap(combine, dtype, height if 2 * rows > height else 1, whole_vectors, reuses)


class _Emitter:
    def __init__(self, k: Task, kernel: Remap) -> None:
        self.args, self.cut = k.arguments(RemapArguments), k.cut(TabledCut)
        self.k, self.combine, self.dtype, self.height = k, kernel.combine, kernel.dtype, kernel.height
        self.lanes, self.permutes = kernel.lanes(k.machine), not kernel.whole_vectors
        self.reuses = kernel.reuses
        self.neutral = self.args.neutral.of(self.dtype).load().splat(self.lanes)
        self.staging = k.scratch.of(self.dtype)
        self.lines = (k.scratch + self.cut.lines_offset).of(I64)
        """[tap, row]: the address of each source line of the current block."""
        self.places = k.array(self.height, I64)
        """The address at which each of its rows is stored."""

    def emit(self) -> None:
        k, line, item = self.k, self.args.target_line, self.dtype.itemsize
        streams, pieces = self.cut.streams.differs(0), self.cut.piece_count
        with k.walk(*own_units(k), [k.index(0), pieces]) as (_, (band, piece)):
            start, length, _, _ = self._piece(piece)
            first, last = k.share(self.cut.rows, self.cut.band, band)
            target = self.args.target.of(self.dtype) + (first * line + start)
            place, pitch = k.select(streams, self.staging, target), k.select(streams, length, line)
            offsets = k.vector(range(self.height), I64) * (pitch * item)
            spare = self.staging + self.cut.band * length  # for the rows of a last block that do not exist
            with k.loop(first, last, self.height) as row:
                exists = k.vector(range(self.height), I64) < last - row
                self.places.store(k.select(exists, (place + (row - first) * pitch).address + offsets, spare.address))
                self._block(row, exists, piece)
            with k.when(streams):
                joined = pieces.equals(1)
                with k.loop(0, k.select(joined, 1, last - first)) as run:
                    count = k.select(joined, last - first, 1) * length
                    stream(self.staging + run * length, target + run * line, count)
        with k.when(streams):
            k.fence()

    def _piece(self, piece: Expr) -> list[Expr]:
        return [self.cut.line.pieces.of(I64)[piece * 4 + column] for column in range(4)]

    def _range(self, table: Address, index: Expr) -> tuple[Expr, Expr]:
        ends = table.of(I64) + index
        return ends[0], ends[1]

    def _block(self, row: Expr, exists: Expr, piece: Expr) -> None:
        k, lanes = self.k, self.lanes
        (_, length, shift, first_vector), lead = self._piece(piece), self.cut.leads.of(I64)[piece]
        plane, row_in_plane = k.unravel(row, [0, self.cut.row.plane_rows])
        taps = self._range(self.cut.row.tap_ends, row_in_plane)
        self._list_lines(plane, exists, *taps)
        following = k.variable(first_vector)
        with k.loop(0, length, self.cut.line.advance) as column:  # idle lanes are stored too, and then overwritten
            vector = following.value
            following.value += 1
            totals = [k.variable(self.neutral) for _ in range(self.height)]
            with k.loop(*self._range(self.cut.line.load_ends, vector)) as load:
                read = functools.partial(self._across_lines, self.cut.line.loads.of(I64)[load] + shift, lead, *taps)
                self._route(load, self._read_once(load, read) if self.reuses else read(), totals)
            results = [total.value for total in totals]
            if self.combine == "mean":
                along = (self.cut.line.divisors.of(self.dtype) + vector * lanes).load(lanes)
                across = self.cut.row.row_divisors.of(self.dtype) + row_in_plane * self.height
                results = [result / (along * across[i]) for i, result in enumerate(results)]

            def store(mask: Expr | None) -> None:
                for i, result in enumerate(results):
                    (k.at(self.places[i], self.dtype) + column).store(result, mask)

            self._masked_if_short(length - column, store)

    def _masked_if_short(self, count: Expr, body: Callable[[Expr | None], None]) -> None:
        if self.permutes:
            self.k.either(count >= self.lanes, lambda: body(None), lambda: body(self.k.first_lanes(count, self.lanes)))
        else:
            body(None)

    def _list_lines(self, plane: Expr, exists: Expr, first_tap: Expr, last_tap: Expr) -> None:
        k = self.k
        start = self.args.source.of(self.dtype) + plane * self.cut.row.source_plane
        with k.loop(first_tap, last_tap) as tap:
            offsets = (self.cut.row.taps.of(I64) + tap * self.height).load(self.height)
            addresses = start.address + k.select(exists, offsets, 0) * self.dtype.itemsize
            addresses = k.select(offsets.equals(ABSENT), self.args.neutral.of(self.dtype).address, addresses)
            (self.lines + (tap - first_tap) * self.height).store(addresses)

    def _across_lines(self, offset: Expr, lead: Expr, first_tap: Expr, last_tap: Expr) -> list[Expr]:
        """For each row, the vector at this offset, combined over the row's source lines."""
        k, item = self.k, self.dtype.itemsize
        totals, ahead = [k.variable(self.neutral) for _ in range(self.height)], offset + lead

        def read(tap: Expr, row: int, mask: Expr | None) -> tuple[Expr, Expr]:
            line = k.at(self.lines[(tap - first_tap) * self.height + row], self.dtype)
            for part in range(0, self.lanes, CACHE_LINE // item):
                (line + ahead + part).prefetch()
            return (line + offset).load(self.lanes, mask), self.cut.row.tap_weights.of(self.dtype)[
                tap * self.height + row
            ]

        def combine(mask: Expr | None) -> None:
            for row, total in enumerate(totals):
                value, weight = read(first_tap, row, mask)
                total.value = value * weight if self.combine == "weighted" else value
            if self.combine != "copy":
                with k.loop(first_tap + 1, last_tap) as tap:
                    for row, total in enumerate(totals):
                        total.value = join(self.combine, total.value, *read(tap, row, mask))

        self._masked_if_short(self.args.source_line - offset, combine)
        return [total.value for total in totals]

    def _read_once(self, load: Expr, read: Callable[[], list[Expr]]) -> list[Expr]:
        k = self.k
        kept = (k.scratch + self.cut.kept_offset).of(self.dtype)
        places = [
            kept + (self.cut.line.places.of(I64)[load] * self.height + row) * self.lanes for row in range(self.height)
        ]
        with k.when(self.cut.line.is_new.of(BOOL)[load]):
            for place, segment in zip(places, read()):
                place.store(segment)
        return [place.load(self.lanes) for place in places]

    def _route(self, load: Expr, segments: list[Expr], totals: list[Variable]) -> None:
        """Join each row's segment to its total, in the lanes that read it."""
        k, words, all_weights = self.k, self.k.machine.lanes(I32), self.cut.line.pick_weights.of(self.dtype)
        if not self.permutes:
            for segment, total in zip(segments, totals):
                total.value = join(self.combine, total.value, segment, all_weights[load * self.lanes])
            return
        with k.loop(*self._range(self.cut.line.pick_ends, load)) as pick:
            picks = (self.cut.line.picks.of(np.dtype(np.int8)) + pick * words).load(words).to(I32)
            present = picks.reinterpret(I32 if self.dtype.itemsize == 4 else I64) >= 0
            weights = (all_weights + pick * self.lanes).load(self.lanes)
            for segment, total in zip(segments, totals):
                total.value = k.select(
                    present, join(self.combine, total.value, segment.permute(picks), weights), total.value
                )
