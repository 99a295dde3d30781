"""Softmax, LogSoftmax and Hardmax."""

from collections.abc import Callable

import numpy as np

from opruntime.ir import Builder, Type, Value, register, shapes
from opruntime.kernels import reductions
from opruntime.kernels.precision import accumulator
from opruntime.ops.elementwise import STEPWISE, in_float32, unary_gradient


def _infer(x: Value, *, axis: int) -> Type:
    if x.has_rank:
        shapes.axis_index(axis, x.rank)
    return x.type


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
    y = x - x.max(axis, keepdims=True)
    y -= np.log(np.exp(y).sum(axis, keepdims=True))
    return y


def _hardmax(x: np.ndarray, axis: int) -> np.ndarray:
    y = np.zeros_like(x)
    np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


def _expand_softmax(b: Builder, x: Value, *, axis: int) -> Value:
    weights = b.Exp(x - b.ReduceMax(x, [axis]))
    return weights / b.ReduceSum(weights, [axis])


def _expand_log_softmax(b: Builder, x: Value, *, axis: int) -> Value:
    shifted = x - b.ReduceMax(x, [axis])
    return shifted - b.Log(b.ReduceSum(b.Exp(shifted), [axis]))


def _softmax_gradient(b: Builder, x: Value, y: Value, dy: Value, *, axis: int) -> Value:
    return y * (dy - b.ReduceSum(b.Mul(dy, y), [axis]))


def _log_softmax_gradient(b: Builder, x: Value, y: Value, dy: Value, *, axis: int) -> Value:
    return dy - b.Exp(y) * b.ReduceSum(dy, [axis])


register(
    "Softmax",
    infer=_infer,
    kernel=_kernel(_softmax),
    expand=in_float32(_expand_softmax),
    gradient=unary_gradient(in_float32(_softmax_gradient)),
)
register(
    "LogSoftmax",
    infer=_infer,
    kernel=_kernel(_log_softmax),
    expand=in_float32(_expand_log_softmax),
    gradient=unary_gradient(in_float32(_log_softmax_gradient)),
)
register("Hardmax", infer=_infer, kernel=_kernel(_hardmax), gradient=STEPWISE)
