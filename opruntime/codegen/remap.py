"""Padding, pooling, unfolding and their adjoints, in one pass and in any layout.

In all of them a target cell combines a few source cells along each axis. For one vector of a target line, the kernel
loads a stretch from each of the row's source lines and combines them, then permutes the lanes to where they belong.
Tables say which lines, stretches and lanes, so borders, strides and channel counts need no code: see remap_tables.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from opruntime.codegen.axis_maps import AxisMap
from opruntime.codegen.formula import ARITHMETIC
from opruntime.codegen.kernel import Kernel, Task, ceil_divide, share_evenly
from opruntime.codegen.language import I32, I64, Expr, Pointer, Variable
from opruntime.codegen.machine import CACHE_LINE, Machine
from opruntime.codegen.remap_tables import ABSENT, line_tables, row_tables

Combine = Literal["copy", "sum", "mean", "weighted", "largest"]

HEIGHT = 4  # rows that share each look at the tables
_ROWS_IN_BAND = 16  # so many whole lines are whole cache lines too, whatever their length
_LEAD_BYTES = 4096  # how far ahead a line is prefetched; the processor loses track of rows that are read side by side


@dataclass(frozen=True)
class Remap(Kernel):
    """Arguments: `source` and `target`, both dense; their `source_line` and `target_line` in elements; and `neutral`,
    which a target with no source gets, repeated over a source line unless a plane is one row. A unit is one piece of the line, in a band of rows.
    """

    combine: Combine
    dtype: np.dtype
    height: int = HEIGHT

    def emit(self, k: Task) -> None:
        _Emitter(k, self).emit()

    def schedule(
        self, machine: Machine, threads: int, planes: int, axes: Sequence[AxisMap], inner: int, divisor: int
    ) -> dict[str, Any]:
        lanes, item, last = machine.lanes(self.dtype), self.dtype.itemsize, axes[-1]
        source_line, target_line = (length * width for length, width in zip(last.lengths, last.widths(inner)))
        tables = row_tables(axes[:-1], source_line, self.height, divisor, self.dtype)
        tables |= line_tables(last, inner, lanes, self.dtype)
        rows, pieces = planes * tables["plane_rows"], len(tables["pieces"])
        band = _ROWS_IN_BAND if pieces == 1 else self.height
        longest, most_taps = int(tables["pieces"][:, 1].max()), int(np.diff(tables["tap_ends"]).max())
        moved = (planes * tables["source_plane"] + rows * target_line) * item
        units = ceil_divide(rows, band) * pieces
        staging_bytes = ceil_divide((band + 1) * longest * item, CACHE_LINE) * CACHE_LINE
        return {
            **tables,
            **share_evenly(machine, threads, units, moved / units / 16 + band * 10),
            "scratch": staging_bytes + most_taps * self.height * 8,
            "staging_bytes": staging_bytes,
            "rows": rows,
            "band": band,
            "piece_count": pieces,
            "streams": int(moved > machine.level3_bytes),
        }


class _Emitter:
    def __init__(self, k: Task, kernel: Remap) -> None:
        self.k, self.combine, self.dtype, self.height = k, kernel.combine, kernel.dtype, kernel.height
        self.lanes = k.machine.lanes(self.dtype)
        self.neutral = k.pointer("neutral", self.dtype).load().splat(self.lanes)
        self.staging = k.scratch.of(self.dtype)
        self.lines = (k.scratch + k.size("staging_bytes")).of(I64)
        """[tap, row]: the address of each source line of the current block."""

    def emit(self) -> None:
        k, line = self.k, self.k.size("target_line")
        streams, pieces = k.size("streams").differs(0), k.size("piece_count")
        with k.walk(*k.share(k.size("units"), k.size("block")), [k.index(0), pieces]) as (_, (band, piece)):
            start, length, shift, first_vector = (k.pointer("pieces", I64)[piece * 4 + i] for i in range(4))
            first, last = k.share(k.size("rows"), k.size("band"), band)
            target = k.pointer("target", self.dtype) + (first * line + start)
            place, pitch = k.select(streams, self.staging, target), k.select(streams, length, line)
            spare = self.staging + k.size("band") * length  # for the rows of a last block that do not exist
            with k.loop(first, last, self.height) as row:
                rows = [row + i for i in range(self.height)]
                targets = [k.select(each < last, place + (each - first) * pitch, spare) for each in rows]
                self._block(row, targets, length, shift, first_vector)
            with k.when(streams):
                joined = pieces.equals(1)
                with k.loop(0, k.select(joined, 1, last - first)) as run:
                    count = k.select(joined, last - first, 1) * length
                    _stream(self.staging + run * length, target + run * line, count)
        with k.when(streams):
            k.fence()

    def _block(self, row: Expr, targets: list[Pointer], length: Expr, shift: Expr, first_vector: Expr) -> None:
        k, lanes = self.k, self.lanes
        plane, row_in_plane = k.unravel(row, [0, k.size("plane_rows")])
        first_tap, last_tap = self._range("tap_ends", row_in_plane)
        self._list_lines(plane, k.size("rows") - row, first_tap, last_tap)
        self.first_lines = [k.at(self.lines[i], self.dtype) for i in range(self.height)]
        with k.loop(0, length, lanes) as column:
            vector = first_vector + column // lanes
            totals = [k.variable(self.neutral) for _ in targets]
            with k.loop(*self._range("load_ends", vector)) as load:
                stretches = self._across_lines(k.pointer("loads", I64)[load] + shift, first_tap, last_tap)
                with k.loop(*self._range("pick_ends", load)) as pick:
                    self._pick(pick, stretches, totals)
            results = [total.value for total in totals]
            if self.combine == "mean":
                along = (k.pointer("divisors", self.dtype) + vector * lanes).load(lanes)
                across = k.pointer("row_divisors", self.dtype) + row_in_plane * self.height
                results = [result / (along * across[i]) for i, result in enumerate(results)]

            def store(mask: Expr | None) -> None:
                for target, result in zip(targets, results):
                    (target + column).store(result, mask)

            k.either(
                column + lanes <= length, lambda: store(None), lambda: store(k.first_lanes(length - column, lanes))
            )

    def _range(self, name: str, index: Expr) -> tuple[Expr, Expr]:
        ends = self.k.pointer(name, I64) + index
        return ends[0], ends[1]

    def _list_lines(self, plane: Expr, rows_left: Expr, first_tap: Expr, last_tap: Expr) -> None:
        k = self.k
        start = k.pointer("source", self.dtype) + plane * k.size("source_plane")
        exists = k.vector(range(self.height), I64) < rows_left
        with k.loop(first_tap, last_tap) as tap:
            offsets = (k.pointer("taps", I64) + tap * self.height).load(self.height)
            addresses = start.address + k.select(exists, offsets, 0) * self.dtype.itemsize
            addresses = k.select(offsets.equals(ABSENT), k.pointer("neutral", self.dtype).address, addresses)
            (self.lines + (tap - first_tap) * self.height).store(addresses)

    def _across_lines(self, offset: Expr, first_tap: Expr, last_tap: Expr) -> list[Expr]:
        """For each row, the vector at this offset, combined over the row's source lines."""
        k = self.k
        in_line = k.first_lanes(k.size("source_line") - offset, self.lanes)

        def weight(tap: Expr, row: int) -> Expr:
            return k.pointer("tap_weights", self.dtype)[tap * self.height + row]

        def load(line: Pointer) -> Expr:
            (line + offset + _LEAD_BYTES // self.dtype.itemsize).prefetch()
            return (line + offset).load(self.lanes, in_line)

        firsts = [load(line) for line in self.first_lines]
        if self.combine == "copy":
            return firsts
        if self.combine == "weighted":
            firsts = [value * weight(first_tap, row) for row, value in enumerate(firsts)]
        totals = [k.variable(value) for value in firsts]
        with k.loop(first_tap + 1, last_tap) as tap:
            for row, total in enumerate(totals):
                line = k.at(self.lines[(tap - first_tap) * self.height + row], self.dtype)
                value = load(line)
                total.value = self._joined(total.value, value, weight(tap, row))
        return [total.value for total in totals]

    def _pick(self, pick: Expr, stretches: list[Expr], totals: list[Variable]) -> None:
        k, words = self.k, self.k.machine.lanes(I32)
        picks = (k.pointer("picks", np.dtype(np.int8)) + pick * words).load(words).to(I32)
        present = picks.reinterpret(I32 if self.dtype.itemsize == 4 else I64) >= 0
        weights = (k.pointer("pick_weights", self.dtype) + pick * self.lanes).load(self.lanes)
        for stretch, total in zip(stretches, totals):
            joined = self._joined(total.value, stretch.permute(picks), weights)
            total.value = k.select(present, joined, total.value)

    def _joined(self, total: Expr, value: Expr, weight: Expr) -> Expr:
        match self.combine:
            case "copy":
                return value
            case "weighted":
                return self.k.fma(value, weight, total)
            case "largest":
                return ARITHMETIC["maximum"](total, value)
        return total + value


def _stream(source: Pointer, target: Pointer, count: Expr) -> None:
    """Copy past the caches, which spares reading the target first. Only whole cache lines can go that way."""
    k, item = source.k, source.dtype.itemsize
    lanes = k.machine.lanes(source.dtype)
    head = k.at_most((-target.address & (CACHE_LINE - 1)) // item, count)
    tail = count - (count - head) % (CACHE_LINE // item)
    with k.loop(head, tail, lanes) as i:
        (target + i).store((source + i).load(lanes), stream=True)
    for start, stop in ((k.index(0), head), (tail, count)):
        with k.loop(start, stop, lanes) as i:
            mask = k.first_lanes(stop - i, lanes)
            (target + i).store((source + i).load(lanes, mask), mask)
