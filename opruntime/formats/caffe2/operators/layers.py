"""FC, the normalisations, Dropout, Softmax and PRelu."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.autodiff.sweep import through_stand_in
from opruntime.errors import Error
from opruntime.formats.caffe2.arguments import Arguments
from opruntime.formats.caffe2.derivatives import gradient_from_output, shaped_like, translates_with_gradient
from opruntime.formats.caffe2.table import Call, Gradient, translates
from opruntime.ir import Builder, Value, shapes
from opruntime.kernels import geometry
from opruntime.ops.common import cast, full_like, reshape, scalar, shape_of, size_of
from opruntime.ops.layers.normalisation import standardise


def as_matrix(b: Builder, x: Value, axis: int) -> Value:
    """x with the axes before `axis` as its rows."""
    return x if x.has_rank and x.rank == 2 and axis in (1, -1) else b.Flatten(x, axis=axis)


def _image_and_vectors(*_: Any) -> list[int]:
    return [4, 1, 1, 1, 1]


@translates_with_gradient(
    "FC", reads="x0 x1 dy0", writes=(1, 2, 0), inputs=(3, 3), weighted=True, ranks=lambda *_: [None, None, 1]
)
def _fully_connected(call: Call, x: Value, w: Value, bias: Value) -> Value:
    b, axis = call.b, call.args.integer("axis", 1)
    w = as_matrix(b, w, call.args.integer("axis_w", 1))
    width = size_of(b, w, 0)
    if not (bias.has_rank and bias.dims == w.dims[:1]):
        bias = reshape(b, bias, width)
    y = b.Gemm(as_matrix(b, x, axis), w, bias, transB=1)
    return y if axis == 1 else reshape(b, y, b.Shape(x, end=axis), width)


def _batch_norm_signature(op: Any) -> Gradient:
    saves_statistics = len(op.output) == 5
    return Gradient("SpatialBNGradient", "x0 x1 dy0 " + ("y3 y4" if saves_statistics else "x3 x4"), (0, 1, 2))


# In training mode the gradient is given the batch's statistics in place of x3 and x4, and depends on neither pair.
@translates_with_gradient(
    "SpatialBN",
    reads="x0 x1 dy0 x3 x4",
    writes=(0, 1, 2),
    gradient=_batch_norm_signature,
    inputs=(5, 5),
    outputs=(1, 5),
    by_products=True,
    weighted=True,
    keeps_rank=True,
    ranks=_image_and_vectors,
)
def _batch_norm(call: Call, x: Value, scale: Value, bias: Value, mean: Value, variance: Value) -> Any:
    b, order, epsilon = call.b, call.args.order, call.args.number("epsilon", 1e-5)
    if call.args.integer("is_test"):
        return b.BatchNormalization(x, scale, bias, mean, variance, epsilon=epsilon, order=order)
    axes = [axis for axis in range(x.rank) if axis != geometry.channel_axis(x.rank, order)]
    y = b.BatchNormalization(x, scale, bias, mean, variance, epsilon=epsilon, order=order, training_mode=1, outputs=3)
    batch, momentum = standardise(b, x, axes, epsilon), call.args.number("momentum", 0.9)
    count = cast(b, b.ReduceProd(b.Gather(b.Shape(x), axes)), x.dtype)
    batch_mean = b.Squeeze(batch.mean, axes)
    unbiased = b.Squeeze(batch.variance, axes) * (count / b.Max(count - 1, 1))
    running = [old * momentum + new * (1 - momentum) for old, new in ((mean, batch_mean), (variance, unbiased))]
    return y[0], *running, batch_mean, b.Squeeze(batch.inverse_deviation, axes)


@translates_with_gradient(
    "InstanceNorm",
    reads="x0 x1 x2 dy0",
    writes=(0, 1, 2),
    spare_inputs=2,
    inputs=(3, 3),
    outputs=(1, 3),
    by_products=True,
    weighted=True,
    keeps_rank=True,
    ranks=_image_and_vectors,
)
def _instance_norm(call: Call, x: Value, scale: Value, bias: Value) -> Any:
    b, order, epsilon = call.b, call.args.order, call.args.number("epsilon", 1e-5)
    y = b.InstanceNormalization(x, scale, bias, epsilon=epsilon, order=order)
    if call.output_count == 1:
        return y
    axes = list(geometry.spatial_axes(x.rank, x.rank - 2, order))
    planes = standardise(b, x, axes, epsilon)
    return y, b.Squeeze(planes.mean, axes), b.Squeeze(planes.inverse_deviation, axes)


def _layer_norm_signature(op: Any) -> Gradient:
    if len(op.input) == 3:
        return Gradient("LayerNormGradient", "dy0 y0 y1 y2 x0 x1", (0, 1, 2))
    return Gradient("LayerNormGradient", "dy0 y0 y1 y2 x0")


@translates(
    "LayerNorm",
    inputs=(1, 3),
    outputs=(3, 3),
    by_products=True,
    weighted=True,
    keeps_rank=True,
    gradient=_layer_norm_signature,
)
def _layer_norm(call: Call, x: Value, *affine: Value) -> tuple[Value, ...]:
    b, axis = call.b, shapes.axis_index(call.args.integer("axis", 1), x.rank)
    if len(affine) != 2 * bool(call.args.integer("elementwise_affine", 0)):
        raise Error("it takes a scale and a bias with elementwise_affine, and neither without")
    rows = reshape(b, x, b.Shape(x, end=axis), b.ReduceProd(b.Shape(x, start=axis)))
    factors = [b.Reshape(factor, [-1]) for factor in affine] or [b.Expand(scalar(b, 1, x), b.Shape(rows, start=-1))]
    y, mean, inverse = b.LayerNormalization(rows, *factors, epsilon=call.args.number("epsilon", 1e-5), outputs=3)
    return b.Reshape(y, shape_of(b, x), allowzero=1), mean, 1 / inverse


@translates("LayerNormGradient", inputs=(5, 6), outputs=(1, 3))
def _layer_norm_gradient(
    call: Call, dy: Value, y: Value, mean: Value, deviation: Value, x: Value, *scale: Value
) -> Any:
    inputs = [x, *scale, *scale]  # no gradient depends on the bias, so the scale stands in for it
    seeds = [shaped_like(call.b, dy, x)]
    return through_stand_in(call.b, lambda *given: _layer_norm(call, *given)[0], inputs, seeds, [True] * len(inputs))


@translates_with_gradient("LRN", reads="x0 y0 dy0", outputs=(1, 2), by_products=True, ranks=lambda *_: [4])
def _local_response_norm(call: Call, x: Value) -> Any:
    b, args = call.b, call.args
    size, alpha, beta, bias = (
        args.integer("size"),
        args.number("alpha", 0),
        args.number("beta", 0),
        args.number("bias", 1),
    )
    if size < 1 or size % 2 == 0:
        raise Error(f"size must be positive and odd, not {size}")
    axis = geometry.channel_axis(x.rank, args.order)
    squares = b.Pad(x * x, [size // 2] * 2, None, [axis])
    scale = b.ReduceSum(b.Unfold(squares, dim=axis, size=size, step=1), [-1], keepdims=0) * (alpha / size) + bias
    if alpha <= 0 or beta <= 0:  # Caffe2's defaults are zeros, which ONNX Runtime's LRN refuses
        return x / scale**beta, scale
    return b.LRN(x, size=size, alpha=alpha, beta=beta, bias=bias, order=args.order), scale


def _dropout_signature(op: Any) -> Gradient:
    if Arguments(op.arg).integer("is_test"):
        return Gradient("DropoutGrad", "dy0")
    if len(op.output) < 2:
        raise Error("in training mode its gradient needs the mask as a second output")
    return Gradient("DropoutGrad", "dy0 y1")


def _dropout_ratio(call: Call) -> float:
    ratio = call.args.number("ratio", 0.5)
    if not 0 <= ratio < 1:
        raise Error(f"ratio must be at least 0 and below 1, not {ratio}")
    return ratio


@translates("Dropout", outputs=(1, 2), by_products=True, keeps_rank=True, gradient=_dropout_signature)
def _dropout(call: Call, x: Value) -> Any:
    b = call.b
    if call.args.integer("is_test"):
        return x, cast(b, full_like(b, x, 1), np.bool_)
    return b.Dropout(x, np.float32(_dropout_ratio(call)), np.True_, outputs=2)


@translates("DropoutGrad", inputs=(1, 2), keeps_rank=True, dtypes={1: np.bool_})
def _dropout_gradient(call: Call, dy: Value, mask: Value | None = None) -> Value:
    if call.args.integer("is_test"):
        return dy
    if mask is None:
        raise Error("in training mode it needs the mask as a second input")
    return call.b.Where(mask, shaped_like(call.b, dy, mask) / (1 - _dropout_ratio(call)), 0)


def _over_trailing_axes(call: Call, function: Callable[..., Value], x: Value, *others: Value) -> Value:
    """Apply a function of the last axis to all the axes from `axis` on, as if they were one."""
    b, axis = call.b, call.args.integer("axis", 1)
    if x.has_rank and shapes.axis_index(axis, x.rank) == x.rank - 1:
        return function(x, *others)
    return b.Reshape(function(*(b.Flatten(value, axis=axis) for value in (x, *others))), shape_of(b, x), allowzero=1)


@translates("Softmax", keeps_rank=True, gradient=Gradient("SoftmaxGradient", "y0 dy0"))
def softmax(call: Call, x: Value) -> Value:
    return _over_trailing_axes(call, call.b.Softmax, x)


@translates("SoftmaxGradient", inputs=(2, 2))
def _softmax_gradient(call: Call, y: Value, dy: Value) -> Value:
    b = call.b
    return _over_trailing_axes(call, lambda *rows: gradient_from_output(b, "Softmax", *rows), y, shaped_like(b, dy, y))


@translates_with_gradient(
    "PRelu",
    reads="y0 dy0 x0 x1",
    writes=(0, 1),
    inputs=(2, 2),
    weighted=True,
    keeps_rank=True,
    ranks=_image_and_vectors,
)
def _prelu(call: Call, x: Value, slope: Value) -> Value:
    trailing = 0 if call.args.order == "NHWC" else max(x.rank - 2, 0)
    return call.b.PRelu(x, call.b.Reshape(slope, [-1] + [1] * trailing))
