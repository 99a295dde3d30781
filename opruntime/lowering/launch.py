"""A finished launch, which is what lowering hands to the planner."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from opruntime.codegen.arguments import Arguments
from opruntime.codegen.kernel import Kernel
from opruntime.codegen.schedules import Schedule
from opruntime.ir import Node
from opruntime.ir.dims import Dim
from opruntime.lowering.views import Buffer, View


@dataclass(frozen=True)
class Rows:
    """How a launch can be cut into blocks of whole rows, so that it may be part of a chain."""

    groups: Dim
    count: Dim
    aligned: frozenset[Buffer]
    """The buffers of which a block of rows touches only its own, contiguous share."""
    tile_rows: int = 0
    """For a product, which decides the groups: the rows in its tile."""
    shared_bytes: Dim = 0
    """What every block of a group reads in full."""


def aligned_buffers(by_rows: Sequence[View], others: Sequence[View] = ()) -> frozenset[Buffer]:
    """Of views whose leading axes are the rows, the buffers that are only ever seen whole and row-major."""
    unaligned = {view.buffer for view in by_rows if not view.is_whole()} | {view.buffer for view in others}
    return frozenset(view.buffer for view in by_rows) - unaligned


@dataclass(eq=False)
class Launch:
    kernel: Kernel
    arguments: Arguments[Any, Any]
    """Sizes, views as pointers, and routines as addresses."""
    schedule: Schedule
    flops: Dim = 0
    reads: Sequence[View] = ()
    writes: Sequence[View] = ()
    nodes: Sequence[Node] = ()
    overwritable: Sequence[tuple[View, View]] = ()
    """Pairs of a view that is read and one that is written which could share their memory."""
    rows: Rows | None = None
    """Only with a `RowwiseSchedule`."""
    members: Sequence[Launch] = ()
    """For a chain, loop or branch: the launches that it runs. Their cuts are the `members` of its own."""
    private: dict[Buffer, Dim] = field(default_factory=dict)
    """For a chain: the buffers between its members, each with the elements in one row."""
