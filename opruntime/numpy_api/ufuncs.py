"""Ufuncs, and the other functions that work cell by cell."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error, UsageError
from opruntime.ir import Builder, Value, types
from opruntime.numpy_api.dispatch import builder_for, call_function, implements, operators, unsupported
from opruntime.numpy_api.operands import apply, as_value, promoted, promotes_as
from opruntime.ops.common import cast


def _pair(b: Builder, x: Value, y: Value) -> Value:
    return b.Concat(*(b.Unsqueeze(b.Expand(u, b.Shape(v)), [0]) for u, v in ((x, y), (y, x))), axis=0)


def _hypot(b: Builder, x: Value, y: Value) -> Value:
    larger = b.StopGradient(b.Max(abs(x), abs(y)))
    scale = b.Where((larger > 0) & (larger < np.inf), larger, 1)  # so that the squares stay in range
    length = scale * b.ReduceL2(_pair(b, x / scale, y / scale), [0], keepdims=0)
    return b.Where(b.IsInf(x) | b.IsInf(y), np.inf, length)  # even beside a NaN


def _has_sign_bit(x: Value) -> Value:
    return (x < 0) | (1 / x < 0)


def _arctan2(b: Builder, y: Value, x: Value) -> Value:
    at_origin, far_out = b.Equal(x, 0) & b.Equal(y, 0), b.IsInf(x) & b.IsInf(y)
    to_left, up = _has_sign_bit(x), b.Where(_has_sign_bit(y), b.constant(-1, dtype=y.dtype), 1)
    y, x = b.Where(far_out, up, y), b.Where(at_origin | far_out, 1 - 2 * cast(b, to_left, x.dtype), x)
    return b.Atan(y / x) + b.Where(to_left, up * math.pi, 0)


def _floor_divide(b: Builder, x: Value, y: Value) -> Value:
    return b.Where(b.IsInf(x) & ~b.Equal(y, 0), np.nan, x // y) if types.is_float(x.dtype) else x // y


def _left_as_integers(build: Callable[[Builder, Value], Value]) -> Callable[[Builder, Value], Value]:
    return lambda b, x: build(b, x) if types.is_float(x.dtype) else x


_COMPOSITES: dict[str, Callable[..., Value]] = {
    "arctan2": _arctan2,
    "ceil": _left_as_integers(lambda b, x: b.Ceil(x)),
    "deg2rad": lambda b, x: x * (math.pi / 180),
    "degrees": lambda b, x: x * (180 / math.pi),
    "exp2": lambda b, x: 2**x,
    "fabs": lambda b, x: abs(x),
    "floor": _left_as_integers(lambda b, x: b.Floor(x)),
    "floor_divide": _floor_divide,
    "fmax": lambda b, x, y: b.Where(np.isnan(x) | np.less(x, y), y, x),
    "fmin": lambda b, x, y: b.Where(np.isnan(x) | np.less(y, x), y, x),
    "fmod": lambda b, x, y: b.Mod(x, y, fmod=1),
    "hypot": _hypot,
    "invert": lambda b, x: ~x,
    "isfinite": lambda b, x: ~(np.isnan(x) | np.isinf(x)),
    "left_shift": lambda b, x, y: b.BitShift(x, y, direction="LEFT"),
    "log10": lambda b, x: b.Log(x) / math.log(10),
    "log2": lambda b, x: b.Log(x) / math.log(2),
    "logaddexp": lambda b, x, y: b.ReduceLogSumExp(_pair(b, x, y), [0], keepdims=0),
    "not_equal": lambda b, x, y: b.Not(b.Equal(x, y)),
    "positive": lambda b, x: x,
    "rad2deg": lambda b, x: x * (180 / math.pi),
    "radians": lambda b, x: x * (math.pi / 180),
    "remainder": lambda b, x, y: x % y,
    "right_shift": lambda b, x, y: b.BitShift(x, y, direction="RIGHT"),
    "square": lambda b, x: x * x,
    "trunc": _left_as_integers(lambda b, x: b.Where(x < 0, b.Ceil(x), b.Floor(x))),
}

_METHODS: dict[tuple[str, str], Callable[..., Any]] = {
    ("add", "reduce"): np.sum,
    ("multiply", "reduce"): np.prod,
    ("maximum", "reduce"): np.max,
    ("minimum", "reduce"): np.min,
    ("add", "accumulate"): np.cumsum,
    ("multiply", "accumulate"): np.cumprod,
}


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Value:
    name = ufunc.__name__
    if "out" in keywords:
        raise UsageError(f"{name} cannot write a Value into an array, as `out` and `+=` ask; use its result")
    if (name, method) in _METHODS:
        return call_function(_METHODS[name, method], inputs, {"axis": 0, **keywords})
    if method != "__call__" or not (name in _COMPOSITES or name in operators()):
        raise unsupported(f"the ufunc {name}" + f".{method}" * (method != "__call__"))
    if others := keywords.keys() - {"dtype"}:
        raise unsupported(f"the keyword `{min(others)}` of {name}")
    b = builder_for(inputs)
    *dtypes, _ = _loop(ufunc, inputs, keywords.get("dtype"))
    if name.startswith("logical_"):
        dtypes = [types.BOOL] * len(inputs)
    operands = [as_value(b, x, dtype) for x, dtype in zip(inputs, dtypes)]
    return _COMPOSITES[name](b, *operands) if name in _COMPOSITES else apply(b, operators()[name], operands)


def _loop(ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any) -> tuple[np.dtype, ...]:
    """The dtypes in which NumPy would compute the inputs, and the result's."""
    wanted = {} if dtype is None else {"signature": (*[None] * len(inputs), np.dtype(dtype))}
    try:
        return ufunc.resolve_dtypes((*map(promotes_as, inputs), None), **wanted)  # type: ignore[arg-type]
    except TypeError as error:
        raise UsageError(f"{ufunc.__name__} does not take these dtypes: {error}") from None


@implements(np.where)
def _where(b: Builder, condition: Any, *choices: Any) -> Any:
    condition = as_value(b, condition, types.BOOL)
    if not choices:
        return np.nonzero(condition)
    if len(choices) != 2:
        raise Error("where takes both x and y, or neither")
    x, y = promoted(b, choices)
    if x.dtype == types.BOOL:  # ONNX Runtime's Where takes no bools
        return (condition & x) | (~condition & y)
    return b.Where(condition, x, y)


@implements(np.clip)
def _clip(
    b: Builder, a: Any, a_min: Any = None, a_max: Any = None, out: None = None, *, min: Any = None, max: Any = None
) -> Value:
    bounds = [old if new is None else new for old, new in ((a_min, min), (a_max, max))]
    x, *given = promoted(b, [a, *(bound for bound in bounds if bound is not None)])
    low, high = (None if bound is None else given.pop(0) for bound in bounds)
    if all(bound is None or bound.shape == () for bound in (low, high)):
        return b.Clip(x, low, high)
    x = x if low is None else b.Where(b.IsNaN(cast(b, low, np.float32)) | (x < low), low, x)
    return x if high is None else b.Where(b.IsNaN(cast(b, high, np.float32)) | (x > high), high, x)


@implements(np.round, np.around)
def _round(b: Builder, a: Value, decimals: int = 0, out: None = None) -> Value:
    if not types.is_float(a.dtype):
        return a if decimals >= 0 else cast(b, _round(b, cast(b, a, np.float64), decimals), a.dtype)
    scale = 10.0 ** abs(decimals)
    return b.Round(a * scale) / scale if decimals > 0 else b.Round(a / scale) * scale if decimals else b.Round(a)


@implements(np.astype)
def _astype(b: Builder, x: Value, dtype: Any, copy: bool = True) -> Value:
    return cast(b, x, types.as_dtype(dtype))
