"""Launches as the table of words that generated code runs. It is laid out once, and each set of sizes fills it in."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opruntime import limits
from opruntime.codegen import compiler
from opruntime.codegen.arguments import Parameter
from opruntime.codegen.kernel import ABSOLUTE, ARENA, LENGTH, Routine
from opruntime.codegen.machine import CACHE_LINE, Machine
from opruntime.codegen.schedules import Recipe, Schedule, parts_of, with_sizes
from opruntime.codegen.structs import pick
from opruntime.ir import dims
from opruntime.ir.dims import Dim, Size
from opruntime.lowering.launch import Launch
from opruntime.lowering.views import Buffer, View
from opruntime.runtime.arena import assign_slots
from opruntime.runtime.context import PlanDoesNotApplyError
from opruntime.runtime.sizes import Sizes, symbols_in

GUARD_BYTES = 0
"""Tests set this, a multiple of the cache line, to have that many bytes watched on both sides of every buffer."""

_SIZES, _SLOTS, _FIRST_SOURCE = range(3)
Hole = tuple[int, int]
"""A number that only a run's sizes can tell: its group (sizes, slot offsets, or a source) and its place in that."""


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
    arrays: list[np.ndarray]
    """What the words point at."""

    @property
    def workspace_bytes(self) -> int:
        return self.arena_bytes + self.threads * self.scratch_bytes


class _Answer(NamedTuple):
    numbers: list[int]
    arrays: list[np.ndarray]
    tasks: int
    scratch: int


class _Source:
    """A schedule or recipe, and the words taken from it. It keeps its last answer: a new shape changes few sizes."""

    def __init__(self, group: int, function: Callable[..., Any], arguments: list[int]) -> None:
        self._group, self._function, self._arguments = group, function, arguments
        self.picks: dict[tuple[str | int, ...], int] = {}
        self._last: tuple[list[Any] | None, Any] = (None, None)

    def hole(self, *path: str | int) -> Hole:
        return self._group, self.picks.setdefault(path, len(self.picks))

    def answer(self, values: Sequence[Any]) -> _Answer:
        arguments, (last_arguments, answer) = [values[index] for index in self._arguments], self._last
        if arguments != last_arguments:
            given = self._function(*arguments)
            picked = [pick(given, path) for path in self.picks]
            arrays = [item for item in picked if isinstance(item, np.ndarray)]
            numbers = (
                [item.ctypes.data if isinstance(item, np.ndarray) else item for item in picked] if arrays else picked
            )
            answer = _Answer(numbers, arrays, getattr(given, "tasks", 1), getattr(given, "scratch", 0))
            self._last = arguments, answer
        return answer


class Table:
    """`bases` says which of a run's arrays holds each input and output. Other working buffers share the arena."""

    def __init__(
        self,
        launches: Sequence[Launch],
        bases: Mapping[Buffer, int],
        machine: Machine,
        threads: int,
        estimate: Callable[[Dim], int],
    ) -> None:
        self._machine, self._threads, self._bases = machine, threads, bases
        self._indices: dict[tuple[type, Any], int] = {}
        """The sizes, and the other arguments of sources, each with its index. The type keeps 1.0 apart from 1."""
        self._sources: dict[Any, _Source] = {}
        self._constants: dict[int, np.ndarray] = {}
        written = (view.buffer for launch in launches for view in launch.writes)
        working = {buffer: None for buffer in written if buffer not in bases and buffer.data is None}
        self._slots = assign_slots(launches, working, estimate)
        self._slot_sizes: list[set[int]] = [set() for _ in set(self._slots.values())]
        for buffer, slot in self._slots.items():
            self._slot_sizes[slot].add(self._index(buffer.nbytes))

        self._words: list[int] = []
        self._holes: list[tuple[int, Hole]] = []
        self.records = [self._add_record(launch) for launch in launches] + [len(self._words)]
        self._expressions = [expression for _, expression in self._indices]
        self._word_sizes = {place: None for _, (group, place) in self._holes if group == _SIZES}
        counts = [len(self._expressions), len(self._slot_sizes), *(len(s.picks) for s in self._sources.values())]
        starts = list(itertools.accumulate(counts, initial=0))
        self._template = np.array(self._words, np.int64)
        self._filled = np.array([word for word, _ in self._holes], np.intp)
        self._fillers = np.array([starts[group] + place for _, (group, place) in self._holes], np.intp)
        self._words, self._holes = [], []
        self.symbols = symbols_in(self._expressions)

    def _index(self, expression: Any) -> int:
        return self._indices.setdefault((type(expression), expression), len(self._indices))

    def _source(self, data: Schedule | Recipe, function: Callable[..., Any], *arguments: Any) -> _Source:
        """`function` takes the data with its sizes filled in, and then the arguments."""
        key = data, arguments
        if key not in self._sources:
            sizes = list(dict.fromkeys(parts_of(data, Size)))
            self._sources[key] = _Source(
                _FIRST_SOURCE + len(self._sources),
                lambda *numbers: function(with_sizes(data, dict(zip(sizes, numbers))), *arguments),
                list(map(self._index, sizes)),
            )
        return self._sources[key]

    def _add_record(self, launch: Launch, chain: Launch | None = None, prefix: tuple[str | int, ...] = ()) -> int:
        """A chain's member takes its cut from the chain's, under a prefix."""
        owner, start, compiled = chain or launch, len(self._words), compiler.load(launch.kernel, self._machine)
        schedule = self._source(owner.schedule, type(owner.schedule).cut, self._machine, self._threads)
        self._words.append(compiled.address)
        for parameter in (Parameter("cut", ("tasks",)), None, *compiled.parameters):
            if parameter is None:
                self._words.append(0)
            elif parameter.source == "cut":
                self._words += [ABSOLUTE] * parameter.is_pointer
                self._add_word(0, schedule.hole(*prefix, *parameter.path))
            else:
                self._add_argument(pick(launch.arguments, parameter.path), owner, schedule)
        for position, member in enumerate(launch.members):
            self._add_record(member, launch, ("members", position))
        self._words[start + LENGTH] = len(self._words) - start
        return start

    def _add_argument(self, argument: Any, owner: Launch, schedule: _Source) -> None:
        if isinstance(argument, Routine):
            self._add_word(compiler.load(argument, self._machine).address)
            return
        if not isinstance(argument, View):
            self._add_word(argument)
            return
        buffer, offset = argument.buffer, argument.offset * argument.dtype.itemsize
        if buffer in owner.private:
            self._add_word(-owner.private[buffer] * buffer.dtype.itemsize)
            self._add_word(offset, schedule.hole("private", list(owner.private).index(buffer)))
        elif buffer.data is not None:
            self._constants[id(buffer.data)] = buffer.data
            self._add_word(ABSOLUTE)
            self._add_word(offset + buffer.data.ctypes.data)
        elif buffer.recipe is not None:
            recipe = self._source(buffer.recipe, _cook, buffer.dtype)
            self._add_word(ABSOLUTE)
            self._add_word(offset, recipe.hole())
        elif buffer in self._bases:
            self._add_word(self._bases[buffer])
            self._add_word(offset)
        else:
            self._add_word(ARENA)
            self._add_word(offset, (_SLOTS, self._slots[buffer]))

    def _add_word(self, size: Dim, *holes: Hole) -> None:
        """A word that is the sum of a size and these holes."""
        if isinstance(size, Size):
            size, holes = 0, (*holes, (_SIZES, self._index(size)))
        self._holes += [(len(self._words), hole) for hole in holes]
        self._words.append(int(size))

    def bind(self, sizes: Sizes) -> Bound:
        values = dims.evaluate_all(self._expressions, sizes)
        slot_bytes = [max([values[index] for index in members]) for members in self._slot_sizes]
        if max(slot_bytes, default=0) > limits.tensor_bytes:
            raise PlanDoesNotApplyError(because_of_data=True)  # the NumPy tier names the node that asks for it
        *offsets, arena_bytes = itertools.accumulate(map(_padded, slot_bytes), initial=GUARD_BYTES)
        numbers = [value if index in self._word_sizes else 0 for index, value in enumerate(values)] + offsets
        arrays, tasks, scratch = [], 1, 0
        for source in self._sources.values():
            answer = source.answer(values)
            numbers += answer.numbers
            arrays += answer.arrays
            tasks, scratch = max(tasks, answer.tasks), max(scratch, answer.scratch)
        words = self._template.copy()
        np.add.at(words, self._filled, np.array(numbers, np.int64)[self._fillers])
        start, threads, extents = words.ctypes.data, min(self._threads, tasks), list(zip(offsets, slot_bytes))
        return Bound(words, start, start + words.nbytes, threads, arena_bytes, _padded(scratch), extents, arrays)


def _cook(recipe: Recipe, dtype: np.dtype) -> np.ndarray:
    return np.ascontiguousarray(recipe.make(), dtype)


def _padded(size: int) -> int:
    """Whole cache lines, and one more so that equal buffers do not fall on the same cache sets."""
    return (size + 2 * CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE + GUARD_BYTES
