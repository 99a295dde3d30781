"""Launching the remap kernel, for padding, pooling and unfolding in whichever layout a tensor has."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from opruntime.codegen.kinds.axis_maps import AxisMap, Padding, Plane
from opruntime.codegen.kinds.remap import Combine, Remap, choose_remap
from opruntime.codegen.machine import Machine
from opruntime.ir import Node, dims
from opruntime.kernels.geometry import to_channels_last
from opruntime.lowering.state import Lowering
from opruntime.lowering.steps import Launch
from opruntime.lowering.views import View

MOST_TAPS = 64
"""Sources of one target along one axis. The tables grow with them, and wider windows have better algorithms."""
_LARGEST_PLANE = 1 << 13


def memory_order(r: Lowering, node: Node, view: View) -> Sequence[int]:
    """The view's layout, which the node's output keeps. Where that is open, a model wants channels last."""
    if view.rank > 2 and view.strides[1] == 1 and node.output not in r.outputs:
        order = to_channels_last(view.rank)
        if view.strides == View.dense(view.buffer, view.dims, order).strides:
            return order
    return view.order


def remap(
    r: Lowering,
    combine: Combine,
    source: View,
    maps: Mapping[int, AxisMap],
    order: Sequence[int],
    neutral: Any = 0,
    divisor: int = 1,
) -> View:
    """Apply a map to each of these axes. `neutral` is a number, or the view of one. `divisor` joins the maps' own."""
    r.require_same([source.dims[axis] for axis in maps], [each.lengths[0] for each in maps.values()])
    sizes = [maps[axis].lengths[1] if axis in maps else size for axis, size in enumerate(source.dims)]
    target = r.allocate(source.dtype, sizes, order)
    every = [maps.get(axis) or Padding(source.dims[axis]) for axis in order]
    moving = [position for position, each in enumerate(every) if not each.is_identity] or [len(every) - 1]
    planes, inner = (
        dims.product(each.lengths[0] for each in part) for part in (every[: moving[0]], every[moving[-1] + 1 :])
    )
    axes = every[moving[0] : moving[-1] + 1]
    if len(axes) == 2 and inner == 1 and _is_quicker_flat(r, Plane(*axes), source, target):
        axes = [Plane(*axes)]
    launch_remap(r, combine, r.dense(source, order), target, planes, axes, inner, neutral, divisor)
    return target


def _is_quicker_flat(r: Lowering, plane: Plane, source: View, target: View) -> bool:
    """Short rows seldom fill whole vectors. But a flat plane has a long table, and streams badly from memory."""
    if any(isinstance(field, dims.Size) for axis in (plane.rows, plane.columns) for field in vars(axis).values()):
        return False
    in_cache = r.estimate(source.buffer.nbytes + target.buffer.nbytes) <= r.machine.level3_bytes
    sources, targets = plane.lengths
    few_taps = sources <= 4 * targets and not (plane.rows.overlaps or plane.columns.overlaps)
    return in_cache and few_taps and max(sources, targets) <= _LARGEST_PLANE


def launch_remap(
    r: Lowering,
    combine: Combine,
    source: View,
    target: View,
    planes: dims.Dim,
    axes: Sequence[AxisMap],
    inner: dims.Dim,
    neutral: Any = 0,
    divisor: int = 1,
) -> None:
    """In memory, source and target are dense: `planes`, then one axis for each map, then cells of `inner` elements."""
    source_line, target_line = (length * width for length, width in zip(axes[-1].lengths, axes[-1].widths(inner)))
    rows = planes * dims.product(axis.lengths[1] for axis in axes[:-1])
    kernel = choose_remap(r.machine, combine, source.dtype, axes, inner, r.estimate(rows), r.estimate(source_line))
    arguments = {
        "source": source,
        "target": target,
        "source_line": source_line,
        "target_line": target_line,
        "neutral": r.filled(neutral, source.dtype, source_line if len(axes) > 1 else 1),
    }
    # A launch's sizes are one flat tuple, so the maps are taken apart here and put together again by the schedule.
    fields = [field for axis in axes for field in vars(axis).values()]
    schedule = functools.partial(_schedule, kernel, [type(axis) for axis in axes])
    r.launch(Launch(kernel, arguments, schedule, (planes, inner, divisor, *fields)), [target])


def _schedule(
    kernel: Remap,
    kinds: Sequence[Any],
    machine: Machine,
    threads: int,
    planes: int,
    inner: int,
    divisor: int,
    *fields: Any,
) -> dict[str, Any]:
    remaining = iter(fields)
    axes = [kind(*itertools.islice(remaining, len(dataclasses.fields(kind)))) for kind in kinds]
    return kernel.schedule(machine, threads, planes, axes, inner, divisor)
