"""Arithmetic on symbolic sizes that leaves the integers, as in `x / np.sqrt(n)`. It is kept until it meets a Value."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


def deferred(ufunc: np.ufunc) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    """The method for `size op other`, and the one for `other op size`."""

    def apply(*operands: Any) -> Any:
        are_numbers = all(isinstance(x, SymbolicNumber | numbers.Real) for x in operands)
        return RealSize(ufunc, operands) if are_numbers else NotImplemented

    return apply, lambda size, other: apply(other, size)


class SymbolicNumber:
    __slots__ = ()

    __truediv__, __rtruediv__ = deferred(np.divide)
    __pow__, __rpow__ = deferred(np.power)

    # NumPy's ufuncs call these on an object.

    def sqrt(self) -> "RealSize":
        return RealSize(np.sqrt, (self,))

    def log(self) -> "RealSize":
        return RealSize(np.log, (self,))


@dataclass(frozen=True)
class RealSize(SymbolicNumber):
    ufunc: np.ufunc
    operands: tuple[Any, ...]

    __add__, __radd__ = deferred(np.add)
    __sub__, __rsub__ = deferred(np.subtract)
    __mul__, __rmul__ = deferred(np.multiply)

    def __neg__(self) -> "RealSize":
        return RealSize(np.negative, (self,))
