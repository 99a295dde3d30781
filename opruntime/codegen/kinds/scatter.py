"""Writing a tensor at given places, in a fixed order. Each unit of work owns a share of the result, so none race."""

from collections.abc import Sequence
from typing import TypeAlias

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
    by_cell: bool = False
    """Whether each update has an index of its own, indices[outer, i, :]."""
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

            is_whole = cut.parts.equals(1)  # then the band is one run
            with k.loop(rows[0], k.select(is_whole, rows[0] + 1, rows[1])) as row:
                stop = k.select(is_whole, rows[1] * width, row * width + columns[1])
                k.vectors(row * width + columns[0], stop, lanes, start)
            if self.by_cell:
                self._cells(k, y, args.indices.of(self.index_dtype) + outer * count * width, updates, rows, columns)
            else:
                self._rows(k, y, updates, rows, columns)

    def _rows(self, k: Task, y: Pointer, updates: Pointer, rows: Span, columns: Span) -> None:
        args, lanes = k.arguments(ScatterArguments), k.machine.lanes(self.dtype)
        with k.loop(0, args.count) as i:
            row = k.index(0)
            for component, size in enumerate(args.lengths[: self.components]):
                row = row * size + from_front(
                    k, args.indices.of(self.index_dtype)[i * self.components + component], size
                )
            total, update = y + row * args.width, updates + i * args.width
            with k.when((row >= rows[0]) & (row < rows[1])):
                k.either(
                    args.width.equals(1),  # masked vectors would stall on their neighbours
                    lambda: self._take_in(total, update, 0, None),
                    lambda: k.vectors(
                        *columns, lanes, lambda at, mask: self._take_in(total + at, update + at, lanes, mask)
                    ),
                )

    def _cells(self, k: Task, y: Pointer, indices: Pointer, updates: Pointer, rows: Span, columns: Span) -> None:
        """Indices often come in runs, so a group of them is first tested for the cases that need no care."""
        args, elsewhere = k.arguments(ScatterArguments), k.array(1, self.dtype)
        length, width, is_line = args.length, args.width, args.width.equals(1)
        step = k.select(is_line, 0, 1)  # of the column, from one update to the next

        def is_own(row: Expr) -> Expr:
            return (row - rows[0]).within(rows[1] - rows[0])

        with k.loop(0, k.select(is_line, 1, args.count)) as i:
            first, stop = columns[0], k.select(is_line, args.count, columns[1])
            index, update = indices + i * width, updates + i * width

            def carefully(low: Expr, high: Expr) -> None:
                with k.loop(low, high) as at:
                    row = from_front(k, index[at], length, self.wraps)
                    self._take_in(k.select(is_own(row), y + (row * width + at * step), elsewhere), update + at, 0, None)

            whole = stop - (stop - first) % _GROUP
            with k.loop(first, whole, _GROUP) as low:
                group = (index + low).load(_GROUP).to(I64)

                def directly() -> None:
                    def singly() -> None:
                        for at in [low + lane for lane in range(_GROUP)]:
                            self._take_in(y + (index[at].to(I64) * width + at * step), update + at, 0, None)

                    row = group.lane(0)
                    is_one_row = ~is_line & ~group.differs(row).any()
                    k.either(
                        is_one_row, lambda: self._take_in(y + (row * width + low), update + low, _GROUP, None), singly
                    )

                def unless_others() -> None:
                    with k.when((is_own(group) | ~group.within(length)).any()):
                        carefully(low, low + _GROUP)

                k.either((~is_own(group)).any(), unless_others, directly)
            carefully(whole, stop)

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
        lanes, by_cell = machine.lanes(self.kernel.dtype), self.kernel.by_cell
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
