"""Operators that make a tensor from attributes, sizes or a few numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Node, NoGradient, TensorType, Value, dims, proofs, register, types
from opruntime.ir.types import FLOAT32, FLOAT64, INT64, STRING
from opruntime.kernels import memory
from opruntime.kernels.precision import accumulator
from opruntime.ops.batching import Batch, Operand
from opruntime.ops.common import cast, entries, shape_of

_ONLY_SIZES = NoGradient("its output depends only on sizes", zero=True)


# Constant

_LITERAL_DTYPES: dict[str, Any] = {"value_float": FLOAT32, "value_int": INT64, "value_string": STRING}


def _constant(**attributes: Any) -> np.ndarray:
    given = [name for name, value in attributes.items() if value is not None]
    if len(given) != 1:
        raise Error(f"it needs exactly one of the attributes {', '.join(sorted(attributes))}")
    return np.asarray(attributes[given[0]], _LITERAL_DTYPES.get(given[0].removesuffix("s")))


register(
    "Constant",
    kernel=_constant,
    expand=lambda b, **attributes: b.constant(_constant(**attributes)),
    gradient=NoGradient("it has no inputs", zero=True),
    kind="move",
)


# Shape and Size


def _example_shape(batch: Batch, start: int = 0, end: int | None = None) -> Value:
    axes = range(batch.node.operands[0].rank)[start:end]
    return batch.b.Shape(batch.inputs[0], start=axes.start + 1, end=max(axes.start, axes.stop) + 1)


def _batch_size(batch: Batch) -> Operand:
    sizes = batch.b.Concat(np.ones(1, INT64), _example_shape(batch), axis=0)  # runtimes differ on a product of none
    return Operand(batch.b.ReduceProd(sizes, keepdims=0), False)


def _batch_eye_like(batch: Batch) -> Operand:
    example = batch.b.Expand(batch.b.constant(0, dtype=batch.inputs[0].dtype), _example_shape(batch))
    return Operand(batch.apply({0: example})[0], False)


register(
    "Shape",
    infer=lambda x, *, start, end: TensorType(INT64, [len(x.dims[start:end]) if x.has_rank else None]),
    contents=lambda x, *, start, end: np.array(x.dims[start:end], object),
    kernel=lambda x, *, start, end: np.array(x.shape[start:end], INT64),
    gradient=_ONLY_SIZES,
    kind="move",
    batch=lambda batch: Operand(_example_shape(batch, **batch.node.attrs), False),
)

register(
    "Size",
    infer=lambda x: TensorType(INT64, []),
    contents=lambda x: np.array(dims.product(x.dims), object),
    kernel=lambda x: np.array(x.size, INT64),
    gradient=_ONLY_SIZES,
    kind="move",
    batch=_batch_size,
)


# ConstantOfShape


def _fill(value: np.ndarray | None) -> np.ndarray:
    if value is not None and value.size != 1:
        raise Error(f"value must hold one element, not {value.size}")
    return np.zeros((), FLOAT32) if value is None else value.reshape(())


def _infer_constant_of_shape(shape: Value, *, value: np.ndarray | None) -> TensorType:
    sizes = entries(shape)
    return TensorType(_fill(value).dtype, sizes and [size if proofs.plausible(size) else None for size in sizes])


def _constant_of_shape(shape: np.ndarray, *, value: np.ndarray | None) -> np.ndarray:
    fill = _fill(value)
    y = memory.empty(np.broadcast_shapes(shape.ravel().tolist()), fill.dtype)
    y[...] = fill
    return y


def _export_constant_of_shape(b: Builder, shape: Value, *, value: np.ndarray | None) -> Value | None:
    """ONNX wants the fill as a vector."""
    return None if value is None or value.ndim == 1 else b.ConstantOfShape(shape, value=value.reshape(1))


register(
    "ConstantOfShape",
    infer=_infer_constant_of_shape,
    kernel=_constant_of_shape,
    expand=lambda b, shape, *, value: b.Expand(_fill(value), shape),
    export=_export_constant_of_shape,
    gradient=_ONLY_SIZES,
    kind="move",
)


# EyeLike


def _check_matrix(shape: Sequence[Dim]) -> None:
    if len(shape) != 2:
        raise Error(f"the input must have rank 2, not {len(shape)}")


def _infer_eye_like(x: Value, *, dtype: int | None, k: int) -> TensorType:
    if x.has_rank:
        _check_matrix(x.dims)
    return TensorType(dtype or x.dtype, x.dims if x.has_rank else [None, None])


def _eye_like(x: np.ndarray, *, dtype: int | None, k: int) -> np.ndarray:
    _check_matrix(x.shape)
    y = memory.zeros(x.shape, types.as_dtype(dtype or x.dtype))
    np.fill_diagonal(y[:, k:] if k >= 0 else y[-k:], 1)
    return y


register("EyeLike", infer=_infer_eye_like, kernel=_eye_like, gradient=_ONLY_SIZES, kind="move", batch=_batch_eye_like)


# Range


def _range_length(start: Any, limit: Any, delta: Any) -> Any:
    if delta == 0:
        raise Error("delta must not be 0")
    if isinstance(delta, float):
        return max(math.ceil((limit - start) / delta), 0)
    span = limit - start if delta > 0 else start - limit
    return proofs.floored(dims.ceil_divide(span, abs(delta)), 0)


def whole_number(value: Value) -> Dim | None:
    """A scalar as a size. Exporters count through floats too, by casting a size."""
    if value.items is not None:
        item: Any = value.items[0]
        if isinstance(item, float):
            return int(item) if item.is_integer() else None
        return item
    if value.producer is None or value.producer.op.name != "Cast" or value.dtype not in (FLOAT32, FLOAT64):
        return None
    source = value.producer.operands[0]
    number = whole_number(source) if types.is_integer(source.dtype) else None
    exact_up_to = 2 ** (np.finfo(value.dtype).nmant + 1)
    exact = number is not None and proofs.at_least(exact_up_to, number) and proofs.at_least(number, -exact_up_to)
    return number if exact else None


def _infer_range(start: Value, limit: Value, delta: Value, *, stash_type: int) -> TensorType:
    inputs = (start, limit, delta)
    if any(value.has_rank and dims.differ(dims.product(value.dims), 1) for value in inputs):
        raise Error("start, limit and delta must be scalars")
    numbers = [value.const.item() for value in inputs if value.const is not None]
    if len(numbers) < len(inputs):
        numbers = [whole_number(value) for value in inputs]
    known = None not in numbers and not isinstance(numbers[2], dims.Size)
    return TensorType(start.dtype, [_range_length(*numbers) if known else None])


def _range_contents(start: Value, limit: Value, delta: Value, *, stash_type: int) -> np.ndarray | None:
    first, stop, step = map(whole_number, (start, limit, delta))
    if first is None or step is None:
        return None
    return np.array([first + i * step for i in range(_range_length(first, stop, step))], object)


def _range(start: np.ndarray, limit: np.ndarray, delta: np.ndarray, *, stash_type: int) -> np.ndarray:
    length = _range_length(start.item(), limit.item(), delta.item())
    wide = start.dtype if accumulator(start.dtype) == start.dtype else types.as_dtype(stash_type)
    memory.check_size([length], wide)
    y = np.arange(length, dtype=wide if types.is_float(wide) else INT64)
    y *= delta.astype(wide).reshape(())
    y += start.astype(wide).reshape(())
    return y.astype(start.dtype, copy=False)


def _range_gradient(b: Builder, node: Node, dy: Value) -> tuple[Value | None, ...]:
    start, _, delta = node.operands
    wide = cast(b, dy, accumulator(dy.dtype))
    steps = cast(b, b.Range(0, b.Size(dy), 1), wide.dtype)

    def total(terms: Value, like: Value) -> Value:
        return b.Reshape(cast(b, b.ReduceSum(terms), like.dtype), shape_of(b, like))

    return total(wide, start), None, total(wide * steps, delta)


register("Range", infer=_infer_range, contents=_range_contents, kernel=_range, gradient=_range_gradient, kind="move")
