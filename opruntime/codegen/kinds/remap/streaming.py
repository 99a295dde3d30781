"""Writing a large target past the caches. Only aligned cache lines can go that way, so it is staged in scratch."""

import numpy as np

from opruntime.codegen.kernel import Task
from opruntime.codegen.kinds.remap.launching import RemapCut
from opruntime.codegen.language import Expr, Pointer
from opruntime.codegen.machine import CACHE_LINE
from opruntime.codegen.schedules import (
    ceil_divide,
)

_STAGED_BYTES = 512  # gathered before they are streamed out; few, so that reading and writing overlap


def stream(source: Pointer, target: Pointer, count: Expr) -> None:
    """Copy past the caches, which spares reading the target first."""
    k, item = source.k, source.dtype.itemsize
    lanes = k.machine.lanes(source.dtype)
    head = k.at_most((-target.address & (CACHE_LINE - 1)) // item, count)
    tail = count - (count - head) % (CACHE_LINE // item)
    with k.loop(head, tail, lanes) as i:
        (target + i).store((source + i).load(lanes), stream=True)
    for start, stop in ((k.index(0), head), (tail, count)):
        with k.loop(start, stop, lanes) as i:
            mask = k.first_lanes(stop - i, lanes)
            (target + i).store((source + i).load(lanes, mask), mask)


class Writer:
    """Where a task's pieces go, one after another: into the target, or if it `streams`, through scratch."""

    @staticmethod
    def scratch_bytes(longest_piece: int) -> int:
        return ceil_divide(_STAGED_BYTES + longest_piece + CACHE_LINE, CACHE_LINE) * CACHE_LINE

    def __init__(self, k: Task, target: Pointer) -> None:
        cut = k.cut(RemapCut)
        self.k = k
        self.streams, self.staging = cut.streams.differs(0), k.scratch.of(target.dtype)
        self.address = k.variable(k.select(self.streams, self.staging, target).address)
        self.full = k.select(self.streams, self.staging.address + _STAGED_BYTES, np.iinfo(np.int64).max)
        self.written = k.variable(target.address)
        """How far the target has been streamed."""

    @property
    def place(self) -> Pointer:
        return self.k.at(self.address.value, self.staging.dtype)

    def advance(self, count: int) -> None:
        self.address.value += count * self.staging.dtype.itemsize

    def flush_if_full(self) -> None:
        """Stream up to the end of a cache line, and move the rest to the front."""
        item = self.staging.dtype.itemsize
        with self.k.when(self.address.value >= self.full):
            staged = self.address.value - self.staging.address
            rest = (self.written.value + staged) % CACHE_LINE
            self._flush(staged - rest)
            self.staging.store((self.staging + (staged - rest) // item).load(CACHE_LINE // item))
            self.address.value = self.staging.address + rest

    def finish(self) -> None:
        with self.k.when(self.streams):
            self._flush(self.address.value - self.staging.address)
            self.k.fence()

    def _flush(self, size: Expr) -> None:
        dtype = self.staging.dtype
        stream(self.staging, self.k.at(self.written.value, dtype), size // dtype.itemsize)
        self.written.value += size
