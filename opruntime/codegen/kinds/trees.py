"""Walking down decision trees: several at a time for each row, without a branch that depends on the data."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.language import BOOL, F64, I32, I64, Expr, Pointer
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import BoundCut, Count, Schedule, UnitCut, own_units, share_evenly

MOST_TOGETHER = 8
"""Trees that are walked side by side, which hides the latency of each step's loads."""
TOTAL_LANES = 4


class WalkArguments(Arguments[S, P]):
    """The tables are those of `kernels.forest.WalkTables`."""

    x: P
    y: P
    """[rows, targets] in float64, dense."""
    columns: P
    column_count: S
    nodes: P
    roots: P
    trees: S
    depth: S
    weights: P
    voted: P | None
    targets: S
    pitch: S
    """The targets, rounded up to whole vectors where a leaf votes for all of them."""


class WalkCut(UnitCut[S, P]):
    batch: S
    """The rows that go down a group of trees while it is in cache."""


class WalkTrees(Kernel):
    dtype: np.dtype
    together: int
    votes: Literal["only", "one", "all"]
    """For which targets a leaf votes."""
    combine: Literal["add", "fmin", "fmax"]

    def emit(self, k: Task) -> None:
        args, batch, (start, stop) = k.arguments(WalkArguments), k.cut(WalkCut).batch, own_units(k)
        totals = k.scratch.of(F64)
        cells = (totals + batch * args.pitch).of(self.dtype)
        with k.loop(start, stop, batch) as first:
            rows = k.at_most(batch, stop - first)
            with k.loop(0, rows) as row:
                self._read_row(k, first + row, cells + row * args.column_count)
            with k.loop(0, rows * args.pitch) as at:
                totals[at] = 0 if self.combine == "add" else np.nan
            with k.loop(0, args.trees, self.together) as tree, k.loop(0, rows) as row:
                leaves = self._walk(k, args.roots.of(I32) + tree, cells + row * args.column_count)
                self._tally(k, leaves, totals + row * args.pitch)
            with k.nest([rows, args.targets]) as (row, target):
                total = totals[row * args.pitch + target]
                total = total if self.combine == "add" else k.select(total.differs(total), 0, total)
                args.y.of(F64)[(first + row) * args.targets + target] = total

    def _read_row(self, k: Task, row: Expr, cells: Pointer) -> None:
        args = k.arguments(WalkArguments)
        with k.loop(0, args.column_count) as at:
            column = args.columns.of(I64)[at]
            value = args.x.of(self.dtype)[row * args.x.strides[0] + (column >> 1) * args.x.strides[1]]
            cells[at] = k.select(value.differs(value) & (column & 1).to(BOOL), -np.inf, value)

    def _walk(self, k: Task, roots: Pointer, cells: Pointer) -> list[Expr]:
        """The number of the leaf that each walk reaches."""
        args, words = k.arguments(WalkArguments), 4 if self.dtype.itemsize == 4 else 8
        states = [k.variable(roots[tree].to(I64)) for tree in range(self.together)]
        level, moved = k.variable(0), k.variable(1)
        with k.repeat(lambda: (level.value < args.depth) & moved.value.differs(0)):
            moved.value, level.value = 0, level.value + 1
            for state in states:
                node = args.nodes.of(I32) + state.value
                passes = cells[node[2]] <= (node + words).of(self.dtype)[-1]
                following = node[passes].to(I64)
                moved.value, state.value = moved.value | following ^ state.value, following
        return [state.value // words for state in states]

    def _tally(self, k: Task, leaves: Sequence[Expr], totals: Pointer) -> None:
        args = k.arguments(WalkArguments)
        weights = args.weights.of(F64)

        def take_in(place: Pointer, terms: Sequence[Expr]) -> None:
            total = place.load(terms[0].lanes)
            for term in terms:
                if self.combine == "add":
                    total += term
                else:
                    beats = term < total if self.combine == "fmin" else term > total
                    total = k.select(beats | total.differs(total), term, total)
            place.store(total)

        if self.votes == "only":
            take_in(totals, [weights[leaf] for leaf in leaves])
        elif self.votes == "one" and args.voted:
            for leaf in leaves:
                take_in(totals + args.voted.of(I32)[leaf], [weights[leaf]])
        else:
            with k.loop(0, args.pitch, TOTAL_LANES) as at:
                take_in(totals + at, [(weights + (leaf * args.pitch + at)).load(TOTAL_LANES) for leaf in leaves])


class WalkSchedule(Schedule):
    rows: Count
    row_bytes: int
    cycles_each: int

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        batch = max(1, min(self.rows, machine.level2_bytes // 4 // self.row_bytes))
        return WalkCut(**vars(share_evenly(threads, self.rows, self.cycles_each, batch * self.row_bytes)), batch=batch)
