"""QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear, whose gradients pass straight through the rounding."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Node, TensorType, Type, Value, register, types
from opruntime.ir.types import FLOAT32
from opruntime.kernels import quantisation
from opruntime.kernels.quantisation import code_range, varying_axis
from opruntime.ops.axes import Axes, move_axis, of_first_input
from opruntime.ops.common import cast, int_vector, size_of
from opruntime.ops.sweep import Sweep

_UINT8 = np.dtype(np.uint8)
_BYTES = (_UINT8, np.dtype(np.int8))


def straight_through(unrounded: Callable[..., Any]) -> Callable[..., list[Value | None]]:
    """The gradient maker of a `quantised` operator.

    `unrounded(builder, node, *inputs as float32)` says what the node would compute if it never rounded.
    """

    def gradient(b: Builder, node: Node, dy: Any, wanted: Sequence[bool], sweep: Sweep) -> list[Value | None]:
        inputs = [x and cast(b, x, FLOAT32) for x in node.inputs]
        seeds = [seed and cast(b, seed, FLOAT32) for seed in (dy if isinstance(dy, tuple) else (dy,))]
        return sweep.through_stand_in(b, lambda *floats: unrounded(b, node, *floats), inputs, seeds, wanted)

    return gradient


def round_and_saturate(b: Builder, x: Value, zero: Value | None, dtype: np.dtype) -> Value:
    """The last steps of quantising, for an x that has been divided by its scale."""
    if not types.is_integer(dtype):
        return b.Cast(x if zero is None else x + zero, to=dtype)
    return b.Cast(b.Clip(b.Round(x) if zero is None else b.Round(x) + zero, *code_range(dtype)), to=dtype)


def unless_saturated(b: Builder, x: Value, zero: Value | None, dtype: np.dtype) -> Value:
    """Stands for `round_and_saturate` in a gradient: its slope is 1 where the result fits its dtype, else 0."""
    low, high = code_range(dtype)
    offset = zero or 0
    code = (b.Round(x) if types.is_integer(dtype) else x) + offset
    return b.Where((code >= low) & (code <= high), x + offset, 0)


def _check_parameters(x: Value, parameters: Sequence[Value | None], axis: int, block_size: int) -> None:
    for parameter in parameters:
        if x.has_rank and parameter is not None and parameter.has_rank:
            varying_axis(x.dims, parameter.dims, axis, block_size)


def _aligned(b: Builder, parameter: Value, x: Value, *, axis: int, block_size: int, **_: Any) -> Value:
    """A scale or zero point in float32, ready to broadcast against x."""
    parameter = cast(b, parameter, FLOAT32)
    if parameter.rank == 0:
        return parameter
    along = varying_axis(x.dims, parameter.dims, axis, block_size)
    if along is None:
        return b.Squeeze(parameter, [0])
    if block_size:
        entries = b.Range(0, b.Squeeze(int_vector(b, [size_of(b, x, along)]), [0]), 1)
        return b.Gather(parameter, b.Div(entries, block_size), axis=along)
    return b.Reshape(parameter, [-1, *[1] * (x.rank - along - 1)])


def _is_plain(x: Value, parameters: Sequence[Value | None], axis: int, block_size: int) -> bool:
    """Whether the parameters are known to fit x by broadcasting alone. Other cases need the kernel's checks."""
    if block_size or not x.has_rank:
        return False
    fitting = [(), (1,), *([(x.dims[axis],)] if -x.rank <= axis < x.rank else [])]
    return all(parameter.tensor_type.dims in fitting for parameter in parameters if parameter is not None)


# QuantizeLinear


def _code_dtype(zero: Any, output_dtype: int) -> np.dtype:
    dtype = types.as_dtype(output_dtype) if output_dtype else _UINT8 if zero is None else zero.dtype
    if zero is not None and zero.dtype != dtype:
        raise Error(f"output_dtype is {dtype}, but the zero point is {zero.dtype}")
    if TensorType(dtype, None).onnx_name not in (_QUANTIZE.schema.outputs[0].allowed or ()):
        raise Error(f"it cannot quantise to {dtype}")
    return dtype


def _division_dtype(precision: int) -> np.dtype:
    return types.as_dtype(precision) if precision else FLOAT32


def _infer_quantize(x: Value, scale: Value, zero: Value | None = None, **attributes: int) -> TensorType:
    _check_parameters(x, [scale, zero], attributes["axis"], attributes["block_size"])
    if not types.is_float(dtype := _division_dtype(attributes["precision"])):
        raise Error(f"precision must be a float type, not {dtype}")
    return TensorType(_code_dtype(zero, attributes["output_dtype"]), x.tensor_type.dims)


def _quantize(
    x: np.ndarray, scale: np.ndarray, zero: Any = None, *, output_dtype: int, precision: int, **attributes: int
) -> np.ndarray:
    dtype = _code_dtype(zero, output_dtype)
    return quantisation.quantise(x, scale, zero, dtype, precision=_division_dtype(precision), **attributes)


def _expand_quantize(b: Builder, x: Value, scale: Value, zero: Value | None = None, **attributes: int) -> Value | None:
    dtype = _code_dtype(zero, attributes["output_dtype"])
    plain = _is_plain(x, [scale, zero], attributes["axis"], attributes["block_size"])
    if not plain or dtype not in _BYTES or _division_dtype(attributes["precision"]) != FLOAT32:
        return None
    quotient = cast(b, x, FLOAT32) / _aligned(b, scale, x, **attributes)
    return round_and_saturate(b, quotient, zero and _aligned(b, zero, x, **attributes), dtype)


def _unrounded_quantize(b: Builder, node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    quotient = x / _aligned(b, scale, x, **node.attrs)
    return unless_saturated(b, quotient, zero and _aligned(b, zero, x, **node.attrs), node.output.dtype)


def _axes(node: Node) -> Axes | None:
    if node.attrs["block_size"]:
        return None
    return of_first_input(node) if node.operands[1].dims in ((), (1,)) else of_first_input(node, move_axis)


_QUANTIZE = register(
    "QuantizeLinear",
    infer=_infer_quantize,
    kernel=_quantize,
    expand=_expand_quantize,
    gradient=straight_through(_unrounded_quantize),
    quantised=True,
    axes=_axes,
    settings=(1, 2),
)


# DequantizeLinear


def _real_dtype(scale: Any, output_dtype: int) -> np.dtype:
    dtype = types.as_dtype(output_dtype) if output_dtype else scale.dtype
    if dtype.name not in ("float32", "float16", "bfloat16"):
        raise Error(f"output_dtype must be float32, float16 or bfloat16, not {dtype}")
    return dtype


def _infer_dequantize(x: Value, scale: Value, zero: Value | None = None, *, output_dtype: int, **layout: int) -> Type:
    _check_parameters(x, [scale, zero], **layout)
    return TensorType(_real_dtype(scale, output_dtype), x.tensor_type.dims)


def _dequantize(x: np.ndarray, scale: np.ndarray, zero: Any = None, *, output_dtype: int, **layout: int) -> np.ndarray:
    return quantisation.dequantise(x, scale, zero, _real_dtype(scale, output_dtype), **layout)


def _real_values(b: Builder, x: Value, scale: Value, zero: Value | None = None, **layout: int) -> Value:
    quantised = cast(b, x, FLOAT32)
    centred = quantised if zero is None else quantised - _aligned(b, zero, x, **layout)
    return centred * _aligned(b, scale, x, **layout)


def _expand_dequantize(
    b: Builder, x: Value, scale: Value, zero: Value | None = None, *, output_dtype: int, **layout: int
) -> Value | None:
    if x.dtype not in _BYTES or not _is_plain(x, [scale, zero], **layout):
        return None
    return cast(b, _real_values(b, x, scale, zero, **layout), _real_dtype(scale, output_dtype))


register(
    "DequantizeLinear",
    infer=_infer_dequantize,
    kernel=_dequantize,
    expand=_expand_dequantize,
    gradient=straight_through(lambda b, node, *inputs: _real_values(b, *inputs, **node.attrs)),
    quantised=True,
    axes=_axes,
    settings=(1, 2),
)


# DynamicQuantizeLinear


def _range_and_scale(b: Builder, x: Value) -> tuple[Value, Value]:
    """The range's lower end, and the step that spreads the range over a byte. The range always holds zero."""
    low, high = b.Min(b.ReduceMin(x, keepdims=0), 0), b.Max(b.ReduceMax(x, keepdims=0), 0)
    return low, b.Where(b.Equal(low, high), 1, (high - low) / 255)


def _expand_dynamic(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    low, scale = _range_and_scale(b, x)
    zero = round_and_saturate(b, -low / scale, None, _UINT8)
    return b.QuantizeLinear(x, scale, zero), scale, zero


def _unrounded_dynamic(b: Builder, node: Node, x: Value) -> tuple[Value, Value]:
    """The rounding error counts as a constant added to x, so dequantising by the scale gives a slope of exactly 1."""
    _, scale = _range_and_scale(b, x)
    quantised, actual_scale, zero = node.output.builder.all_outputs(node)
    error = b.StopGradient(b.DequantizeLinear(quantised, actual_scale, zero) - x)
    return (x + error) / scale, scale


register(
    "DynamicQuantizeLinear",
    infer=lambda x: [TensorType(_UINT8, x.tensor_type.dims), TensorType(FLOAT32, ()), TensorType(_UINT8, ())],
    expand=_expand_dynamic,
    gradient=straight_through(_unrounded_dynamic),
    quantised=True,
)
