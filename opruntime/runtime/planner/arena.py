"""Sharing one block of memory among a region's buffers."""

from collections.abc import Callable, Collection, Sequence

from opruntime.ir.dims import Dim
from opruntime.lowering.launch import Launch
from opruntime.lowering.views import Buffer

SHARES_SLOTS = True
"""A switch for tests, like those of `lowering.optimisations`."""


def assign_slots(
    launches: Sequence[Launch], buffers: Collection[Buffer], estimate: Callable[[Dim], int]
) -> dict[Buffer, int]:
    """Give buffers that are never alive together the same slot. A slot is as large as its largest buffer.

    The assignment is right for all sizes, and tight for the estimated ones.
    """
    last_use = {view.buffer: index for index, launch in enumerate(launches) for view in (*launch.reads, *launch.writes)}
    slots: dict[Buffer, int] = {}
    capacities: list[int] = []
    free: list[int] = []
    for index, launch in enumerate(launches):
        dying = {view.buffer: None for view in (*launch.reads, *launch.writes) if last_use[view.buffer] == index}
        for read, written in launch.overwritable:  # the lines that were just read are the cheapest to write
            if read.buffer in dying and read.buffer in slots and written.buffer in buffers:
                same_cells = read.dtype == written.dtype and read.buffer.size == written.buffer.size == written.size
                if same_cells and written.buffer not in slots:
                    slots[written.buffer] = slots[read.buffer]
                    del dying[read.buffer]
        for view in launch.writes:
            if view.buffer in buffers and view.buffer not in slots:
                slots[view.buffer] = _take(free, capacities, estimate(view.buffer.nbytes))
        free += [slots[buffer] for buffer in dying if buffer in slots and SHARES_SLOTS]
    return slots


def _take(free: list[int], capacities: list[int], size: int) -> int:
    """The smallest free slot that fits, and of those the one freed last; else the largest, grown; else a new one."""
    if not free:
        capacities.append(size)
        return len(capacities) - 1
    slot = min(reversed(free), key=lambda slot: (capacities[slot] < size, abs(capacities[slot] - size)))
    free.remove(slot)
    capacities[slot] = max(capacities[slot], size)
    return slot
