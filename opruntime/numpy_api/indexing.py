"""Indexing with several arrays or with a mask of several axes, and the functions that index."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Value, shapes, types
from opruntime.numpy_api.dispatch import implements
from opruntime.numpy_api.operands import along, as_value
from opruntime.numpy_api.shaping import move_axes
from opruntime.ops.common import cast, int_vector, sizes_of


def _as_indices(b: Builder, key: Any) -> Value:
    indices = as_value(b, np.zeros(0, np.int64) if isinstance(key, list) and not key else key)
    if indices.dtype != types.BOOL and not types.is_integer(indices.dtype):
        raise Error(f"an index holds integers or bools, not {indices.type}")
    return indices


def index_with_arrays(b: Builder, x: Value, keys: Sequence[Any]) -> Value:
    """The arrays, and any ints, broadcast together. Their axes take the place of the indexed ones if those are
    neighbours in the key, and else come first.
    """
    picks = {i: _as_indices(b, key) for i, key in enumerate(keys) if not isinstance(key, slice | None | type(...))}
    widths = {i: indices.rank if indices.dtype == types.BOOL else 1 for i, indices in picks.items()}
    spanned = x.rank - sum(widths.values()) - sum(isinstance(key, slice) for key in keys)
    if spanned < 0:
        raise Error(f"too many indices for {x.name!r}, which is {x.type}")
    if 0 in widths.values():
        raise Error("a mask needs at least one axis")
    plain, axes, columns = list[Any](), list[int](), list[Value]()
    for position, key in enumerate(keys):
        if position in picks:
            axes += range(len(plain), len(plain) + widths[position])
            plain += [slice(None)] * widths[position]
        else:
            plain += [slice(None)] * spanned if key is Ellipsis else [key]
    x = b.adopt(x)[tuple(plain)]
    for indices in picks.values():
        if indices.dtype == types.BOOL:
            covered = [x.dims[axis] for axis in axes[len(columns) :][: indices.rank]]
            shapes.same_shape(indices.dims, covered, "the shape of a mask and the sizes of its axes")
            columns += _nonzero(b, indices)
        else:
            columns.append(cast(b, indices, np.int64))
    shape = b.Shape(functools.reduce(b.Add, columns))
    tuples = b.Concat(*(b.Unsqueeze(b.Expand(column, shape), [-1]) for column in columns), axis=-1)
    picked, count = b.GatherND(move_axes(b, x, axes, range(len(axes))), tuples), tuples.rank - 1
    are_neighbours = max(picks) - min(picks) < len(picks)
    return move_axes(b, picked, range(count), range(axes[0], axes[0] + count)) if are_neighbours else picked


@implements(np.nonzero)
def _nonzero(b: Builder, a: Value) -> tuple[Value, ...]:
    places = b.NonZero(a)
    return tuple(places[axis] for axis in range(a.rank))


@implements(np.take)
def _take(b: Builder, a: Any, indices: Any, axis: int | None = None) -> Value:
    x, index = along(b, a, axis)
    return b.Gather(x, cast(b, _as_indices(b, indices), np.int64), axis=index)


@implements(np.take_along_axis)
def _take_along_axis(b: Builder, arr: Any, indices: Any, axis: int | None = -1) -> Value:
    (x, index), indices = along(b, arr, axis), cast(b, _as_indices(b, indices), np.int64)
    if indices.rank != x.rank:
        raise Error(f"the indices, {indices.type}, need as many axes as {x.name!r}, which is {x.type}")

    def broadcast(value: Value, other: Value) -> Value:
        sizes = [1 if i == index or other.dims[i] == value.dims[i] else n for i, n in enumerate(sizes_of(b, other))]
        return value if sizes == [1] * len(sizes) else b.Expand(value, int_vector(b, sizes))

    return b.GatherElements(broadcast(x, indices), broadcast(indices, x), axis=index)
