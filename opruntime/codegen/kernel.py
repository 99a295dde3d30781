"""The contract between a kernel and the code that launches it.

A launch is a record of 64-bit words in a table: the kernel's address, its number of tasks, the record's length, and
then the arguments, in the order in which the kernel first asked for them. Tasks may run in any order, on any thread.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from opruntime.codegen.language import I64, U8, Expr, Function, Pointer
from opruntime.codegen.machine import Machine

ADDRESS, TASKS, LENGTH, HEADER = range(4)
"""The words at the start of a record."""

FAULT, ABSOLUTE, ARENA, FIRST_ARRAY = range(4)
"""The words of `bases`: a flag that kernels set, zero, the arena's address, then those of the run's own arrays."""

TASK_CYCLES = 12_000
"""About the least work that is worth a task of its own."""

TASKS_PER_THREAD = 16
"""Threads finish a launch about half a task apart, so tasks are small where there is work enough."""


class Slot(NamedTuple):
    """An argument: `position` picks from a sequence. A pointer takes two words, a base's index and a byte offset."""

    name: str
    position: int | None
    is_pointer: bool


class Routine(ABC):
    """A generated function. Subclasses are frozen dataclasses, and equal ones share their code."""

    parameter_count: ClassVar[int]

    @abstractmethod
    def emit(self, k: Any) -> None: ...

    def function(self, machine: Machine) -> Function:
        k = Function(machine, self.parameter_count)
        self.emit(k)
        return k


class Kernel(Routine):
    """A routine that runs one task of a launch."""

    reads_all: ClassVar[bool] = True
    """False for a kernel that picks a few cells from its inputs, so that profiles do not count them whole."""

    @functools.cache  # noqa: B019 - kernels live as long as their code, which is never unloaded
    def shared(self) -> Self:
        """One instance for all equal kernels, so that a table can tell which launches have the same schedule."""
        return self

    def function(self, machine: Machine) -> Task:
        k = Task(machine)
        self.emit(k)
        return k


class Task(Function):
    """A kernel being written, with its arguments by name."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine, 5)
        record, bases, self.task, scratch, self._first_row = self.parameters
        self.record, self.bases = self.at(record, I64), self.at(bases, I64)
        self.scratch = self.at(scratch, U8)
        """This thread's own memory, aligned to a cache line, as large as the launch's schedule asked for."""
        self._entry, self._lines = self._lines, []
        self.slots: dict[Slot, Any] = {}
        self.words, self.may_fault = HEADER, False

    def size(self, name: str, position: int | None = None) -> Expr:
        return self._argument(Slot(name, position, False), lambda word: word[0])

    def sizes(self, name: str, count: int) -> list[Expr]:
        return [self.size(name, position) for position in range(count)]

    def pointer(self, name: str, dtype: np.dtype) -> Pointer:
        def resolve(words: Pointer) -> Pointer:
            # A negative base is minus the bytes in a row of a buffer that lives in scratch: see kinds/chain.py.
            base = words[0]
            private = self.scratch.address + base * self._first_row
            return self.at(self.select(base < 0, private, self.bases[self.at_least(base, 0)]) + words[1], U8)

        return self._argument(Slot(name, None, True), resolve).of(dtype)

    def fault(self, condition: Expr) -> None:
        """Where the data is beyond this kernel, such as an index out of range, have the NumPy tier redo the run."""
        self.may_fault = True
        with self.when(condition.any() if condition.lanes else condition):
            self.bases[FAULT] = 1

    def share(self, total: Expr, block: Expr, task: Expr | None = None) -> tuple[Expr, Expr]:
        """The start and stop of this task's block of range(total)."""
        start = (self.task if task is None else task) * block
        return start, self.at_most(start + block, total)

    def _argument(self, slot: Slot, read: Callable[[Pointer], Any]) -> Any:
        if slot not in self.slots:
            with self.at_entry():
                self.slots[slot] = read(self.record + self.words)
            self.words += 1 + slot.is_pointer
        return self.slots[slot]


def ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


def task_count(cycles: float, threads: int) -> int:
    """How many tasks to cut this much work into."""
    return 1 if threads == 1 else max(1, min(threads * TASKS_PER_THREAD, int(cycles // TASK_CYCLES)))


def share_evenly(machine: Machine, threads: int, units: int, cycles_each: float) -> dict[str, Any]:
    """The schedule of a kernel whose tasks each take a `block` of independent units.

    A schedule is a function of the machine, the thread count and a run's sizes. It gives `tasks`, perhaps `scratch`
    in bytes, and any arguments that depend on how the work is cut: numbers, or arrays to be passed as pointers.
    """
    block = max(1, ceil_divide(units, task_count(units * cycles_each, threads)))
    return {"tasks": ceil_divide(units, block), "block": block, "units": units}


def cut_units(machine: Machine, groups: int, units: int, block: int, *_: int) -> dict[str, Any]:
    """The schedule of such a kernel in a chain, which has chosen the block."""
    return {"tasks": ceil_divide(units, block), "block": block, "units": units, "scratch": 0}
