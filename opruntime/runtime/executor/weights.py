"""The weight store: each constant once, for all the plans and streams of a Session.

A weight that kernels read as it is stays where it is, often in its file's pages. One that they read packed is packed
once, whichever plans ask for it, and its pages are then given back.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from opruntime.codegen.machine import CACHE_LINE
from opruntime.kernels import mapped_files, memory
from opruntime.runtime.plan.constants import Constant, Constants, Packed
from opruntime.runtime.plan.launches import Call, Launch
from opruntime.runtime.plan.steps import Plan

_LARGEST_COPIED = 1 << 18  # bytes; a smaller constant is worth a place of its own that starts on a cache line

SetUp = Callable[[Call, Sequence[np.ndarray]], None]


class WeightStore:
    """Use it under the planning lock."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        """A number for each constant that has been seen: for where it lies, what it holds, or how it is made."""
        self._pinned: list[np.ndarray] = []
        """The weights that are known by their addresses."""
        self._for_kernels: dict[int, np.ndarray] = {}
        self._for_numpy: dict[int, np.ndarray] = {}

    def link(self, plan: Plan, constants: Constants, set_up: SetUp | None) -> tuple[dict[int, np.ndarray], ...]:
        """By their numbers in the plan: the constants that its launches read, and those that its registers hold."""
        arrays = {n: constants.array(each) for n, each in enumerate(plan.constants) if isinstance(each, Constant)}
        numbers = self._identify(plan, arrays)
        read = dict.fromkeys(n for launch in plan.launches for n in _constants_of(launch))
        if missing := list({numbers[n]: n for n in read if numbers[n] not in self._for_kernels}.values()):
            assert set_up is not None
            made = _make(plan, arrays, missing, set_up)
            self._for_kernels.update((numbers[n], made[n]) for n in missing)
        # A subgraph's plan takes what it captures as its own weights, and packs from where they lie.
        computed_on = {at for step in plan.numpy_steps if not step.node.subgraphs for at in step.reads}
        preset = {n: self._shared(numbers[n], arrays[n], at in computed_on) for at, n in plan.preset}
        return {n: self._for_kernels[numbers[n]] for n in read}, preset

    def _identify(self, plan: Plan, arrays: dict[int, np.ndarray]) -> dict[int, int]:
        known, numbers = self._numbers, {}
        for n, array in arrays.items():
            key: Hashable = plan.constants[n]
            if isinstance(plan.constants[n][0], int):
                key = array.ctypes.data, array.dtype, array.shape, array.strides
                self._pinned += [array] * (key not in known)
            numbers[n] = known.setdefault(key, len(known))
        for launch in plan.setup:
            operands = _constants_of(launch)
            recipe = launch.call, tuple(map(numbers.get, operands))  # what it writes has no number yet
            for position, n in enumerate(operands):
                if n not in numbers:
                    numbers[n] = known.setdefault((recipe, position), len(known))
        return numbers

    def _shared(self, number: int, array: np.ndarray, must_be_aligned: bool) -> np.ndarray:
        held = self._for_numpy.setdefault(number, array)
        if must_be_aligned and not held.flags.aligned:  # a model's file puts its tensors at any byte
            self._for_numpy[number] = _copy(held, memory.permanent(memory.of(held).size))
        return self._for_numpy[number]


def _constants_of(launch: Launch) -> list[int]:
    return [number for space, number in launch.operands if space == "constant"]


def _make(plan: Plan, arrays: dict[int, np.ndarray], wanted: Sequence[int], set_up: SetUp) -> dict[int, np.ndarray]:
    """Pack or copy these into one block, in order of use, so that prefetching runs on from each into the next."""
    constants = plan.constants
    placed = [n for n in wanted if isinstance(constants[n], Packed) or constants[n].nbytes <= _LARGEST_COPIED]
    sizes = [-(-constants[n].nbytes // CACHE_LINE) * CACHE_LINE for n in placed]
    block, made = memory.permanent(sum(sizes)), dict(arrays)
    for n, start, size in zip(placed, itertools.accumulate(sizes, initial=0), sizes):
        made[n] = _copy(arrays[n], block[start : start + size]) if n in arrays else block[start : start + size]
    kept, needed, last_reader = set(wanted), set(wanted), dict[int, int]()
    for index in reversed(range(len(plan.setup))):
        operands = _constants_of(plan.setup[index])
        if any(n in needed and n not in arrays and constants[n][1] == index for n in operands):
            needed.update(operands)
            last_reader |= {n: index for n in operands if n not in last_reader}
            last_reader[~index] = index
    spare: list[np.ndarray] = []  # what one launch handed to the next, to be used again: new pages are slow to get
    for index, launch in enumerate(plan.setup):
        if ~index in last_reader:
            operands = _constants_of(launch)
            made |= {n: _take(spare, constants[n].nbytes) for n in operands if n not in made}
            set_up(launch.call, [made[n] for n in operands])
            for n in operands:
                if last_reader[n] == index and n in arrays:
                    mapped_files.evict(arrays[n])  # runs may read it too, but most do only to mend a result
                elif last_reader[n] == index and n not in kept:
                    spare.append(made.pop(n))
    return made


def _take(spare: list[np.ndarray], size: int) -> np.ndarray:
    """The smallest spare block that is large enough, or else a new one in place of them all."""
    spare.sort(key=len)
    for position, block in enumerate(spare):
        if len(block) >= size:
            return spare.pop(position)
    spare.clear()
    return memory.permanent(size, huge_pages=False)


def _copy(array: np.ndarray, place: np.ndarray) -> np.ndarray:
    """With the same strides."""
    source = memory.of(array)
    place[: source.size] = source
    mapped_files.evict(array)
    copy = np.ndarray(array.shape, array.dtype, place, array.ctypes.data - source.ctypes.data, array.strides)
    copy.flags.writeable = False
    return copy
