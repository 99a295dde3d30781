"""GridSample and AffineGrid. Their gradients follow from their expansions into simpler operators."""

from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, TensorType, Value, dims, register, shapes
from opruntime.ir.types import is_float
from opruntime.kernels import grid_sampling
from opruntime.kernels.precision import accumulator
from opruntime.ops.batching import folded
from opruntime.ops.common import cast, entries, int_vector, reshape, scalar, size_of, widen


def _expand_grid_sample(
    b: Builder, x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: int, normalized: int
) -> Value:
    spatial = x.rank - 2
    batch, channels, *lengths = (int_vector(b, [size_of(b, x, axis)]) for axis in range(x.rank))
    outputs = [size_of(b, grid, axis + 1) for axis in range(spatial)]
    real = accumulator(grid.dtype)
    points = cast(b, reshape(b, grid, batch, dims.product(outputs), spatial), real)  # type: ignore[arg-type]

    # A zero cell after the end of each axis stands for everything outside. Each axis's taps get an axis of their own.
    if is_float(x.dtype):
        image = widen(b, x)
    elif mode == "nearest":
        image = x
    else:
        image = cast(b, x, real)
    image = b.Pad(image, [0] * (x.rank + 2) + [1] * spatial)
    sources: Any = b.Reshape(b.Range(0, b.Squeeze(batch, [0]), 1), [-1, 1] + [1] * spatial)
    weights = None
    for axis, length in enumerate(lengths):
        position = b.Unsqueeze(points[:, :, spatial - 1 - axis], [-1])
        if normalized:
            position = grid_sampling.in_cells(position, cast(b, length, real), align_corners)
        cells, along = _axis_taps(b, position, length, mode, padding_mode, align_corners)
        spread = [2 + other for other in range(spatial) if other != axis]
        sources = sources * (length + 1) + (b.Unsqueeze(cells, spread) if spread else cells)
        if along is not None:
            along = b.Unsqueeze(along, spread) if spread else along
            weights = along if weights is None else weights * along
    rows = b.Flatten(b.Transpose(image, perm=[0, *range(2, x.rank), 1]), axis=-1)
    values = b.Gather(rows, sources)
    if weights is not None:
        values = b.ReduceSum(values * b.Unsqueeze(cast(b, weights, values.dtype), [-1]), list(range(2, x.rank)))
    values = reshape(b, values, batch, *outputs, channels)
    return cast(b, b.Transpose(values, perm=[0, x.rank - 1, *range(1, x.rank - 1)]), x.dtype)


def _axis_taps(
    b: Builder, position: Value, length: Value, mode: str, padding_mode: str, align_corners: int
) -> tuple[Value, Value | None]:
    """The cells along one axis that each point reads, and their weights, along the last axis."""
    extent = cast(b, length, position.dtype)
    position = b.Clip(position, -grid_sampling.FARTHEST, grid_sampling.FARTHEST)
    if mode == "nearest":
        cells, weights = cast(b, b.Round(position), np.int64), None
    else:
        before = b.Floor(position)
        fraction = position - before
        if mode == "linear" and padding_mode != "zeros":
            # As in PyTorch, a point exactly on the first or last cell has no gradient.
            fraction = b.Where(b.Equal(position, 0) | b.Equal(position, extent - 1), 0, fraction)
        by_offset = grid_sampling.tap_weights(fraction, mode)
        cells = cast(b, before, np.int64) + np.array(list(by_offset), np.int64)
        weights = b.Concat(*by_offset.values(), axis=-1)
    if padding_mode == "zeros":
        return b.Where((cells >= 0) & (cells < length), cells, length), weights
    if padding_mode == "border":
        return b.Max(b.Min(cells, length - 1), 0), weights
    period = b.Max(2 * length - 2, 1) if align_corners else 2 * length
    cells = cells % period
    return b.Min(cells, period - int(not align_corners) - cells), weights


register(
    "GridSample",
    attributes={
        "mode": Attribute("string", "linear", choices=("linear", "nearest", "cubic")),
        "padding_mode": Attribute("string", "zeros", choices=("zeros", "border", "reflection")),
        "normalized": Attribute("int", 1, choices=(0, 1)),  # with 0, the grid counts cells
    },
    infer=lambda x, grid, **_: TensorType(x.dtype, grid_sampling.sampled_shape(x.dims, grid.dims)),
    kernel=grid_sampling.grid_sample,
    expand=_expand_grid_sample,
    export=lambda b, x, grid, **rest: None if rest["normalized"] else _expand_grid_sample(b, x, grid, **rest),
    batch=folded((0, 1)),
    images=(0,),
)


def _spatial_rank(theta: Value, size: Value) -> int:
    sizes = entries(size)
    spatial = theta.dims[-2] if sizes is None else len(sizes) - 2
    if isinstance(spatial, dims.Size):
        raise Error("neither theta's shape nor the length of size says whether the grid is 2-D or 3-D")
    if spatial not in (2, 3) or theta.rank != 3 or any(map(dims.differ, theta.dims[1:], (spatial, spatial + 1))):
        raise Error("theta must be [N, 2, 3] for a size of 4 entries, or [N, 3, 4] for one of 5")
    return spatial


def _infer_affine_grid(theta: Value, size: Value, *, align_corners: int) -> TensorType:
    spatial = _spatial_rank(theta, size)
    batch, _, *lengths = entries(size) or shapes.unknown(spatial + 2)
    return TensorType(theta.dtype, [shapes.same_size(theta.dims[0], batch, "the batch sizes"), *lengths, spatial])


def _expand_affine_grid(b: Builder, theta: Value, size: Value, *, align_corners: int) -> Value:
    spatial = _spatial_rank(theta, size)
    # The coordinates' axis goes last only at the end, since it is too short to compute along.
    shape = int_vector(b, [size[:1], spatial, *[1] * spatial, spatial + 1])
    columns = b.Reshape(cast(b, theta, accumulator(theta.dtype)), shape, allowzero=1)
    grid = columns[..., spatial]
    for axis in range(spatial):
        length = cast(b, size[2 + axis], columns.dtype)
        cells = cast(b, b.Range(0, size[2 + axis], 1), columns.dtype)
        line = 2 * cells / b.Max(length - 1, scalar(b, 1, length)) if align_corners else (2 * cells + 1) / length
        along = b.Reshape(line - 1, [-1] + [1] * (spatial - 1 - axis))
        grid = grid + columns[..., spatial - 1 - axis] * along
    return cast(b, b.Transpose(grid, perm=[0, *range(2, spatial + 2), 1]), theta.dtype)


register("AffineGrid", infer=_infer_affine_grid, expand=_expand_affine_grid)
