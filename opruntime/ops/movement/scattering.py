"""Operators that write updates into a copy of a tensor at given indices."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Dim, Node, TensorType, Value, dims, register, shapes, types
from opruntime.ir.inference import symbolic_array
from opruntime.kernels import indexing, memory
from opruntime.ops.batching import Batch, folded, leading
from opruntime.ops.common import cast, full_like, int_vector, shape_of, size_of, zeros_like
from opruntime.ops.movement.gathering import addressed_shape, element_axis, with_example_numbers

_REDUCTION = {"reduction": Attribute("string", "none", choices=indexing.REDUCTIONS)}

Read: TypeAlias = Callable[[Value], Value]
"""Gathers, for each update, the cell that it goes to."""
Write: TypeAlias = Callable[[Value, Value, str], Value]
"""(data, updates, reduction): scatters at the node's indices."""


def _check_reduction(dtype: np.dtype, reduction: str) -> None:
    real = types.is_float(dtype) or types.is_integer(dtype)
    if (reduction == "mean" and not real) or (reduction != "none" and dtype == types.STRING):
        raise Error(f"reduction {reduction!r} does not apply to {types.onnx_name(dtype)}")


def _scatter_contents(kernel: Callable[..., np.ndarray]) -> Callable[..., np.ndarray | None]:
    def contents(x: Value, indices: Value, updates: Value, **attributes: Any) -> np.ndarray | None:
        arrays = symbolic_array(x), indices.const, symbolic_array(updates)
        known = attributes["reduction"] == "none" and all(array is not None for array in arrays)
        return kernel(*arrays, **attributes) if known else None

    return contents


def _scatter_gradient(
    b: Builder, node: Node, dy: Value, read: Read, write: Write, wanted: Sequence[bool]
) -> tuple[Value | None, ...]:
    x, _, updates = node.operands
    match node.attrs["reduction"]:
        case "add":
            return dy, None, read(dy)
        case "mean":
            share = dy / write(full_like(b, x, 1), full_like(b, updates, 1), "add")
            return share, None, read(share)
        case "mul":
            dx = dy * write(full_like(b, x, 1), updates, "mul")
            return dx, None, read(dy * x) * _product_of_others(b, x, updates, read, write) if wanted[2] else None
        case "max" | "min":  # ties share equally
            kept, won = (cast(b, b.Equal(*pair), x.dtype) for pair in ((x, node.output), (updates, read(node.output))))
            share = dy / write(kept, won, "add")
            return share * kept, None, read(share) * won
    numbers = b.Reshape(b.Range(0, b.Size(updates), 1), shape_of(b, updates), allowzero=1)
    winners = read(write(b.Expand(np.int64(0), shape_of(b, x)), numbers, "none"))
    return write(dy, zeros_like(b, updates), "none"), None, b.Where(b.Equal(winners, numbers), read(dy), 0)


def _product_of_others(b: Builder, x: Value, updates: Value, read: Read, write: Write) -> Value:
    """For each update, the product of the others that go to its cell, without dividing by a zero."""

    def sum_of_others(terms: Value) -> Value:
        return read(write(zeros_like(b, x), terms, "add")) - terms

    is_zero = b.Equal(updates, 0)
    factors, zero_flags = b.Where(is_zero, 1, updates), cast(b, is_zero, x.dtype)
    without_zeros = read(write(full_like(b, x, 1), factors, "mul")) / factors
    other_zeros = sum_of_others(zero_flags)
    # A lone zero among the others stays in as a factor, since second derivatives pass through it.
    lone_zero = b.Where(b.Equal(other_zeros, 1), sum_of_others(b.Where(is_zero, updates, 0)), 0)
    return without_zeros * b.Where(b.Equal(other_zeros, 0), 1, lone_zero)


def _export_mean(b: Builder, x: Value, updates: Value, write: Write) -> Value:
    """Few runtimes have the mean reduction, so it is written as a sum over a count."""
    total, count = write(x, updates, "add"), write(full_like(b, x, 1), full_like(b, updates, 1), "add")
    return total / count


# ScatterElements


def _check_elements(shape: Sequence[Dim], indices: Sequence[Dim], updates: Sequence[Dim], axis: int) -> int:
    shapes.same_shape(indices, updates, "the shapes of indices and updates")
    return element_axis(shape, indices, axis)


def _infer_scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int, reduction: str) -> TensorType:
    _check_reduction(x.dtype, reduction)
    if x.has_rank and indices.has_rank and updates.has_rank:
        _check_elements(x.dims, indices.dims, updates.dims, axis)
    return x.tensor_type


def _scatter_elements(x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, axis: int, reduction: str) -> Any:
    rows = indexing.element_rows(x.shape, indices, _check_elements(x.shape, indices.shape, updates.shape, axis))
    return indexing.scatter(x, x.ndim, rows, updates, reduction)


def _element_writer(b: Builder, indices: Value, axis: int) -> Write:
    return lambda x, updates, reduction: b.ScatterElements(x, indices, updates, axis=axis, reduction=reduction)


def _scatter_elements_gradient(b: Builder, node: Node, dy: Value, *, wanted: Sequence[bool]) -> Any:
    indices, axis = node.operands[1], node.attrs["axis"]
    write = _element_writer(b, indices, axis)
    return _scatter_gradient(b, node, dy, lambda x: b.GatherElements(x, indices, axis=axis), write, wanted)


def _export_scatter_elements(b: Builder, x: Value, indices: Value, updates: Value, *, axis: int, reduction: str) -> Any:
    if reduction == "mean" and types.is_float(x.dtype):
        return _export_mean(b, x, updates, _element_writer(b, indices, axis))
    return None


register(
    "ScatterElements",
    attributes=_REDUCTION,
    infer=_infer_scatter_elements,
    contents=_scatter_contents(_scatter_elements),
    kernel=_scatter_elements,
    export=_export_scatter_elements,
    gradient=_scatter_elements_gradient,
    kind="move",
    batch=leading((0, 1, 2), axis="axis"),
)


# ScatterND


def _check_tuples(shape: Sequence[Dim], indices: Sequence[Dim], updates: Sequence[Dim]) -> None:
    if (addressed := addressed_shape(shape, indices)) is not None:
        shapes.same_shape(updates, addressed, "the shapes of updates and of what indices address")


def _infer_scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str) -> TensorType:
    _check_reduction(x.dtype, reduction)
    if x.has_rank and indices.has_rank and updates.has_rank:
        _check_tuples(x.dims, indices.dims, updates.dims)
    return x.tensor_type


def _scatter_nd(x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, reduction: str) -> np.ndarray:
    _check_tuples(x.shape, indices.shape, updates.shape)
    return indexing.scatter(x, indices.shape[-1], indexing.tuple_rows(x.shape, indices), updates, reduction)


def _tuple_writer(b: Builder, indices: Value) -> Write:
    return lambda x, updates, reduction: b.ScatterND(x, cast(b, indices, np.int64), updates, reduction=reduction)


def _scatter_nd_gradient(b: Builder, node: Node, dy: Value, *, wanted: Sequence[bool]) -> Any:
    indices = cast(b, node.operands[1], np.int64)
    return _scatter_gradient(b, node, dy, lambda x: b.GatherND(x, indices), _tuple_writer(b, indices), wanted)


def _export_scatter_nd(b: Builder, x: Value, indices: Value, updates: Value, *, reduction: str) -> Value | None:
    if reduction == "mean" and types.is_float(x.dtype):
        return _export_mean(b, x, updates, _tuple_writer(b, indices))
    return None if indices.dtype == np.int64 else _tuple_writer(b, indices)(x, updates, reduction)


def _batch_scatter_nd(batch: Batch) -> Any:
    return batch.apply({0: batch.full(0), 1: with_example_numbers(batch, batch.full(1)), 2: batch.full(2)})


register(
    "ScatterND",
    attributes=_REDUCTION,
    infer=_infer_scatter_nd,
    contents=_scatter_contents(_scatter_nd),
    kernel=_scatter_nd,
    export=_export_scatter_nd,
    gradient=_scatter_nd_gradient,
    kind="move",
    batch=_batch_scatter_nd,
)


# TensorScatter


def _sequence_axis(cache: Sequence[Dim], update: Sequence[Dim], starts: Sequence[Dim] | None, axis: int) -> int:
    axis = shapes.axis_index(axis, len(cache))
    if axis == 0:
        raise Error("axis must not be the batch axis")
    if len(update) != len(cache) or dims.below(cache[axis], update[axis]):
        raise Error("update must have the cache's rank, and be no longer than it")
    beside = [[*shape[:axis], *shape[axis + 1 :]] for shape in (cache, update)]
    shapes.same_shape(beside[0], beside[1], f"the sizes beside axis {axis}")
    if starts is not None:
        shapes.same_shape(starts, cache[:1], "the shape of write_indices and the batch size")
    return axis


def _infer_tensor_scatter(cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str) -> Any:
    _sequence_axis(cache.dims, update.dims, None if starts is None else starts.dims, axis)
    return cache.type


def _tensor_scatter(cache: np.ndarray, update: np.ndarray, starts: Any = None, *, axis: int, mode: str) -> np.ndarray:
    axis = _sequence_axis(cache.shape, update.shape, None if starts is None else starts.shape, axis)
    places = np.arange(update.shape[axis]) + (0 if starts is None else starts[:, None])
    if mode == "circular":
        places %= cache.shape[axis]
    elif np.any((places < 0) | (places >= cache.shape[axis])):
        raise Error(f"write_indices put the update outside a cache of length {cache.shape[axis]}")
    y = memory.empty(cache.shape, cache.dtype)
    y[...] = cache
    np.moveaxis(y, axis, 1)[np.arange(len(y))[:, None], places] = np.moveaxis(update, axis, 1)
    return y


def _tensor_scatter_gradient(b: Builder, node: Node, dy: Value) -> tuple[Value, Value]:
    cache, update, starts = *node.operands[:2], node.input(2)
    axis = shapes.axis_index(node.attrs["axis"], cache.rank)
    counted = b.Range(0, b.Squeeze(int_vector(b, [size_of(b, update, axis)]), [0]), 1)
    places = b.Unsqueeze(counted, [other for other in range(cache.rank) if other != axis])
    if starts is not None:
        places = places + b.Unsqueeze(starts, list(range(1, cache.rank)))
    if node.attrs["mode"] == "circular":
        places = places % size_of(b, cache, axis)
    places = b.Expand(places, shape_of(b, update))
    return b.ScatterElements(dy, places, zeros_like(b, update), axis=axis), b.GatherElements(dy, places, axis=axis)


register(
    "TensorScatter",
    attributes={"mode": Attribute("string", "linear", choices=("linear", "circular"))},
    infer=_infer_tensor_scatter,
    kernel=_tensor_scatter,
    gradient=_tensor_scatter_gradient,
    kind="move",
    batch=folded((0, 1, 2)),
)
