"""GridSample, RoiAlign and MaxRoiPool."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.codegen.kinds.sampling import (
    MOST_SAMPLES,
    AlignRegions,
    PoolRegions,
    RegionArguments,
    Sample,
    SampleArguments,
)
from opruntime.ir import Node, dims
from opruntime.ir.dims import Dim
from opruntime.ir.types import INT64
from opruntime.lowering.context import Lowering
from opruntime.lowering.launchers.rows import produce_rows
from opruntime.lowering.registry import FLOATS, lowers, unless
from opruntime.lowering.rules.gathering import checked_result
from opruntime.lowering.views import View

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}  # along each axis
_MOST_TAPS = 64


def _image(r: Lowering, x: View, channels_last: bool) -> View:
    """Dense, so that an int32 reaches every cell of one image."""
    r.require(r.assumptions.at_least(2**30, dims.product(x.dims[1:])), "an image of more than 2**30 cells")
    return r.dense(x, [0, *range(2, x.rank), 1] if channels_last else None)


def _wide_lanes(r: Lowering, dtype: np.dtype, channels: Dim) -> int:
    """Several vectors share the work on their taps."""
    lanes = r.machine.lanes(dtype)
    return next((lanes * n for n in (8, 4, 2) if r.estimate(channels) % (lanes * n) == 0), lanes)


def _tap_count(node: Node) -> int:
    return _TAPS[node.attrs["mode"]] ** (node.operands[0].rank - 2)


@lowers("GridSample", refuses=unless(lambda node: _tap_count(node) <= _MOST_TAPS, f"more than {_MOST_TAPS} taps"))
def _grid_sample(r: Lowering, node: Node) -> View:
    x, grid = map(r.view, node.operands)
    (_, channels, *lengths), spatial, taps = x.dims, x.rank - 2, _tap_count(node)
    r.require_same(grid.dims, (x.dims[0], *node.output.dims[2:], spatial))
    # Moving the channels last is repaid unless only a few of the cells are read.
    reads_most = 4 * taps * r.estimate(dims.product(grid.dims[1:-1])) >= r.estimate(dims.product(lengths))
    channels_last = r.estimate(channels) >= r.machine.lanes(x.dtype) and (reads_most or x.is_unit(1))
    # The longest axis of points goes last where vectors run along it.
    points = list(range(1, 1 + spatial))
    if not channels_last and r.estimate(grid.dims[spatial]) < r.machine.lanes(x.dtype):
        points.sort(key=lambda axis: r.estimate(grid.dims[axis]))
    order = [0, *(axis + 1 for axis in points)]
    order.insert(len(order) if channels_last else 1, 1)
    y = r.allocate(x.dtype, node.output.dims, order)
    spread = [None if axis == 1 else max(axis - 1, 0) for axis in order]
    arguments = SampleArguments(
        x=_image(r, x, channels_last),
        lengths=lengths,
        zeros=r.filled(0, x.dtype, channels),
        places=[grid.slice(-1, spatial - 1 - axis, 1).along(spread) for axis in range(spatial)],
    )
    kernel = functools.partial(
        Sample,
        lanes=r.machine.lanes(x.dtype),
        dtype=x.dtype,
        place_dtype=grid.dtype,
        spatial=spatial,
        channels_last=channels_last,
        is_interleaved=not channels_last and grid.is_unit(-1) and grid.strides[points[-1]] == spatial,
        **node.attrs,
    )
    produce_rows(r, kernel, arguments, y.permute(order), taps * (3 if channels_last else 20))
    return y


@lowers(
    "RoiAlign",
    dtypes=FLOATS | {INT64},
    refuses=unless(lambda node: node.attrs["sampling_ratio"] <= MOST_SAMPLES, f"sampling_ratio beyond {MOST_SAMPLES}"),
)
def _roi_align(r: Lowering, node: Node) -> View:
    regions, images = (r.dense(r.view(value)) for value in node.operands[1:])
    count, samples = node.output.dims[0], max(node.attrs["sampling_ratio"], 0)
    r.require_same((*regions.dims, *images.dims), (count, 4, count))
    is_centred = node.attrs["coordinate_transformation_mode"] == "half_pixel"
    kernel = functools.partial(AlignRegions, mode=node.attrs["mode"], is_centred=is_centred, samples=samples)
    return _pool_regions(r, node, kernel, regions, images, 4 * (samples or 2) ** 2)


@lowers("MaxRoiPool")
def _max_roi_pool(r: Lowering, node: Node) -> View:
    regions = r.dense(r.view(node.operands[1]))
    r.require_same(regions.dims, (node.output.dims[0], 5))
    return _pool_regions(r, node, PoolRegions, regions, None, 16)


def _pool_regions(
    r: Lowering, node: Node, kernel: Callable[..., Any], regions: View, images: View | None, taps: int
) -> View:
    """A bin reads about that many `taps`."""
    x, (count, channels, *bins), order = r.view(node.operands[0]), node.output.dims, [0, 2, 3, 1]
    # Moving the channels last is repaid unless the regions are sure to read only a few of the cells.
    reads_few = isinstance(count, int) and 2 * taps * r.estimate(dims.product([count, *bins])) < r.estimate(
        dims.product([x.dims[0], *x.dims[2:]])
    )
    channels_last = x.is_unit(1) or not reads_few
    y = checked_result(r, x.dtype, node.output.dims, order)
    arguments = RegionArguments(
        x=_image(r, x, channels_last),
        lengths=x.dims[2:],
        zeros=r.filled(0, x.dtype, channels),
        regions=regions,
        images=images,
        image_count=x.dims[0],
        scale=r.constant(np.array(node.attrs["spatial_scale"], x.dtype)),
    )
    lanes = _wide_lanes(r, x.dtype, channels) if channels_last else r.machine.lanes(x.dtype)
    kernel = functools.partial(kernel, lanes=lanes, dtype=x.dtype, channels_last=channels_last)
    produce_rows(r, kernel, arguments, y.permute(order), taps * (8 + lanes // 8 if channels_last else 20))
    return y
