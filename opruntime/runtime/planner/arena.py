"""Sharing one block of memory among a region's buffers."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from opruntime.ir.dims import Dim
from opruntime.lowering.launch import Launch
from opruntime.lowering.views import Buffer

SHARES_SLOTS = True
"""A switch for tests, like those of `lowering.optimisations`."""

_LONG_LIFE = 16  # launches


class _Life(NamedTuple):
    """Buffers that each overwrite the one before, from the launch that writes the first to the last one's last use."""

    buffers: list[Buffer]
    start: int
    size: int


def assign_slots(
    launches: Sequence[Launch], buffers: Collection[Buffer], estimate: Callable[[Dim], int]
) -> dict[Buffer, int]:
    """Give buffers that are never alive together the same slot. A slot is as large as its largest buffer.

    The assignment is right for all sizes, and tight for the estimated ones.
    """
    last_use = {view.buffer: index for index, launch in enumerate(launches) for view in (*launch.reads, *launch.writes)}
    lives = _lives(launches, buffers, last_use, functools.cache(estimate))
    stops = [last_use[life.buffers[-1]] for life in lives]
    # A small buffer that lives long, such as a saved activation, keeps a large slot from all that come after it. But
    # a slot of its own is a waste if none does, so both ways are tried.
    slots, _ = min((_assign(lives, stops, spares) for spares in (False, True)), key=lambda found: found[1])
    return {buffer: slot for life, slot in zip(lives, slots) for buffer in life.buffers}


def _lives(
    launches: Sequence[Launch], buffers: Collection[Buffer], last_use: dict[Buffer, int], estimate: Callable[[Dim], int]
) -> list[_Life]:
    lives: list[_Life] = []
    life_of: dict[Buffer, _Life] = {}
    for index, launch in enumerate(launches):
        for read, written in launch.overwritable:  # the lines that were just read are the cheapest to write
            life, is_new = life_of.get(read.buffer), written.buffer in buffers and written.buffer not in life_of
            if life is None or not is_new or life.buffers[-1] is not read.buffer or last_use[read.buffer] != index:
                continue
            if read.dtype == written.dtype and read.buffer.size == written.buffer.size == written.size:
                life.buffers.append(written.buffer)
                life_of[written.buffer] = life
        for view in launch.writes:
            if view.buffer in buffers and view.buffer not in life_of:
                life_of[view.buffer] = _Life([view.buffer], index, estimate(view.buffer.nbytes))
                lives.append(life_of[view.buffer])
    return lives


def _assign(lives: Sequence[_Life], stops: Sequence[int], spares_large_slots: bool) -> tuple[list[int], int]:
    """Each one's slot, and the bytes of them all."""
    slots: list[int] = []
    capacities: list[int] = []
    free: list[int] = []
    ending = sorted(range(len(lives)), key=stops.__getitem__)[::-1]
    for life, stop in zip(lives, stops):
        while SHARES_SLOTS and stops[ending[-1]] < life.start:
            free.append(slots[ending.pop()])
        must_fill = spares_large_slots and stop - life.start > _LONG_LIFE
        slots.append(_take(free, capacities, life.size, must_fill))
    return slots, sum(capacities)


def _take(free: list[int], capacities: list[int], size: int, must_fill: bool) -> int:
    """The smallest free slot that fits, and of those the one freed last; else the largest, grown; else a new one."""
    offered = [slot for slot in free if capacities[slot] < 2 * size] if must_fill else free
    if not offered:
        capacities.append(size)
        return len(capacities) - 1
    slot = min(reversed(offered), key=lambda slot: (capacities[slot] < size, abs(capacities[slot] - size)))
    free.remove(slot)
    capacities[slot] = max(capacities[slot], size)
    return slot
