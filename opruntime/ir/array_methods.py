"""What makes a Value read like an array. The work is `opruntime.numpy_api`'s, which is imported when first needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from opruntime import providers
from opruntime.ir.arithmetic import Arithmetic

if TYPE_CHECKING:
    from opruntime.ir.dims import Dim
    from opruntime.ir.graph import Value

Axes: TypeAlias = int | Sequence[int] | None

# `array + value` arrives as a ufunc, and must mean what `value + array` does.
_REFLECTED = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__",
    np.remainder: "__rmod__",
    np.power: "__rpow__",
    np.matmul: "__rmatmul__",
    np.bitwise_and: "__rand__",
    np.bitwise_or: "__ror__",
    np.bitwise_xor: "__rxor__",
}
_MIRRORED = {np.less: "__gt__", np.greater: "__lt__", np.less_equal: "__ge__", np.greater_equal: "__le__"}


class ArrayMethods(Arithmetic):
    __slots__ = ()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method == "__call__" and not keywords and len(inputs) == 2:
            left, right = inputs
            data = left if right is self else right
            if isinstance(data, np.ndarray) and not data.ndim and ufunc not in _REFLECTED:
                data = data[()]  # a comparison makes an array of a NumPy scalar
            if ufunc in (np.equal, np.not_equal) and not isinstance(data, Arithmetic):
                result = self._compared(data, ufunc is np.equal)
                return ufunc is np.not_equal if result is NotImplemented else result
            if isinstance(left, np.ndarray | np.generic) and (name := _REFLECTED.get(ufunc) or _MIRRORED.get(ufunc)):
                return getattr(self, name)(data)
        return providers.numpy().call_ufunc(ufunc, method, inputs, keywords)

    def __array_function__(self, function: Callable[..., Any], types: Any, arguments: Any, keywords: Any) -> Any:
        return providers.numpy().call_function(function, arguments, keywords)

    def _call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return providers.numpy().call_function(function, (self, *arguments), keywords)

    @property
    def ndim(self) -> int:
        return self._call(np.ndim)

    @property
    def size(self) -> Dim:
        return self._call(np.size)

    @property
    def T(self) -> Value:
        return self._call(np.transpose)

    @property
    def mT(self) -> Value:
        return self._call(np.matrix_transpose)

    def astype(self, dtype: Any, copy: bool = True) -> Value:
        return self._call(np.astype, dtype)

    def reshape(self, *shape: Any, order: str = "C") -> Value:
        return self._call(np.reshape, shape[0] if len(shape) == 1 else shape, order)

    def transpose(self, *axes: Any) -> Value:
        return self._call(np.transpose, axes[0] if len(axes) == 1 else axes or None)

    def swapaxes(self, axis1: int, axis2: int) -> Value:
        return self._call(np.swapaxes, axis1, axis2)

    def squeeze(self, axis: Axes = None) -> Value:
        return self._call(np.squeeze, axis)

    def ravel(self, order: str = "C") -> Value:
        return self._call(np.ravel, order)

    flatten = ravel

    def clip(self, min: Any = None, max: Any = None) -> Value:
        return self._call(np.clip, min, max)

    def round(self, decimals: int = 0) -> Value:
        return self._call(np.round, decimals)

    def dot(self, other: Any) -> Value:
        return self._call(np.dot, other)

    def sum(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
        return self._call(np.sum, axis, dtype, keepdims=keepdims)

    def prod(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
        return self._call(np.prod, axis, dtype, keepdims=keepdims)

    def mean(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
        return self._call(np.mean, axis, dtype, keepdims=keepdims)

    def var(self, axis: Axes = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
        return self._call(np.var, axis, dtype, ddof=ddof, keepdims=keepdims)

    def std(self, axis: Axes = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
        return self._call(np.std, axis, dtype, ddof=ddof, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return self._call(np.max, axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return self._call(np.min, axis, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return self._call(np.any, axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return self._call(np.all, axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Value:
        return self._call(np.argmax, axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Value:
        return self._call(np.argmin, axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> Value:
        return self._call(np.cumsum, axis, dtype)

    def cumprod(self, axis: int | None = None, dtype: Any = None) -> Value:
        return self._call(np.cumprod, axis, dtype)
