"""Python's operators and indexing on values, as calls to their Builder."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import types

if TYPE_CHECKING:
    from opruntime.ir.builder import Builder
    from opruntime.ir.graph import Value

_END, _BEFORE_START = np.iinfo(np.int64).max, np.iinfo(np.int64).min


def _binary(build: str | Callable[..., Value]) -> tuple[Callable[[Any, Any], Value], Callable[[Any, Any], Value]]:
    """The method for `value op other`, and the one for `other op value`."""

    def apply(left: Any, right: Any) -> Value:
        # A subgraph can read outer values and not the reverse, so the deeper builder takes the node.
        builder = max((x.builder for x in (left, right) if isinstance(x, Arithmetic)), key=lambda b: b.depth)
        return getattr(builder, build)(left, right) if isinstance(build, str) else build(builder, left, right)

    return apply, lambda value, other: apply(other, value)


def _dtype(*operands: Any) -> np.dtype:
    return next(x for x in operands if isinstance(x, Arithmetic)).dtype  # type: ignore[attr-defined]


def _floor_divide(b: Builder, left: Any, right: Any) -> Value:
    if types.is_float(_dtype(left, right)):
        return b.Floor(b.Div(left, right))
    return b.Div(b.Sub(left, b.Mod(left, right)), right)


def _modulo(b: Builder, left: Any, right: Any) -> Value:
    if types.is_float(_dtype(left, right)):
        return b.Sub(left, b.Mul(_floor_divide(b, left, right), right))
    return b.Mod(left, right)


def _logical(name: str) -> Callable[..., Value]:
    return lambda b, *operands: getattr(b, name if _dtype(*operands) == types.BOOL else f"Bitwise{name}")(*operands)


class Arithmetic:
    """`==` keeps its usual meaning, identity, so that values can be dictionary keys; use the Equal operator."""

    __slots__ = ()
    __array_ufunc__ = None  # so that `array * value` comes to __rmul__
    __iter__ = None  # or Python would iterate by indexing without end
    builder: Builder

    __add__, __radd__ = _binary("Add")
    __sub__, __rsub__ = _binary("Sub")
    __mul__, __rmul__ = _binary("Mul")
    __truediv__, __rtruediv__ = _binary("Div")
    __floordiv__, __rfloordiv__ = _binary(_floor_divide)
    __mod__, __rmod__ = _binary(_modulo)
    __pow__, __rpow__ = _binary("Pow")
    __matmul__, __rmatmul__ = _binary("MatMul")
    __and__, __rand__ = _binary(_logical("And"))
    __or__, __ror__ = _binary(_logical("Or"))
    __xor__, __rxor__ = _binary(_logical("Xor"))
    __lt__, __gt__ = _binary("Less")[0], _binary("Greater")[0]
    __le__, __ge__ = _binary("LessOrEqual")[0], _binary("GreaterOrEqual")[0]

    def __neg__(self) -> Value:
        return self.builder.Neg(self)

    def __pos__(self) -> Value:
        return self.builder.Identity(self)

    def __abs__(self) -> Value:
        return self.builder.Abs(self)

    def __invert__(self) -> Value:
        return _logical("Not")(self.builder, self)

    def __getitem__(self, key: Any) -> Value:
        """NumPy's indexing with ints, slices, None, `...` and at most one array of indices."""
        return _index(self, key if isinstance(key, tuple) else (key,))


def _index(value: Any, keys: tuple[Any, ...]) -> Value:
    b: Builder = value.builder
    spanned = value.rank - sum(key is not None and key is not Ellipsis for key in keys)
    ellipses = [position for position, key in enumerate(keys) if key is Ellipsis]
    if spanned < 0 or len(ellipses) > 1:
        raise Error(f"too many indices for {value.name!r}, which is {value.type}")
    picks = [position for position, key in enumerate(keys) if not isinstance(key, slice | None | type(Ellipsis))]
    arrays = [p for p in picks if (keys[p].rank if isinstance(keys[p], Arithmetic) else np.ndim(keys[p]))]
    if len(arrays) > 1 or (arrays and picks[-1] - picks[0] >= len(picks)):
        raise Error("an index may hold one array, with any ints next to it; use GatherND for more")
    if ellipses:
        keys = keys[: ellipses[0]] + (slice(None),) * spanned + keys[ellipses[0] + 1 :]
    if new_axes := [axis for axis, key in enumerate(keys) if key is None]:
        value = b.Unsqueeze(value, new_axes)
    for axis, key in reversed(list(enumerate(keys))):  # from the back, since Gather changes the rank
        if isinstance(key, slice):
            value = value if key == slice(None) else _slice(b, value, axis, key)
        elif key is not None:
            value = b.Gather(value, key, axis=axis)
    return value


def _slice(b: Builder, value: Value, axis: int, key: slice) -> Value:
    def bound(given: Any, default: int) -> Any:
        if isinstance(given, Arithmetic):
            return b.Reshape(b.Cast(given, to=np.int64), [1])
        try:
            return [default if given is None else operator.index(given)]
        except TypeError as error:
            raise Error(f"a slice takes integers, not {given!r}") from error

    backward = isinstance(key.step, int | np.integer) and key.step < 0
    start, stop = bound(key.start, -1 if backward else 0), bound(key.stop, _BEFORE_START if backward else _END)
    return b.Slice(value, start, stop, [axis], bound(key.step, 1))
