"""Functions that sum, search or sort along axes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.ir import Builder, Value, dims, types
from opruntime.numpy_api.dispatch import implements, operators, unsupported
from opruntime.numpy_api.operands import along, apply, as_value, axis_list, listed
from opruntime.ops.common import cast, int_vector, size_of, widen


def _reduce(b: Builder, name: str, x: Value, axis: Any, keepdims: bool) -> Value:
    axes = None if axis is None else axis_list(axis, x.rank) if x.has_rank else listed(axis)
    return x if axes == [] else apply(b, operators()[name], [x], axes, keepdims=bool(keepdims))


def _for_sums(b: Builder, x: Value, dtype: Any) -> Value:
    """Narrow integers are added up in 64 bits."""
    return as_value(b, x, {"b": np.int64, "i": np.int64, "u": np.uint64}.get(x.dtype.kind) if dtype is None else dtype)


def _as_floats(b: Builder, x: Value, dtype: Any = None) -> Value:
    return as_value(b, x, np.float64 if dtype is None and not types.is_float(x.dtype) else dtype)


def _total(name: str, convert: Callable[..., Value]) -> Callable[..., Value]:
    def build(
        b: Builder, a: Value, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False
    ) -> Value:
        return _reduce(b, name, convert(b, a, dtype), axis, keepdims)

    return build


def _extreme(name: str, b: Builder, a: Value, axis: Any = None, out: None = None, keepdims: bool = False) -> Value:
    return _reduce(b, name, a, axis, keepdims)


def _truth(name: str, b: Builder, a: Value, axis: Any = None, out: None = None, keepdims: bool = False) -> Value:
    flags = cast(b, cast(b, a, types.BOOL), types.INT64)
    misses = _reduce(b, "sum", flags if name == "any" else 1 - flags, axis, keepdims)
    return b.Greater(misses, 0) if name == "any" else b.Equal(misses, 0)


def _place(name: str, b: Builder, a: Value, axis: Any = None, out: None = None, *, keepdims: bool = False) -> Value:
    x, index = along(b, a, axis)
    place = apply(b, operators()[name], [x], axis=index, keepdims=bool(keepdims))
    return b.Reshape(place, [1] * a.rank) if keepdims and axis is None else place


def _running(name: str, b: Builder, a: Value, axis: Any = None, dtype: Any = None, out: None = None) -> Value:
    x, index = along(b, _for_sums(b, a, dtype), axis)
    return apply(b, operators()[name], [x], index)


implements(np.sum)(_total("sum", _for_sums))
implements(np.prod)(_total("prod", _for_sums))
implements(np.mean)(_total("mean", _as_floats))
implements(np.max, np.amax)(functools.partial(_extreme, "max"))
implements(np.min, np.amin)(functools.partial(_extreme, "min"))
implements(np.any)(functools.partial(_truth, "any"))
implements(np.all)(functools.partial(_truth, "all"))
implements(np.argmax)(functools.partial(_place, "argmax"))
implements(np.argmin)(functools.partial(_place, "argmin"))
implements(np.cumsum)(functools.partial(_running, "cumsum"))
implements(np.cumprod)(functools.partial(_running, "cumprod"))


@implements(np.count_nonzero)
def _count_nonzero(b: Builder, a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return _reduce(b, "sum", _for_sums(b, cast(b, a, types.BOOL), None), axis, keepdims)


def _spread(
    is_root: bool,
    b: Builder,
    a: Value,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> Value:
    given = _as_floats(b, a, dtype)
    x = widen(b, given)
    deviations = x - _reduce(b, "mean", x, axis, True)
    variance = _reduce(b, "mean", deviations * deviations, axis, keepdims)
    if ddof:
        count = as_value(b, dims.product(x.dims[index] for index in axis_list(axis, x.rank)), x.dtype)
        variance = variance * (count / b.Relu(count - ddof))
    return cast(b, b.Sqrt(variance) if is_root else variance, given.dtype)


implements(np.var)(functools.partial(_spread, False))
implements(np.std)(functools.partial(_spread, True))


@implements(np.linalg.norm)
def _norm(b: Builder, x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    x = _as_floats(b, x)
    axes = axis_list(axis, x.rank)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return b.ReduceL2(x, axes or None, keepdims=bool(keepdims))
    if len(axes) != 1 or isinstance(ord, str):
        raise unsupported(f"the norm of order {ord!r} over {len(axes)} axes")
    if abs(ord) == np.inf:
        return _reduce(b, "max" if ord > 0 else "min", abs(x), axes, keepdims)
    if ord in (0, 1):
        return _reduce(b, "sum", abs(x) if ord else cast(b, cast(b, x, types.BOOL), x.dtype), axes, keepdims)
    return _reduce(b, "sum", abs(x) ** ord, axes, keepdims) ** (1 / ord)


def _sorted(
    output: int, b: Builder, a: Value, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Value:
    x, index = along(b, a, axis)
    return b.TopK(x, int_vector(b, [size_of(b, x, index)]), axis=index, largest=0)[output]


implements(np.sort)(functools.partial(_sorted, 0))
implements(np.argsort)(functools.partial(_sorted, 1))


@implements(np.diff)
def _diff(b: Builder, a: Value, n: int = 1, axis: int = -1) -> Value:
    x, index = along(b, a, axis)
    before = (slice(None),) * index
    for _ in range(n):
        later, earlier = x[(*before, slice(1, None))], x[(*before, slice(-1))]
        x = later ^ earlier if x.dtype == types.BOOL else later - earlier
    return x
