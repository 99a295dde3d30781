"""Writing a tensor at given places, in a fixed order. Each unit of work owns a share of the result, so none race."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.fusion import ARITHMETIC
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.kinds.lookup import from_front
from opruntime.codegen.language import I64, Expr, Pointer
from opruntime.codegen.machine import CACHE_LINE, Machine
from opruntime.codegen.schedules import (
    BoundCut,
    Count,
    Schedule,
    UnitCut,
    ceil_divide,
    own_units,
    share_evenly,
    task_count,
)

Span: TypeAlias = tuple[Expr, Expr]

_GROUP = 16  # indices that are looked at together
_STARTED_TOGETHER = 1024
_NARROWEST_PART = 2 * CACHE_LINE  # bytes


class ScatterArguments(Arguments[S, P]):
    y: P
    indices: P
    updates: P
    x: P | None
    lengths: Sequence[S]
    """Of the axes that an index names. Their product is `length`."""
    length: S
    count: S
    width: S


class ScatterCut(UnitCut[S, P]):
    band: S
    bands: S
    part: S
    parts: S


def _is_own(row: Expr, rows: Span) -> Expr:
    return (row - rows[0]).within(rows[1] - rows[0])


class Scatter(Kernel):
    """y[outer, indices[i], :] takes in each updates[outer, i, :], in order. All are dense.

    A unit owns a `part` of the columns of a `band` of y's rows, and skips other indices.
    """

    dtype: np.dtype
    index_dtype: np.dtype
    operation: str | None
    """A key of ARITHMETIC. With None, an update replaces what was there."""
    components: int = 1
    has_start: bool = False
    """Whether y starts as the argument `x`, rather than as zeros."""
    indexed: Literal["rows", "cells", "line"] = "rows"
    """With "cells" each update has an index of its own, indices[outer, i, :]. A "line" is that with a width of 1."""
    wraps: bool = True
    """Whether a negative index counts from the end."""

    def emit(self, k: Task) -> None:
        args, cut = k.arguments(ScatterArguments), k.cut(ScatterCut)
        lanes, length, count, width = k.machine.lanes(self.dtype), args.length, args.count, args.width
        with k.walk(*own_units(k), [k.index(0), cut.bands, cut.parts]) as (_, (outer, band, part)):
            rows, columns = k.share(length, cut.band, band), k.share(width, cut.part, part)
            origin = outer * length * width
            y, updates = args.y.of(self.dtype) + origin, args.updates.of(self.dtype) + outer * count * width

            def start(at: Expr, mask: Expr | None) -> None:
                x = args.x.of(self.dtype) + (origin + at) if self.has_start and args.x else None
                (y + at).store(k.constant(0, self.dtype, lanes) if x is None else x.load(lanes, mask), mask)

            def start_cells(low: Expr, high: Expr) -> None:
                k.vectors(low, high, lanes, start)

            indices = args.indices.of(self.index_dtype) + outer * count * width
            if self.indexed == "line":
                self._line(k, y, indices, updates, rows, start_cells)
            elif self.indexed == "cells":
                with k.loop(*rows) as row:
                    start_cells(row * width + columns[0], row * width + columns[1])
                self._cells(k, y, indices, updates, rows, columns)
            else:
                start_cells(rows[0] * width, rows[1] * width)
                self._rows(k, y, updates, rows)

    def _rows(self, k: Task, y: Pointer, updates: Pointer, rows: Span) -> None:
        args, lanes = k.arguments(ScatterArguments), k.machine.lanes(self.dtype)
        with k.loop(0, args.count) as i:
            row = k.index(0)
            for component, size in enumerate(args.lengths[: self.components]):
                row = row * size + from_front(
                    k, args.indices.of(self.index_dtype)[i * self.components + component], size
                )
            total, update = y + row * args.width, updates + i * args.width

            def singly() -> None:  # masked vectors would stall on their neighbours
                with k.loop(0, args.width) as at:
                    self._take_in(total + at, update + at, 0, None)

            def by_vectors() -> None:
                k.vectors(0, args.width, lanes, lambda at, mask: self._take_in(total + at, update + at, lanes, mask))

            with k.when(_is_own(row, rows)):
                k.either(args.width < lanes, singly, by_vectors)

    def _line(
        self, k: Task, y: Pointer, indices: Pointer, updates: Pointer, rows: Span, start: Callable[[Expr, Expr], None]
    ) -> None:
        """Indices often rise, so cells get their start only just before they are needed, and are then in cache."""
        started = k.variable(rows[0])

        def start_up_to(stop: Expr) -> None:
            start(started.value, stop)
            started.value = stop

        def quickly(low: Expr, group: Expr) -> None:
            with k.repeat(lambda: (group >= started.value).any()):
                start_up_to(k.at_most(started.value + _STARTED_TOGETHER, rows[1]))
            for at in [low + lane for lane in range(_GROUP)]:
                self._take_in(y + indices[at], updates + at, 0, None)

        def place(row: Expr, at: Expr) -> Pointer:
            with k.when(_is_own(row, (started.value, rows[1])), rarely=True):
                start_up_to(k.at_most(row + _STARTED_TOGETHER, rows[1]))
            return y + row

        self._in_groups(k, indices, updates, rows, (k.index(0), k.arguments(ScatterArguments).count), place, quickly)
        start_up_to(rows[1])

    def _cells(self, k: Task, y: Pointer, indices: Pointer, updates: Pointer, rows: Span, columns: Span) -> None:
        args = k.arguments(ScatterArguments)
        with k.loop(0, args.count) as i:
            index, update = indices + i * args.width, updates + i * args.width

            def place(row: Expr, at: Expr) -> Pointer:
                return y + (row.to(I64) * args.width + at)

            def quickly(low: Expr, group: Expr) -> None:
                def singly() -> None:
                    for at in [low + lane for lane in range(_GROUP)]:
                        self._take_in(place(index[at], at), update + at, 0, None)

                def together() -> None:
                    self._take_in(place(index[low], low), update + low, _GROUP, None)

                k.either(group.differs(index[low].to(I64)).any(), singly, together)

            self._in_groups(k, index, update, rows, columns, place, quickly)

    def _in_groups(
        self,
        k: Task,
        indices: Pointer,
        updates: Pointer,
        rows: Span,
        span: Span,
        place: Callable[[Expr, Expr], Pointer],
        quickly: Callable[[Expr, Expr], None],
    ) -> None:
        """A group of indices that all lie in the band needs no more checks, and one wholly in other bands no work."""
        length, elsewhere = k.arguments(ScatterArguments).length, k.array(1, self.dtype)

        def carefully(low: Expr, high: Expr) -> None:
            with k.loop(low, high) as at:
                row = from_front(k, indices[at], length, self.wraps)
                self._take_in(k.select(_is_own(row, rows), place(row, at), elsewhere), updates + at, 0, None)

        whole = span[1] - (span[1] - span[0]) % _GROUP
        with k.loop(span[0], whole, _GROUP) as low:
            group = (indices + low).load(_GROUP).to(I64)

            def unless_others() -> None:
                with k.when((_is_own(group, rows) | ~group.within(length)).any()):
                    carefully(low, low + _GROUP)

            k.either((~_is_own(group, rows)).any(), unless_others, lambda: quickly(low, group))
        carefully(whole, span[1])

    def _take_in(self, total: Pointer, update: Pointer, lanes: int, mask: Expr | None) -> None:
        value = update.load(lanes, mask)
        total.store(ARITHMETIC[self.operation](total.load(lanes, mask), value) if self.operation else value, mask)


class ScatterSchedule(Schedule):
    kernel: Scatter
    outer: Count
    length: Count
    count: Count
    width: Count

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        lanes, by_cell = machine.lanes(self.kernel.dtype), self.kernel.indexed != "rows"
        cycles = 4 * (self.length * self.width / lanes + self.count * ceil_divide(self.width, 2 if by_cell else lanes))
        wanted = min(task_count(cycles, threads), ceil_divide(threads, self.outer))
        # Every band reads all the indices, which are many if each cell has one.
        narrowest = _NARROWEST_PART // self.kernel.dtype.itemsize
        part = ceil_divide(self.width, wanted * narrowest) * narrowest if by_cell else self.width
        parts = ceil_divide(self.width, part)
        band = ceil_divide(self.length, ceil_divide(wanted, parts))
        bands = ceil_divide(self.length, band)
        shared = share_evenly(threads, self.outer * bands * parts, cycles / bands / parts)
        return ScatterCut(**vars(shared), band=band, bands=bands, part=part, parts=parts)
