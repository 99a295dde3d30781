"""Operators that read a tensor at given indices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Dim, Node, Parameter, Schema, TensorType, Value, dims, register, shapes
from opruntime.ir.schema import NUMBERS, tensors
from opruntime.kernels import indexing
from opruntime.kernels.precision import accumulator
from opruntime.ops.axes import pick
from opruntime.ops.batching import Batch, leading, moved_axis
from opruntime.ops.common import (
    INPUT_SHAPE,
    cast,
    int_vector,
    moves_contents,
    scalar,
    shape_of,
    size_of,
    type_from_shape,
    zeros_like,
)
from opruntime.ops.elementwise.casting import widens_weight

# Gather


def _gathered(shape: Sequence[Dim], indices: Sequence[Dim], axis: int) -> tuple[Dim, ...]:
    axis = shapes.axis_index(axis, len(shape))
    return (*shape[:axis], *indices, *shape[axis + 1 :])


def _infer_gather(x: Value, indices: Value, *, axis: int) -> TensorType:
    sizes = _gathered(x.dims, indices.dims, axis)
    if indices.const is not None and isinstance(length := x.dims[axis], int):
        indexing.from_front(indices.const, length)
    return TensorType(x.dtype, sizes)


def _gather(x: np.ndarray, indices: np.ndarray, *, axis: int) -> np.ndarray:
    return indexing.gather(x, indices, shapes.axis_index(axis, x.ndim))


def _gather_before_widening(b: Builder, node: Node, x: Value, indices: Value) -> Value | None:
    source = x.producer
    if source is None or source.op.name != "Cast" or not widens_weight(source.operands[0], source.attrs["to"]):
        return None
    return b.Cast(b.Gather(source.inputs[0], indices, **node.attrs), **source.attrs)


def _moved_block(b: Builder, x: Value, start: int, middle: int, stop: int) -> Value:
    """x with the axes from `start` to `middle` and those from there to `stop` in each other's place."""
    perm = [*range(start), *range(middle, stop), *range(start, middle), *range(stop, x.rank)]
    return x if perm == sorted(perm) else b.Transpose(x, perm=perm)


def _batch_gather(batch: Batch) -> Any:
    b, (x, indices) = batch.b, batch.inputs
    axis = batch.node.attrs["axis"] % batch.node.operands[0].rank
    if batch.only(0):
        return batch.apply({}, axis=axis + 1)
    if batch.only(1):
        return moved_axis(b, b.Gather(x, indices, axis=axis), axis, 0)
    y = b.GatherND(moved_axis(b, x, axis + 1, 1), b.Unsqueeze(cast(b, indices, np.int64), [-1]), batch_dims=1)
    return _moved_block(b, y, 1, indices.rank, indices.rank + axis)


register(
    "Gather",
    infer=_infer_gather,
    contents=moves_contents(_gather),
    kernel=_gather,
    gradient=lambda b, node, dy: b.GatherGradient(dy, node.inputs[1], shape_of(b, node.inputs[0]), **node.attrs),
    kind="move",
    batch=_batch_gather,
    simplify=_gather_before_widening,
)


# GatherGradient


def _infer_gather_gradient(dy: Value, indices: Value, input_shape: Value, *, axis: int) -> TensorType:
    type_ = type_from_shape(dy, input_shape)
    if input_shape.items is not None and dy.has_rank and indices.has_rank:
        shapes.same_shape(dy.dims, _gathered(input_shape.items, indices.dims, axis), "dY's shape and Gather's")
    return type_


def _gather_gradient(dy: np.ndarray, indices: np.ndarray, input_shape: np.ndarray, *, axis: int) -> np.ndarray:
    shape = input_shape.tolist()
    shapes.same_shape(dy.shape, _gathered(shape, indices.shape, axis), "dY's shape and Gather's")
    return indexing.gather_gradient(dy, indices, shape, axis % len(shape))


def _export_gather_gradient(b: Builder, dy: Value, indices: Value, input_shape: Value, *, axis: int) -> Value:
    """A scatter-add along the middle one of three axes, which serves any rank."""
    after_axis = input_shape[axis + 1 :] if axis != -1 else input_shape[:0]
    one = np.ones(1, np.int64)  # runtimes differ on the product of nothing
    outer, inner = (b.ReduceProd(b.Concat(one, part, axis=0)) for part in (input_shape[:axis], after_axis))
    taken = int_vector(b, [outer, b.Reshape(b.Size(indices), [1]), inner])
    wide = b.Reshape(cast(b, dy, accumulator(dy.dtype)), taken, allowzero=1)
    zeros = b.Expand(scalar(b, 0, wide), int_vector(b, [outer, b.Gather(input_shape, [axis]), inner]))
    dx = b.ScatterElements(zeros, b.Expand(b.Reshape(indices, [1, -1, 1]), taken), wide, axis=1, reduction="add")
    return b.Reshape(cast(b, dx, dy.dtype), input_shape, allowzero=1)


def with_example_numbers(batch: Batch, tuples: Value) -> Value:
    """Mapped tuples of indices, each with the number of its example put first."""
    b = batch.b
    numbers = b.Unsqueeze(b.Range(0, b.Squeeze(batch.size, [0]), 1), list(range(1, tuples.rank)))
    return b.Concat(b.Expand(numbers, int_vector(b, [b.Shape(tuples, end=-1), 1])), cast(b, tuples, np.int64), axis=-1)


def _batch_gather_gradient(batch: Batch) -> Any:
    b, (_, indices, shape) = batch.b, batch.inputs
    if not batch.only(0, 1) or not batch.node.output.has_rank:
        return None
    rank = batch.node.output.rank
    axis = batch.node.attrs["axis"] % rank
    if batch.only(0):
        return batch.apply({2: batch.shape(shape)}, axis=axis + 1)
    rows = _moved_block(b, batch.full(0), 1, axis + 1, axis + indices.rank)
    zeros = b.Expand(scalar(b, 0, rows), batch.shape(pick(b, shape, [axis, *range(axis), *range(axis + 1, rank)])))
    dx = b.ScatterND(zeros, with_example_numbers(batch, b.Unsqueeze(indices, [-1])), rows, reduction="add")
    return moved_axis(b, dx, 1, axis + 1)


register(
    "GatherGradient",
    Schema(
        "The adjoint of Gather: zeros of `input_shape`, with each slice of dY added where Gather reads it.",
        inputs=(Parameter("dY", NUMBERS), Parameter("indices", tensors("int32", "int64")), INPUT_SHAPE),
        outputs=(Parameter("dX"),),
        attributes={"axis": Attribute("int", 0)},
    ),
    infer=_infer_gather_gradient,
    kernel=_gather_gradient,
    export=_export_gather_gradient,
    gradient=lambda b, node, dx: b.Gather(dx, node.inputs[1], **node.attrs),
    batch=_batch_gather_gradient,
)


# GatherElements


def element_axis(shape: Sequence[Dim], indices: Sequence[Dim], axis: int) -> int:
    """The axis counted from the front, if indices of this shape can address single elements along it."""
    axis = shapes.axis_index(axis, len(shape))
    if len(indices) != len(shape):
        raise Error(f"indices must have the data's rank, {len(shape)}, not {len(indices)}")
    if any(dims.below(shape[other], indices[other]) for other in range(len(shape)) if other != axis):
        raise Error(f"beside axis {axis}, indices must be no larger than the data")
    return axis


def _infer_gather_elements(x: Value, indices: Value, *, axis: int) -> TensorType:
    if x.has_rank and indices.has_rank:
        element_axis(x.dims, indices.dims, axis)
    return TensorType(x.dtype, indices.tensor_type.dims)


def _gather_elements(x: np.ndarray, indices: np.ndarray, *, axis: int) -> np.ndarray:
    return indexing.gather_elements(x, indices, element_axis(x.shape, indices.shape, axis))


def _gather_elements_gradient(b: Builder, node: Node, dy: Value) -> Value:
    x, indices = node.operands
    return b.ScatterElements(zeros_like(b, x), indices, dy, axis=node.attrs["axis"], reduction="add")


register(
    "GatherElements",
    infer=_infer_gather_elements,
    contents=moves_contents(_gather_elements),
    kernel=_gather_elements,
    gradient=_gather_elements_gradient,
    kind="move",
    batch=leading((0, 1), axis="axis"),
)


# GatherND


def addressed_shape(shape: Sequence[Dim], indices: Sequence[Dim], batch_dims: int = 0) -> tuple[Any, ...] | None:
    """The shape of what tuples of indices address. None where their length is unknown."""
    if not 0 <= batch_dims < min(len(shape), len(indices)):
        raise Error(f"data and indices must each have more than batch_dims = {batch_dims} axes")
    if not isinstance(length := indices[-1], int):
        return None
    if length > len(shape) - batch_dims:
        raise Error(f"tuples of {length} indices cannot address {len(shape) - batch_dims} axes")
    batch = shapes.same_shape(shape[:batch_dims], indices[:batch_dims], "the batch sizes of data and indices")
    return (*batch, *indices[batch_dims:-1], *shape[batch_dims + length :])


def _gather_nd(x: np.ndarray, indices: np.ndarray, *, batch_dims: int) -> np.ndarray:
    addressed_shape(x.shape, indices.shape, batch_dims)
    indexed = batch_dims + indices.shape[-1]
    table = x.reshape(math.prod(x.shape[:indexed]), *x.shape[indexed:])
    return indexing.gather(table, indexing.tuple_rows(x.shape, indices, batch_dims), 0)


def _gather_nd_gradient(b: Builder, node: Node, dy: Value) -> Value:
    x, indices = node.operands
    indices = cast(b, indices, np.int64)
    if batch_dims := node.attrs["batch_dims"]:
        # ScatterND has no batch axes, so each tuple gets its place in the batch put before it.
        column = int_vector(b, [b.Shape(indices, end=-1), 1])
        places = []
        for axis in range(batch_dims):
            counted = b.Range(0, b.Squeeze(int_vector(b, [size_of(b, indices, axis)]), [0]), 1)
            places.append(b.Expand(b.Unsqueeze(counted, list(range(1, indices.rank - axis))), column))
        indices = b.Concat(*places, indices, axis=-1)
    return b.ScatterND(zeros_like(b, x), indices, dy, reduction="add")


def _batch_gather_nd(batch: Batch) -> Any:
    batch_dims = batch.node.attrs["batch_dims"]
    if batch.only(1) and batch_dims == 0:
        return batch.apply({})
    return batch.apply({0: batch.full(0), 1: batch.full(1)}, batch_dims=batch_dims + 1)


register(
    "GatherND",
    infer=lambda x, indices, *, batch_dims: TensorType(x.dtype, addressed_shape(x.dims, indices.dims, batch_dims)),
    contents=moves_contents(_gather_nd),
    kernel=_gather_nd,
    gradient=_gather_nd_gradient,
    kind="move",
    batch=_batch_gather_nd,
)
