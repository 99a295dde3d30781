"""RoiAlign and MaxRoiPool. Regions that read equally many cells for a bin are pooled together."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from opruntime.errors import Error
from opruntime.ir import dims
from opruntime.ir.dims import Dim
from opruntime.kernels import memory
from opruntime.kernels.grid_sampling import FARTHEST, cell_rows, weighted_rows
from opruntime.kernels.pool import parallel_for
from opruntime.kernels.precision import widened

_BLOCK = 1 << 17  # output elements computed together

AxisTaps: TypeAlias = Callable[[np.ndarray, int, int], tuple[np.ndarray, np.ndarray]]
"""(regions, axis, samples in a bin) -> cells and weights, both [regions, bins, taps]. Cell -1 reads zero."""


def output_shape(image: Sequence[Dim], rois: Sequence[Dim], columns: int, bins: Sequence[int]) -> tuple[Dim, ...]:
    if len(image) != 4 or len(rois) != 2 or dims.differ(rois[1], columns):
        raise Error(f"X must be [N, C, H, W] and rois must be [regions, {columns}]")
    if len(bins) != 2 or min(bins) < 1:
        raise Error(f"the output needs a positive height and width, not {list(bins)}")
    return (rois[0], image[1], *bins)


@widened
def roi_align(
    x: np.ndarray,
    rois: np.ndarray,
    batch_indices: np.ndarray,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str,
) -> np.ndarray:
    bins = (output_height, output_width)
    out = memory.empty(output_shape(x.shape, rois.shape, 4, bins), x.dtype)  # type: ignore[arg-type]
    centred = coordinate_transformation_mode == "half_pixel"
    corners = _checked(rois[:, [1, 0, 3, 2]] * spatial_scale) - 0.5 * centred
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    steps = (extents if centred else np.maximum(extents, 1)) / np.array(bins, x.dtype)
    samples = np.full(steps.shape, sampling_ratio) if sampling_ratio > 0 else np.ceil(steps).astype(np.int64)

    def taps(regions: np.ndarray, axis: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        length, start, step = x.shape[2 + axis], starts[regions, axis, None, None], steps[regions, axis, None, None]
        offsets = (np.arange(count, dtype=x.dtype) + 0.5) * step / count
        position = start + np.arange(bins[axis], dtype=x.dtype)[:, None] * step + offsets
        inside = np.tile((position >= -1) & (position <= length), 2)
        position = position.clip(0, length - 1)
        before = np.floor(position)
        cells = np.concatenate([before, np.minimum(before + 1, length - 1)], axis=2).astype(np.intp)
        weights = np.concatenate([1 - (position - before), position - before], axis=2)
        return np.where(inside, cells, -1), weights / count if mode == "avg" else weights

    return _pool(x, batch_indices, samples, taps, mode, out)


@widened
def max_roi_pool(x: np.ndarray, rois: np.ndarray, *, pooled_shape: Sequence[int], spatial_scale: float) -> np.ndarray:
    bins = pooled_shape
    out = memory.empty(output_shape(x.shape, rois.shape, 5, bins), x.dtype)  # type: ignore[arg-type]
    scaled = _checked(rois[:, [2, 1, 4, 3]] * spatial_scale)
    corners = np.sign(scaled) * np.floor(np.abs(scaled) + 0.5)
    bounds = []
    for axis, length in enumerate(x.shape[2:]):
        start = corners[:, axis, None]
        step = np.maximum(corners[:, axis + 2, None] - start + 1, 1) / bins[axis]
        edges = np.arange(bins[axis] + 1, dtype=x.dtype) * step
        first, stop = start + np.floor(edges[:, :-1]), start + np.ceil(edges[:, 1:])
        bounds.append((first.clip(0, length).astype(np.intp), stop.clip(0, length).astype(np.intp)))
    samples = np.stack([(stop - first).max(axis=1) for first, stop in bounds], axis=1)

    def taps(regions: np.ndarray, axis: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        first, stop = (bound[regions, :, None] for bound in bounds[axis])
        cells = np.where(stop > first, np.minimum(first + np.arange(count), stop - 1), -1)
        return cells, np.ones(cells.shape, x.dtype)

    return _pool(x, rois[:, 0].astype(np.int64), samples, taps, "max", out)


def _checked(corners: np.ndarray) -> np.ndarray:
    if not (np.abs(corners) <= FARTHEST).all():
        raise Error(f"the scaled corners of a region must be numbers within ±{FARTHEST:,.0f}")
    return corners


def _pool(
    x: np.ndarray, images: np.ndarray, samples: np.ndarray, taps: AxisTaps, mode: str, out: np.ndarray
) -> np.ndarray:
    """`samples` says how many samples a bin of each region takes along each axis."""
    batch, channels, height, width = x.shape
    if images.shape != out.shape[:1] or ((images < 0) | (images >= batch)).any():
        raise Error(f"each of the {len(out)} regions needs the index of one of the {batch} images")
    if not out.size:
        return out
    rows, nowhere = cell_rows(x, x.dtype).reshape(-1, channels), height * width
    kinds, kind_of = np.unique(samples.clip(0), axis=0, return_inverse=True)
    blocks = []
    for kind, (down, across) in enumerate(kinds.tolist()):
        memory.check_size([*out.shape[2:], 2 * down, 2 * across], np.intp)
        members = np.flatnonzero(kind_of == kind)
        step = max(1, _BLOCK // (out[0, 0].size * max(channels, 4 * down * across)))
        blocks += [(members[start : start + step], down, across) for start in range(0, len(members), step)]

    def pool_blocks(part: slice) -> None:
        for regions, down, across in blocks[part]:
            if not down * across * nowhere:
                out[regions] = 0
                continue
            ys, y_weights = (table[:, :, None, :, None] for table in taps(regions, 0, down))
            xs, x_weights = (table[:, None, :, None, :] for table in taps(regions, 1, across))
            sources = np.where((ys < 0) | (xs < 0), nowhere, ys * width + xs)
            sources += (images[regions] * (nowhere + 1)).reshape(-1, 1, 1, 1, 1)
            shape = (-1, ys.shape[3] * xs.shape[4])
            combine = weighted_rows if mode == "avg" else _largest_rows
            values = combine(rows, sources.reshape(shape), (y_weights * x_weights).reshape(shape))
            out[regions] = values.reshape(len(regions), *out.shape[2:], channels).transpose(0, 3, 1, 2)

    parallel_for(len(blocks), pool_blocks, 4 * out.size)
    return out


def _largest_rows(rows: np.ndarray, sources: np.ndarray, weights: np.ndarray) -> np.ndarray:
    largest = np.full((len(sources), rows.shape[1]), -np.inf, rows.dtype)
    weighted, step = not (weights == 1).all(), max(1, _BLOCK // largest.size)
    for start in range(0, sources.shape[1], step):
        values = rows.take(sources.T[start : start + step], axis=0)
        if weighted:
            values *= weights.T[start : start + step, :, None]
        np.maximum(largest, values[0] if step == 1 else values.max(axis=0), out=largest)
    return largest
