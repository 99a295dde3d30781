"""Joining launches that work row by row, such as attention's two products and the Softmax between them."""

import collections
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from opruntime.codegen.kernel import ceil_divide, task_count
from opruntime.codegen.kinds.chain import Chain
from opruntime.codegen.machine import CACHE_LINE, Machine
from opruntime.ir import dims
from opruntime.ir.dims import Dim
from opruntime.lowering.steps import Launch
from opruntime.lowering.views import Buffer

_LOOKAHEAD = 6  # launches that may lie between two members, such as the packing of the second one's operand
_FEWEST_ROWS = 96  # with fewer there are too few blocks to share among threads
_SMALLEST_BLOCK = 12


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
        stays_in_cache = sum(estimate(own.shared_bytes) for own in rows) <= machine.level2_bytes * 3 // 4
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
    schedule = _Schedule(
        tuple((own.cut, len(member.sizes)) for own, member in zip(rows, members)),
        math.lcm(*(own.tile_rows or 1 for own in rows)),
    )
    flops = sum(member.flops for member in members)
    member_sizes = [size for member in members for size in member.sizes]
    row_bytes = [row * buffer.dtype.itemsize for buffer, row in private.items()]
    return Launch(
        Chain(),
        {},
        schedule,
        (groups, count, flops, *member_sizes, *row_bytes),
        flops,
        reads=[view for member in members for view in member.reads if view.buffer not in private],
        writes=[view for member in members for view in member.writes if view.buffer not in private],
        nodes=list({node: None for member in members for node in member.nodes}),
        members=members,
        private=private,
    )


@dataclass(frozen=True)
class _Schedule:
    """One cut for all the members. Their arguments go under the prefixes "0.", "1." and so on."""

    cuts: tuple[tuple[Callable[..., dict[str, Any]], int], ...]
    tile_rows: int

    def __call__(
        self, machine: Machine, threads: int, groups: int, rows: int, flops: int, *sizes: int
    ) -> dict[str, Any]:
        row_bytes = sizes[sum(count for _, count in self.cuts) :]
        tiles = ceil_divide(rows, self.tile_rows)
        fitting = machine.level2_bytes // 4 // (max(sum(row_bytes), 1) * self.tile_rows)
        wanted = ceil_divide(task_count(flops / machine.vector_bytes, threads), groups)
        block = max(min(fitting, ceil_divide(tiles, wanted)), ceil_divide(_SMALLEST_BLOCK, self.tile_rows))
        block = ceil_divide(tiles, ceil_divide(tiles, block)) * self.tile_rows
        result: dict[str, Any] = {"rows": rows, "block": block, "blocks": ceil_divide(rows, block), "private": []}
        scratch, remaining = 0, iter(sizes)
        for position, (cut, count) in enumerate(self.cuts):
            own = cut(machine, groups, rows, block, *(next(remaining) for _ in range(count)))
            result.update({f"{position}.{name}": value for name, value in own.items()})
            scratch = max(scratch, own["scratch"])
        for size in row_bytes:
            result["private"].append(ceil_divide(scratch, CACHE_LINE) * CACHE_LINE)
            scratch = result["private"][-1] + block * size
        return {**result, "tasks": groups * result["blocks"], "scratch": scratch}
