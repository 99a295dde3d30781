"""A fusion run over its whole space: fused elementwise chains, broadcasts, and reductions with what follows them.

The axes are the kept ones, then the reduced ones, then the vector axis, which is either. A fusion that uses a
reduction's result, as LayerNorm and Softmax do, sweeps the reduced axes several times while they are in cache.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opruntime.codegen.arguments import P, S
from opruntime.codegen.fusion import COSTLY, REDUCTIONS, Evaluator, FusedArguments, Fusion, Instruction
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.language import BOOL, F32, Expr, Pointer
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import (
    BoundCut,
    Count,
    Cut,
    RowwiseSchedule,
    ceil_divide,
    task_count,
)

_RUN = 128  # terms that a lane adds up before they join its total, which keeps long sums accurate


class LoopsArguments(FusedArguments[S, P]):
    shape: Sequence[S]


class LoopsCut(Cut[S, P]):
    """Tasks of `block` rows by `part` columns, none of which straddles two groups of `rows` rows."""

    rows: S
    block: S
    blocks: S
    part: S
    parts: S


class Loops(Kernel):
    """A task is a block of kept positions, or a part of one's vector axis."""

    fusion: Fusion
    lanes: int
    kept_rank: int
    reduced_rank: int = 0
    across_lanes: bool = True
    """Whether a sweep runs along the vector axis. If not, each lane has a reduction of its own."""

    def emit(self, k: Task) -> None:
        _Emitter(k, self).emit()

    @property
    def reduces(self) -> bool:
        return any(each.op in REDUCTIONS for each in self.fusion.instructions)


class LoopsSchedule(RowwiseSchedule):
    kernel: Loops
    rows: Count
    reduced: Count
    length: Count
    """The positions along the kept axes, the reduced ones, and the vector axis."""

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        kernel, rows = self.kernel, self.rows
        vectors = ceil_divide(self.length, kernel.lanes)
        cycles = rows * self.reduced * vectors * kernel.fusion.cycles * kernel.lanes / machine.lanes(F32)
        wanted = task_count(cycles, threads)
        block = ceil_divide(rows, wanted)
        parts = 1 if kernel.reduces and kernel.across_lanes else ceil_divide(wanted, ceil_divide(rows, block))
        return self._cut(1, rows, block, ceil_divide(vectors, parts) * kernel.lanes)

    def cut_rows(self, machine: Machine, groups: int, rows: int, block: int) -> BoundCut:
        return self._cut(groups, rows, block, self.length)

    def _cut(self, groups: int, rows: int, block: int, part: int) -> BoundCut:
        kernel, blocks, parts = self.kernel, ceil_divide(rows, block), ceil_divide(self.length, part)
        spilled = sum(each.dtype.itemsize for each in kernel.fusion.instructions if each.op in COSTLY)
        scratch = spilled * (self.length + kernel.lanes) if kernel.reduces else 0
        return LoopsCut(
            tasks=groups * blocks * parts,
            scratch=scratch,
            rows=rows,
            block=block,
            blocks=blocks,
            part=part,
            parts=parts,
        )


class _Emitter:
    """Writes one task. Each phase evaluates what the earlier sweeps made known, and then sweeps once more."""

    def __init__(self, k: Task, kernel: Loops) -> None:
        self.args, self.cut = k.arguments(LoopsArguments), k.cut(LoopsCut)
        self.k, self.kernel, self.instructions = k, kernel, kernel.fusion.instructions
        self.evaluator = Evaluator(k, kernel.fusion, kernel.lanes)
        self.shape = self.args.shape[: kernel.kept_rank + kernel.reduced_rank + 1]
        self.swept: list[bool] = []
        """Whether each instruction's value changes within a sweep."""
        self.phase: list[int] = []
        """How many sweeps must have ended before each instruction can run."""
        for each in self.instructions:
            reduces = each.op in REDUCTIONS
            self.swept.append(not reduces and (self._moves(each) or any(self.swept[i] for i in each.arguments)))
            self.phase.append(reduces + max((self.phase[i] for i in each.arguments), default=0))

    def _moves(self, each: Instruction) -> bool:
        """Whether it is a load or store whose address changes within a sweep."""
        if each.op not in ("load", "store"):
            return False
        operand = self.kernel.fusion.operands[each.number]
        along_vector = self.kernel.across_lanes and operand.along_vector != "fixed"
        return along_vector or any(operand.moves[self.kernel.kept_rank :])

    def emit(self) -> None:
        k, kernel = self.k, self.kernel
        group, block, part = k.unravel(k.task, [0, self.cut.blocks, self.cut.parts])
        first, last = (group * self.cut.rows + row for row in k.share(self.cut.rows, self.cut.block, block))
        self.columns = k.share(self.shape[-1], self.cut.part, part)
        with k.walk(first, last, self.shape[: kernel.kept_rank]) as (_, coordinates):
            rows = self.evaluator.rows(coordinates)
            if kernel.across_lanes:
                self._phases(rows, k.index(0), None)
            else:
                k.vectors(*self.columns, kernel.lanes, lambda column, mask: self._phases(rows, column, mask))

    def _phases(self, rows: Sequence[Pointer], column: Expr, mask: Expr | None) -> None:
        known, indices = dict(self.evaluator.uniform), range(len(self.instructions))
        spilled: dict[int, Pointer] = {}
        for phase in range(max(self.phase) + 1):
            fixed = [i for i in indices if self.phase[i] == phase and not self.swept[i]]
            self.evaluator.evaluate(fixed, known, rows, column, mask)
            stores = [i for i in self.evaluator.stores if self.phase[i] == phase and self.swept[i]]
            reductions = [i for i in indices if self.phase[i] == phase + 1 and self.instructions[i].op in REDUCTIONS]
            if stores or reductions:
                known.update(self._sweep(stores, reductions, known, spilled, rows, column, mask))

    def _sweep(
        self,
        stores: list[int],
        reductions: list[int],
        known: dict[int, Expr],
        spilled: dict[int, Pointer],
        start: Sequence[Pointer],
        column: Expr,
        mask: Expr | None,
    ) -> dict[int, Expr]:
        """One pass over the reduced axes, which gives the reductions' values and adds to `spilled`."""
        k, kernel, lanes = self.k, self.kernel, self.kernel.lanes
        totals = {index: _Total(k, self.instructions[index], lanes) for index in reductions}
        earlier = dict(spilled)
        # A costly value, such as Softmax's exponential, waits in scratch for the later sweeps.
        spills = bool(reductions) and kernel.across_lanes and not kernel.reduced_rank
        places, free = {}, k.scratch
        for index, each in enumerate(self.instructions if spills else ()):
            if each.op in COSTLY:
                places[index] = free.of(each.dtype)
                free += (self.shape[-1] + lanes) * each.dtype.itemsize

        def visit(rows: Sequence[Pointer], column: Expr, mask: Expr | None) -> None:
            values = {**known, **{index: (place + column).load(lanes) for index, place in earlier.items()}}
            terms = [self.instructions[index].arguments[0] for index in reductions]
            self.evaluator.evaluate(stores + terms, values, rows, column, mask)
            for total, term in zip(totals.values(), terms):
                total.take(values[term], mask if kernel.across_lanes else None)
            for index, place in places.items():
                if index in values and index not in earlier and self.swept[index]:
                    (place + column).store(values[index])
                    spilled[index] = place

        runs = functools.partial(_runs, k, list(totals.values()))
        sizes = self.shape[kernel.kept_rank : -1]
        if kernel.across_lanes:
            with k.nest(sizes) as coordinates, runs(*self.columns, lanes) as (low, high):
                rows = self.evaluator.rows(coordinates, start, kernel.kept_rank)
                k.vectors(low, high, lanes, lambda column, mask: visit(rows, column, mask))
        else:
            with k.nest(sizes[:-1]) as outer, runs(0, sizes[-1], 1) as (low, high), k.loop(low, high) as inner:
                visit(self.evaluator.rows([*outer, inner], start, kernel.kept_rank), column, mask)
        return {index: total.result(kernel.across_lanes) for index, total in totals.items()}


class _Total:
    """A reduction under way. An extreme notes NaN on the side, which keeps its chain one instruction long."""

    def __init__(self, k: Task, each: Instruction, lanes: int) -> None:
        self.k, self.op, self.lanes = k, each.op, lanes
        is_float = each.dtype.kind == "f"
        low, high = (-math.inf, math.inf) if is_float else (np.iinfo(each.dtype).min, np.iinfo(each.dtype).max)
        neutral = {"sum": 0, "product": 1, "largest": low, "smallest": high}[each.op]
        self.neutral, self.notes_nan = k.constant(neutral, each.dtype, lanes), is_float and neutral in (low, high)
        self.running, self.total = k.variable(self.neutral), k.variable(self.neutral)
        self.saw_nan = k.variable(k.constant(False, BOOL, lanes))

    def _combine(self, a: Expr, b: Expr) -> Expr:
        if self.op == "sum":
            return a + b
        if self.op == "product":
            return a * b
        return self.k.at_least(a, b) if self.op == "largest" else self.k.at_most(a, b)

    def take(self, term: Expr, mask: Expr | None) -> None:
        term = term if mask is None else self.k.select(mask, term, self.neutral)
        self.running.value = self._combine(self.running.value, term)
        if self.notes_nan:
            self.saw_nan.value |= term.differs(term)

    def end_run(self) -> None:
        self.total.value, self.running.value = self._combine(self.total.value, self.running.value), self.neutral

    def result(self, across_lanes: bool) -> Expr:
        value, saw_nan = self._combine(self.total.value, self.running.value), self.saw_nan.value
        if across_lanes:
            value, saw_nan = value.fold(self._combine), saw_nan.any()
        return (self.k.select(saw_nan, math.nan, value) if self.notes_nan else value).splat(self.lanes)


@contextlib.contextmanager
def _runs(k: Task, totals: Sequence[_Total], low: Expr | int, high: Expr, step: int) -> Iterator[tuple[Any, Expr]]:
    """The range in runs of `_RUN` steps if any of the totals is a sum, and otherwise whole."""
    if not any(total.op == "sum" for total in totals):
        yield low, high
        return
    with k.loop(low, high, step * _RUN) as first:
        yield first, k.at_most(first + step * _RUN, high)
        for total in totals:
            total.end_run()
