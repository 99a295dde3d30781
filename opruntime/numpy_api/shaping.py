"""Functions that change a tensor's shape or the order of its cells, or make one of a like shape."""

import functools
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Value, dims, shapes
from opruntime.numpy_api.dispatch import implements, unsupported
from opruntime.numpy_api.operands import as_value, axis_list, flat, listed, shape_vector
from opruntime.ops.common import check_broadcasts, entries, shape_of

implements(np.shape)(lambda b, a: a.shape)
implements(np.ndim)(lambda b, a: a.rank)
implements(np.size)(lambda b, a, axis=None: dims.product(a.dims[index] for index in axis_list(axis, a.rank)))
implements(np.copy)(lambda b, a: a)


@implements(np.reshape)
def _reshape(b: Builder, a: Any, shape: Any, order: str = "C") -> Value:
    if order != "C":
        raise unsupported(f"the order {order!r}")
    x = as_value(b, a)
    return x if shape is None else b.Reshape(x, shape_vector(b, shape, x), allowzero=1)


implements(np.ravel)(lambda b, a, order="C": _reshape(b, flat(b, a), None, order))


@implements(np.transpose)
def _transpose(b: Builder, a: Value, axes: Any = None) -> Value:
    order = list(reversed(range(a.rank))) if axes is None else axis_list(axes, a.rank)
    return a if order == list(range(a.rank)) else b.Transpose(a, perm=order)


@implements(np.swapaxes)
def _swap_axes(b: Builder, a: Value, axis1: int, axis2: int) -> Value:
    first, second = (shapes.axis_index(axis, a.rank) for axis in (axis1, axis2))
    return _transpose(b, a, [{first: second, second: first}.get(axis, axis) for axis in range(a.rank)])


implements(np.matrix_transpose)(lambda b, x: _swap_axes(b, x, -1, -2))


@implements(np.moveaxis)
def move_axes(b: Builder, a: Value, source: Any, destination: Any) -> Value:
    sources, destinations = axis_list(source, a.rank), axis_list(destination, a.rank)
    if len(sources) != len(destinations):
        raise Error(f"moveaxis needs a destination for each of {len(sources)} axes, not {destinations}")
    moved, others = dict(zip(destinations, sources)), (axis for axis in range(a.rank) if axis not in sources)
    return _transpose(b, a, [moved[place] if place in moved else next(others) for place in range(a.rank)])


@implements(np.expand_dims)
def _expand_dims(b: Builder, a: Value, axis: Any) -> Value:
    return b.Unsqueeze(a, listed(axis)) if listed(axis) else a


@implements(np.squeeze)
def _squeeze(b: Builder, a: Value, axis: Any = None) -> Value:
    return b.Squeeze(a) if axis is None else b.Squeeze(a, listed(axis)) if listed(axis) else a


@implements(np.broadcast_to)
def _broadcast_to(b: Builder, array: Value, shape: Any) -> Value:
    vector = shape_vector(b, shape, array)
    check_broadcasts(array.dims, entries(vector) or ())
    return b.Expand(array, vector)


@implements(np.flip)
def _flip(b: Builder, m: Value, axis: Any = None) -> Value:
    axes = axis_list(axis, m.rank)
    return m[tuple(slice(None, None, -1 if index in axes else None) for index in range(m.rank))]


@implements(np.full_like)
def _full_like(b: Builder, a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Value:
    x = as_value(b, a)
    sizes = shape_of(b, x) if shape is None else shape_vector(b, shape, x)
    return b.Expand(as_value(b, fill_value, x.dtype if dtype is None else dtype), sizes)


implements(np.zeros_like)(lambda b, a, dtype=None, *, shape=None: _full_like(b, a, 0, dtype, shape=shape))
implements(np.ones_like)(lambda b, a, dtype=None, *, shape=None: _full_like(b, a, 1, dtype, shape=shape))


def _triangle(upper: bool, b: Builder, m: Value, k: Any = 0) -> Value:
    matrix = _broadcast_to(b, m, m.dims * 2) if m.rank == 1 else m
    return b.Trilu(matrix, as_value(b, k, np.int64), upper=upper)


implements(np.triu)(functools.partial(_triangle, True))
implements(np.tril)(functools.partial(_triangle, False))
