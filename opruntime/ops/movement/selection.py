"""Operators that pick elements by their values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Node, NoGradient, TensorType, Value, dims, proofs, register, shapes
from opruntime.ir.types import INT64
from opruntime.kernels import indexing
from opruntime.kernels.precision import widened
from opruntime.ops.axes import along_an_axis
from opruntime.ops.batching import Batch, leading
from opruntime.ops.common import entries, shape_of, zeros_like

_WIDE_SLICE = 8


def _resized(x: Value, axis: int | None, length: Dim | None) -> TensorType:
    """x's type with another length along the axis. No axis means that x is flattened first."""
    if axis is None:
        return TensorType(x.dtype, [length])
    if not x.has_rank:
        return x.tensor_type
    axis = shapes.axis_index(axis, x.rank)
    return TensorType(x.dtype, (*x.dims[:axis], length, *x.dims[axis + 1 :]))


def _put_back(b: Builder, node: Node, dy: Value, picked: Value) -> Value:
    """The gradient of taking these slices along the node's axis, or these elements of its flattened input."""
    x, axis = node.operands[0], node.attrs["axis"]
    if axis is not None:
        return b.GatherGradient(dy, picked, shape_of(b, x), axis=axis)
    return b.Reshape(b.GatherGradient(dy, picked, b.Reshape(b.Size(x), [1])), shape_of(b, x), allowzero=1)


# NonZero


def _infer_non_zero(x: Value) -> TensorType:
    count = None if x.const is None else int(np.count_nonzero(x.const))
    return TensorType(INT64, [x.rank if x.has_rank else None, count])


def _non_zero(x: np.ndarray) -> np.ndarray:
    flat = np.flatnonzero(x)  # several times faster than searching along every axis
    if x.ndim == 1:
        return flat[None]
    y = np.empty((x.ndim, flat.size), INT64)
    for axis in reversed(range(x.ndim)):
        outer = flat // max(x.shape[axis], 1)
        y[axis], flat = flat - outer * x.shape[axis], outer
    return y


register(
    "NonZero",
    infer=_infer_non_zero,
    kernel=_non_zero,
    gradient=NoGradient("it gives positions", zero=True),
    counts=(0,),
)


# Compress


def _check_condition(shape: Sequence[Dim]) -> None:
    if len(shape) != 1:
        raise Error(f"condition must have rank 1, not {len(shape)}")


def _infer_compress(x: Value, condition: Value, *, axis: int | None) -> TensorType:
    if condition.has_rank:
        _check_condition(condition.dims)
    return _resized(x, axis, None if condition.const is None else int(np.count_nonzero(condition.const)))


def _compress(x: np.ndarray, condition: np.ndarray, *, axis: int | None) -> np.ndarray:
    _check_condition(condition.shape)
    source = x.ravel() if axis is None else x
    return indexing.gather(source, np.flatnonzero(condition), shapes.axis_index(axis or 0, source.ndim))


def _find_then_gather(b: Builder, node: Node, x: Value, condition: Value) -> Value | None:
    """The gather can then join the generated code that follows, which repays a list of positions if slices are wide."""
    axis = node.attrs["axis"]
    if axis is None or not x.has_rank or not condition.has_rank or condition.const is not None:
        return None
    is_narrow = dims.below(dims.product(x.dims[axis:][1:]), _WIDE_SLICE)
    return None if is_narrow else b.Gather(x, b.Squeeze(b.NonZero(condition), [0]), axis=axis)


def _batch_compress(batch: Batch) -> Any:
    if batch.node.attrs["axis"] is None:
        return batch.apply({0: batch.b.Flatten(batch.inputs[0], axis=1)}, axis=1)
    return leading(axis="axis")(batch)


register(
    "Compress",
    infer=_infer_compress,
    kernel=_compress,
    simplify=_find_then_gather,
    gradient=lambda b, node, dy: _put_back(b, node, dy, b.Reshape(b.NonZero(node.inputs[1]), [-1])),
    kind="move",
    batch=_batch_compress,
    counts=(1,),
)


# Unique


def _infer_unique(x: Value, *, axis: int | None, sorted: int) -> list[TensorType]:
    count = dims.unknown()
    distinct, each = _resized(x, axis, count), TensorType(INT64, [count])
    length = None if not x.has_rank else dims.product(x.dims) if axis is None else x.dims[axis]
    return [distinct, each, TensorType(INT64, [length]), each]


@widened
def _unique(x: np.ndarray, *, axis: int | None, sorted: int) -> tuple[np.ndarray, ...]:
    keys: np.ndarray
    if axis is None:
        x = keys = x.ravel()
    else:
        # NumPy compares slices of numbers but not of strings, so each element stands in by its rank.
        keys = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    _, first, inverse, counts = np.unique(keys, True, True, True, axis=axis)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return x.take(first, axis), first.astype(INT64), inverse.ravel().astype(INT64), counts.astype(INT64)


def _unique_gradient(b: Builder, node: Node, dys: Sequence[Any]) -> Value:
    """Each value's gradient goes to its first occurrence."""
    return _put_back(b, node, dys[0], b.Unique(node.inputs[0], outputs=2, **node.attrs)[1])


register("Unique", infer=_infer_unique, kernel=_unique, gradient=_unique_gradient, counts=(0,))


# TopK


def _check_count(count: Dim, length: Dim) -> None:
    if dims.below(count, 0) or dims.below(length, count):
        raise Error(f"K must be between 0 and the axis's size, {length}, not {count}")


def _infer_top_k(x: Value, k: Value, *, axis: int, largest: int, sorted: int) -> list[TensorType]:
    if (listed := entries(k)) is not None and len(listed) != 1:
        raise Error("K must hold one number")
    count = k.items[0] if k.items and proofs.plausible(k.items[0]) else None
    if count is not None and x.has_rank:
        _check_count(count, x.dims[shapes.axis_index(axis, x.rank)])
    values = _resized(x, axis, count)
    return [values, TensorType(INT64, values.dims)]


def _stable_order(x: np.ndarray, largest: int) -> np.ndarray:
    """Positions along the last axis from best to worst, the earlier first among equals. NaN is the largest."""
    if not largest:
        return np.argsort(x, kind="stable")
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]


def _best_positions(x: np.ndarray, count: int, largest: int) -> np.ndarray:
    """The positions of the best along the last axis, in ascending order, found without sorting."""
    rank = x.shape[-1] - count if largest else count - 1
    last_place = np.partition(x, rank)[..., rank, None]
    chosen = x >= last_place if largest else x <= last_place
    if np.count_nonzero(chosen) > count * last_place.size:
        tied = x == last_place
        chosen &= ~tied
        chosen |= tied & (tied.cumsum(-1) <= count - chosen.sum(-1, keepdims=True))
    return np.flatnonzero(chosen).reshape(*x.shape[:-1], count) % x.shape[-1]


@widened
def _top_k(x: np.ndarray, k: np.ndarray, *, axis: int, largest: int, sorted: int) -> tuple[np.ndarray, ...]:
    x, count = np.moveaxis(x, axis, -1), k.item()
    _check_count(count, x.shape[-1])
    if count == 1 and (largest or not np.isnan(x).any()):
        positions = (x.argmax if largest else x.argmin)(-1, keepdims=True)
    elif 0 < 2 * count < x.shape[-1] and not np.isnan(x).any():
        best = _best_positions(x, count, largest)
        positions = np.take_along_axis(best, _stable_order(np.take_along_axis(x, best, -1), largest), -1)
    else:
        positions = _stable_order(x, largest)[..., :count]
    return np.moveaxis(np.take_along_axis(x, positions, -1), -1, axis), np.moveaxis(positions.astype(INT64), -1, axis)


def _top_k_gradient(b: Builder, node: Node, dys: Sequence[Any]) -> Value:
    zeros = zeros_like(b, node.operands[0])
    return b.ScatterElements(zeros, node.outputs[1], dys[0], axis=node.attrs["axis"], reduction="add")


register("TopK", infer=_infer_top_k, kernel=_top_k, gradient=_top_k_gradient, axes=along_an_axis)
