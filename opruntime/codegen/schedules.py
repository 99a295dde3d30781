"""What is worked out once a run's sizes are known: how a launch is cut into tasks, and tables that depend on sizes.

Schedules and recipes are plain, hashable data. Their sizes may be symbolic in a plan, so their methods are only called
on the copy that `with_sizes` gives.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import numpy as np

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Routine, Task
from opruntime.codegen.language import Expr
from opruntime.codegen.machine import Machine
from opruntime.codegen.structs import Struct
from opruntime.ir.dims import Size

TASK_CYCLES = 12_000
"""About the least work that is worth a task of its own."""

TASKS_PER_THREAD = 16
"""Threads finish a launch about half a task apart, so tasks are small where there is work enough."""

Count: TypeAlias = Any
"""A field that is a `Dim` in a plan, and an int by the time a method runs."""

T = TypeVar("T")


class Cut(Arguments[S, P]):
    """A launch's tasks. A subclass adds the numbers and arrays that its kernel reads through `k.cut`."""

    tasks: S
    scratch: int = 0
    """The bytes that each thread needs."""


BoundCut: TypeAlias = Cut[int, np.ndarray]


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Schedule(Struct, ABC):
    """The sizes that decide how a launch is cut. Equal schedules are evaluated once."""

    @abstractmethod
    def cut(self, machine: Machine, threads: int) -> BoundCut: ...


class RowwiseSchedule(Schedule):
    """The schedule of a launch that may be part of a chain."""

    @abstractmethod
    def cut_rows(self, machine: Machine, groups: int, rows: int, block: int) -> BoundCut:
        """One task for each `block` of each group's `rows`."""


class Recipe(Struct, ABC):
    """A table that depends only on sizes. Whoever asks for it converts it to the dtype of its buffer."""

    @abstractmethod
    def make(self) -> np.ndarray: ...


def ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


def task_count(cycles: float, threads: int) -> int:
    """How many tasks to cut this much work into."""
    if threads == 1 or cycles < 2 * TASK_CYCLES:
        return 1
    # Once a launch is shared all the threads wait for it, so much smaller tasks pay if they give each of them one.
    return max(
        min(threads * TASKS_PER_THREAD, int(cycles // TASK_CYCLES)), min(threads, int(4 * cycles // TASK_CYCLES))
    )


class UnitCut(Cut[S, P]):
    """Each task takes a `block` of independent units."""

    units: S
    block: S


def share_evenly(threads: int, units: int, cycles_each: float, scratch: int = 0) -> UnitCut[int, np.ndarray]:
    block = max(1, ceil_divide(units, task_count(units * cycles_each, threads)))
    return UnitCut(tasks=ceil_divide(units, block), scratch=scratch, units=units, block=block)


def own_units(k: Task) -> tuple[Expr, Expr]:
    """The start and stop of this task's units."""
    cut = k.cut(UnitCut)
    return k.share(cut.units, cut.block)


class Evenly(RowwiseSchedule):
    """Units that all take about as long. In a chain, a unit is a row."""

    units: Count
    cycles_each: Count

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        return share_evenly(threads, self.units, self.cycles_each)

    def cut_rows(self, machine: Machine, groups: int, rows: int, block: int) -> BoundCut:
        return UnitCut(tasks=ceil_divide(rows, block), units=rows, block=block)


_WANTED, _SEQUENCE = object(), object()


def _field_names(value: Any) -> tuple[str, ...]:
    """A routine holds nothing that a run decides, so it counts as a leaf."""
    names = getattr(value, "__match_args__", ())
    return () if not names or isinstance(value, Routine) else names


def parts_of(value: Any, kind: type[T]) -> list[T]:
    """All that is of this class within nested dataclasses and sequences, such as a schedule's Sizes."""
    found, waiting = [], [value]
    while waiting:
        item = waiting.pop()
        if (role := _role(type(item), kind)) is _WANTED:  # type: ignore[arg-type]
            found.append(item)
        elif role is _SEQUENCE:
            waiting += item
        elif role:
            waiting += [getattr(item, name) for name in role]
    return found[::-1]


@functools.cache
def _role(own: Any, wanted: Any) -> Any:
    if issubclass(own, wanted):
        return _WANTED
    if issubclass(own, tuple | list):
        return _SEQUENCE
    return () if issubclass(own, Routine) else getattr(own, "__match_args__", ())


def with_sizes(value: Any, numbers: Mapping[Size, int]) -> Any:
    """A copy of a schedule or recipe in which each Size is replaced by its number."""
    kind = type(value)
    if kind is int:
        return value
    if kind is Size:
        return numbers[value]
    if kind is tuple:
        return tuple([with_sizes(item, numbers) for item in value])
    names = _field_names(value)
    return kind(*[with_sizes(getattr(value, name), numbers) for name in names]) if names else value
