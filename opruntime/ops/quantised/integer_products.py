"""MatMulInteger and ConvInteger, and QLinearMatMul and QLinearConv, which rescale them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Node, TensorType, Value, dims, register, shapes, types
from opruntime.ir.types import FLOAT32
from opruntime.kernels import integer_products
from opruntime.ops.batching import Batch, folded, leading
from opruntime.ops.common import cast, cells, check_broadcasts
from opruntime.ops.math.matmul import product_flops, product_shape
from opruntime.ops.quantised.quantisation import round_and_saturate, straight_through, unless_saturated
from opruntime.ops.windows.convolution import layer

Shape = Sequence[Dim]


# Where a scale or zero point applies. Each rule gives the shape in which it broadcasts against its tensor.

Layout = Callable[[Shape, Shape], Shape]


def _per_tensor(parameter: Shape, _: Shape) -> Shape:
    if dims.differ(dims.product(parameter), 1):
        raise Error(f"this scale or zero point must be one number, but has shape {shapes.describe(parameter)}")
    return ()


def _per_row(parameter: Shape, matrix: Shape) -> Shape:
    if len(matrix) < 2 or tuple(parameter) in ((), (1,)):
        return _per_tensor(parameter, matrix)
    aligned = (*parameter, 1) if len(parameter) == 1 else parameter
    check_broadcasts(aligned, (*matrix[:-1], 1))
    return aligned


def _per_column(parameter: Shape, matrix: Shape) -> Shape:
    if len(matrix) < 2 or tuple(parameter) in ((), (1,)):
        return _per_tensor(parameter, matrix)
    check_broadcasts(parameter, (*matrix[:-2], 1, matrix[-1]))
    return parameter


def _per_filter(parameter: Shape, weights: Shape) -> Shape:
    check_broadcasts(parameter, weights[:1])
    return parameter and (*parameter, *[1] * (len(weights) - 1))


def _check(layout: Layout, tensor: Value, *parameters: Value | None) -> None:
    for parameter in parameters:
        if parameter is not None:
            layout(parameter.dims, tensor.dims)


def _aligned_array(layout: Layout, parameter: np.ndarray | None, tensor: np.ndarray) -> np.ndarray | None:
    return None if parameter is None else parameter.reshape(layout(parameter.shape, tensor.shape))  # type: ignore[arg-type]


def _aligned(b: Builder, layout: Layout, parameter: Value, tensor: Value) -> Value:
    """The parameter in float32, ready to broadcast."""
    parameter = cast(b, parameter, FLOAT32)
    if parameter.rank == 0:
        return parameter
    aligned = layout(parameter.dims, tensor.dims)
    if not aligned:
        return b.Squeeze(parameter, list(range(parameter.rank)))
    return b.Unsqueeze(parameter, list(range(1, len(aligned)))) if len(aligned) > parameter.rank else parameter


def _centred(b: Builder, layout: Layout, x: Value, zero: Value | None) -> Value:
    return cast(b, x, FLOAT32) if zero is None else cast(b, x, FLOAT32) - _aligned(b, layout, zero, x)


# MatMulInteger and QLinearMatMul


def _infer_matmul(left: Value, right: Value, left_zero: Any = None, right_zero: Any = None) -> TensorType:
    _check(_per_row, left, left_zero)
    _check(_per_column, right, right_zero)
    return TensorType(np.int32, product_shape(left.dims, right.dims))


def _matmul(left: np.ndarray, right: np.ndarray, left_zero: Any = None, right_zero: Any = None) -> np.ndarray:
    product_shape(left.shape, right.shape)
    zeros = _aligned_array(_per_row, left_zero, left), _aligned_array(_per_column, right_zero, right)
    return integer_products.matmul(left, right, *zeros)


def _float_matmul(b: Builder, left: Value, right: Value, left_zero: Any = None, right_zero: Any = None) -> Value:
    return b.MatMul(_centred(b, _per_row, left, left_zero), _centred(b, _per_column, right, right_zero))


def _batch_product(batch: Batch, right: int, per_row: Sequence[int]) -> Any:
    """The examples are more rows, unless each row has a scale or a zero point of its own."""
    settings = [x for x in map(batch.node.input, per_row) if x is not None]
    is_plain = batch.node.operands[right].rank <= 2 and all(x.dims in ((), (1,)) for x in settings)
    return leading()(batch) if is_plain else None


register(
    "MatMulInteger",
    infer=_infer_matmul,
    kernel=_matmul,
    gradient=straight_through(lambda b, node, *inputs: _float_matmul(b, *inputs)),
    quantised=True,
    batch=lambda batch: _batch_product(batch, 1, (2,)),
    flops=product_flops,
)


def _infer_scaled_matmul(*inputs: Value) -> TensorType:
    left, left_scale, left_zero, right, right_scale, right_zero, scale, zero = inputs
    _check(_per_row, left, left_scale)
    _check(_per_column, right, right_scale)
    shape = _infer_matmul(left, right, left_zero, right_zero).dims or ()
    for parameter in (scale, zero):
        if parameter.dims != (1,):
            check_broadcasts(parameter.dims, shape)
    return TensorType(zero.dtype, shape)


def _rescaled_matmul(b: Builder, inputs: Sequence[Value]) -> tuple[Value, Value]:
    """The product in units of the output's scale, and the output's zero point."""
    left, left_scale, left_zero, right, right_scale, right_zero, *output = inputs
    operands = left, right, left_zero, right_zero
    integers = types.is_integer(left.dtype) and types.is_integer(right.dtype)
    product = b.Cast(b.MatMulInteger(*operands), to=FLOAT32) if integers else _float_matmul(b, *operands)
    scale, zero = (cast(b, b.Squeeze(x, [0]) if x.tensor_type.dims == (1,) else x, FLOAT32) for x in output)
    factor = _aligned(b, _per_row, left_scale, left) * _aligned(b, _per_column, right_scale, right)
    if factor.rank > 1 and 1 in (left.rank, right.rank):  # the product has dropped a vector's stand-in axis
        factor = b.Squeeze(factor, [-2 if left.rank == 1 else -1])
    return product * (factor / scale), zero


register(
    "QLinearMatMul",
    infer=_infer_scaled_matmul,
    expand=lambda b, *inputs: round_and_saturate(b, *_rescaled_matmul(b, inputs), inputs[7].dtype),
    gradient=straight_through(
        lambda b, node, *inputs: unless_saturated(b, *_rescaled_matmul(b, inputs), node.output.dtype)
    ),
    quantised=True,
    batch=lambda batch: _batch_product(batch, 3, (1, 2, 6, 7)),
    settings=(1, 4, 6),
    flops=product_flops,
)


# ConvInteger and QLinearConv


def _infer_conv(x: Value, w: Value, x_zero: Any = None, w_zero: Any = None, **attributes: Any) -> TensorType:
    _, shape = layer(x.dims, w.dims, None, attributes)
    _check(_per_tensor, x, x_zero)
    _check(_per_filter, w, w_zero)
    return TensorType(np.int32, shape)


def _conv(x: np.ndarray, w: np.ndarray, x_zero: Any = None, w_zero: Any = None, **attributes: Any) -> np.ndarray:
    windows, _ = layer(x.shape, w.shape, None, attributes)
    zeros = _aligned_array(_per_tensor, x_zero, x), _aligned_array(_per_filter, w_zero, w)
    return integer_products.convolve(x, w, *zeros, windows, attributes["group"])


def _float_conv(b: Builder, x: Value, w: Value, x_zero: Any = None, w_zero: Any = None, **attributes: Any) -> Value:
    return b.Conv(_centred(b, _per_tensor, x, x_zero), _centred(b, _per_filter, w, w_zero), **attributes)


register(
    "ConvInteger",
    infer=_infer_conv,
    kernel=_conv,
    gradient=straight_through(lambda b, node, *inputs: _float_conv(b, *inputs, **node.attrs)),
    quantised=True,
    batch=folded(),
    images=(0,),
    flops=lambda node: 2 * cells(node.output) * cells(node.inputs[1], 1),
)


def _infer_scaled_conv(*inputs: Value, **attributes: Any) -> TensorType:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    _, shape = layer(x.dims, w.dims, bias[0].dims if bias else None, attributes)
    _check(_per_tensor, x, x_scale, x_zero, scale, zero)
    _check(_per_filter, w, w_scale, w_zero)
    return TensorType(zero.dtype, shape)


def _rescaled_conv(b: Builder, inputs: Sequence[Value], **attributes: Any) -> tuple[Value, Value]:
    """The convolution in units of the output's scale, and the output's zero point."""
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    operands = x, w, x_zero, w_zero
    total = _float_conv(b, *operands, **attributes) if x.dtype == FLOAT32 else b.ConvInteger(*operands, **attributes)
    along_channels = [-1, *[1] * (w.rank - 2)]
    if bias:
        total = total + b.Reshape(bias[0], along_channels)
    x_scale, scale, zero = (_aligned(b, _per_tensor, number, x) for number in (x_scale, scale, zero))
    return cast(b, total, FLOAT32) * b.Reshape(x_scale * w_scale / scale, along_channels), zero


def _expand_scaled_conv(b: Builder, *inputs: Value, **attributes: Any) -> Value:
    return round_and_saturate(b, *_rescaled_conv(b, inputs, **attributes), inputs[7].dtype)


def _unrounded_scaled_conv(b: Builder, node: Node, *inputs: Value) -> Value:
    return unless_saturated(b, *_rescaled_conv(b, inputs, **node.attrs), node.output.dtype)


register(
    "QLinearConv",
    infer=_infer_scaled_conv,
    expand=_expand_scaled_conv,
    gradient=straight_through(_unrounded_scaled_conv),
    quantised=True,
    batch=folded(),
    images=(0,),
    settings=(1, 4, 6),
    flops=lambda node: 2 * cells(node.output) * cells(node.inputs[3], 1),
)
