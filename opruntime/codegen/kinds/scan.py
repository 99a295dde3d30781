"""Running sums, products and linear recurrences along an axis. Each line is taken strictly in order."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.language import Expr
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

_LINES = 4  # scanned side by side, to hide each step's latency
_STEPS = 2  # taken while a vector of totals is in a register
_NARROWEST_PART = 4096  # bytes; within a page, a processor fetches ahead into what another thread is writing
_WIDEST_PART = 16384  # bytes of running totals, which stay in the first-level cache
_FIRST_SPAN = 0.6  # of the length, since the second span must also read the first


class ScanArguments(Arguments[S, P]):
    x: P
    factors: P | None
    y: P
    """All three are [outer, length, width] with the same strides, of which the last is 1."""
    length: S
    width: S


class ScanCut(UnitCut[S, P]):
    part: S
    parts: S
    span: S
    spans: S


class RunningTotals(Kernel):
    """A unit is a `part` of one outer position's width.

    Where those are too few for the threads, it is a `span` of the length too, and first totals all that precedes it.
    """

    dtype: np.dtype
    operation: Literal["add", "multiply", "recur"]
    is_exclusive: bool
    is_wide: bool
    """Whether vectors run across the width. If not, a part is one line."""

    def emit(self, k: Task) -> None:
        args, cut, (start, stop) = k.arguments(ScanArguments), k.cut(ScanCut), own_units(k)

        def origin(unit: Expr) -> Expr:
            return unit // cut.parts * args.y.strides[0] + unit % cut.parts * cut.part

        if self.is_wide:
            with k.loop(start, stop) as piece:
                unit, span = k.unravel(piece, [0, cut.spans])
                width = k.at_most(cut.part, args.width - unit % cut.parts * cut.part)
                self._across(k, origin(unit), width, *k.share(args.length, cut.span, span))
            return
        whole = stop - (stop - start) % _LINES
        with k.loop(start, whole, _LINES) as unit:
            self._along(k, [origin(unit + line) for line in range(_LINES)])
        with k.loop(whole, stop) as unit:
            self._along(k, [origin(unit)])

    def _neutral(self, k: Task, lanes: int = 0) -> Expr:
        """A first term of -0 keeps its sign."""
        return k.constant(1 if self.operation == "multiply" else 0 if self.is_exclusive else -0.0, self.dtype, lanes)

    def _step(self, k: Task, total: Expr, at: Expr, time: Expr, mask: Expr | None, stores: bool = True) -> Expr:
        args = k.arguments(ScanArguments)
        term = (args.x.of(self.dtype) + at).load(total.lanes, mask)
        if self.operation == "recur" and args.factors:
            factor = (args.factors.of(self.dtype) + at).load(total.lanes, mask)
            following = k.fma(k.select(time.equals(0), 0, factor), total, term)
        else:
            following = total + term if self.operation == "add" else total * term
        if stores:
            (args.y.of(self.dtype) + at).store(total if self.is_exclusive else following, mask)
        return following

    def _along(self, k: Task, origins: Sequence[Expr]) -> None:
        args, totals = k.arguments(ScanArguments), [k.variable(self._neutral(k)) for _ in origins]
        with k.loop(0, args.length) as time:
            for total, origin in zip(totals, origins):
                total.value = self._step(k, total.value, origin + time * args.y.strides[1], time, None)

    def _across(self, k: Task, origin: Expr, width: Expr, first: Expr, stop: Expr) -> None:
        """The last vector overlaps the one before, where it finds the same results, since masked stores are slow."""
        args, lanes = k.arguments(ScanArguments), k.machine.lanes(self.dtype)
        totals, pitch = k.scratch.of(self.dtype), args.y.strides[1]
        with k.loop(0, width, lanes) as column:
            (totals + column).store(self._neutral(k, lanes))

        def advance(time: Expr, steps: int, mask: Expr | None, stores: bool) -> None:
            with k.loop(0, width, lanes) as column:
                total, at = (totals + column).load(lanes), origin + k.at_most(column, k.at_least(width - lanes, 0))
                for step in range(steps):
                    total = self._step(k, total, at + (time + step) * pitch, time + step, mask, stores)
                (totals + column).store(total)

        def sweep(low: Expr, high: Expr, steps: int, stores: bool) -> None:
            whole = k.select(width < lanes, low, high - (high - low) % steps)
            with k.loop(low, whole, steps) as time:
                advance(time, steps, None, stores)
            with k.loop(whole, high) as time:
                advance(time, 1, k.first_lanes(width, lanes), stores)

        sweep(k.index(0), first, 2 * _STEPS, stores=False)
        sweep(first, stop, _STEPS, stores=True)


class ScanSchedule(Schedule):
    kernel: RunningTotals
    outer: Count
    length: Count
    width: Count

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        if not self.kernel.is_wide:
            lines = self.outer * self.width
            # Lines that share cache lines stay on one thread.
            together = self.width if self.width > 1 else min(_LINES, ceil_divide(lines, threads))
            cut = share_evenly(threads, ceil_divide(lines, together), 2 * together * self.length)
            return ScanCut(
                tasks=cut.tasks,
                units=lines,
                block=cut.block * together,
                part=1,
                parts=self.width,
                span=self.length,
                spans=1,
            )
        itemsize = self.kernel.dtype.itemsize
        line = CACHE_LINE // itemsize
        row_bytes = self.width * itemsize
        wanted = max(
            min(ceil_divide(threads, self.outer), row_bytes // _NARROWEST_PART), ceil_divide(row_bytes, _WIDEST_PART)
        )
        part = ceil_divide(self.width, wanted * line) * line
        parts, cycles = ceil_divide(self.width, part), self.length * (4 + part * itemsize / 16)
        is_shared = 2 * self.outer * parts <= threads and task_count(cycles, threads) > 1
        span = math.ceil(_FIRST_SPAN * self.length) if is_shared else self.length
        spans = ceil_divide(self.length, span)
        cut = share_evenly(threads, self.outer * parts * spans, cycles, part * itemsize)
        return ScanCut(**vars(cut), part=part, parts=parts, span=span, spans=spans)
