"""The types of values. At run time a tensor is an array, a sequence a list, a map a dict and an empty optional None."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from opruntime.errors import Error
from opruntime.ir import dims, shapes
from opruntime.ir.dims import Dim, Size

BOOL, INT64, STRING = np.dtype(np.bool_), np.dtype(np.int64), np.dtype(object)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
FLOAT16, BFLOAT16 = HALVES = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)

# ONNX's element types in the order of their codes, from 1. Importing onnx for them would slow every start.
# fmt: off
_NAMES = (
    "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool", "float16", "float64", "uint32",
    "uint64", "complex64", "complex128", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2",
    "float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn",
    "float6_e3m2fn",
)
_RENAMED = {
    "float32": "float", "float64": "double", "object": "string", "float4_e2m1fn": "float4e2m1",
    "float8_e8m0fnu": "float8e8m0", "float6_e2m3fn": "float6e2m3", "float6_e3m2fn": "float6e3m2",
}
# fmt: on
_DTYPES = {code: np.dtype(getattr(ml_dtypes, name, name)) for code, name in enumerate(_NAMES, start=1)}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def as_dtype(dtype: Any) -> np.dtype:
    """The dtype for an ONNX element code, or for anything that NumPy reads as one. Strings are objects."""
    if isinstance(dtype, int | np.integer):
        found = _DTYPES.get(int(dtype))
    else:
        try:
            found = np.dtype(dtype)
        except TypeError as error:
            raise Error(f"{dtype!r} is not a dtype") from error
        found = STRING if found.kind in "UST" else found if found.isnative else found.newbyteorder("=")
    if found is None or found not in _CODES:
        raise Error(f"{dtype!r} is not an element type that ONNX has")
    return found


def onnx_code(dtype: Any) -> int:
    """The number that ONNX gives this element type."""
    return _CODES[as_dtype(dtype)]


@functools.cache
def onnx_name(dtype: np.dtype) -> str:
    """The element type as ONNX schemas write it: float, double, int64."""
    return _RENAMED.get(dtype.name, dtype.name.replace("_", ""))


@functools.cache
def is_float(dtype: np.dtype) -> bool:
    """Whether this is a real floating-point type of any width."""
    return "float" in dtype.name


@functools.cache
def is_integer(dtype: np.dtype) -> bool:
    return "int" in dtype.name


@dataclass(frozen=True, init=False, slots=True)
class TensorType:
    """`dims` is None when even the rank is unknown. A str among the sizes names one, and None is a new unknown."""

    dtype: np.dtype
    dims: tuple[Dim, ...] | None

    def __init__(self, dtype: Any, dims: Iterable[Dim | str | None] | None) -> None:
        object.__setattr__(self, "dtype", dtype if isinstance(dtype, np.dtype) and dtype in _CODES else as_dtype(dtype))
        object.__setattr__(
            self, "dims", None if dims is None else tuple([n if type(n) in (int, Size) else _as_dim(n) for n in dims])
        )

    @property
    def onnx_name(self) -> str:
        return f"tensor({onnx_name(self.dtype)})"

    def __str__(self) -> str:
        name = "string" if self.dtype == STRING else self.dtype.name
        return name + ("[...]" if self.dims is None else shapes.describe(self.dims))


@dataclass(frozen=True, slots=True)
class SequenceType:
    """The element's sizes hold for every item, so a size in which items may differ must not be given."""

    element: Type

    @property
    def onnx_name(self) -> str:
        return f"seq({self.element.onnx_name})"

    def __str__(self) -> str:
        return f"sequence<{self.element}>"


@dataclass(frozen=True, slots=True)
class OptionalType:
    element: Type

    @property
    def onnx_name(self) -> str:
        return f"optional({self.element.onnx_name})"

    def __str__(self) -> str:
        return f"optional<{self.element}>"


@dataclass(frozen=True, slots=True)
class MapType:
    key: np.dtype
    element: Type

    @property
    def onnx_name(self) -> str:
        return f"map({onnx_name(self.key)},{self.element.onnx_name})"

    def __str__(self) -> str:
        return f"map<{onnx_name(self.key)}, {self.element}>"


Type: TypeAlias = TensorType | SequenceType | OptionalType | MapType


def innermost(type_: Type) -> TensorType:
    """The tensor type at the bottom of any sequences, optionals and maps."""
    return type_ if isinstance(type_, TensorType) else innermost(type_.element)


def _as_dim(size: Any) -> Dim:
    if type(size) is int or isinstance(size, Size):
        return size
    if size is None:
        return dims.unknown()
    if isinstance(size, str):
        return size.size if isinstance(size, dims.NamedSize) else dims.named(size)
    if isinstance(size, np.integer):
        return int(size)
    raise Error(f"a size is an int, a name or None, not {size!r}")
