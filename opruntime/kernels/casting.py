"""Conversion between any two of ONNX's element types."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from opruntime.errors import Error
from opruntime.ir.types import BOOL, FLOAT32, FLOAT64, STRING, is_float, is_integer
from opruntime.kernels import elementwise

ROUND_MODES = ("up", "down", "nearest")
_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
_E8M0_BIAS, _E8M0_LARGEST, _E8M0_NAN = 127, 254, 255
_SPECIAL_TEXTS = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


@functools.cache
def bit_width(dtype: np.dtype) -> int:
    """The bits that ONNX gives an element. NumPy holds each of the narrowest types in a whole byte."""
    if is_float(dtype):
        return ml_dtypes.finfo(dtype).bits
    return ml_dtypes.iinfo(dtype).bits if is_integer(dtype) else 8 * dtype.itemsize


def convert(x: np.ndarray, dtype: Any, saturate: bool | int = True, round_mode: str = "up") -> np.ndarray:
    """x as another dtype, by the rules of Cast. `saturate` concerns the float8 types, and `round_mode` only e8m0."""
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return x
    if x.dtype == STRING:
        return convert(_parse(x, dtype), dtype, saturate, round_mode)
    if dtype == STRING:
        return _format(_as_native(x))
    if x.size < elementwise.LARGE:
        return _convert_numbers(x, dtype, saturate, round_mode)

    def convert_part(part: np.ndarray, out: np.ndarray) -> None:
        out[...] = part if is_plain else _convert_numbers(part, dtype, saturate, round_mode)

    is_plain = _is_native(x.dtype) and _is_native(dtype)
    return elementwise.threaded(convert_part, dtype)(x)


def _is_native(dtype: np.dtype) -> bool:
    return dtype.isbuiltin != 2  # which marks the types that ml_dtypes adds


def _as_native(x: np.ndarray) -> np.ndarray:
    """The same values in one of NumPy's own dtypes, from which every other can be reached."""
    return x if _is_native(x.dtype) else x.astype(FLOAT32 if is_float(x.dtype) else np.int8)


def _convert_numbers(x: np.ndarray, dtype: np.dtype, saturate: bool | int, round_mode: str) -> np.ndarray:
    x = _as_native(x)
    if _is_native(dtype):
        return x.astype(dtype, copy=False)
    if is_integer(dtype):
        # Integers wrap. ONNX leaves a float that is out of range undefined, so it gets what ml_dtypes gives.
        return x.astype(FLOAT64 if is_float(x.dtype) else np.int64).astype(dtype)
    x = x if x.dtype == FLOAT32 else x.astype(FLOAT64)
    if dtype == _E8M0:
        return _to_power_of_two(x, saturate, round_mode)
    if saturate and bit_width(dtype) == 8:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = np.asarray(np.clip(x, -largest, largest))
    return x.astype(dtype)


def _to_power_of_two(x: np.ndarray, saturate: bool | int, round_mode: str) -> np.ndarray:
    magnitude = np.abs(x.astype(FLOAT64))
    in_range = np.clip(magnitude, 2.0**-_E8M0_BIAS, 2.0 ** (_E8M0_LARGEST - _E8M0_BIAS))
    fraction, exponent = np.frexp(in_range)  # the fraction lies in [0.5, 1)
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    invalid = np.isnan(magnitude) if saturate else magnitude != in_range
    return np.where(invalid, _E8M0_NAN, exponent - 1 + rounds_up + _E8M0_BIAS).astype(np.uint8).view(_E8M0)


def _parse(texts: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The numbers that the strings spell. Whole numbers skip floats, which would round the large ones."""
    try:
        if is_integer(dtype):
            wrapped = np.array([_whole_number(text) % 2**64 for text in texts.flat], np.uint64)
            return wrapped.view(np.int64).reshape(texts.shape)
        return texts.astype(FLOAT64)
    except (ValueError, OverflowError) as error:
        raise Error(f"a string is not a number of type {dtype}: {error!s:.120}") from error


def _whole_number(text: str) -> int:
    return int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))


def _format(x: np.ndarray) -> np.ndarray:
    """The shortest text that reads back as each number."""
    if x.dtype.kind in "biu":
        numbers = (x.astype(np.uint8) if x.dtype == BOOL else x).ravel().tolist()
        return np.fromiter(map(str, numbers), object, x.size).reshape(x.shape)
    texts = x.astype(str).ravel().tolist()
    return np.array([_SPECIAL_TEXTS.get(text, text.removesuffix(".0")) for text in texts], object).reshape(x.shape)
