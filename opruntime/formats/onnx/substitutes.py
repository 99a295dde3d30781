"""Older operators that compute what a newer one does, for opsets that cannot express it.

Each has the form of a record's `expand`, which is tried after it. It returns None where it cannot help.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.ir import Builder, Value, shapes, types
from opruntime.ops.common import cast, entries, int_vector, size_of
from opruntime.ops.math.cumulative import product_by_doubling


def _log1p(b: Builder, x: Value) -> Value:
    """log(1 + x), corrected by what rounding the sum lost."""
    total = x + 1
    exact = b.Equal(total - 1, x)
    return b.Log(total) - b.Where(exact, 0, total - 1 - x) / b.Where(exact, 1, total)


def _expm1(b: Builder, x: Value) -> Value:
    """Near zero, where exp(x) - 1 cancels, this goes through tanh."""
    small = b.Abs(x) < 1
    half = b.Tanh(b.Where(small, x, 0) * 0.5)
    return b.Where(small, half * 2 / (1 - half), b.Exp(x) - 1)


def _floored_mod(b: Builder, x: Value, divisor: Value, *, fmod: int) -> Value | None:
    if fmod or not types.is_float(x.dtype):
        return None
    rest, sign = b.Mod(x, divisor, fmod=1), b.Sign(divisor)
    return b.Where(rest * sign < 0, rest + divisor, b.Abs(rest) * sign)


def _hamming_window(
    b: Builder, size: Value, *, alpha: float, beta: float, output_datatype: int, **others: Any
) -> Value:
    wide = types.FLOAT64 if types.as_dtype(output_datatype) == types.FLOAT64 else types.FLOAT32
    window = b.HannWindow(size, output_datatype=wide, **others) * (2 * beta) + (alpha - beta)
    return cast(b, window, types.as_dtype(output_datatype))


def _shape(b: Builder, x: Value, *, start: int, end: int | None) -> Value | None:
    if start == 0 and end is None:
        return None
    return b.Slice(b.Shape(x), [start], [np.iinfo(np.int64).max if end is None else end])


def _reshape(b: Builder, x: Value, shape: Value, *, allowzero: int) -> Value | None:
    """A zero in the shape copies the input's size, so the input is first made empty along the same axes."""
    if not allowzero or not (sizes := entries(shape)):
        return None
    column = b.Reshape(x, [-1] + [1] * (len(sizes) - 1))
    return b.Reshape(b.Expand(column, cast(b, cast(b, shape, np.bool_), np.int64)), shape)


def _split(b: Builder, x: Value, lengths: Value | None = None, *, axis: int, output_count: int, **_: Any) -> Any:
    """Unequal parts become given lengths, and lengths that only a run can tell become slices."""
    if lengths is None:
        size = size_of(b, x, axis)
        part = (size + output_count - 1) // output_count
        lengths = int_vector(b, [part] * (output_count - 1) + [size - part * (output_count - 1)])
        return b.Split(x, lengths, axis=axis, outputs=output_count)
    if lengths.const is not None:
        return None
    ends = list(itertools.accumulate(lengths[index : index + 1] for index in range(output_count)))
    return tuple(b.Slice(x, start, end, [axis]) for start, end in zip([[0], *ends], ends))


def _pad(b: Builder, x: Value, pads: Value, fill: Any = None, axes: Any = None, *, mode: str) -> Value | None:
    if axes is not None:
        places = cast(b, axes, np.int64) % x.rank
        places = b.Concat(places, places + x.rank, axis=0)
        full = b.ScatterElements(np.zeros(2 * x.rank, np.int64), places, pads)
        return b.Pad(x, full if full.const is None else full.const, fill, mode=mode)
    if mode != "wrap" or pads.const is None:
        return None
    for axis, (begin, end) in enumerate(pads.const.reshape(2, -1).T.tolist()):  # Pad's own export took out any crop
        if begin or end:
            size = b.Gather(b.Shape(x), axis)
            x = b.Gather(x, b.Range(-begin, size + end, 1) % size, axis=axis)
    return x


def _triangle(b: Builder, x: Value, offset: Value | None = None, *, upper: int) -> Value:
    rows, columns = (b.Range(0, b.Gather(b.Shape(x), axis), 1) for axis in (-2, -1))
    diagonals = columns - b.Unsqueeze(rows, [1])
    outside = (b.Less if upper else b.Greater)(diagonals, offset or 0)
    return x & ~outside if x.dtype == types.BOOL else b.Where(outside, 0, x)


def _integer_extreme(comparison: str) -> Callable[..., Value | None]:
    def build(b: Builder, *values: Value) -> Value | None:
        if not types.is_integer(values[0].dtype):
            return None
        return functools.reduce(lambda x, y: b.Where(getattr(b, comparison)(x, y), x, y), values)

    return build


def _power(b: Builder, x: Value, exponent: Value) -> Value | None:
    return b.Pow(x, cast(b, exponent, x.dtype)) if types.is_float(x.dtype) and exponent.dtype != x.dtype else None


def _along_last_axis(name: str) -> Callable[..., Value | None]:
    def build(b: Builder, x: Value, *, axis: int) -> Value | None:
        order, axis = list(range(x.rank)), shapes.axis_index(axis, x.rank)
        if axis == x.rank - 1:
            return None
        order[axis], order[-1] = order[-1], order[axis]
        return b.Transpose(getattr(b, name)(b.Transpose(x, perm=order)), perm=order)

    return build


def _over_no_axes(b: Builder, x: Value, axes: Value | None = None, **attributes: Any) -> Value | None:
    """For an operator that leaves x as it is when its list of axes is empty."""
    is_empty = axes.items == () if axes is not None else "noop_with_empty_axes" in attributes
    return b.Identity(x) if is_empty and attributes.get("noop_with_empty_axes", True) else None


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "CumProd": product_by_doubling,
    "Expm1": _expm1,
    "GreaterOrEqual": lambda b, x, y: b.Greater(x, y) | b.Equal(x, y),
    "HammingWindow": _hamming_window,
    "LessOrEqual": lambda b, x, y: b.Less(x, y) | b.Equal(x, y),
    "Log1p": _log1p,
    "Max": _integer_extreme("Greater"),
    "Min": _integer_extreme("Less"),
    "Mod": _floored_mod,
    "Pad": _pad,
    "Pow": _power,
    "Reshape": _reshape,
    "Shape": _shape,
    "Split": _split,
    "Trilu": _triangle,
    **{name: _along_last_axis(name) for name in ("Softmax", "LogSoftmax", "Hardmax")},
    **dict.fromkeys(
        ("Squeeze", "Unsqueeze", "ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin"), _over_no_axes
    ),
}
