"""The contract between a kernel and the code that launches it.

A launch is a record of 64-bit words in a table: the kernel's address, its number of tasks, the record's length, and
then its parameters, in the order in which the kernel first asked for them. Tasks may run in any order, on any thread.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self, TypeVar

from opruntime.codegen.arguments import Arguments, Parameter, lazily
from opruntime.codegen.language import I64, U8, Expr, Function, Pointer
from opruntime.codegen.machine import Machine
from opruntime.codegen.structs import Struct

ADDRESS, TASKS, LENGTH, HEADER = range(4)
"""The words at the start of a record."""

FAULT, PAUSED, SPENT, ABSOLUTE, ARENA, FIRST_ARRAY = range(6)
"""The words of `bases`: a flag that kernels set, one that loops set and their work since they last did, zero, the
arena's address, then those of the run's own arrays."""

A = TypeVar("A", bound=Arguments[Any, Any])


class Routine(ABC):
    """A generated function. Subclasses are frozen dataclasses, and equal ones share their code."""

    parameter_count: ClassVar[int]

    @abstractmethod
    def emit(self, k: Any) -> None: ...

    def function(self, machine: Machine) -> Function:
        k = Function(machine, self.parameter_count)
        self.emit(k)
        return k


class Kernel(Struct, Routine):
    """A routine that runs one task of a launch."""

    reads_all: ClassVar[bool] = True
    """False for a kernel that picks a few cells from its inputs, so that profiles do not count them whole."""

    may_pause: ClassVar[bool] = False
    """Whether it may return unfinished, to be called again: see kinds/control.py."""

    @functools.cache  # noqa: B019 - kernels live as long as their code, which is never unloaded
    def shared(self) -> Self:
        """One instance for all equal kernels, which keeps a plan small and its schedules quick to compare."""
        return self

    def function(self, machine: Machine) -> Task:
        k = Task(machine)
        self.emit(k)
        return k


class Task(Function):
    """A kernel being written."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine, 5)
        record, bases, self.task, scratch, self._first_row = self.parameters
        self.record, self.bases = self.at(record, I64), self.at(bases, I64)
        self.scratch = self.at(scratch, U8)
        """This thread's own memory, aligned to a cache line, as large as the launch's schedule asked for."""
        self._entry, self._lines = self._lines, []
        self.interface: dict[Parameter, Any] = {}
        """What the kernel has read from its record, in order."""
        self.words, self.may_fault = HEADER, False

    def arguments(self, kind: type[A]) -> A:
        """The launch's arguments, which are of this class or a subclass."""
        return lazily(kind, self._read, Parameter("arguments", ()))

    def cut(self, kind: type[A]) -> A:
        """What the launch's schedule gave, likewise."""
        return lazily(kind, self._read, Parameter("cut", ()))

    def fault(self, condition: Expr) -> None:
        """Where the data is beyond this kernel, such as an index out of range, have the NumPy tier redo the run."""
        self.may_fault = True
        with self.when(condition.any() if condition.lanes else condition):
            self.bases[FAULT] = 1

    def share(self, total: Expr, block: Expr, task: Expr | None = None) -> tuple[Expr, Expr]:
        """The start and stop of this task's block of range(total)."""
        start = (self.task if task is None else task) * block
        return start, self.at_most(start + block, total)

    def _read(self, parameter: Parameter) -> Expr | Pointer:
        if parameter not in self.interface:
            with self.at_entry():
                words = self.record + self.words
                self.interface[parameter] = self._pointer(words) if parameter.is_pointer else words[0]
            self.words += 1 + parameter.is_pointer
        return self.interface[parameter]

    def _pointer(self, words: Pointer) -> Pointer:
        # A negative base is minus the bytes in a row of a buffer that lives in scratch: see kinds/chain.py.
        base = words[0]
        private = self.scratch.address + base * self._first_row
        return self.at(self.select(base < 0, private, self.bases[self.at_least(base, 0)]) + words[1], U8)
