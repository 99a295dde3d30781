"""Softmax, LogSoftmax and Hardmax."""

from collections.abc import Callable

import numpy as np

from opruntime.ir import Builder, Value, register, shapes
from opruntime.kernels import reductions
from opruntime.kernels.precision import accumulator
from opruntime.ops.axes import along_an_axis
from opruntime.ops.elementwise.common import STEPWISE, in_float32, same_type_with_axis, unary_gradient


def _kernel(function: Callable[[np.ndarray, int], np.ndarray]) -> Callable[..., np.ndarray]:
    def kernel(x: np.ndarray, *, axis: int) -> np.ndarray:
        axis = shapes.axis_index(axis, x.ndim)
        if x.size == 0:
            return x
        wide = accumulator(x.dtype)
        return reductions.along(
            lambda block: function(block.astype(wide, copy=False), axis), x, (axis,), x.shape, x.dtype
        )

    return kernel


def _softmax(x: np.ndarray, axis: int) -> np.ndarray:
    y = x - x.max(axis, keepdims=True)
    np.exp(y, out=y)
    y /= y.sum(axis, keepdims=True)
    return y


def _log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    """The maximum's own term, a one, is left to log1p: added in, it would round away a confident row's small loss."""
    y = x - x.max(axis, keepdims=True)
    is_top = y == 0
    weights = np.exp(y)
    weights -= is_top
    y -= np.log1p(weights.sum(axis, keepdims=True) + (is_top.sum(axis, y.dtype, keepdims=True) - 1))
    return y


def _hardmax(x: np.ndarray, axis: int) -> np.ndarray:
    y = np.zeros_like(x)
    np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


def _expand_softmax(b: Builder, x: Value, *, axis: int) -> Value:
    weights = b.Exp(x - b.ReduceMax(x, [axis]))
    return weights * b.Reciprocal(b.ReduceSum(weights, [axis]))  # the sum is at least 1


def _expand_log_softmax(b: Builder, x: Value, *, axis: int) -> Value:
    shifted = x - b.ReduceMax(x, [axis])
    is_top = b.Cast(b.Equal(shifted, 0), to=x.dtype)
    return shifted - b.Log1p(b.ReduceSum(b.Exp(shifted) - is_top, [axis]) + (b.ReduceSum(is_top, [axis]) - 1))


def _softmax_gradient(b: Builder, x: Value, y: Value, dy: Value, *, axis: int) -> Value:
    # A fully masked row is NaN, and attention discards it. Nothing flows into it, so nothing may flow out.
    y = b.Where(b.IsNaN(y) & b.Equal(dy, 0), 0, y)
    return y * (dy - b.ReduceSum(b.Mul(dy, y), [axis]))


def _log_softmax_gradient(b: Builder, x: Value, y: Value, dy: Value, *, axis: int) -> Value:
    return dy - b.Exp(y) * b.ReduceSum(dy, [axis])


register(
    "Softmax",
    infer=same_type_with_axis,
    kernel=_kernel(_softmax),
    expand=in_float32(_expand_softmax),
    gradient=unary_gradient(in_float32(_softmax_gradient)),
    axes=along_an_axis,
)
register(
    "LogSoftmax",
    infer=same_type_with_axis,
    kernel=_kernel(_log_softmax),
    expand=in_float32(_expand_log_softmax),
    gradient=unary_gradient(in_float32(_log_softmax_gradient)),
    axes=along_an_axis,
)
register("Hardmax", infer=same_type_with_axis, kernel=_kernel(_hardmax), gradient=STEPWISE, axes=along_an_axis)
