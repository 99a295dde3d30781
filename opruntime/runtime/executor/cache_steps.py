"""The steps that keep a stream's caches in buffers with spare rows, and that can undo a run which fails.

Spare rows hold zeros, so padding a cache costs nothing.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from opruntime.errors import Error
from opruntime.ir import dims
from opruntime.kernels import memory
from opruntime.runtime.executor.context import BeyondKernelError, Watch
from opruntime.runtime.executor.python_steps import LinkedStep
from opruntime.runtime.executor.sizes import Formulas, Sizes
from opruntime.runtime.plan.steps import EvictStep, PreserveStep, ReserveStep, ViewStep

_shape = operator.attrgetter("shape")
_FEWEST_SPARE_ROWS = 248  # with twice the rows that are needed, an odd multiple of 8: heads then miss each other's sets


class Buffers(NamedTuple):
    """The views that a run has cut from its caches' buffers, and by the id of each, that buffer."""

    views: list[np.ndarray]
    by_id: dict[int, np.ndarray]


class Journal:
    """One run of a stream: the buffers under its caches, and how to put back what the run changes in them."""

    def __init__(self, earlier: Buffers | None) -> None:
        self.earlier, self.buffers = earlier.by_id if earlier else {}, Buffers([], {})
        self.undo: list[Callable[[], None]] = []

    def roll_back(self) -> None:
        while self.undo:
            self.undo[-1]()
            self.undo.pop()


journal: ContextVar[Journal] = ContextVar("journal")


def _rows(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def link_reserve_step(step: ReserveStep) -> LinkedStep:
    axis, symbol, needs = step.axis, dims.as_symbol(step.capacity), Formulas([step.length])
    written = slice(step.writes[0], step.writes[-1] + 1)

    def run(values: list[Any], sizes: Sizes, watch: Watch | None) -> None:
        own, pasts, (needed,) = journal.get(), list(map(values.__getitem__, step.reads)), needs(sizes)
        buffers: list[Any] = list(map(own.earlier.get, map(id, pasts), pasts))  # a fed one may serve as it is
        capacity = needed if symbol is None else buffers[0].shape[axis]
        if capacity < needed:
            capacity = 2 * needed // 16 * 16 + _FEWEST_SPARE_ROWS
        if any(map(operator.is_, buffers, pasts)) or {shape[axis] for shape in set(map(_shape, buffers))} != {capacity}:
            buffers = [
                buffer if buffer.shape[axis] == capacity and buffer.flags.carray else _moved(past, axis, capacity)
                for buffer, past in zip(buffers, pasts)
            ]
        values[written] = buffers
        if symbol is not None:
            sizes[symbol] = capacity
        own.undo.append(functools.partial(_clear, buffers, _rows(axis, pasts[0].shape[axis], needed)))

    assert step.writes == tuple(range(written.start, written.stop))
    return run


def _moved(past: np.ndarray, axis: int, capacity: int) -> np.ndarray:
    try:
        buffer = memory.untouched_zeros((*past.shape[:axis], capacity, *past.shape[axis + 1 :]), past.dtype)
    except Error as error:
        raise BeyondKernelError(str(error)) from None
    buffer[_rows(axis, 0, past.shape[axis])] = past
    return buffer


def _clear(buffers: list[np.ndarray], rows: tuple[slice, ...]) -> None:
    for buffer in buffers:
        buffer[rows] = 0


def link_preserve_step(step: PreserveStep) -> LinkedStep:
    (starts, *buffers), axis = step.reads, step.axis

    def run(values: list[Any], sizes: Sizes, watch: Watch | None) -> None:
        first = np.zeros(1, np.int64) if values[starts] is None else values[starts].reshape(-1)
        kept = dims.evaluate(step.kept, sizes)
        if not kept or (not step.is_circular and min(first.tolist(), default=kept) >= kept):
            return  # it writes only rows that were spare
        count, length = dims.evaluate_all((step.rows, step.length), sizes)
        places = first[:, None] + np.arange(count)
        batch = len(values[buffers[0]])
        places = np.broadcast_to(places % length if step.is_circular else places.clip(0, length - 1), (batch, count))
        cells = (np.arange(batch)[:, None], *[slice(None)] * (axis - 1), places)
        saved = [(values[register], values[register][cells]) for register in buffers]
        journal.get().undo.append(functools.partial(_restore, saved, cells))

    return run


def _restore(saved: list[tuple[np.ndarray, np.ndarray]], cells: tuple[Any, ...]) -> None:
    for buffer, rows in saved:
        buffer[cells] = rows


def link_view_step(step: ViewStep) -> LinkedStep:
    length = Formulas([step.length])

    def run(values: list[Any], sizes: Sizes, watch: Watch | None) -> None:
        buffers, own = list(map(values.__getitem__, step.reads)), journal.get().buffers
        views = list(map(operator.itemgetter(_rows(step.axis, 0, *length(sizes))), buffers))
        own.views.extend(views)
        own.by_id.update(zip(map(id, views), buffers))
        for register, view in zip(step.writes, views):
            values[register] = view

    return run


def link_evict_step(step: EvictStep) -> LinkedStep:
    (counts_at, *buffers), lengths = step.reads, Formulas([step.used, step.length])

    def run(values: list[Any], sizes: Sizes, watch: Watch | None) -> None:
        own, counts, (used, length) = journal.get(), values[counts_at].tolist(), lengths(sizes)
        if min(length, *counts) < 0 or max(counts) + length > used:
            raise BeyondKernelError("a cache would evict rows that it does not have")
        for read, write in zip(buffers, step.writes):
            buffer = _without_first_rows(values[read], counts, length, own) if any(counts) else values[read]
            buffer[:, :, length : used - min(counts)] = 0  # a step's padding
            values[write] = view = buffer[:, :, :length]
            own.buffers.views.append(view)
            own.buffers.by_id[id(view)] = buffer

    return run


def _without_first_rows(buffer: np.ndarray, counts: list[int], length: int, own: Journal) -> np.ndarray:
    """The buffer, starting that many rows later in its memory. The rows that a head drops become the last one's spare.

    Only where that memory ends, or batch entries differ, are the rows copied, to memory with room to slide on.
    """
    count, flat, (_, _, capacity, size) = counts[0], buffer.base, buffer.shape
    if isinstance(flat, np.ndarray) and flat.ndim == 1 and len(set(counts)) == 1:
        start = (buffer.ctypes.data - flat.ctypes.data) // buffer.itemsize + count * size
        if start + buffer.size <= flat.size:
            dropped = _rows(2, 0, count)
            own.undo.append(functools.partial(_restore, [(buffer, buffer[dropped].copy())], dropped))
            buffer[dropped] = 0
            return flat[start : start + buffer.size].reshape(buffer.shape)
    moved = memory.untouched_zeros([buffer.size + capacity * size], buffer.dtype)[: buffer.size].reshape(buffer.shape)
    for target, source, first in zip(moved, buffer, counts):
        target[:, :length] = source[:, first : first + length]
    return moved
