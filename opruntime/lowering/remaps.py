"""Launching the remap kernels, for padding, pooling and unfolding in whichever layout a tensor has."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.codegen.kinds.remap.axis_maps import AxisMap, Padding, Plane
from opruntime.codegen.kinds.remap.combining import Combine
from opruntime.codegen.kinds.remap.patterns import line_patterns
from opruntime.codegen.kinds.remap.tabled import Remap, choose_remap
from opruntime.codegen.kinds.remap.unrolled import UnrolledRemap
from opruntime.codegen.machine import Machine
from opruntime.ir import Node, dims
from opruntime.kernels.geometry import to_channels_last
from opruntime.lowering.state import Lowering
from opruntime.lowering.steps import Launch
from opruntime.lowering.views import View

MOST_TAPS = 64
"""Sources of one target along one axis. The tables grow with them, and wider windows have better algorithms."""
SMALLEST_UNROLLED = 1 << 15
"""Elements. Below it, a kernel for just these sizes is not worth compiling."""
_FEWEST_UNROLLED_ROWS = 8  # threads share that kernel's work by the row
_LONGEST_UNROLLED_LINE = 1 << 20  # it is analysed with the plan, before a run's sizes are held to the limits
_FLAT_PLANE, _FLAT_PLANE_OF_OVERLAPS = 1024, 128  # the most elements; flat windows cannot share their partial sums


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
    launch_remap(r, combine, r.dense(source, order), target, planes, axes, inner, neutral, divisor)
    return target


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
    kernel: Remap | UnrolledRemap
    if unrolled := _unrolled(r, combine, source.dtype, planes, axes, inner):
        kernel, axes, arguments = unrolled
    else:
        rows, line = r.estimate(_rows(planes, axes)), r.estimate(_lines(axes, inner)[0])
        kernel, arguments = choose_remap(r.machine, combine, source.dtype, axes, inner, rows, line), {}
    source_line, target_line = _lines(axes, inner)
    arguments |= {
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


def _rows(planes: dims.Dim, axes: Sequence[AxisMap]) -> dims.Dim:
    return planes * dims.product(axis.lengths[1] for axis in axes[:-1])


def _lines(axes: Sequence[AxisMap], inner: dims.Dim) -> list[dims.Dim]:
    """The elements in a source line, and in a target line."""
    return [length * width for length, width in zip(axes[-1].lengths, axes[-1].widths(inner))]


def _unrolled(
    r: Lowering, combine: Combine, dtype: np.dtype, planes: dims.Dim, axes: Sequence[AxisMap], inner: dims.Dim
) -> tuple[UnrolledRemap, Sequence[AxisMap], dict[str, Any]] | None:
    """The kernel for these very lines, with its maps and its own arguments, if their sizes are fixed and it pays."""
    if not (isinstance(inner, int) and _is_fixed(axes[-1])):
        return None
    line = max(map(r.estimate, _lines(axes, inner)))
    if line > _LONGEST_UNROLLED_LINE or r.estimate(_rows(planes, axes)) * line < SMALLEST_UNROLLED:
        return None
    for maps in ([Plane(*axes)], axes) if _is_quicker_flat(axes, inner) else (axes,):
        taps = math.prod(axis.usual_taps for axis in maps[:-1])
        has_rows = r.estimate(_rows(planes, maps)) >= _FEWEST_UNROLLED_ROWS
        if has_rows and (found := line_patterns(maps[-1], inner, taps, r.machine.lanes(dtype))):
            patterns, pieces = found
            kernel = UnrolledRemap(combine, dtype, taps, patterns, is_cut=len(pieces) > 1)
            return kernel, maps, {"pieces": r.constant(pieces), "piece_count": len(pieces)}
    return None


def _is_fixed(axis: AxisMap) -> bool:
    return not any(isinstance(field, dims.Size) for field in vars(axis).values())


def _is_quicker_flat(axes: Sequence[AxisMap], inner: int) -> bool:
    """Short rows seldom fill whole vectors, so a small plane is better taken as one line."""
    if len(axes) != 2 or inner != 1 or not _is_fixed(axes[0]):
        return False
    overlaps = any(axis.overlaps for axis in axes)
    return max(Plane(*axes).lengths) <= (_FLAT_PLANE_OF_OVERLAPS if overlaps else _FLAT_PLANE)


def _schedule(
    kernel: Remap | UnrolledRemap,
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
