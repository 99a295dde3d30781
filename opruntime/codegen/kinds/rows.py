"""The frame of kernels that fetch each result from elsewhere in their input, and hand it to a fusion."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

from opruntime.codegen.arguments import P, S
from opruntime.codegen.fusion import Evaluator, FusedArguments, Fusion
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.language import Expr
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import (
    BoundCut,
    Count,
    Schedule,
    ceil_divide,
    own_units,
    share_evenly,
)

Reader: TypeAlias = Callable[[Expr, Expr | None], Expr]
"""(column, mask) -> one vector of a row's results."""

_PART = 4096  # columns in one unit of work, so that a single long row is shared too
_CYCLES_FOR_A_ROW = 15


class RowArguments(FusedArguments[S, P]):
    shape: Sequence[S] = ()
    """The fusion's space, whose last axis is the vector axis."""


class RowKernel(Kernel):
    fusion: Fusion
    rank: int
    lanes: int

    @abstractmethod
    def reader(self, k: Task, coordinates: Sequence[Expr]) -> Reader:
        """Get ready for the row at these coordinates."""

    def emit(self, k: Task) -> None:
        args = k.arguments(RowArguments)
        *outer, length = args.shape[: self.rank]
        evaluator, parts = Evaluator(k, self.fusion, self.lanes), (length + _PART - 1) // _PART
        with k.walk(*own_units(k), [*outer, parts]) as (_, (*coordinates, part)):
            read, rows = self.reader(k, coordinates), evaluator.rows(coordinates)
            start, stop = k.share(length, k.index(_PART), part)
            k.vectors(start, stop, self.lanes, lambda at, mask: evaluator.apply(rows, at, mask, read(at, mask)))


class RowSchedule(Schedule):
    kernel: RowKernel
    rows: Count
    length: Count
    read_cycles: Count
    """For one vector."""

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        vectors = ceil_divide(min(self.length, _PART), self.kernel.lanes)
        cycles = vectors * (self.read_cycles + self.kernel.fusion.cycles) + _CYCLES_FOR_A_ROW
        return share_evenly(threads, self.rows * ceil_divide(self.length, _PART), cycles)
