"""Arithmetic on two or more tensors that broadcast together."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Dim, Node, Type, Value, dims, register
from opruntime.ir.schema import NUMBERS
from opruntime.kernels import elementwise
from opruntime.kernels.elementwise import threaded
from opruntime.ops import axes as mappings
from opruntime.ops.common import cast, widen
from opruntime.ops.elementwise.common import broadcast_type, in_float32, on_sizes, size_sign

Shares = list[Value | None]


def _broadcasting(name: str, **fields: Any) -> None:
    register(name, infer=broadcast_type(), broadcasts=True, axes=mappings.elementwise, **fields)


# Add, Sub and Mul


def _times_one(b: Builder, node: Node, x: Value, factor: Value) -> Value | None:
    if x.has_rank and factor.is_constant and factor.rank <= x.rank and set(factor.dims) <= {1} and factor.const == 1:
        return x
    return None


def _mul_gradient(b: Builder, node: Node, dy: Value, wanted: Sequence[bool]) -> Shares:
    return [b.Mul(dy, other) if want else None for other, want in zip(reversed(node.inputs), wanted)]


_broadcasting(
    "Add",
    numpy="add",
    also_takes=NUMBERS,  # the sweep adds up complex gradients too
    kernel=threaded(np.add),
    contents=on_sizes(operator.add),
    gradient=lambda b, node, dy: (dy, dy),
)
_broadcasting(
    "Sub",
    numpy="subtract",
    kernel=threaded(np.subtract),
    contents=on_sizes(operator.sub),
    gradient=lambda b, node, dy, wanted: (dy, b.Neg(dy) if wanted[1] else None),
)
_broadcasting(
    "Mul",
    numpy="multiply",
    kernel=threaded(np.multiply),
    contents=on_sizes(operator.mul),
    gradient=_mul_gradient,
    simplify=_times_one,
)


# Div and Mod

_divide_floats, _divide_integers = threaded(np.divide), threaded(elementwise.divide_toward_zero)
_remainders = threaded(np.remainder), threaded(np.fmod)


def _truncated_quotient(a: Dim, b: Dim) -> Dim | None:
    if b == 0:
        return None
    if isinstance(b, int) and (exact := dims.exact_quotient(a, b)) is not None:
        return exact
    if (a_sign := size_sign(a)) is None or (b_sign := size_sign(b)) is None:
        return None
    return (a * a_sign) // (b * b_sign) * (a_sign * b_sign)


def _size_remainder(a: Dim, b: Dim, *, fmod: int) -> Dim | None:
    if not fmod:
        return None if b == 0 else a % b
    quotient = _truncated_quotient(a, b)
    return None if quotient is None else a - quotient * b


def _div_gradient(b: Builder, node: Node, dy: Value, wanted: Sequence[bool]) -> Shares:
    scaled = b.Div(dy, node.inputs[1])
    return [scaled, -b.Mul(scaled, node.output) if wanted[1] else None]


def _mod_gradient(b: Builder, node: Node, dy: Value, wanted: Sequence[bool]) -> Shares:
    dividend, divisor = node.inputs
    # The remainder tells which multiple was taken; rounding dividend / divisor could land on the next one.
    return [dy, b.Round(b.Div(b.Sub(node.output, dividend), divisor)) * dy if wanted[1] else None]


_broadcasting(
    "Div",
    numpy="divide",
    kernel=lambda a, b: _divide_integers(a, b) if a.dtype.kind in "iu" else _divide_floats(a, b),
    contents=on_sizes(_truncated_quotient),
    gradient=_div_gradient,
    simplify=_times_one,
)
_broadcasting(
    "Mod",
    attributes={"fmod": Attribute("int", 0, choices=(0, 1))},
    kernel=lambda a, b, *, fmod: _remainders[fmod](a, b),
    contents=on_sizes(_size_remainder),
    gradient=_mod_gradient,
)


# Pow


def _fixed_power_gradient(b: Builder, x: Value, exponent: float, dy: Value) -> Value | None:
    if exponent in (0, 1):
        return dy if exponent else None
    return b.Mul(dy, b.Mul(x if exponent == 2 else b.Pow(x, b.constant(exponent - 1, dtype=x.dtype)), exponent))


def _pow_gradient(b: Builder, node: Node, dy: Value, wanted: Sequence[bool]) -> Shares:
    x, given = map(b.adopt, node.inputs)
    if not wanted[1] and given.const is not None and given.const.size == 1 and not given.is_weight:
        return [_fixed_power_gradient(b, x, float(given.const.item()), dy), None]
    exponent = cast(b, given, x.dtype)
    dx = d_exponent = None
    if wanted[0]:
        # x ** 0 is flat even at zero, where the formula would give 0 * inf.
        may_be_flat = wanted[1] or exponent.const is None or not exponent.const.all()
        base = b.Where(b.Equal(x, 0) & b.Equal(exponent, 0), 1, x) if may_be_flat else x
        dx = dy * (exponent * b.Pow(base, exponent - 1))
    if wanted[1]:
        logarithm = b.Log(b.Where(b.Equal(x, 0) & (exponent >= 0), 1, x))
        d_exponent = cast(b, dy * (logarithm * node.output), given.dtype)
    return [dx, d_exponent]


_broadcasting("Pow", numpy="power", kernel=threaded(elementwise.power), gradient=_pow_gradient, settings=(1,))


# Min, Max, Sum and Mean, of any number of inputs


def _folded(pair: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(pair, operands)


def _extreme_gradient(b: Builder, node: Node, dy: Value, wanted: Sequence[bool]) -> Shares:
    """Inputs that tie share the gradient equally."""
    beaten = b.Less if node.op.name == "Max" else b.Greater
    losers = [beaten(x, node.output) for x in node.inputs]
    share = dy / functools.reduce(b.Add, (cast(b, b.Not(lost), dy.dtype) for lost in losers))
    return [b.Where(lost, 0, share) if want else None for lost, want in zip(losers, wanted)]


for _name, _ufunc, _size_rule in (("Min", np.minimum, dims.minimum), ("Max", np.maximum, dims.maximum)):
    _broadcasting(
        _name,
        numpy=_ufunc.__name__,
        kernel=_folded(threaded(_ufunc)),
        contents=on_sizes(_folded(_size_rule)),
        gradient=_extreme_gradient,
    )


def _expand_sum(b: Builder, *terms: Value) -> Value:
    if len(terms) == 2:
        return b.Add(*terms)
    return cast(b, functools.reduce(b.Add, (widen(b, x) for x in terms)), terms[0].dtype)


_broadcasting("Sum", expand=_expand_sum, gradient=lambda b, node, dy: [dy] * len(node.inputs))
_broadcasting(
    "Mean",
    expand=in_float32(lambda b, *terms: _expand_sum(b, *terms) / len(terms)),
    gradient=lambda b, node, dy: [b.Div(dy, len(node.inputs))] * len(node.inputs),
)


# Clip

_clip_both, _raise_to, _lower_to = threaded(elementwise.clip), threaded(np.maximum), threaded(np.minimum)


def _check_bound(shape: Sequence[Dim]) -> None:
    if any(dims.differ(size, 1) for size in shape):
        raise Error("min and max must each be one number")


def _infer_clip(x: Value, *bounds: Value | None) -> Type:
    for bound in bounds:
        if bound is not None and bound.has_rank:
            _check_bound(bound.dims)
    return x.type


def _as_bound(bound: np.ndarray) -> np.ndarray:
    _check_bound(bound.shape)
    return bound.reshape(())


def _clip(x: np.ndarray, low: np.ndarray | None = None, high: np.ndarray | None = None) -> np.ndarray:
    if low is None:
        return x if high is None else _lower_to(x, _as_bound(high))
    return _raise_to(x, _as_bound(low)) if high is None else _clip_both(x, _as_bound(low), _as_bound(high))


def _clip_gradient(b: Builder, node: Node, dy: Value, wanted: Sequence[bool]) -> Shares:
    """x keeps the gradient where it equals a bound, and max takes all of it when the bounds cross."""
    x = b.adopt(node.operands[0])
    low, high = (v and (v if v.shape == () else b.Squeeze(v)) for v in (node.input(1), node.input(2)))
    d_low = d_high = None
    if high is not None:
        lowered = b.Greater(x, high) if low is None else b.Greater(b.Max(x, low), high)
        d_high, dy = b.Where(lowered, dy, 0), b.Where(lowered, 0, dy)
    if low is not None:
        raised = b.Less(x, low)
        d_low, dy = b.Where(raised, dy, 0), b.Where(raised, 0, dy)
    bounds = [
        b.Reshape(b.ReduceSum(share), b.Shape(bound)) if want else None
        for share, bound, want in zip((d_low, d_high), node.inputs[1:], wanted[1:])
    ]
    return [dy, *bounds]


register(
    "Clip", infer=_infer_clip, kernel=_clip, gradient=_clip_gradient, axes=mappings.of_first_input, settings=(1, 2)
)
