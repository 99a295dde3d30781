"""Col2Im, which adds patches back into an image, and DeformConv, which samples its patches at learned offsets."""

import itertools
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
from opruntime.ops.common import cast, cells, entries, int_vector, reshape, scalar, shape_of, size_of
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


def _expand_col2im(b: Builder, x: Value, image_shape: Value, block_shape: Value, **attributes: Any) -> Value:
    """One UnfoldBackward for each axis, and then a crop. What they cannot express is left to the kernel."""
    if image_shape.const is None or block_shape.const is None or set(attributes["dilations"] or [1]) != {1}:
        raise Error("it needs fixed shapes and no dilation")
    windows, _ = _col2im_layout(x.dims, image_shape.const.tolist(), block_shape.const.tolist(), attributes)
    rank, counts, sizes = len(windows), [w.count for w in windows], [w.size for w in windows]
    outer = [size_of(b, x, 0), size_of(b, x, 1) // math.prod(sizes)]
    y = b.Transpose(
        reshape(b, x, *outer, *sizes, *counts), perm=[0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank)]
    )
    for axis, w in reversed(list(enumerate(windows))):
        counts[axis] = w.begin + w.length + w.end
        y = b.UnfoldBackward(
            y, int_vector(b, [*outer, *counts, *sizes[:axis]]), dim=2 + axis, size=w.size, step=w.stride
        )
    return b.Pad(y, [0, 0, *(-w.begin for w in windows), 0, 0, *(-w.end for w in windows)])


register(
    "Col2Im",
    infer=_infer_col2im,
    kernel=_col2im,
    expand=_expand_col2im,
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


def _neighbours(b: Builder, places: Value, length: Any) -> list[tuple[Value, Value, Value]]:
    """The cells below and above each place on one axis: whether each exists, its index, and its weight."""
    below = b.Floor(places)
    fraction = places - below
    limit = cast(b, length, places.dtype) if isinstance(length, Value) else length
    found = []
    for cell, weight in ((below, 1 - fraction), (below + 1, fraction)):
        exists = (cell >= 0) & (cell < limit)
        found.append((exists, b.Cast(b.Where(exists, cell, 0), to=np.int64), weight))
    return found


def _sample(b: Builder, planes: Value, places: Sequence[Value], lengths: Sequence[Any]) -> Value:
    """Planes [image, group, channel, cell], interpolated at places [image, group, sample], with zeros outside."""
    images, groups, channels, cells = (size_of(b, planes, axis) for axis in range(4))
    # With a row for each cell, one index fetches all the channels.
    table = reshape(b, b.Transpose(planes, perm=[0, 1, 3, 2]), images * groups * cells, channels)
    first_rows = reshape(b, graph_geometry.counting(b, images * groups) * cells, images, groups, 1)
    total = None
    for corner in itertools.product(*(_neighbours(b, along, length) for along, length in zip(places, lengths))):
        exists, index, weight = corner[0]
        for (also_exists, cell, share), length in zip(corner[1:], lengths[1:]):
            exists, index, weight = exists & also_exists, index * length + cell, weight * share
        values = b.Gather(table, first_rows + index)
        term = b.Where(exists[..., None], values * weight[..., None], scalar(b, 0, values))
        total = term if total is None else total + term
    assert total is not None
    return b.Transpose(total, perm=[0, 1, 3, 2])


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
    places = []
    for axis, window in enumerate(windows):
        others = [other for other in range(2 * rank) if other % rank != axis]
        regular = cast(b, graph_geometry.tap_cells(b, window) - window.begin, x.dtype)
        moved = b.Gather(offsets, axis, axis=2 + rank) + (b.Unsqueeze(regular, others) if others else regular)
        places.append(reshape(b, moved, batch, offset_group, taps * area))

    planes = reshape(b, x, batch, offset_group, channels // offset_group, math.prod(lengths))  # type: ignore[arg-type]
    columns = _sample(b, planes, places, lengths)
    if mask is not None:
        columns = columns * reshape(b, mask, batch, offset_group, 1, taps * area)
    depth = channels // group * taps
    y = reshape(b, w, group, filters // group, depth) @ reshape(b, columns, batch, group, depth, area)
    y = reshape(b, y, batch, filters, *counts)
    return cast(b, y if bias is None else y + reshape(b, bias, filters, *[1] * rank), dtype)


register(
    "DeformConv",
    infer=_infer_deform_conv,
    expand=_expand_deform_conv,
    images=(0, 2, 4),
    flops=lambda node: 2 * cells(node.output) * cells(node.inputs[1], 1),
)
