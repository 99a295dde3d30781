"""Pieces that the records of many families share."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Dim, Node, Parameter, TensorType, Type, Value, dims, shapes
from opruntime.ir.inference import MAX_RANK, symbolic_array
from opruntime.ir.schema import INDICES
from opruntime.kernels.precision import accumulator

ORDER = Attribute("string", "NCHW", choices=("NCHW", "NHWC"))
INPUT_SHAPE = Parameter("input_shape", INDICES)


def cells(x: Any, start: int = 0, stop: int | None = None) -> Dim:
    """The number of a value's cells, in whole or along some axes."""
    return dims.product(x.dims[start:stop])


def pass_on(b: Builder, node: Node, x: Value) -> Value:
    """The `simplify` rule of an operator that a plan has no use for."""
    return x


def same_type(x: Value, *_: Value | None, **__: Any) -> Type:
    """The shape rule of an operator whose output is like its first input."""
    return x.type


def entries(vector: Value) -> tuple[Dim, ...] | None:
    """The entries of an integer vector such as a shape, with an unknown for each that only a run can tell.

    None when even their number is unknown. They stand for sizes: use `Value.items` where one may be negative.
    """
    if not vector.has_rank:
        return None
    if vector.rank > 1:
        raise Error(f"{vector.name!r} must be a vector")
    length = dims.product(vector.dims)
    if isinstance(length, int) and length > MAX_RANK:
        raise Error(f"{vector.name!r} has {length} entries, and a tensor has at most {MAX_RANK} axes")
    if vector.items is not None:
        return vector.items
    return shapes.unknown(length) if isinstance(length, int) else None


def type_from_shape(like: Value, shape: Value) -> TensorType:
    """The type of an output that has the dtype of one input, and the shape that another holds."""
    return TensorType(like.dtype, entries(shape))


def moves_contents(kernel: Callable[..., Any], data_inputs: int | None = 1) -> Callable[..., Any]:
    """The `contents` rule of an operator that only moves elements: its own kernel, run on arrays of sizes.

    The first `data_inputs` inputs (None for all) may be symbolic; the others must be plain constants.
    """

    def contents(*inputs: Value | None, **attributes: Any) -> Any:
        count = len(inputs) if data_inputs is None else data_inputs
        arrays = [symbolic_array(x) for x in inputs[:count]]
        arrays += [None if x is None else x.const for x in inputs[count:]]
        known = all(array is not None for array, x in zip(arrays, inputs) if x is not None)
        return kernel(*arrays, **attributes) if known else None

    return contents


def scalar(b: Builder, number: Any, like: Value) -> Value:
    """A constant of `like`'s dtype."""
    return b.constant(number, dtype=like.dtype)


def cast(b: Builder, x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else b.Cast(x, to=np.dtype(dtype))


def widen(b: Builder, x: Value) -> Value:
    """x in the dtype in which its sums are kept: float32 for a narrow float."""
    return cast(b, x, accumulator(x.dtype))


def check_broadcasts(shape: Sequence[Dim], full: Sequence[Dim], name: str = "a shape") -> None:
    """For an input that may broadcast to the full shape, but not the other way round."""
    pairs = zip(reversed(shape), reversed(full))
    if len(shape) > len(full) or any(dims.differ(small, 1) and dims.differ(small, big) for small, big in pairs):
        raise Error(f"{name} of {shapes.describe(shape)} does not broadcast to {shapes.describe(full)}")


def shape_of(b: Builder, x: Value) -> Value:
    """x's shape as an int64 vector: a constant where it is known, so that nothing needs x just for its sizes."""
    if x.has_rank and all(isinstance(size, int) for size in x.dims):
        return b.constant(x.dims, dtype=np.int64)
    return b.Shape(x)


def size_of(b: Builder, x: Value, axis: int) -> int | Value:
    """One size of x: an int where it is known, else an int64 vector of one entry. Both work in arithmetic."""
    axis = shapes.axis_index(axis, x.rank)
    size = x.dims[axis]
    return size if isinstance(size, int) else b.Shape(x, start=axis, end=axis + 1)


def sizes_of(b: Builder, x: Value) -> list[int | Value]:
    return [size_of(b, x, axis) for axis in range(x.rank)]


def computed_size(b: Builder, size: Dim, measure: Callable[[Dim], Value | None]) -> int | Value:
    """A size as an int, or as an int64 vector of one entry. `measure` gives that for each symbol, and may for more."""
    if not isinstance(size, dims.Size):
        return size
    if (measured := measure(size)) is not None:
        return measured

    def of_atom(atom: dims.Atom) -> Any:
        if (measured := measure(dims.Size({(atom,): 1}))) is not None:
            return measured
        left, right = (computed_size(b, argument, measure) for argument in atom.arguments)
        if atom.function == "broadcast":
            return b.Where(b.Equal(left, 1), right, left)
        return left // right if atom.function == "//" else (b.Min if atom.function == "min" else b.Max)(left, right)

    terms = []
    for atoms, coefficient in size.terms.items():
        factors = [of_atom(atom) for atom in atoms]
        terms.append(factors if factors and coefficient == 1 else [*factors, coefficient])
    return functools.reduce(operator.add, (functools.reduce(operator.mul, factors) for factors in terms))


def int_vector(b: Builder, parts: Sequence[int | Value]) -> Value:
    """An int64 vector from ints and int64 vectors."""
    if not any(isinstance(part, Value) for part in parts):
        return b.constant(list(parts), dtype=np.int64)
    return b.Concat(*(part if isinstance(part, Value) else np.array([part], np.int64) for part in parts), axis=0)


def reshape(b: Builder, x: Value, *sizes: int | Value) -> Value:
    """x with these sizes, given as for `int_vector`. A 0 is an empty axis, and does not copy x's size."""
    return b.Reshape(x, int_vector(b, sizes), allowzero=1)


def full_like(b: Builder, x: Value, number: Any) -> Value:
    return b.Expand(scalar(b, number, x), shape_of(b, x))


def zeros_like(b: Builder, x: Value) -> Value:
    return full_like(b, x, 0)
