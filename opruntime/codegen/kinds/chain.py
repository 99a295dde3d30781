"""Several launches run back to back on one block of rows, so that what passes between them never leaves the cache.

This is how attention avoids its full score matrix. The members' records follow the chain's own, and all cut their work
alike. A buffer between them exists only as one block in each thread's scratch; its pointer says how long a row is, and
the members subtract the block's first row.
"""

from dataclasses import dataclass

from opruntime.codegen.kernel import ADDRESS, LENGTH, Kernel, Task
from opruntime.codegen.language import I64


@dataclass(frozen=True)
class Chain(Kernel):
    """Arguments: the `rows` and the `blocks` in each group, and the rows in a `block`."""

    def emit(self, k: Task) -> None:
        group, block = k.unravel(k.task, [0, k.size("blocks")])
        first_row = group * k.size("rows") + block * k.size("block")
        member, end = k.variable((k.record + k.words).address), (k.record + k.record[LENGTH]).address
        with k.repeat(lambda: member.value < end):
            record = k.at(member.value, I64)
            k.call(record[ADDRESS], record, k.bases, k.task, k.scratch, first_row)
            member.value += record[LENGTH] * 8
