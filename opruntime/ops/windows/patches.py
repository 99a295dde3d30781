"""Col2Im, which adds patches back into an image, and DeformConv, which samples its patches at learned offsets."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Node, TensorType, Value, dims, register, shapes
from opruntime.kernels import convolution, geometry, memory
from opruntime.kernels.geometry import Window
from opruntime.kernels.pool import parallel_for
from opruntime.kernels.precision import accumulator, widened
from opruntime.ops.batching import folded
from opruntime.ops.common import cast, cells, entries, int_vector, reshape, shape_of, size_of
from opruntime.ops.windows import graph_geometry
from opruntime.ops.windows.convolution import layer

# Col2Im


def _col2im_layout(
    shape: Sequence[Any], image: Sequence[Any], block: Sequence[Any], attributes: Mapping[str, Any]
) -> tuple[Sequence[Window], tuple[Any, ...]]:
    """The windows, and the output's shape."""
    if len(shape) != 3 or not image or len(image) != len(block):
        raise Error("it needs an input of rank 3, and one entry for each spatial axis in image_shape and block_shape")
    windows = geometry.windows(image, block, **attributes)
    channels = shape[1] // dims.product(block)
    if dims.differ(channels * dims.product(block), shape[1]):
        raise Error(f"the input's second size must be a multiple of the block's {dims.product(block)} cells")
    shapes.same_size(shape[2], dims.product(w.count for w in windows), "the numbers of columns and of blocks")
    return windows, (shape[0], channels, *image)


def _infer_col2im(x: Value, image_shape: Value, block_shape: Value, **attributes: Any) -> TensorType:
    image, block = entries(image_shape), entries(block_shape)
    rank = len(image or block or attributes["strides"] or attributes["dilations"] or ())
    if rank == 0:
        return TensorType(x.dtype, None)
    image, block = image or shapes.unknown(rank), block or shapes.unknown(rank)
    return TensorType(x.dtype, _col2im_layout(x.dims, image, block, attributes)[1])


@widened
def _col2im(x: np.ndarray, image_shape: np.ndarray, block_shape: np.ndarray, **attributes: Any) -> np.ndarray:
    windows, shape = _col2im_layout(x.shape, image_shape.tolist(), block_shape.tolist(), attributes)
    y = memory.empty(shape, x.dtype)
    y[...] = "" if x.dtype == object else 0
    planes = y.reshape(shape[0] * shape[1], *shape[2:])
    patches = x.reshape(len(planes), *(window.size for window in windows), *(window.count for window in windows))
    parallel_for(len(planes), lambda part: convolution.add_patches(patches[part], windows, planes[part]), x.size)
    return y


def _col2im_gradient(b: Builder, node: Node, dy: Value) -> Value:
    x, image_shape, block_shape = node.operands
    rank = node.output.rank - 2
    lengths, sizes = (graph_geometry.last_entries(b, vector, rank) for vector in (image_shape, block_shape))
    windows = graph_geometry.run_time_windows(b, lengths, sizes, node.attrs)
    return b.Reshape(graph_geometry.patches(b, dy, windows), shape_of(b, x), allowzero=1)


register(
    "Col2Im",
    infer=_infer_col2im,
    kernel=_col2im,
    gradient=_col2im_gradient,
    batch=folded(),
    images=(),
)


# DeformConv


def _infer_deform_conv(
    x: Value, w: Value, offset: Value, bias: Value | None = None, mask: Value | None = None, **attributes: Any
) -> TensorType:
    windows, shape = layer(x.dims, w.dims, bias.dims if bias else None, attributes)
    groups = attributes["offset_group"]
    if groups < 1 or dims.differ(x.dims[1] % groups, 0):
        raise Error(f"offset_group must be a positive divisor of the {x.dims[1]} channels, not {groups}")
    samples = groups * dims.product(window.size for window in windows)
    shapes.same_shape(offset.dims, (shape[0], samples * len(windows), *shape[2:]), "offset's shape and the needed one")
    if mask is not None:
        shapes.same_shape(mask.dims, (shape[0], samples, *shape[2:]), "mask's shape and the needed one")
    return TensorType(x.dtype, shape)


def _expand_deform_conv(
    b: Builder, x: Value, w: Value, offset: Value, bias: Any = None, mask: Any = None, **attributes: Any
) -> Value:
    dtype, rank, group, offset_group = x.dtype, x.rank - 2, attributes["group"], attributes["offset_group"]
    x, w, offset, bias, mask = (v and cast(b, v, accumulator(dtype)) for v in (x, w, offset, bias, mask))
    lengths, sizes = graph_geometry.last_sizes(b, x, rank), graph_geometry.last_sizes(b, w, rank)
    windows = graph_geometry.run_time_windows(b, lengths, sizes, attributes)
    batch, channels, filters = size_of(b, x, 0), size_of(b, x, 1), size_of(b, w, 0)
    counts = [window.count for window in windows]
    taps, area = math.prod(sizes), math.prod(counts)  # type: ignore[arg-type]

    offset = b.CheckShape(offset, int_vector(b, [batch, offset_group * taps * rank, *counts]))
    offsets = reshape(b, offset, batch, offset_group, *sizes, rank, *counts)
    places: list[Value] = []
    for axis, window in enumerate(windows):
        others = [other for other in range(2 * rank) if other % rank != axis]
        regular = cast(b, graph_geometry.tap_cells(b, window) - window.begin, x.dtype)
        moved = b.Gather(offsets, axis, axis=2 + rank) + (b.Unsqueeze(regular, others) if others else regular)
        places.insert(0, reshape(b, moved, batch * offset_group, 1, taps, area))

    # Channels end up last, so that one place's weights serve them all and the product reads whole rows.
    points = [*[1] * (rank - 2), area, taps] if rank > 1 else [area * taps]
    grid = reshape(b, b.Transpose(b.Concat(*places, axis=1), perm=[0, 3, 2, 1]), batch * offset_group, *points, rank)
    planes = reshape(b, x, batch * offset_group, channels // offset_group, *lengths)
    columns = reshape(
        b, b.GridSample(planes, grid, normalized=0), batch, offset_group, channels // offset_group, area, taps
    )
    if mask is not None:
        columns = columns * b.Transpose(reshape(b, mask, batch, offset_group, 1, taps, area), perm=[0, 1, 2, 4, 3])
    columns = b.Transpose(reshape(b, columns, batch, group, channels // group, area, taps), perm=[0, 1, 3, 4, 2])
    w = b.Transpose(reshape(b, w, group, filters // group, channels // group, taps), perm=[0, 3, 2, 1])
    depth = channels // group * taps
    y = reshape(b, columns, batch, group, area, depth) @ reshape(b, w, group, depth, filters // group)
    y = b.Transpose(y, perm=[0, 1, 3, 2])
    y = reshape(b, y, batch, filters, *counts)
    return cast(b, y if bias is None else y + reshape(b, bias, filters, *[1] * rank), dtype)


register(
    "DeformConv",
    infer=_infer_deform_conv,
    expand=_expand_deform_conv,
    images=(0, 2, 4),
    flops=lambda node: 2 * cells(node.output) * cells(node.inputs[1], 1),
)
