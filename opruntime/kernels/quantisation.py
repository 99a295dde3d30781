"""Linear quantisation. The order of operations is ONNX Runtime's, so that 8-bit models round the same way."""

import functools
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from opruntime.errors import Error
from opruntime.ir import dims, shapes
from opruntime.ir.dims import Dim
from opruntime.ir.types import FLOAT32, is_integer
from opruntime.kernels import casting, elementwise


@functools.cache
def code_range(dtype: np.dtype) -> tuple[float, float]:
    limits = ml_dtypes.iinfo(dtype) if is_integer(dtype) else ml_dtypes.finfo(dtype)
    return float(limits.min), float(limits.max)


def varying_axis(shape: Sequence[Dim], parameter: Sequence[Dim], axis: int, block_size: int) -> int | None:
    """The axis along which a scale or zero point of this shape changes, or None if it is one number."""
    if block_size < 0:
        raise Error(f"block_size must not be negative, but is {block_size}")
    if tuple(parameter) in ((), (1,)):
        return None
    if len(parameter) == 1 and not dims.differ(parameter[0], 1) and not -len(shape) <= axis < len(shape):
        return None  # an unknown length can only be 1 here
    axis = shapes.axis_index(axis, len(shape))
    if block_size:
        blocks = (*shape[:axis], dims.ceil_divide(shape[axis], block_size), *shape[axis + 1 :])
        shapes.same_shape(parameter, blocks, "the shape of a scale or zero point and that of the blocks")
    elif len(parameter) != 1 or (dims.differ(parameter[0], shape[axis]) and dims.differ(parameter[0], 1)):
        raise Error(
            f"a scale or zero point is one number, or one for each of the {shape[axis]} entries along axis {axis}, "
            f"but has shape {shapes.describe(parameter)}"
        )
    return axis


def _aligned(parameter: np.ndarray, shape: tuple[int, ...], axis: int, block_size: int) -> np.ndarray:
    along = varying_axis(shape, parameter.shape, axis, block_size)
    if along is None:
        return parameter.reshape(())
    if block_size:
        return parameter.take(np.arange(shape[along]) // block_size, axis=along)
    return parameter.reshape(-1, *[1] * (len(shape) - along - 1))


def _apply(
    function: elementwise.Function, dtype: np.dtype, x: np.ndarray, scale: np.ndarray, zero: Any, *layout: int
) -> np.ndarray:
    zero = np.zeros((), FLOAT32) if zero is None else zero
    parameters = (_aligned(casting.convert(p, FLOAT32), x.shape, *layout) for p in (scale, zero))
    return elementwise.threaded(function, dtype)(x, *parameters)


def quantise(
    x: np.ndarray,
    scale: np.ndarray,
    zero: np.ndarray | None,
    dtype: np.dtype,
    *,
    axis: int,
    block_size: int,
    precision: np.dtype,
    saturate: int,
) -> np.ndarray:
    def quantise_part(part: np.ndarray, scale: np.ndarray, zero: np.ndarray, out: Any = None) -> np.ndarray:
        quotient = part.astype(precision, copy=False) / scale.astype(precision, copy=False)
        codes = np.asarray(quotient, np.result_type(precision, FLOAT32))
        if is_integer(dtype):
            np.rint(codes, out=codes)
            codes += zero
            codes.clip(*code_range(dtype), out=codes)
        else:
            codes += zero
        return elementwise.store(casting.convert(codes, dtype, saturate), out)

    return _apply(quantise_part, dtype, x, scale, zero, axis, block_size)


def dequantise(
    x: np.ndarray, scale: np.ndarray, zero: np.ndarray | None, dtype: np.dtype, *, axis: int, block_size: int
) -> np.ndarray:
    def dequantise_part(part: np.ndarray, scale: np.ndarray, zero: np.ndarray, out: Any = None) -> np.ndarray:
        centred = part.astype(FLOAT32)
        centred -= zero
        centred *= scale
        return elementwise.store(centred.astype(dtype, copy=False), out)

    return _apply(dequantise_part, dtype, x, scale, zero, axis, block_size)
