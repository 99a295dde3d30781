"""Launching the remap kernels, for padding, pooling and unfolding in whichever layout a tensor has."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.codegen.kinds.remap.axis_maps import AxisMap, Padding, Plane
from opruntime.codegen.kinds.remap.combining import Combine
from opruntime.codegen.kinds.remap.launching import RemapArguments, line_lengths
from opruntime.codegen.kinds.remap.patterns import line_patterns
from opruntime.codegen.kinds.remap.tabled import TabledSchedule, choose_remap
from opruntime.codegen.kinds.remap.unrolled import UnrolledArguments, UnrolledRemap, UnrolledSchedule
from opruntime.ir import Node, dims
from opruntime.kernels.geometry import to_channels_last
from opruntime.lowering.context import Lowering
from opruntime.lowering.launch import Launch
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
    unrolled = _unrolled(r, combine, source.dtype, planes, axes, inner)
    maps = tuple(unrolled.axes if unrolled else axes)
    source_line, target_line = line_lengths(maps[-1], inner)
    fill = r.filled(neutral, source.dtype, source_line if len(maps) > 1 else 1)
    arguments = RemapArguments(
        source=source, target=target, source_line=source_line, target_line=target_line, neutral=fill
    )
    if unrolled:
        launch = Launch(
            unrolled.kernel,
            UnrolledArguments(**vars(arguments), pieces=r.constant(unrolled.pieces), piece_count=len(unrolled.pieces)),
            UnrolledSchedule(kernel=unrolled.kernel, planes=planes, axes=maps, inner=inner, divisor=divisor),
        )
    else:
        rows, line = r.estimate(_rows(planes, maps)), r.estimate(source_line)
        kernel = choose_remap(r.machine, combine, source.dtype, maps, inner, rows, line)
        launch = Launch(
            kernel, arguments, TabledSchedule(kernel=kernel, planes=planes, axes=maps, inner=inner, divisor=divisor)
        )
    r.launch(launch, [target])


def _rows(planes: dims.Dim, axes: Sequence[AxisMap]) -> dims.Dim:
    return planes * dims.product(axis.lengths[1] for axis in axes[:-1])


class _Unrolled(NamedTuple):
    kernel: UnrolledRemap
    axes: Sequence[AxisMap]
    pieces: np.ndarray


def _unrolled(
    r: Lowering, combine: Combine, dtype: np.dtype, planes: dims.Dim, axes: Sequence[AxisMap], inner: dims.Dim
) -> _Unrolled | None:
    """The kernel for these very lines, if their sizes are fixed and it pays."""
    if not (isinstance(inner, int) and _is_fixed(axes[-1])):
        return None
    line = max(map(r.estimate, line_lengths(axes[-1], inner)))
    if line > _LONGEST_UNROLLED_LINE or r.estimate(_rows(planes, axes)) * line < SMALLEST_UNROLLED:
        return None
    for maps in ([Plane(*axes)], axes) if _is_quicker_flat(axes, inner) else (axes,):
        taps = math.prod(axis.usual_taps for axis in maps[:-1])
        has_rows = r.estimate(_rows(planes, maps)) >= _FEWEST_UNROLLED_ROWS
        if has_rows and (found := line_patterns(maps[-1], inner, taps, r.machine.lanes(dtype))):
            patterns, pieces = found
            kernel = UnrolledRemap(combine, dtype, taps, patterns, is_cut=len(pieces) > 1)
            return _Unrolled(kernel, maps, pieces)
    return None


def _is_fixed(axis: AxisMap) -> bool:
    return not any(isinstance(field, dims.Size) for field in vars(axis).values())


def _is_quicker_flat(axes: Sequence[AxisMap], inner: int) -> bool:
    """Short rows seldom fill whole vectors, so a small plane is better taken as one line."""
    if len(axes) != 2 or inner != 1 or not _is_fixed(axes[0]):
        return False
    overlaps = any(axis.overlaps for axis in axes)
    return max(Plane(*axes).lengths) <= (_FLAT_PLANE_OF_OVERLAPS if overlaps else _FLAT_PLANE)
