"""What both remap kernels are launched with."""

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kinds.remap.axis_maps import AxisMap
from opruntime.codegen.kinds.remap.tables import RowTables
from opruntime.codegen.schedules import Count, Schedule, UnitCut


class RemapArguments(Arguments[S, P]):
    source: P
    target: P
    """Both are dense."""
    source_line: S
    target_line: S
    """In elements."""
    neutral: P
    """What a target with no source gets, repeated over a source line unless a plane is one row."""


class RemapCut(UnitCut[S, P]):
    row: RowTables[S, P]
    streams: S


class RemapSchedule(Schedule):
    """In memory there are `planes`, then one axis for each map, then cells of `inner` elements."""

    planes: Count
    axes: tuple[AxisMap, ...]
    inner: Count
    divisor: int


def line_lengths(last: AxisMap, inner: Count) -> list[Count]:
    """The elements in a source line, and in a target line."""
    return [length * width for length, width in zip(last.lengths, last.widths(inner))]
