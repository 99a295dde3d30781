"""Several launches run back to back on one block of rows, so that what passes between them never leaves the cache.

This is how attention avoids its full score matrix. The members' records follow the chain's own, and all cut their work
alike. A buffer between them exists only as one block in each thread's scratch; its pointer says how long a row is, and
the members subtract the block's first row.
"""

from collections.abc import Sequence

from opruntime.codegen.arguments import P, S
from opruntime.codegen.kernel import ADDRESS, LENGTH, Kernel, Task
from opruntime.codegen.language import I64
from opruntime.codegen.machine import CACHE_LINE, Machine
from opruntime.codegen.schedules import BoundCut, Count, Cut, RowwiseSchedule, Schedule, ceil_divide, task_count

_SMALLEST_BLOCK = 12  # rows, unless that would leave a thread idle


class ChainCut(Cut[S, P]):
    rows: S
    blocks: S
    """Both are in each group."""
    block: S
    members: Sequence[Cut[S, P]]
    private: Sequence[S]
    """Where in scratch each buffer between the members lies."""


class Chain(Kernel):
    def emit(self, k: Task) -> None:
        cut = k.cut(ChainCut)
        group, block = k.unravel(k.task, [0, cut.blocks])
        first_row = group * cut.rows + block * cut.block
        member, end = k.variable((k.record + k.words).address), (k.record + k.record[LENGTH]).address
        with k.repeat(lambda: member.value < end):
            record = k.at(member.value, I64)
            k.call(record[ADDRESS], record, k.bases, k.task, k.scratch, first_row)
            member.value += record[LENGTH] * 8


class ChainSchedule(Schedule):
    """One cut for all the members."""

    members: tuple[RowwiseSchedule, ...]
    groups: Count
    rows: Count
    tile_rows: int
    flops: Count
    row_bytes: tuple[Count, ...]
    """Of each buffer between the members."""

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        tiles = ceil_divide(self.rows, self.tile_rows)
        fitting = machine.level2_bytes // 4 // (max(sum(self.row_bytes), 1) * self.tile_rows)
        wanted = ceil_divide(task_count(self.flops / machine.vector_bytes, threads), self.groups)
        smallest = min(ceil_divide(_SMALLEST_BLOCK, self.tile_rows), self.groups * tiles // threads)
        block = max(min(fitting, ceil_divide(tiles, wanted)), smallest, 1)
        block = ceil_divide(tiles, ceil_divide(tiles, block)) * self.tile_rows
        members = [member.cut_rows(machine, self.groups, self.rows, block) for member in self.members]
        scratch, private, blocks = max(member.scratch for member in members), [], ceil_divide(self.rows, block)
        for size in self.row_bytes:
            private.append(ceil_divide(scratch, CACHE_LINE) * CACHE_LINE)
            scratch = private[-1] + block * size
        return ChainCut(
            tasks=self.groups * blocks,
            scratch=scratch,
            rows=self.rows,
            blocks=blocks,
            block=block,
            members=members,
            private=private,
        )
