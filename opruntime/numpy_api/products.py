"""Products over axes, diagonals and determinants."""

import string
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Value, dims, shapes, types
from opruntime.numpy_api.dispatch import implements, operators
from opruntime.numpy_api.operands import apply, as_value, axis_list, flat, promoted
from opruntime.numpy_api.shaping import move_axes
from opruntime.ops.common import cast

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # in the order in which an implicit output sorts them


def _term(labels: Any) -> str:
    return "".join("..." if label is Ellipsis else _LETTERS[label] for label in labels)


@implements(np.einsum)
def _einsum(builder: Builder, *operands: Any, dtype: Any = None, optimize: Any = False) -> Value:
    if isinstance(operands[0], str):
        equation, arrays = operands[0], operands[1:]
    else:  # each operand is followed by its labels, and the output's may come last
        equation, arrays = ",".join(map(_term, operands[1::2])), operands[:-1:2]
        equation += f"->{_term(operands[-1])}" if len(operands) % 2 else ""
    return apply(builder, operators()["einsum"], promoted(builder, arrays, dtype), equation=equation)


@implements(np.tensordot)
def _tensordot(builder: Builder, a: Any, b: Any, axes: Any = 2) -> Value:
    left, right = promoted(builder, [a, b])
    summed = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    ours, theirs = (axis_list(chosen, x.rank) for chosen, x in zip(summed, (left, right)))
    shapes.same_shape([left.dims[i] for i in ours], [right.dims[i] for i in theirs], "the sizes that are summed over")
    shared = dict(zip(theirs, ours))
    labels = [shared.get(axis, left.rank + axis) for axis in range(right.rank)]
    kept = [label for label in (*range(left.rank), *labels) if label not in ours]
    return _einsum(builder, left, range(left.rank), right, labels, kept)


@implements(np.dot)
def _dot(builder: Builder, a: Any, b: Any, out: None = None) -> Value:
    left, right = promoted(builder, [a, b])
    if left.rank and right.rank > 2:
        return _tensordot(builder, left, right, (-1, -2))
    return apply(builder, operators()["matmul" if left.rank and right.rank else "multiply"], [left, right])


@implements(np.inner)
def _inner(builder: Builder, a: Any, b: Any) -> Value:
    left, right = promoted(builder, [a, b])
    return _tensordot(builder, left, right, (-1, -1) if left.rank and right.rank else 0)


@implements(np.outer)
def _outer(builder: Builder, a: Any, b: Any, out: None = None) -> Value:
    left, right = (flat(builder, x) for x in promoted(builder, [a, b]))
    return apply(builder, operators()["multiply"], [left[:, None], right])


@implements(np.diagonal)
def _diagonal(b: Builder, a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    x = move_axes(b, a, (axis1, axis2), (-2, -1))
    row, column = max(-offset, 0), max(offset, 0)
    count = dims.maximum(dims.minimum(x.dims[-2] - row, x.dims[-1] - column), 0)
    steps = b.Range(0, as_value(b, count, np.int64), 1)
    return x[..., steps + row, steps + column]


@implements(np.diag)
def _diag(b: Builder, v: Value, k: int = 0) -> Value:
    if v.rank not in (1, 2):
        raise Error(f"diag takes a vector or a matrix, not {v.type}")
    if v.rank == 2:
        return _diagonal(b, v, k)
    steps = b.Range(0, as_value(b, v.dims[0], np.int64), 1)
    square = b.Where(b.Equal(steps[:, None], steps), v, np.zeros((), v.dtype))
    return b.Pad(square, [max(-k, 0), max(k, 0), max(k, 0), max(-k, 0)]) if k else square


@implements(np.trace)
def _trace(b: Builder, a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Value:
    return _diagonal(b, a, offset, axis1, axis2).sum(-1, dtype)


@implements(np.linalg.det)
def _det(b: Builder, a: Value) -> Value:
    return b.Det(a if types.is_float(a.dtype) else cast(b, a, np.float64))
