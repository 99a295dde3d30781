"""The steps that keep a stream's caches in buffers with spare rows, and that can undo a run which fails.

Spare rows hold zeros, so padding a cache costs nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import dims
from opruntime.ir.dims import Atom
from opruntime.kernels import memory
from opruntime.runtime.executor.context import BeyondKernelError, Watch
from opruntime.runtime.executor.python_steps import LinkedStep
from opruntime.runtime.executor.sizes import Sizes
from opruntime.runtime.plan.steps import PreserveStep, ReserveStep, ViewStep

_FEWEST_SPARE_ROWS = 248  # with twice the rows that are needed, an odd multiple of 8: heads then miss each other's sets


class Journal:
    """One run of a stream: the buffers under its caches, and how to put back what the run changes in them."""

    def __init__(self, buffers: dict[int, tuple[np.ndarray, np.ndarray]]) -> None:
        self.earlier = buffers
        """By the id of each array of the state: that array, and the buffer at whose start it lies."""
        self.buffers: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        """The same for this run's."""
        self.undo: list[Callable[[], None]] = []

    def roll_back(self) -> None:
        while self.undo:
            self.undo[-1]()
            self.undo.pop()


journal: ContextVar[Journal] = ContextVar("journal")


def _rows(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def link_reserve_step(step: ReserveStep) -> LinkedStep:
    pairs, axis, symbol = list(zip(step.reads, step.writes)), step.axis, dims.as_symbol(step.capacity)

    def run(values: list[Any], sizes: Sizes, watch: Watch | None) -> None:
        own, length, needed = journal.get(), values[pairs[0][0]].shape[axis], dims.evaluate(step.length, sizes)
        earlier, capacity, buffers = own.earlier, None, []
        for read, written in pairs:
            past = values[read]
            held = earlier.get(id(past))
            buffer = held[1] if held else past if past.flags.carray else None  # contiguous, aligned and writable
            if capacity is None:
                fits = buffer is not None and buffer.shape[axis] >= needed
                roomy = 2 * needed // 16 * 16 + _FEWEST_SPARE_ROWS
                capacity = needed if symbol is None else buffer.shape[axis] if fits else roomy
            if buffer is None or buffer.shape[axis] != capacity:
                buffer = _moved(past, axis, capacity)
            values[written] = buffer
            buffers.append(buffer)
        if isinstance(symbol, Atom):
            sizes[symbol] = capacity or 0
        own.undo.append(functools.partial(_clear, buffers, _rows(axis, length, needed)))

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
    pairs = list(zip(step.reads, step.writes))

    def run(values: list[Any], sizes: Sizes, watch: Watch | None) -> None:
        rows, buffers = _rows(step.axis, 0, dims.evaluate(step.length, sizes)), journal.get().buffers
        for read, written in pairs:
            values[written] = view = values[read][rows]
            buffers[id(view)] = view, values[read]

    return run
