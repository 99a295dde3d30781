"""GridSample: each output point is a weighted sum of a few cells, so an image is sampled by one sparse product."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import dims, shapes
from opruntime.ir.dims import Dim
from opruntime.kernels import memory
from opruntime.kernels.pool import parallel_for
from opruntime.kernels.precision import accumulator
from opruntime.kernels.resampling import cubic_weight, interpolation_dtype

FARTHEST = 2.0**30  # positions are clipped to this before they become integers
CUBIC_A = -0.75
_BLOCK = 1 << 17  # output elements computed together
_MOST_POINTS = 1 << 14


def sampled_shape(image: Sequence[Dim], grid: Sequence[Dim]) -> tuple[Dim, ...]:
    if len(image) < 3 or len(grid) != len(image) or dims.differ(grid[-1], len(image) - 2):
        raise Error("for an X of [N, C, r spatial axes], the grid must be [N, r output axes, r]")
    return (shapes.same_size(image[0], grid[0], "the batch sizes of X and the grid"), image[1], *grid[1:-1])


def in_cells(coordinate: Any, length: Any, align_corners: int) -> Any:
    """A place between -1 and 1 as one that counts cells. It takes arrays or values."""
    return (coordinate + 1) / 2 * (length - 1) if align_corners else ((coordinate + 1) * length - 1) / 2


def tap_weights(fraction: Any, mode: str) -> dict[int, Any]:
    """The weight of each cell, by its offset from the one at or before the position. It takes arrays or values."""
    if mode == "linear":
        return {0: 1 - fraction, 1: fraction}
    return {offset: cubic_weight(_distance(fraction, offset), CUBIC_A)[offset in (-1, 2)] for offset in (-1, 0, 1, 2)}


def _distance(fraction: Any, offset: int) -> Any:
    return offset - fraction if offset > 0 else fraction - offset


def cell_rows(image: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """[N, C, ...] as [N, cells + 1, C]. Each image's last row is zero, for taps that read nothing."""
    batch, channels, cells = *image.shape[:2], math.prod(image.shape[2:])
    planes, rows = image.reshape(batch, channels, cells), memory.empty((batch, cells + 1, channels), dtype)
    rows[:, -1] = "" if dtype.kind == "O" else 0

    def transpose(part: slice) -> None:
        rows[:, part] = planes[:, :, part].transpose(0, 2, 1)

    parallel_for(cells, transpose, image.size, max(64, (1 << 15) // max(channels, 1)))
    return rows


def weighted_rows(rows: np.ndarray, sources: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row of `sources`, the weighted sum of the rows that it names. They must all be in range."""
    from scipy.sparse import csr_array

    points, taps = sources.shape
    starts = np.arange(0, points * taps + 1, taps, dtype=sources.dtype)
    return csr_array((weights.ravel(), sources.ravel(), starts), shape=(points, len(rows))) @ rows


def grid_sample(
    x: np.ndarray, grid: np.ndarray, *, mode: str, padding_mode: str, align_corners: int, normalized: int
) -> np.ndarray:
    out = memory.empty(sampled_shape(x.shape, grid.shape), x.dtype)  # type: ignore[arg-type]
    if not out.size:
        return out
    if not x.size:
        raise Error("an empty image cannot be sampled")
    batch, channels, *lengths = x.shape
    rows = cell_rows(x, x.dtype if mode == "nearest" else interpolation_dtype(x.dtype))
    points = grid.astype(accumulator(grid.dtype), copy=False).reshape(batch, -1, len(lengths))
    target = out.reshape(batch, channels, -1)
    count, cells = points.shape[1], rows.shape[1]
    # A block is a run of points in one image, or several whole small images.
    step = min(count, _MOST_POINTS, max(1, _BLOCK // channels))
    images = max(1, min(_MOST_POINTS, _BLOCK // channels) // count)
    blocks = [
        (slice(n, n + images), slice(p, p + step)) for n in range(0, batch, images) for p in range(0, count, step)
    ]

    def sample(part: slice) -> None:
        for group, run in blocks[part]:
            block, table = points[group, run], rows[group].reshape(-1, channels)
            sources, weights = _taps(block, lengths, mode, padding_mode, align_corners, normalized)
            sources += np.arange(0, len(table), cells, dtype=sources.dtype)[:, None]
            by_point = sources.reshape(len(sources), -1).T
            if weights is None:
                values = table.take(by_point[:, 0], axis=0)
            else:
                values = weighted_rows(table, by_point, weights.reshape(len(weights), -1).T.astype(table.real.dtype))
            target[group, :, run] = values.reshape(*block.shape[:2], channels).transpose(0, 2, 1)

    parallel_for(len(blocks), sample, out.size + 8 * grid.size)
    return out


def _taps(
    points: np.ndarray, lengths: Sequence[int], mode: str, padding_mode: str, align_corners: int, normalized: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """The cells that each point reads and their weights, both [taps, images, points]."""
    sources: Any = np.zeros((1, 1, 1), np.intp)
    weights: Any = np.ones((1, 1, 1), points.dtype)
    cells = math.prod(lengths)
    for axis, length in enumerate(lengths):
        position = points[..., -1 - axis]
        position = in_cells(position, length, align_corners) if normalized else position
        position = position.clip(-FARTHEST, FARTHEST)
        if mode == "nearest":
            along = np.rint(position).astype(np.int32)[None]
        else:
            before = np.floor(position)
            by_offset = tap_weights(position - before, mode)
            along = before.astype(np.int32) + np.array(list(by_offset), np.int32)[:, None, None]
            weights = (weights[:, None] * np.stack(list(by_offset.values()))).reshape(-1, *position.shape)
        along = _bring_inside(along, length, padding_mode, align_corners, nowhere=cells)
        sources = (sources[:, None] * length + along).reshape(-1, *position.shape)
    return np.minimum(sources, cells, out=sources), None if mode == "nearest" else weights


def _bring_inside(cells: np.ndarray, length: int, padding_mode: str, align_corners: int, nowhere: int) -> np.ndarray:
    if padding_mode == "zeros":
        return np.where(cells.view(np.uint32) < length, cells, np.intp(nowhere))
    if padding_mode == "border":
        return cells.clip(0, length - 1)
    period = max(2 * length - 2, 1) if align_corners else 2 * length
    cells = cells - cells // period * period  # NumPy divides by a constant far faster than it takes a remainder
    return np.minimum(cells, period - (not align_corners) - cells)
