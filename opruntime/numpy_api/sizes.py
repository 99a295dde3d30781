"""Sizes from a Value's `shape` or `dims` as values of the graph, read from a tensor that has them."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Value, dims, types
from opruntime.ir.real_sizes import RealSize, SymbolicNumber
from opruntime.ops.common import cast, computed_size, int_vector


def sizes_as_value(b: Builder, given: Any, near: Sequence[Value] = ()) -> Value:
    """An int64 scalar for one size, and a vector for a list; float64 for a RealSize. `near` is searched first."""
    if isinstance(given, RealSize):
        return given.ufunc(*(_as_float(b, operand, near) for operand in given.operands))
    if not isinstance(given, list | tuple):
        return b.Squeeze(sizes_as_value(b, [given], near), [0])
    return int_vector(b, [_entry(b, size, near) for size in given])


def _as_float(b: Builder, number: Any, near: Sequence[Value]) -> Any:
    return cast(b, sizes_as_value(b, number, near), np.float64) if isinstance(number, SymbolicNumber) else number


def _entry(b: Builder, size: Any, near: Sequence[Value]) -> int | Value:
    def measure(wanted: Dim) -> Value | None:
        places = ((x, axis) for x in _tensors(b, near) for axis, own in enumerate(x.dims) if own == wanted)
        if (place := next(places, None)) is not None:
            return b.Shape(place[0], start=place[1], end=place[1] + 1)
        if dims.as_symbol(wanted) is not None:
            raise Error(f"no value of this Builder has the size {wanted}")
        return None

    if isinstance(size, Value) and types.is_integer(size.dtype):
        return b.Reshape(cast(b, size, np.int64), [1])
    if isinstance(size, str):
        size = size.size if isinstance(size, dims.NamedSize) else _named(b, size, near)
    if isinstance(size, dims.Size):
        return computed_size(b, size, measure)
    if size is None:
        raise Error("`shape` has None for a size without a name; take that size from `dims`")
    try:
        return operator.index(size)
    except TypeError:
        raise Error(f"a size is an integer, or comes from a Value's `shape` or `dims`, but is {size!r:.80}") from None


def _named(b: Builder, name: str, near: Sequence[Value]) -> Dim:
    for x in _tensors(b, near):
        if name in (x.shape or ()):
            return x.dims[(x.shape or ()).index(name)]
    raise Error(f"no value of this Builder has a size named {name!r}")


def _tensors(b: Builder, near: Sequence[Value]) -> Iterator[Value]:
    """Inputs come before computed values, so that a size keeps no computation alive."""
    builders = [b]
    while (parent := builders[-1].parent) is not None:
        builders.append(parent)
    inputs = (x for builder in builders for x in builder.inputs)
    computed = (x for builder in reversed(builders) for node in builder.nodes for x in node.outputs)
    return (x for x in itertools.chain(near, inputs, computed) if x.has_rank)
