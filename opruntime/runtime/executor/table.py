"""Launches as the table of words that generated code runs. It is laid out once, and each set of sizes fills it in.

A word that only a run's sizes can tell has a relocation, as a linker's does: one of a list of numbers is added to it.
Those numbers are the values of symbolic sizes, the offsets of the arena's slots, and what schedules and recipes give.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime import limits
from opruntime.codegen.compiler import Compiled
from opruntime.codegen.kernel import ABSOLUTE, ARENA, FIRST_ARRAY, LENGTH, Routine
from opruntime.codegen.machine import CACHE_LINE, Machine
from opruntime.codegen.schedules import parts_of, with_sizes
from opruntime.codegen.structs import pick
from opruntime.ir.dims import Dim, Size, symbols_in
from opruntime.kernels import memory
from opruntime.runtime.executor.context import BeyondKernelError
from opruntime.runtime.executor.sizes import Formulas, Sizes
from opruntime.runtime.plan import launches
from opruntime.runtime.plan.launches import Call, Launch, Pointer

GUARD_BYTES = 0
"""Tests set this, a multiple of the cache line, to have that many bytes watched on both sides of every buffer."""

Path = tuple[str | int, ...]


class Target(NamedTuple):
    """What tables are linked for."""

    machine: Machine
    threads: int
    code: Mapping[Routine, Compiled]


class Bound(NamedTuple):
    """A table for one set of sizes. The workspace holds the arena, then each thread's scratch."""

    words: np.ndarray
    start: int
    threads: int
    arena_bytes: int
    scratch_bytes: int
    workspace_bytes: int
    extents: list[tuple[int, int]]
    """Where each of the arena's slots starts, and how many bytes it holds."""
    answers: list[_Answer]
    """They hold the arrays that the words point at."""


def routines_of(calls: Iterable[Call]) -> dict[Routine, None]:
    """The kernels, and the routines that they are given."""
    return dict.fromkeys(parts_of(tuple(dict.fromkeys(calls)), Routine))  # type: ignore[type-abstract]


def _getter(numbers: Sequence[int]) -> Callable[[Sequence[int]], tuple[int, ...]]:
    """Always gives a tuple, which may repeat an item."""
    return operator.itemgetter(*numbers, numbers[0]) if numbers else lambda values: ()


class _Answer(NamedTuple):
    given: tuple[int, ...]
    numbers: list[int]
    arrays: list[np.ndarray]
    tasks: int
    scratch: int


class _Source:
    """A schedule or recipe, and the numbers taken from it. It keeps its last answer: a new shape changes few sizes."""

    def __init__(self, data: Any, function: Callable[[Any], Any], size_number: Callable[[Size], int]) -> None:
        self._data, self._function = data, function
        self._sizes = list(dict.fromkeys(parts_of(data, Size)))
        self._given = _getter(list(map(size_number, self._sizes)))
        self.picks: dict[Path, int] = {}
        """The parts that are used, each with its place among the table's numbers."""
        self._last: _Answer | None = None

    def answer(self, values: Sequence[int]) -> _Answer:
        given, answer = self._given(values), self._last
        if answer is None or given != answer.given:
            made = self._function(with_sizes(self._data, dict(zip(self._sizes, given))) if given else self._data)
            picked = [pick(made, path) for path in self.picks]
            if arrays := [item for item in picked if type(item) is np.ndarray]:
                picked = [item.ctypes.data if type(item) is np.ndarray else item for item in picked]
            answer = _Answer(given, picked, arrays, getattr(made, "tasks", 1), getattr(made, "scratch", 0))
            self._last = answer
        return answer


class _Record(NamedTuple):
    """A call's words, which lack its operands. Positions count from the record's start."""

    words: list[int]
    relocations: list[tuple[int, int]]
    """Each a position and a number's place."""
    pointers: list[tuple[int, int]]
    """Each the position of a base, which an offset follows, and the operand that it points into."""
    schedule: _Source


class Table:
    """`constants` gives the address of each that the launches read."""

    def __init__(
        self,
        launched: Sequence[Launch],
        target: Target,
        constants: Mapping[int, int],
        arena: Sequence[Sequence[Dim]] = (),
        tables: Sequence[launches.Table] = (),
    ) -> None:
        self._target, self._places = target, itertools.count(len(arena))  # the slots' offsets come first
        self._sizes: dict[Dim, int] = {}
        self._size_places: dict[int, int] = {}
        """The sizes that are words, by their number among all."""
        self._sources: dict[Any, _Source] = {}
        self._slot_sizes = [_getter(list(map(self._size_number, slot))) for slot in arena]
        records = {call: self._record(call) for call in dict.fromkeys(launch.call for launch in launched)}
        words: list[int] = []
        self._relocations: tuple[list[int], ...] = [], [], [], []
        self.starts = []
        """The byte at which each launch's record starts, and then the table's end."""
        for launch in launched:
            self.starts.append(8 * len(words))
            self._add(launch, records[launch.call], words, constants, tables)
        self.starts.append(8 * len(words))
        self.symbols, self._formulas = symbols_in(self._sizes), Formulas(self._sizes)
        picked = [place for source in self._sources.values() for place in source.picks.values()]
        order = np.argsort([*range(len(arena)), *self._size_places.values(), *picked])  # as `bind` lists the numbers
        within, own, based, of_operands = (np.array(each, np.intp) for each in self._relocations)
        self._passes = [(within, order[own]), (based, order[of_operands])]  # a word is in each at most once
        del self._relocations
        self._last = np.array(words, np.int64), np.zeros(len(order), np.int64), np.zeros(0, bool), self._passes
        """The latest words and their numbers, then which of those had changed and the relocations of these."""

    def _size_number(self, size: Dim) -> int:
        return self._sizes.setdefault(size, len(self._sizes))

    def _size_place(self, size: Size) -> int:
        if (number := self._size_number(size)) not in self._size_places:
            self._size_places[number] = next(self._places)
        return self._size_places[number]

    def _source(self, key: Any, data: Any, function: Callable[[Any], Any]) -> _Source:
        if key not in self._sources:
            self._sources[key] = _Source(data, function, self._size_number)
        return self._sources[key]

    def _pick(self, source: _Source, *path: str | int) -> int:
        if path not in source.picks:
            source.picks[path] = next(self._places)
        return source.picks[path]

    def _record(self, call: Call) -> _Record:
        machine, threads, _ = self._target
        schedule = self._source(call.schedule, call.schedule, lambda sized: sized.cut(machine, threads))
        record = _Record([], [], [], schedule)
        self._write(record, call, ())
        return record

    def _write(self, record: _Record, call: Call, prefix: Path) -> None:
        """A member takes its cut from the outermost call's, under a prefix."""
        words, code = record.words, self._target.code
        start, compiled = len(words), code[call.kernel]
        words += [compiled.address, 0, 0]
        record.relocations.append((start + 1, self._pick(record.schedule, *prefix, "tasks")))
        for source, path, is_pointer in compiled.parameters:
            if source == "cut":
                words += [ABSOLUTE, 0] if is_pointer else [0]
                record.relocations.append((len(words) - 1, self._pick(record.schedule, *prefix, *path)))
                continue
            argument = pick(call.arguments, path)
            if type(argument) is Pointer:
                record.pointers.append((len(words), argument.operand))
                words.append(0)
                argument = argument.offset
            if type(argument) is Size:
                record.relocations.append((len(words), self._size_place(argument)))
                words.append(0)
            else:
                words.append(code[argument].address if isinstance(argument, Routine) else int(argument))
        for position, member in enumerate(call.members):
            self._write(record, member, (*prefix, "members", position))
        words[start + LENGTH] = len(words) - start

    def _add(
        self,
        launch: Launch,
        record: _Record,
        words: list[int],
        constants: Mapping[int, int],
        tables: Sequence[launches.Table],
    ) -> None:
        start, (within, own, based, of_operands) = len(words), self._relocations
        words += record.words
        within += [start + position for position, _ in record.relocations]
        own += [place for _, place in record.relocations]
        for position, operand in record.pointers:
            (space, number), at = launch.operands[operand], start + position
            if space == "array":
                words[at] = FIRST_ARRAY + number
                continue
            if space == "constant":
                words[at], words[at + 1] = ABSOLUTE, words[at + 1] + constants[number]
                continue
            if space == "arena":
                words[at], place = ARENA, number
            elif space == "table":
                recipe, dtype = table = tables[number]
                source = self._source(table, recipe, lambda sized, dtype=dtype: _made(sized, dtype))  # type: ignore[misc]
                words[at], place = ABSOLUTE, self._pick(source)
            else:  # a negative base is minus the bytes in a row: see codegen/kinds/chain.py
                row, place = -launch.call.row_bytes[number], self._pick(record.schedule, "private", number)
                if isinstance(row, Size):
                    based.append(at)
                    of_operands.append(self._size_place(row))
                else:
                    words[at] = row
            based.append(at + 1)
            of_operands.append(place)

    def bind(self, sizes: Sizes) -> Bound:
        values = self._formulas(sizes)
        slot_bytes = [max(members(values)) for members in self._slot_sizes]
        if max(slot_bytes, default=0) > limits.tensor_bytes:
            raise BeyondKernelError("a buffer passes opruntime.limits.tensor_bytes")
        *offsets, arena_bytes = itertools.accumulate(map(_padded, slot_bytes), initial=GUARD_BYTES)
        numbers = offsets + [values[number] for number in self._size_places]
        answers = [source.answer(values) for source in self._sources.values()]
        for answer in answers:
            numbers += answer.numbers
        tasks, scratch = max([1, *[answer.tasks for answer in answers]]), max([answer.scratch for answer in answers])
        if scratch > limits.tensor_bytes:
            raise BeyondKernelError("a kernel's scratch passes opruntime.limits.tensor_bytes")
        words = self._relocated(np.array(numbers, np.int64))
        threads, scratch = min(self._target.threads, tasks), _padded(scratch)
        extents = list(zip(offsets, slot_bytes))
        total = arena_bytes + threads * scratch
        return Bound(words, words.ctypes.data, threads, arena_bytes, scratch, total, extents, answers)

    def _relocated(self, numbers: np.ndarray) -> np.ndarray:
        """The latest words, with the differences added. From one token to the next, the same few numbers change."""
        earlier_words, earlier, had_changed, passes = self._last
        differences = numbers - earlier
        changed = differences != 0
        if changed.tobytes() != had_changed.tobytes():
            passes = [
                (positions[kept], places[kept]) for positions, places in self._passes for kept in [changed[places]]
            ]
        words = memory.empty(earlier_words.shape, np.int64)
        words[:] = earlier_words
        for positions, places in passes:
            words[positions] += differences[places]
        self._last = words, numbers, changed, passes
        return words


def _made(recipe: Any, dtype: np.dtype) -> np.ndarray:
    return np.ascontiguousarray(recipe.make(), dtype)


def _padded(size: int) -> int:
    """Whole cache lines, and one more so that equal buffers do not fall on the same cache sets."""
    return (size + 2 * CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE + GUARD_BYTES
