"""Operators on quantised tensors. Most dequantise, apply a float operator and quantise, which fuses into one loop."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from opruntime.errors import Error
from opruntime.formats.onnx.microsoft.signature import translation
from opruntime.formats.onnx.upgrades import Call
from opruntime.ir import Builder, Value, dims
from opruntime.kernels import geometry


def _one_number(b: Builder, parameter: Value | None) -> Value | None:
    if parameter is None or parameter.tensor_type.dims == ():
        return parameter
    if parameter.has_rank and dims.differ(dims.product(parameter.dims), 1):
        raise Error(f"the scale or zero point {parameter.name!r} must be one number")
    return b.Reshape(parameter, np.zeros(0, np.int64))


def _real(b: Builder, x: Value | None, scale: Value | None, zero_point: Value | None) -> Value:
    return b.DequantizeLinear(x, _one_number(b, scale), _one_number(b, zero_point))


def _quantised(b: Builder, y: Value, scale: Value, zero_point: Value | None, like: Value) -> Value:
    return b.QuantizeLinear(y, _one_number(b, scale), _one_number(b, zero_point) or np.zeros((), like.dtype))


def _on_images(b: Builder, x: Value, channels_last: int, operation: Callable[[Value], Value]) -> Value:
    """The transposes cost nothing in generated code, where they only change strides."""
    if not channels_last:
        return operation(x)
    y = operation(b.Transpose(x, perm=geometry.to_channels_first(x.rank)))
    return b.Transpose(y, perm=geometry.to_channels_last(x.rank))


@translation("QuantizeLinear")
def _quantize(b: Builder, x: Value, y_scale: Value, y_zero_point: Value | None, *, axis: int = 1) -> Value:
    return b.QuantizeLinear(x, y_scale, y_zero_point, axis=axis)


@translation("DequantizeLinear")
def _dequantize(b: Builder, x: Value, x_scale: Value, x_zero_point: Value | None, *, axis: int = 1) -> Value:
    return b.DequantizeLinear(x, x_scale, x_zero_point, axis=axis)


def _register_binary(name: str) -> None:
    @translation(f"QLinear{name}")
    def build(
        b: Builder,
        A: Value,
        A_scale: Value,
        A_zero_point: Value | None,
        B: Value,
        B_scale: Value,
        B_zero_point: Value | None,
        C_scale: Value,
        C_zero_point: Value | None,
    ) -> Value:
        result = getattr(b, name)(_real(b, A, A_scale, A_zero_point), _real(b, B, B_scale, B_zero_point))
        return _quantised(b, result, C_scale, C_zero_point, A)


_register_binary("Add")
_register_binary("Mul")


def _register_unary(name: str) -> None:
    @translation(f"QLinear{name}", like=name)
    def build(
        b: Builder,
        X: Value,
        X_scale: Value,
        X_zero_point: Value | None,
        Y_scale: Value,
        Y_zero_point: Value | None,
        **attributes: Any,
    ) -> Value:
        result = getattr(b, name)(_real(b, X, X_scale, X_zero_point), **attributes)
        return _quantised(b, result, Y_scale, Y_zero_point, X)


_register_unary("Sigmoid")
_register_unary("LeakyRelu")


def _register_pool(name: str) -> None:
    @translation(f"QLinear{name}", like=name)
    def build(
        b: Builder,
        X: Value,
        x_scale: Value,
        x_zero_point: Value | None,
        y_scale: Value,
        y_zero_point: Value | None,
        *,
        channels_last: Literal[0, 1] = 0,
        **attributes: Any,
    ) -> Value:
        real = _real(b, X, x_scale, x_zero_point)
        pooled = _on_images(b, real, channels_last, lambda x: getattr(b, name)(x, **attributes))
        return _quantised(b, pooled, y_scale, y_zero_point, X)


_register_pool("AveragePool")
_register_pool("GlobalAveragePool")


@translation("QLinearSoftmax")
def _softmax(
    b: Builder,
    X: Value,
    X_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    """`opset` is that of the Softmax which was quantised, and so says what `axis` means."""
    (y,) = Call("", "Softmax", opset, [_real(b, X, X_scale, x_zero_point)], {"axis": axis}, 1).build(b)
    return _quantised(b, y, y_scale, y_zero_point, X)


@translation("QLinearReduceMean")
def _reduce_mean(
    b: Builder,
    data: Value,
    data_scale: Value,
    data_zero_point: Value | None,
    reduced_scale: Value,
    reduced_zero_point: Value | None,
    *,
    axes: tuple[int, ...],
    keepdims: int,
) -> Value:
    mean = b.ReduceMean(_real(b, data, data_scale, data_zero_point), list(axes), keepdims=keepdims)
    return _quantised(b, mean, reduced_scale, reduced_zero_point, data)


@translation("QLinearWhere")
def _where(
    b: Builder,
    condition: Value,
    X: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    Y: Value,
    y_scale: Value,
    y_zero_point: Value | None,
    z_scale: Value,
    z_zero_point: Value | None,
) -> Value:
    chosen = b.Where(condition, _real(b, X, x_scale, x_zero_point), _real(b, Y, y_scale, y_zero_point))
    return _quantised(b, chosen, z_scale, z_zero_point, X)


@translation("QLinearConcat")
def _concat(b: Builder, Y_scale: Value, Y_zero_point: Value, *inputs: Value | None, axis: int) -> Value:
    if not inputs or len(inputs) % 3:
        raise Error("its inputs after the first two must come in threes: a tensor, its scale and its zero point")
    parts = [_real(b, *inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return b.Concat(*(_quantised(b, part, Y_scale, Y_zero_point, Y_zero_point) for part in parts), axis=axis)


@translation("QLinearConv", like="QLinearConv")
def _conv(b: Builder, x: Value, *others: Value | None, channels_last: Literal[0, 1] = 0, **attributes: Any) -> Value:
    return _on_images(b, x, channels_last, lambda images: b.QLinearConv(images, *others, **attributes))


@translation("NhwcMaxPool", like="MaxPool")
def _max_pool(b: Builder, x: Value, **attributes: Any) -> Value:
    return _on_images(b, x, 1, lambda images: b.MaxPool(images, **attributes))
