"""Launches as the table of words that generated code runs. The table is laid out once; each set of sizes fills it in."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime import limits
from opruntime.codegen import compiler
from opruntime.codegen.kernel import ABSOLUTE, ARENA, LENGTH, Routine, Slot
from opruntime.codegen.machine import CACHE_LINE, Machine
from opruntime.ir import dims
from opruntime.ir.dims import Dim, Size
from opruntime.lowering.steps import Launch
from opruntime.lowering.views import Buffer, View
from opruntime.runtime.arena import assign_slots
from opruntime.runtime.context import PlanDoesNotApplyError
from opruntime.runtime.sizes import Sizes, symbols_in

GUARD_BYTES = 0
"""Tests set this, a multiple of the cache line, to have that many bytes watched on both sides of every buffer."""


@dataclass
class Bound:
    """A table for one set of sizes. The workspace holds the arena, then each thread's scratch."""

    words: np.ndarray
    start: int
    stop: int
    threads: int
    arena_bytes: int
    scratch_bytes: int
    extents: list[tuple[int, int]]
    """Where each of the arena's slots starts, and how many bytes it holds."""
    tables: list[np.ndarray]
    """Arrays that the words point at."""

    @property
    def workspace_bytes(self) -> int:
        return self.arena_bytes + self.threads * self.scratch_bytes


class Table:
    """`bases` says which of a run's arrays holds each input and output buffer. Other working buffers share the arena."""

    def __init__(
        self,
        launches: Sequence[Launch],
        bases: Mapping[Buffer, int],
        machine: Machine,
        threads: int,
        estimate: Callable[[Dim], int],
    ) -> None:
        self._machine, self._threads, self._bases = machine, threads, bases
        written = (view.buffer for launch in launches for view in launch.writes)
        working = {buffer: None for buffer in written if buffer not in bases and buffer.data is None}
        self._slots = assign_slots(launches, working, estimate)
        self._slot_sizes: list[set[Dim]] = [set() for _ in set(self._slots.values())]
        for buffer, slot in self._slots.items():
            self._slot_sizes[slot].add(buffer.nbytes)
        self._words: list[int] = []
        self._sources: dict[tuple[Any, ...], int] = {}
        """What only the sizes can tell: ("size", expression), ("slot", index), ("recipe", buffer) or ("scheduled", ...)."""
        self._holes: list[tuple[int, int]] = []
        """Pairs of a word, and the source that is added to it."""
        self._schedules: dict[tuple[Any, ...], int] = {}
        self._constants: dict[int, np.ndarray] = {}
        self.records = [self._add_record(launch) for launch in launches] + [len(self._words)]
        self._template, self._hole_array = np.array(self._words, np.int64), np.array(self._holes).reshape(-1, 2)
        self._words, self._holes = [], []
        self._expressions = {
            *(key[1] for key in self._sources if key[0] == "size"),
            *(size for key in self._sources if key[0] == "recipe" for size in key[1].recipe[1]),
            *(size for _, sizes in self._schedules for size in sizes),
            *(size for sizes in self._slot_sizes for size in sizes),
        }
        self.symbols = symbols_in(self._expressions)

    def _add_record(self, launch: Launch, chain: tuple[Launch, int, str] | None = None) -> int:
        """A chain's member takes its schedule from the chain's, under a prefix."""
        start, compiled = len(self._words), compiler.load(launch.kernel, self._machine)
        if chain is None:
            chain = launch, self._schedules.setdefault((launch.schedule, launch.sizes), len(self._schedules)), ""
        self._words.append(compiled.address)
        for slot in (Slot("tasks", None, False), None, *compiled.slots):
            if slot is None:
                self._words.append(0)
            elif slot.name not in launch.arguments:
                self._words += [ABSOLUTE] * slot.is_pointer
                self._add_word(0, ("scheduled", chain[1], chain[2] + slot.name, slot.position))
            else:
                argument = launch.arguments[slot.name]
                self._add_argument(argument if slot.position is None else argument[slot.position], *chain[:2])
        for position, member in enumerate(launch.members):
            self._add_record(member, (launch, chain[1], f"{position}."))
        self._words[start + LENGTH] = len(self._words) - start
        return start

    def _add_argument(self, argument: Any, owner: Launch, schedule: int) -> None:
        if isinstance(argument, Routine):
            self._add_word(compiler.load(argument, self._machine).address)
            return
        if not isinstance(argument, View):
            self._add_word(argument)
            return
        buffer, offset = argument.buffer, argument.offset * argument.dtype.itemsize
        if buffer in owner.private:
            self._add_word(-owner.private[buffer] * buffer.dtype.itemsize)
            self._add_word(offset, ("scheduled", schedule, "private", list(owner.private).index(buffer)))
        elif buffer.data is not None:
            self._constants[id(buffer.data)] = buffer.data
            self._add_word(ABSOLUTE)
            self._add_word(offset + buffer.data.ctypes.data)
        elif buffer.recipe is not None:
            self._add_word(ABSOLUTE)
            self._add_word(offset, ("recipe", buffer))
        elif buffer in self._bases:
            self._add_word(self._bases[buffer])
            self._add_word(offset)
        else:
            self._add_word(ARENA)
            self._add_word(offset, ("slot", self._slots[buffer]))

    def _add_word(self, size: Dim, *sources: tuple[Any, ...]) -> None:
        for source in (*sources, *[("size", size)] * isinstance(size, Size)):
            self._holes.append((len(self._words), self._sources.setdefault(source, len(self._sources))))
        self._words.append(0 if isinstance(size, Size) else int(size))

    def bind(self, sizes: Sizes) -> Bound:
        value = {size: dims.evaluate(size, sizes) for size in self._expressions}
        slot_bytes = [max(map(value.__getitem__, members)) for members in self._slot_sizes]
        if max(slot_bytes, default=0) > limits.tensor_bytes:
            raise PlanDoesNotApplyError(because_of_data=True)  # the NumPy tier names the node that asks for it
        *offsets, arena_bytes = itertools.accumulate(map(_padded, slot_bytes), initial=GUARD_BYTES)
        schedules = [
            schedule(self._machine, self._threads, *map(value.__getitem__, arguments))
            for schedule, arguments in self._schedules
        ]
        numbers, tables = [], []
        for kind, key, *rest in self._sources:
            if kind == "scheduled":
                number = schedules[key][rest[0]] if rest[1] is None else schedules[key][rest[0]][rest[1]]
            elif kind == "recipe":
                number = np.ascontiguousarray(key.recipe[0](*map(value.__getitem__, key.recipe[1])), key.dtype)
            else:
                number = value[key] if kind == "size" else offsets[key]
            if isinstance(number, np.ndarray):
                tables.append(number)
                number = number.ctypes.data
            numbers.append(number)
        words = self._template.copy()
        if numbers:
            np.add.at(words, self._hole_array[:, 0], np.array(numbers, np.int64)[self._hole_array[:, 1]])
        threads = min(self._threads, max((schedule["tasks"] for schedule in schedules), default=1))
        scratch_bytes = _padded(max((schedule.get("scratch", 0) for schedule in schedules), default=0))
        start, extents = words.ctypes.data, list(zip(offsets, slot_bytes))
        return Bound(words, start, start + words.nbytes, max(threads, 1), arena_bytes, scratch_bytes, extents, tables)


def _padded(size: int) -> int:
    """Whole cache lines, and one more so that equal buffers do not fall on the same cache sets."""
    return (size + 2 * CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE + GUARD_BYTES
