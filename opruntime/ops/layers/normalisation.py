"""Normalisations that take their statistics along given axes: layer, RMS, Lp and mean-variance."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Node, TensorType, Type, Value, register, shapes, types
from opruntime.ops.axes import along_an_axis
from opruntime.ops.batching import leading
from opruntime.ops.common import cast, check_broadcasts, shape_of, widen, zeros_like


class Standardised(NamedTuple):
    """The statistics keep their reduced axes, so they broadcast against `centred`."""

    centred: Value
    mean: Value
    variance: Value
    inverse_deviation: Value


def standardise(b: Builder, x: Value, axes: Sequence[int], epsilon: float) -> Standardised:
    """The variance comes from centred values: E[x²] - E[x]² loses every digit when the mean is large."""
    mean = b.ReduceMean(x, list(axes))
    centred = b.Sub(x, mean)
    variance = b.ReduceMean(centred * centred, list(axes))
    return Standardised(centred, mean, variance, inverse_root(b, variance, epsilon))


def inverse_root(b: Builder, x: Value, epsilon: float) -> Value:
    return b.Reciprocal(b.Sqrt(x + epsilon))


def stashed(b: Builder, x: Value, stash_type: int) -> Value:
    """x in the precision for its statistics. `stash_type` may raise that, and never lowers it."""
    return cast(b, x, types.FLOAT64) if stash_dtype(stash_type) == types.FLOAT64 else widen(b, x)


def stash_dtype(stash_type: int) -> np.dtype:
    dtype = types.as_dtype(stash_type)
    if not types.is_float(dtype):
        raise Error(f"stash_type must be a float type, not {dtype}")
    return dtype


# LayerNormalization and RMSNormalization


def _row_axes(x: Value, axis: int) -> list[int]:
    """`axis` and those after it. A negative one serves an input of unknown rank."""
    if axis < 0 and not x.has_rank:
        return list(range(axis, 0))
    return list(range(shapes.axis_index(axis, x.rank), x.rank))


def _check_rows(x: Value, parameters: Sequence[Value | None], axis: int) -> None:
    if x.has_rank:
        shapes.axis_index(axis, x.rank)
        for parameter in parameters:
            if parameter is not None and parameter.has_rank:
                check_broadcasts(parameter.dims, x.dims)


def _parameter_gradient(b: Builder, share: Value, parameter: Value) -> Value:
    return cast(b, b.SumToShape(share, shape_of(b, parameter)), parameter.dtype)


def _infer_layer(x: Value, *parameters: Value | None, axis: int, stash_type: int, **_: Any) -> list[Type]:
    _check_rows(x, parameters, axis)
    sizes = x.tensor_type.dims
    reduced = sizes and sizes[:axis] + (1,) * len(sizes[axis:])
    return [x.type, *[TensorType(stash_dtype(stash_type), reduced)] * 2]


def _expand_layer(
    b: Builder, x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Value, ...]:
    rows = standardise(b, stashed(b, x, stash_type), _row_axes(x, axis), epsilon)
    y = rows.centred * rows.inverse_deviation * cast(b, scale, rows.mean.dtype)
    if bias is not None:
        y = y + cast(b, bias, y.dtype)
    stash = stash_dtype(stash_type)
    return cast(b, y, x.dtype), cast(b, rows.mean, stash), cast(b, rows.inverse_deviation, stash)


def _layer_gradient(b: Builder, node: Node, seeds: Sequence[Value | None], wanted: Sequence[bool]) -> list[Any]:
    """With n the normalised input and g = dy * scale: dx = (g - mean(g) - n * mean(g * n)) / deviation."""
    x, scale, *bias = node.operands
    axes = _row_axes(x, node.attrs["axis"])
    rows = standardise(b, stashed(b, x, node.attrs["stash_type"]), axes, node.attrs["epsilon"])
    inverse = rows.inverse_deviation
    normalised = rows.centred * inverse
    dy, d_mean, d_inverse = (seed and cast(b, seed, inverse.dtype) for seed in seeds)
    dy = dy or zeros_like(b, normalised)

    g = b.Mul(dy, cast(b, scale, dy.dtype))
    dx = (g - b.ReduceMean(g, axes) - normalised * b.ReduceMean(g * normalised, axes)) * inverse
    if d_mean is not None or d_inverse is not None:
        count = b.Cast(b.ReduceProd(b.Shape(x, start=axes[0]), keepdims=0), to=dx.dtype)
        if d_mean is not None:
            dx = dx + d_mean / count
        if d_inverse is not None:
            dx = dx - normalised * (d_inverse * inverse * inverse / count)
    d_scale = _parameter_gradient(b, dy * normalised, scale) if wanted[1] else None
    return [cast(b, dx, x.dtype), d_scale, *(_parameter_gradient(b, dy, value) for value in bias)]


register(
    "LayerNormalization", infer=_infer_layer, expand=_expand_layer, gradient=_layer_gradient, batch=leading(axis="axis")
)


def _infer_rms(x: Value, scale: Value, *, axis: int, stash_type: int, **_: Any) -> TensorType:
    _check_rows(x, [scale], axis)
    stash_dtype(stash_type)
    return TensorType(scale.dtype, x.tensor_type.dims)


def _divide_by_rms(b: Builder, x: Value, *, axis: int, epsilon: float, stash_type: int) -> tuple[Value, Value]:
    """The normalised input, and the factor that made it so."""
    wide = stashed(b, x, stash_type)
    inverse = inverse_root(b, b.ReduceMean(b.Mul(wide, wide), _row_axes(x, axis)), epsilon)
    return wide * inverse, inverse


def _expand_rms(b: Builder, x: Value, scale: Value, **attributes: Any) -> Value:
    normalised, _ = _divide_by_rms(b, x, **attributes)
    factor = widen(b, scale)
    return cast(b, cast(b, normalised, factor.dtype) * factor, scale.dtype)


def _rms_gradient(b: Builder, node: Node, dy: Value, wanted: Sequence[bool]) -> tuple[Value | None, ...]:
    """With n the normalised input and g = dy * scale: dx = (g - n * mean(g * n)) / rms."""
    x, scale = node.operands
    normalised, inverse = _divide_by_rms(b, x, **node.attrs)
    dy = cast(b, dy, inverse.dtype)
    g = b.Mul(dy, cast(b, scale, dy.dtype))
    dx = (g - normalised * b.ReduceMean(g * normalised, _row_axes(x, node.attrs["axis"]))) * inverse
    return cast(b, dx, x.dtype), _parameter_gradient(b, dy * normalised, scale) if wanted[1] else None


register("RMSNormalization", infer=_infer_rms, expand=_expand_rms, gradient=_rms_gradient, batch=leading(axis="axis"))


# LpNormalization and MeanVarianceNormalization


def _infer_along(x: Value, axes: Sequence[int]) -> Type:
    if x.has_rank:
        shapes.axis_indices(axes, x.rank)
    return x.type


def _one_for_zero(b: Builder, x: Value) -> Value:
    """Keeps a division, or the slope of a square root, finite."""
    return b.Where(b.Equal(x, 0), 1, x)


def _expand_lp(b: Builder, x: Value, *, axis: int, p: int) -> Value:
    wide = widen(b, x)
    total = _one_for_zero(b, b.ReduceSum(b.Abs(wide) if p == 1 else wide * wide, [axis]))
    return cast(b, wide / (total if p == 1 else b.Sqrt(total)), x.dtype)


register(
    "LpNormalization",
    attributes={"p": Attribute("int", 2, choices=(1, 2))},
    infer=lambda x, *, axis, p: _infer_along(x, [axis]),
    expand=_expand_lp,
    axes=along_an_axis,
)


def _expand_mean_variance(b: Builder, x: Value, *, axes: Sequence[int], epsilon: float) -> Value:
    centred, _, variance, _ = standardise(b, widen(b, x), axes, 0.0)
    deviation = b.Where(b.Equal(variance, 0), 0, b.Sqrt(_one_for_zero(b, variance)))
    return cast(b, centred / (deviation + epsilon), x.dtype)


register(
    "MeanVarianceNormalization",
    infer=lambda x, *, axes, epsilon: _infer_along(x, axes),
    expand=_expand_mean_variance,
    export=lambda b, x, **attributes: (
        _expand_mean_variance(b, x, **attributes) if x.has_rank else None
    ),  # ONNX Runtime has no epsilon
)
