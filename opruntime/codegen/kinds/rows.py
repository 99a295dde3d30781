"""The frame of kernels that fetch each result from elsewhere in their input, and hand it to a formula."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from opruntime.codegen.formula import Evaluator, Formula
from opruntime.codegen.kernel import Kernel, Task, ceil_divide, share_evenly
from opruntime.codegen.language import Expr
from opruntime.codegen.machine import Machine

Reader: TypeAlias = Callable[[Expr, Expr | None], Expr]
"""(column, mask) -> one vector of a row's results."""

_PART = 4096  # columns in one unit of work, so that a single long row is shared too
_CYCLES_FOR_A_ROW = 15


@dataclass(frozen=True)
class RowKernel(Kernel):
    """Arguments: `shape`, whose last axis is the vector axis, and the formula's over the same axes."""

    formula: Formula
    rank: int
    lanes: int

    @abstractmethod
    def reader(self, k: Task, coordinates: Sequence[Expr]) -> Reader:
        """Get ready for the row at these coordinates."""

    def emit(self, k: Task) -> None:
        *outer, length = k.sizes("shape", self.rank)
        evaluator, parts = Evaluator(k, self.formula, self.lanes), (length + _PART - 1) // _PART
        with k.walk(*k.share(k.size("units"), k.size("block")), [*outer, parts]) as (_, (*coordinates, part)):
            read, rows = self.reader(k, coordinates), evaluator.rows(coordinates)
            start, stop = k.share(length, k.index(_PART), part)
            k.vectors(start, stop, self.lanes, lambda at, mask: evaluator.apply(rows, at, mask, read(at, mask)))

    def schedule(self, machine: Machine, threads: int, rows: int, length: int, read_cycles: int) -> dict[str, Any]:
        cycles = ceil_divide(min(length, _PART), self.lanes) * (read_cycles + self.formula.cycles)
        return share_evenly(machine, threads, rows * ceil_divide(length, _PART), cycles + _CYCLES_FOR_A_ROW)
