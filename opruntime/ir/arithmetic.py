"""Python's operators and indexing on values, as calls to their Builder."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from opruntime import providers
from opruntime.errors import Error
from opruntime.ir import dims, shapes, types
from opruntime.ir.real_sizes import RealSize, SymbolicNumber

if TYPE_CHECKING:
    from opruntime.ir.builder import Builder
    from opruntime.ir.graph import Value

_END, _BEFORE_START = np.iinfo(np.int64).max, np.iinfo(np.int64).min


def _deepest(*operands: Any) -> Builder:
    """A subgraph can read outer values and not the reverse, so the deeper builder takes the node."""
    return max((x.builder for x in operands if isinstance(x, Arithmetic)), key=lambda b: b.depth)


def _sized(b: Builder, operand: Any) -> Any:
    """A size from `shape` or `dims` as a value, and anything else as it is."""
    return providers.numpy().sizes_as_value(b, operand) if isinstance(operand, SymbolicNumber) else operand


def _binary(build: str | Callable[..., Value]) -> tuple[Callable[[Any, Any], Value], Callable[[Any, Any], Value]]:
    """The method for `value op other`, and the one for `other op value`."""

    def apply(left: Any, right: Any) -> Value:
        builder = _deepest(left, right)
        return getattr(builder, build)(left, right) if isinstance(build, str) else build(builder, left, right)

    return apply, lambda value, other: apply(other, value)


def _with_masks(name: str) -> Callable[..., Value]:
    """The operator of this name, where a bool Value beside a Value of numbers counts as zeros and ones."""

    def build(b: Builder, left: Any, right: Any) -> Value:
        if isinstance(left, Arithmetic) and isinstance(right, Arithmetic) and _dtype(left) != _dtype(right):
            if _dtype(left) == types.BOOL:
                left = b.Cast(left, to=_dtype(right))
            elif _dtype(right) == types.BOOL:
                right = b.Cast(right, to=_dtype(left))
        return getattr(b, name)(left, right)

    return build


def _dtype(*operands: Any) -> np.dtype:
    return next(x for x in operands if isinstance(x, Arithmetic)).dtype  # type: ignore[attr-defined]


def _truncated_remainder(b: Builder, left: Any, right: Any) -> tuple[Value, Value]:
    """The exact remainder of a division toward zero, and where that division rounded up."""
    remainder = b.Mod(left, right, fmod=1)
    divisor = remainder.producer.inputs[1]  # a value, also where `right` is a literal
    return remainder, b.Less(b.Mul(b.Sign(remainder), b.Sign(divisor)), 0)


def _floor_divide(b: Builder, left: Any, right: Any) -> Value:
    dtype = _dtype(left, right)
    if dtype == types.INT64 or dtype.kind == "u":  # the short form keeps symbolic sizes, but overflows a narrow type
        return b.Div(b.Sub(left, b.Mod(left, right)), right)
    remainder, rounded_up = _truncated_remainder(b, left, right)
    quotient = b.Div(b.Sub(left, remainder), right)
    if types.is_float(dtype):
        quotient = b.Where(b.IsNaN(remainder), b.Floor(b.Div(left, right)), b.Round(quotient))
    return b.Sub(quotient, b.Cast(rounded_up, to=dtype))


def _modulo(b: Builder, left: Any, right: Any) -> Value:
    if not types.is_float(_dtype(left, right)):
        return b.Mod(left, right)
    remainder, rounded_up = _truncated_remainder(b, left, right)
    return b.Where(rounded_up, b.Add(remainder, right), remainder)


def _power(b: Builder, *operands: Any) -> Value:
    """Pow's inputs may differ in type, so its signature does not say which one a literal takes."""
    dtype = _dtype(*operands)
    literals = [x for x in operands if not isinstance(x, Arithmetic | np.ndarray)]
    if not types.is_float(dtype) and any(isinstance(x, RealSize) or np.asarray(x).dtype.kind == "f" for x in literals):
        raise Error(f"a power of {dtype} takes only integers; Cast to a float type first")
    operands = tuple(b.Cast(_sized(b, x), to=dtype) if isinstance(x, SymbolicNumber) else x for x in operands)
    return b.Pow(*(x if isinstance(x, Arithmetic | np.ndarray) else b.constant(x, dtype=dtype) for x in operands))


def _logical(name: str) -> Callable[..., Value]:
    """The logical operator of this name for bools, and its bitwise twin for integers."""

    def build(b: Builder, *operands: Any) -> Value:
        operator = name if _dtype(*operands) == types.BOOL else f"Bitwise{name}"
        return getattr(b, operator)(*operands)

    return build


def _is_comparable(value: Any, other: Any) -> bool:
    """Whether `other` is data of the value's kind."""
    if not isinstance(value.type, types.TensorType):
        return False
    if isinstance(other, SymbolicNumber):
        return True
    if not isinstance(other, int | float | complex | str | list | tuple | range | np.generic | np.ndarray):
        return False
    data = np.array(other, None if isinstance(other, np.ndarray) else object)
    wanted = str if value.dtype == types.STRING else int | float | complex | np.number | np.bool_
    return data.dtype.kind not in "OU" or all(isinstance(item, wanted) for item in data.flat)


def _equal(value: Any, other: Any) -> Value:
    """Numbers are compared in a dtype that holds both sides."""
    b = value.builder
    if isinstance(other, SymbolicNumber):
        return b.Equal(value, other)
    data = np.asarray(other)
    if value.dtype == types.STRING or (types.is_float(value.dtype) and not isinstance(other, np.ndarray)):
        return b.Equal(value, other)
    with np.errstate(all="ignore"):
        fitted = data.astype(value.dtype) if data.dtype.kind in "biuf" else data
    if np.array_equal(fitted, data):
        return b.Equal(value, fitted)
    dtype = np.result_type(value.dtype, data)
    return b.Equal(b.Cast(value, to=dtype), data.astype(dtype))


class Arithmetic:
    """`==` gives a `Comparison` only against data. Between values it is identity, so that they can be dictionary keys.

    No operator changes a dtype, so `/` on integers truncates, as Div does.
    """

    __slots__ = ()
    __iter__ = None  # or Python would iterate by indexing without end
    __hash__ = object.__hash__
    builder: Builder
    _is_comparison = False

    __add__, __radd__ = _binary(_with_masks("Add"))
    __sub__, __rsub__ = _binary(_with_masks("Sub"))
    __mul__, __rmul__ = _binary(_with_masks("Mul"))
    __truediv__, __rtruediv__ = _binary("Div")
    __floordiv__, __rfloordiv__ = _binary(_floor_divide)
    __mod__, __rmod__ = _binary(_modulo)
    __pow__, __rpow__ = _binary(_power)
    __matmul__, __rmatmul__ = _binary("MatMul")
    __and__, __rand__ = _binary(_logical("And"))
    __or__, __ror__ = _binary(_logical("Or"))
    __xor__, __rxor__ = _binary(_logical("Xor"))
    __lt__, __gt__ = _binary("Less")[0], _binary("Greater")[0]
    __le__, __ge__ = _binary("LessOrEqual")[0], _binary("GreaterOrEqual")[0]

    def __eq__(self, other: Any) -> Any:
        return self is other if other is None or isinstance(other, Arithmetic) else self._compared(other, True)

    def __ne__(self, other: Any) -> Any:
        return self is not other if other is None or isinstance(other, Arithmetic) else self._compared(other, False)

    def _compared(self, other: Any, is_equal: bool) -> Any:
        is_flag = self._is_comparison and isinstance(other, int)
        if not is_flag and not _is_comparable(self, other):
            return NotImplemented
        data = copy.deepcopy(other) if isinstance(other, list | np.ndarray) else other  # it may change before the use
        truth = (is_flag and bool(self) == other) == is_equal
        return self._comparison(lambda: _equal(self, data) if is_equal else ~_equal(self, data), truth)

    def _comparison(self, build: Callable[[], Value], truth: bool) -> Value:
        raise NotImplementedError

    def __neg__(self) -> Value:
        return self.builder.Neg(self)

    def __pos__(self) -> Value:
        return self.builder.Identity(self)

    def __abs__(self) -> Value:
        return self.builder.Abs(self)

    def __invert__(self) -> Value:
        return _logical("Not")(self.builder, self)

    def __getitem__(self, key: Any) -> Value:
        """NumPy's indexing with ints, slices, None, `...`, arrays of indices and masks."""
        return _index(self, key if isinstance(key, tuple) else (key,))


def _index(value: Any, keys: tuple[Any, ...]) -> Value:
    bounds = (bound for key in keys if isinstance(key, slice) for bound in (key.start, key.stop))
    b = _deepest(value, *keys, *bounds)
    keys = tuple(_sized(b, key) for key in keys)
    spanned = value.rank - sum(key is not None and key is not Ellipsis for key in keys)
    ellipses = [position for position, key in enumerate(keys) if key is Ellipsis]
    if spanned < 0 or len(ellipses) > 1:
        raise Error(f"too many indices for {value.name!r}, which is {value.type}")
    picks = [position for position, key in enumerate(keys) if not isinstance(key, slice | None | type(Ellipsis))]
    arrays = [key for p in picks if (key := _as_array(keys[p])) is not None]
    if len(arrays) > 1 or (arrays and (picks[-1] - picks[0] >= len(picks) or _is_wide_mask(arrays[0]))):
        return providers.numpy().index_with_arrays(b, value, keys)
    if ellipses:
        keys = keys[: ellipses[0]] + (slice(None),) * spanned + keys[ellipses[0] + 1 :]
    if new_axes := [axis for axis, key in enumerate(keys) if key is None]:
        value = b.Unsqueeze(value, new_axes)
    for axis, key in reversed(list(enumerate(keys))):  # from the back, since Gather changes the rank
        if isinstance(key, slice):
            value = value if key == slice(None) else _slice(b, value, axis, key)
        elif key is not None:
            value = _pick(b, value, axis, key)
    return value


def _as_array(key: Any) -> Any:
    """None for a single index."""
    if isinstance(key, Arithmetic):
        return key if key.rank else None  # type: ignore[attr-defined]
    return np.asarray(key) if np.ndim(key) else None


def _is_wide_mask(array: Any) -> bool:
    return array.dtype == types.BOOL and len(array.shape) > 1


def _pick(b: Builder, value: Value, axis: int, key: Any) -> Value:
    indices = b.adopt(np.zeros(0, np.int64) if isinstance(key, list) and not key else key)
    if indices.dtype == types.BOOL:
        shapes.same_shape(indices.dims, [value.dims[axis]], "the shape of a mask and the size of its axis")
        return b.Compress(value, indices, axis=axis)
    if not types.is_integer(indices.dtype):
        raise Error(f"an index holds integers or bools, not {indices.type}")
    return b.Gather(value, indices if indices.dtype in (np.int32, np.int64) else _int64(b, indices), axis=axis)


def _int64(b: Builder, value: Any) -> Value:
    return value if value.dtype == types.INT64 else b.Cast(value, to=np.int64)


def _slice_bound(b: Builder, given: Any) -> Any:
    """None, an int within int64, or an int64 vector of one entry."""
    given = _sized(b, given)
    if isinstance(given, Arithmetic) and types.is_integer(_dtype(given)):
        vector = b.Reshape(_int64(b, given), [1])
        return vector if vector.const is None else vector.const.item()
    try:
        return None if given is None else min(max(operator.index(given), -_END), _END)
    except TypeError as error:
        raise Error(f"a slice takes integers, not {given!r}") from error


def _slice(b: Builder, value: Value, axis: int, key: slice) -> Value:
    start, stop, step = (_slice_bound(b, given) for given in (key.start, key.stop, 1 if key.step is None else key.step))
    if not isinstance(step, int):
        raise Error("a slice's step must be a constant; use the Slice operator for one that is computed")
    starts_inside = start is None or (isinstance(start, int) and dims.at_least(value.dims[axis], -start))
    if step < 0 and not starts_inside:
        # From before the front, Slice goes back by one element and NumPy by none. Going forward, they agree.
        value = _slice(b, value, axis, slice(None, None, -1))
        start, stop, step = -1 - start, None if stop is None else -1 - stop, -step
    defaults = (0, _END) if step > 0 else (-1, _BEFORE_START)
    bounds = [default if bound is None else bound for bound, default in zip((start, stop), defaults)]
    return b.Slice(value, *([bound] if isinstance(bound, int) else bound for bound in bounds), [axis], [step])
