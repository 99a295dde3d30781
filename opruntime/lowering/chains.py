"""Joining launches that work row by row, such as attention's two products and the Softmax between them."""

import collections
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from opruntime.codegen.arguments import Arguments
from opruntime.codegen.kinds.chain import Chain, ChainSchedule
from opruntime.codegen.machine import Machine
from opruntime.ir import dims
from opruntime.ir.dims import Dim
from opruntime.lowering.launch import Launch
from opruntime.lowering.views import Buffer

_LOOKAHEAD = 6  # launches that may lie between two members, such as the packing of the second one's operand
_FEWEST_ROWS = 96  # with fewer there are too few blocks to share among threads


def form_chains(
    machine: Machine, launches: Sequence[Launch], outputs: Collection[Buffer], estimate: Callable[[Dim], int]
) -> list[Launch]:
    readers = collections.Counter(buffer for launch in launches for buffer in {view.buffer for view in launch.reads})
    readers.update(outputs)
    waiting, result = collections.deque(launches), []
    while waiting:
        members = [waiting.popleft()]
        while (position := _next_member(machine, members, waiting, readers, estimate)) is not None:
            result += [waiting.popleft() for _ in range(position)]
            members.append(waiting.popleft())
        result.append(members[0] if len(members) == 1 else _chain(members, readers))
    return result


def _next_member(
    machine: Machine,
    members: Sequence[Launch],
    waiting: Sequence[Launch],
    readers: collections.Counter[Buffer],
    estimate: Callable[[Dim], int],
) -> int | None:
    """The position of the first launch that uses the chain's results, if it may join and that pays."""
    written = {view.buffer for member in members for view in member.writes}
    for position in range(min(_LOOKAHEAD, len(waiting))):
        launch = waiting[position]
        passed = written.intersection(view.buffer for view in launch.reads)
        if not passed:
            continue
        rows: list[Any] = [member.rows for member in (*members, launch)]
        if (
            None in rows
            or len({r.groups * r.count for r in rows}) > 1
            or len({r.groups for r in rows if r.tile_rows}) != 1
        ):
            return None
        for member, own in zip((*members, launch), rows):
            if not own.aligned >= passed.intersection(view.buffer for view in (*member.reads, *member.writes)):
                return None
        is_batched = any(own.groups != 1 for own in rows)
        saves_memory = all(readers[buffer] == 1 for buffer in passed)
        # Weights that overflow the second level a little are still cheaper to read again than a large tensor is.
        shared, saved = sum(estimate(own.shared_bytes) for own in rows), sum(estimate(each.nbytes) for each in passed)
        stays_in_cache = shared <= machine.level2_bytes * (1.5 if saved >= 4 * shared else 0.75)
        enough_rows = estimate(rows[0].groups * rows[0].count) >= _FEWEST_ROWS
        return position if is_batched or (saves_memory and stays_in_cache and enough_rows) else None
    return None


def _chain(members: Sequence[Launch], readers: collections.Counter[Buffer]) -> Launch:
    rows: list[Any] = [member.rows for member in members]
    groups, count = next((own.groups, own.count) for own in rows if own.tile_rows)
    read = collections.Counter(buffer for member in members for buffer in {view.buffer for view in member.reads})
    private: dict[Buffer, Dim] = {}
    for view in (view for member in members for view in member.writes):
        row = dims.exact_quotient(view.buffer.size, groups * count)
        if read[view.buffer] == readers[view.buffer] and row is not None:
            private[view.buffer] = row
    flops = sum(member.flops for member in members)
    schedules: list[Any] = [member.schedule for member in members]
    schedule = ChainSchedule(
        members=tuple(schedules),
        groups=groups,
        rows=count,
        tile_rows=math.lcm(*(own.tile_rows or 1 for own in rows)),
        flops=flops,
        row_bytes=tuple(row * buffer.dtype.itemsize for buffer, row in private.items()),
    )
    return Launch(
        Chain(),
        Arguments(),
        schedule,
        flops,
        reads=[view for member in members for view in member.reads if view.buffer not in private],
        writes=[view for member in members for view in member.writes if view.buffer not in private],
        nodes=list({node: None for member in members for node in member.nodes}),
        members=members,
        private=private,
    )
