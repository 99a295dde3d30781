"""Running sums, products and linear recurrences along an axis. Each line is taken strictly in order."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.language import Expr
from opruntime.codegen.machine import CACHE_LINE, Machine
from opruntime.codegen.schedules import BoundCut, Count, Schedule, UnitCut, ceil_divide, own_units, share_evenly

_LINES = 4  # scanned side by side, to hide each step's latency
_STEPS = 2  # taken while a vector of totals is in a register
_WIDEST_PART = 4096  # bytes of running totals, which stay in the first-level cache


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


class RunningTotals(Kernel):
    """A unit is a `part` of one outer position's width."""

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
            with k.loop(start, stop) as unit:
                self._across(k, origin(unit), k.at_most(cut.part, args.width - unit % cut.parts * cut.part))
            return
        whole = stop - (stop - start) % _LINES
        with k.loop(start, whole, _LINES) as unit:
            self._along(k, [origin(unit + line) for line in range(_LINES)])
        with k.loop(whole, stop) as unit:
            self._along(k, [origin(unit)])

    def _neutral(self, k: Task, lanes: int = 0) -> Expr:
        """A first term of -0 keeps its sign."""
        return k.constant(1 if self.operation == "multiply" else 0 if self.is_exclusive else -0.0, self.dtype, lanes)

    def _step(self, k: Task, total: Expr, at: Expr, time: Expr, mask: Expr | None) -> Expr:
        args = k.arguments(ScanArguments)
        term = (args.x.of(self.dtype) + at).load(total.lanes, mask)
        if self.operation == "recur" and args.factors:
            factor = (args.factors.of(self.dtype) + at).load(total.lanes, mask)
            following = k.fma(k.select(time.equals(0), 0, factor), total, term)
        else:
            following = total + term if self.operation == "add" else total * term
        (args.y.of(self.dtype) + at).store(total if self.is_exclusive else following, mask)
        return following

    def _along(self, k: Task, origins: Sequence[Expr]) -> None:
        args, totals = k.arguments(ScanArguments), [k.variable(self._neutral(k)) for _ in origins]
        with k.loop(0, args.length) as time:
            for total, origin in zip(totals, origins):
                total.value = self._step(k, total.value, origin + time * args.y.strides[1], time, None)

    def _across(self, k: Task, origin: Expr, width: Expr) -> None:
        """The last vector overlaps the one before, where it finds the same results, since masked stores are slow."""
        args, lanes = k.arguments(ScanArguments), k.machine.lanes(self.dtype)
        totals, pitch = k.scratch.of(self.dtype), args.y.strides[1]
        with k.loop(0, width, lanes) as column:
            (totals + column).store(self._neutral(k, lanes))

        def advance(time: Expr, steps: int, mask: Expr | None) -> None:
            with k.loop(0, width, lanes) as column:
                total, at = (totals + column).load(lanes), origin + k.at_most(column, k.at_least(width - lanes, 0))
                for step in range(steps):
                    total = self._step(k, total, at + (time + step) * pitch, time + step, mask)
                (totals + column).store(total)

        whole = k.select(width < lanes, 0, args.length - args.length % _STEPS)
        with k.loop(0, whole, _STEPS) as time:
            advance(time, _STEPS, None)
        with k.loop(whole, args.length) as time:
            k.either(
                width < lanes, lambda: advance(time, 1, k.first_lanes(width, lanes)), lambda: advance(time, 1, None)
            )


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
            return ScanCut(tasks=cut.tasks, units=lines, block=cut.block * together, part=1, parts=self.width)
        itemsize = self.kernel.dtype.itemsize
        line = CACHE_LINE // itemsize
        wanted = max(ceil_divide(threads, self.outer), ceil_divide(self.width * itemsize, _WIDEST_PART))
        part = ceil_divide(self.width, wanted * line) * line
        parts, cycles = ceil_divide(self.width, part), self.length * (4 + part * itemsize / 16)
        return ScanCut(
            **vars(share_evenly(threads, self.outer * parts, cycles, part * itemsize)), part=part, parts=parts
        )
