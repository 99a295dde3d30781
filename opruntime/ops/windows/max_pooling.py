"""MaxPool and its gradient, and MaxUnpool."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Node, Parameter, Schema, TensorType, Value, register, shapes
from opruntime.ir.schema import FLOATS
from opruntime.ir.types import INT64
from opruntime.kernels import geometry, pooling
from opruntime.kernels.precision import accumulator
from opruntime.ops.batching import Batch
from opruntime.ops.common import ORDER, cast, entries, int_vector, reshape, scalar, shape_of, size_of
from opruntime.ops.windows import graph_geometry
from opruntime.ops.windows.graph_geometry import (
    OVERHANG,
    POOLING,
    flat,
    from_standard_layout,
    pad_last_axes,
    to_standard_layout,
)
from opruntime.ops.windows.pool_facts import batch_pool, pool_flops

TIES = Attribute("string", "first", choices=("first", "all"))
_GRADIENT_ATTRIBUTES = {**POOLING, "ties": TIES}


def _infer_max_pool(x: Value, **attributes: Any) -> tuple[TensorType, TensorType]:
    shape = geometry.pooled_shape(x.dims, **attributes)
    return TensorType(x.dtype, shape), TensorType(INT64, shape)


def _max_pool_gradient(b: Builder, node: Node, dy: Sequence[Value | None]) -> Value:
    return b.MaxPoolGradient(node.inputs[0], dy[0], **{name: node.attrs[name] for name in _GRADIENT_ATTRIBUTES})


def _cell_numbers(b: Builder, images: Value, column_major: int = 0) -> Value:
    """Each cell's index, as MaxPool reports it."""
    numbers = b.Range(np.int64(0), b.Size(images), 1)
    if not column_major:
        return b.Reshape(numbers, shape_of(b, images), allowzero=1)
    mirror = [0, 1, *range(images.rank - 1, 1, -1)]
    return b.Transpose(b.Reshape(numbers, b.Gather(b.Shape(images), mirror), allowzero=1), perm=mirror)


def _export_max_pool(b: Builder, x: Value, *, output_count: int, storage_order: int, **attributes: Any) -> Any:
    windows, order = graph_geometry.pool_windows(b, x, attributes), attributes["order"]
    portable = graph_geometry.portable_pooling(windows, attributes)
    images = to_standard_layout(b, x, len(windows), order)
    if portable is not None:
        if images is x and graph_geometry.unchanged({**portable, "ties": "first"}, attributes):
            return None
        results = b.MaxPool(images, storage_order=storage_order, outputs=output_count, **portable)
    else:
        pads = [window.begin for window in windows], graph_geometry.covering_ends(windows, attributes)
        unpadded = {name: attributes[name] for name in ("kernel_shape", "strides", "dilations")}
        results = b.MaxPool(pad_last_axes(b, images, *pads, pooling.lowest(x.dtype)), outputs=output_count, **unpadded)
        if output_count == 2:
            numbers = pad_last_axes(b, _cell_numbers(b, images, storage_order), *pads, -1)
            results = results[0], b.Gather(flat(b, numbers), results[1])
    results = results if output_count == 2 else [results]
    return tuple(from_standard_layout(b, result, x, len(windows), order) for result in results)


def _batch_max_pool(batch: Batch) -> tuple[Value, ...]:
    """Each example's indices count from its own first cell."""
    b, (y, *indices) = batch.b, batch_pool(batch)
    return y, *(index % b.ReduceProd(b.Shape(batch.inputs[0], start=1)) for index in indices)


register(
    "MaxPool",
    attributes={"order": ORDER, "ties": TIES, "storage_order": Attribute("int", 0, choices=(0, 1)), **OVERHANG},
    infer=_infer_max_pool,
    kernel=pooling.max_pool,
    gradient=_max_pool_gradient,
    export=_export_max_pool,
    batch=_batch_max_pool,
    flops=pool_flops,
)


# MaxPoolGradient


def _infer_max_pool_gradient(x: Value, dy: Value, **attributes: Any) -> TensorType:
    if x.has_rank and dy.has_rank:
        pooling.check_pooled(dy.dims, x.dims, **attributes)
    return x.tensor_type


def _winning_cells(b: Builder, images: Value, attributes: Mapping[str, Any]) -> Value:
    """[image, channel, candidate, *outputs]: the flat index of each cell that wins a window, and -1 for no cell."""
    standard = {**{name: attributes[name] for name in POOLING}, "order": "NCHW"}
    if attributes["ties"] == "first":
        return b.Unsqueeze(b.MaxPool(images, outputs=2, **standard)[1], [2])
    windows = graph_geometry.pool_windows(b, images, standard)
    maxima = b.MaxPool(images, **standard)
    taps = list(range(2, 2 + len(windows)))
    values = graph_geometry.patches(b, images, windows)
    wins = b.Equal(values, b.Unsqueeze(maxima, taps)) | b.IsNaN(values)
    cells = b.Where(wins, graph_geometry.patches(b, _cell_numbers(b, images), windows, -1), -1)
    candidates = int(np.prod(attributes["kernel_shape"]))
    return reshape(b, cells, b.Shape(maxima, end=2), candidates, b.Shape(maxima, start=2))


def _max_pool_second_gradient(b: Builder, node: Node, ddx: Value) -> tuple[None, Value]:
    """Each window reads ddx at its winners. A zero after the last cell stands for "no cell"."""
    x, layout = node.operands[0], (len(node.attrs["kernel_shape"]), node.attrs["order"])
    cells = _winning_cells(b, to_standard_layout(b, x, *layout), node.attrs)
    picked = b.Gather(b.Pad(flat(b, to_standard_layout(b, ddx, *layout)), [0, 1]), cells)
    return None, from_standard_layout(b, b.ReduceSum(picked, [2], keepdims=0), x, *layout)


def _export_max_pool_gradient(b: Builder, x: Value, dy: Value, **attributes: Any) -> Value:
    layout = len(attributes["kernel_shape"]), attributes["order"]
    images, shares = (cast(b, to_standard_layout(b, value, *layout), accumulator(x.dtype)) for value in (x, dy))
    cells = _winning_cells(b, images, attributes)
    shares = b.Expand(b.Unsqueeze(shares, [2]), b.Shape(cells))
    zeros = b.Expand(scalar(b, 0, shares), b.Unsqueeze(b.Size(images) + 1, [0]))
    dx = b.ScatterElements(zeros, flat(b, cells), flat(b, shares), reduction="add")[:-1]
    return from_standard_layout(b, cast(b, b.Reshape(dx, shape_of(b, images), allowzero=1), x.dtype), x, *layout)


register(
    "MaxPoolGradient",
    Schema(
        "MaxPool's gradient: each window's dY goes to its first maximum, or in full to each one if `ties` says all.",
        inputs=(Parameter("X", FLOATS, "T"), Parameter("dY", FLOATS, "T")),
        outputs=(Parameter("dX"),),
        attributes=_GRADIENT_ATTRIBUTES,
    ),
    infer=_infer_max_pool_gradient,
    kernel=pooling.max_pool_gradient,
    gradient=_max_pool_second_gradient,
    export=_export_max_pool_gradient,
    batch=lambda batch: batch_pool(batch, (0, 1)),
    flops=pool_flops,
)


# MaxUnpool


def _unpooled_shape(shape: Sequence[Any], indices: Sequence[Any], given: Any, attributes: Mapping[str, Any]) -> Any:
    shape = shapes.same_shape(shape, indices, "the shapes of X and I")
    if len(shape) != len(attributes["kernel_shape"]) + 2:
        raise Error(f"X must have rank {len(attributes['kernel_shape']) + 2}, as kernel_shape implies")
    if given is None:
        return (*shape[:2], *(window.length for window in geometry.transposed_windows(shape[2:], **attributes)))
    if len(given) != len(shape):
        raise Error(f"output_shape needs {len(shape)} entries, not {len(given)}")
    return given


def _infer_max_unpool(x: Value, indices: Value, output_shape: Value | None = None, **attributes: Any) -> TensorType:
    given = None if output_shape is None else entries(output_shape) or shapes.unknown(x.rank)
    return TensorType(x.dtype, _unpooled_shape(x.dims, indices.dims, given, attributes))


def _max_unpool(x: np.ndarray, indices: np.ndarray, output_shape: Any = None, **attributes: Any) -> np.ndarray:
    given = None if output_shape is None else output_shape.tolist()
    return pooling.max_unpool(x, indices, _unpooled_shape(x.shape, indices.shape, given, attributes))


def _max_unpool_gradient(b: Builder, node: Node, dy: Value) -> Value:
    """Where indices repeat, only the last value reaches the output, so only it gets a gradient."""
    indices, cells = node.operands[1], flat(b, dy)
    numbers = _cell_numbers(b, indices)
    nobody = b.Expand(np.int64(-1), b.Shape(cells))
    writers = b.ScatterElements(nobody, flat(b, indices), flat(b, numbers), reduction="max")
    return b.Where(b.Equal(b.Gather(writers, indices), numbers), b.Gather(cells, indices), 0)


def _batch_max_unpool(batch: Batch) -> Value | None:
    """An index that lies outside its example is made to lie outside them all, so that it is still refused."""
    if not batch.only(0, 1):
        return None
    b, x, indices, given = batch.b, batch.full(0), batch.full(1), batch.node.input(2) and batch.inputs[2]
    inputs = {0: batch.merged(x), 2: given and b.Concat(batch.size * given[:1], given[1:], axis=0)}
    lengths = graph_geometry.last_sizes(b, x, x.rank - 3)
    if given is None:
        attributes = batch.node.attrs
        windows = graph_geometry.run_time_windows(
            b, lengths, attributes["kernel_shape"], attributes, geometry.transposed_windows
        )
        given = int_vector(b, [b.Shape(x, start=1, end=3), *(window.length for window in windows)])
    count = b.ReduceProd(given)
    firsts = b.Unsqueeze(graph_geometry.counting(b, batch.size) * count, list(range(1, indices.rank)))
    inputs[1] = batch.merged(b.Where((indices >= 0) & (indices < count), indices + firsts, batch.size * count))
    return batch.split(batch.apply(inputs)[0], size_of(b, x, 1))


register(
    "MaxUnpool",
    infer=_infer_max_unpool,
    kernel=_max_unpool,
    gradient=_max_unpool_gradient,
    batch=_batch_max_unpool,
    images=(0, 1),
)
