"""Normalisations of images, which need to know where the channels are: batch, instance, group and LRN."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, TensorType, Type, Value, dims, register, shapes
from opruntime.ir.registry import as_tuple
from opruntime.kernels import geometry
from opruntime.ops.common import ORDER, cast, int_vector, reshape, shape_of, size_of, sizes_of, widen
from opruntime.ops.layers.normalisation import inverse_root, standardise, stash_dtype, stashed

_MOST_SLICES = 16  # a wider LRN window is summed by one reduction instead of a chain of additions


def _channel_axis(x: Value, order: str) -> int:
    if x.rank < 2:
        raise Error(f"its input needs a batch axis and a channel axis, but has rank {x.rank}")
    return geometry.channel_axis(x.rank, order)


def _check_per_channel(channels: Dim, parameters: Sequence[Value]) -> Dim:
    for parameter in parameters:
        if parameter.has_rank:
            what = f"the shape of {parameter.name!r} and the number of channels"
            (channels,) = shapes.same_shape(parameter.dims, [channels], what)
    return channels


def _along_channels(b: Builder, vector: Value, x: Value, order: str) -> Value:
    """A per-channel vector, shaped to broadcast against x. Naming the length has a run refuse a wrong one."""
    axis = _channel_axis(x, order)
    shape = int_vector(b, [size_of(b, x, axis), *[1] * (x.rank - axis - 1)])
    return b.Reshape(vector, shape, allowzero=1)


def _export_channels_first(name: str) -> Callable[..., Any]:
    def export(b: Builder, x: Value, *parameters: Value, order: str, output_count: int, **attributes: Any) -> Any:
        if order == "NCHW":
            return None
        if x.rank < 3:
            return getattr(b, name)(x, *parameters, outputs=output_count, **attributes)
        image = b.Transpose(x, perm=geometry.to_channels_first(x.rank))
        y, *others = as_tuple(getattr(b, name)(image, *parameters, outputs=output_count, **attributes))
        return b.Transpose(y, perm=geometry.to_channels_last(x.rank)), *others

    return export


def _register(name: str, infer: Callable[..., Any], expand: Callable[..., Any], **facts: Any) -> None:
    register(
        name, attributes={"order": ORDER}, infer=infer, expand=expand, export=_export_channels_first(name), **facts
    )


# BatchNormalization


def _infer_batch(x: Value, *parameters: Value, order: str, training_mode: int, **_: Any) -> list[Type]:
    channels: Dim = dims.unknown()
    if x.has_rank:
        channels = 1 if x.rank == 1 else x.dims[_channel_axis(x, order)]
    running = TensorType(parameters[2].dtype, [_check_per_channel(channels, parameters)])
    return [x.type, running, running] if training_mode else [x.type]


def _expand_batch(
    b: Builder, x: Value, *parameters: Value, epsilon: float, momentum: float, training_mode: int, order: str
) -> tuple[Value, ...]:
    image = widen(b, b.Unsqueeze(x, [1]) if x.rank == 1 else x)  # a vector is a batch with one channel
    scale, bias, mean, variance = (cast(b, parameter, image.dtype) for parameter in parameters)
    along_channels = functools.partial(_along_channels, b, x=image, order=order)
    running = []
    if training_mode:
        axes = [axis for axis in range(image.rank) if axis != _channel_axis(image, order)]
        batch = standardise(b, image, axes, epsilon)
        y = batch.centred * (batch.inverse_deviation * along_channels(scale)) + along_channels(bias)
        for old, current in ((mean, batch.mean), (variance, batch.variance)):
            updated = old * momentum + b.Squeeze(current, axes) * (1 - momentum)
            running.append(cast(b, updated, parameters[2].dtype))
    else:
        # The per-channel terms come first, so that a plan folds them and only a multiply-add is left.
        factor = scale * inverse_root(b, variance, epsilon)
        y = image * along_channels(factor) + along_channels(bias - mean * factor)
    return cast(b, b.Squeeze(y, [1]) if x.rank == 1 else y, x.dtype), *running


_register("BatchNormalization", _infer_batch, _expand_batch, settings=(3, 4), weights=(1, 2))


# InstanceNormalization and GroupNormalization


def _infer_instance(x: Value, scale: Value, bias: Value, *, epsilon: float, order: str) -> Type:
    if x.has_rank:
        if x.rank < 3:
            raise Error(f"its input needs a batch, a channel and a spatial axis, but has rank {x.rank}")
        _check_per_channel(x.dims[_channel_axis(x, order)], [scale, bias])
    return x.type


def _expand_instance(b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float, order: str) -> Value:
    planes = standardise(b, widen(b, x), geometry.spatial_axes(x.rank, x.rank - 2, order), epsilon)
    scale, bias = (_along_channels(b, widen(b, vector), x, order) for vector in (scale, bias))
    return cast(b, planes.centred * (planes.inverse_deviation * scale) + bias, x.dtype)


_register("InstanceNormalization", _infer_instance, _expand_instance, weights=(1, 2))


def _infer_group(
    x: Value, scale: Value, bias: Value, *, num_groups: int, stash_type: int, order: str, **_: Any
) -> Type:
    stash_dtype(stash_type)
    channels = _check_per_channel(x.dims[_channel_axis(x, order)] if x.has_rank else dims.unknown(), [scale, bias])
    if num_groups < 1 or (isinstance(channels, int) and channels % num_groups):
        raise Error(f"num_groups must be positive and divide the {channels} channels, but is {num_groups}")
    return x.type


def _expand_group(
    b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float, num_groups: int, stash_type: int, order: str
) -> Value:
    axis = _channel_axis(x, order)
    sizes = sizes_of(b, x)
    split = [num_groups, size_of(b, scale, 0) // num_groups]
    grouped = reshape(b, stashed(b, x, stash_type), *sizes[:axis], *split, *sizes[axis + 1 :])
    groups = standardise(b, grouped, [other for other in range(1, grouped.rank) if other != axis], epsilon)
    per_channel = int_vector(b, split + [1] * (x.rank - axis - 1))
    scale, bias = (b.Reshape(cast(b, vector, grouped.dtype), per_channel, allowzero=1) for vector in (scale, bias))
    y = groups.centred * (groups.inverse_deviation * scale) + bias
    return b.Reshape(cast(b, y, x.dtype), shape_of(b, x), allowzero=1)


_register("GroupNormalization", _infer_group, _expand_group)


# LRN


def _infer_lrn(x: Value, *, size: int, order: str, **_: Any) -> Type:
    if size < 1:
        raise Error(f"size must be positive, not {size}")
    if x.has_rank:
        _channel_axis(x, order)
    return x.type


def _sum_of_neighbours(b: Builder, x: Value, axis: int, size: int) -> Value:
    before, after = (size - 1) // 2, size // 2
    if isinstance(length := x.dims[axis], int):
        before, after = min(before, length), min(after, length)
    padded, span = b.Pad(x, [before, after], None, [axis]), before + after
    if span >= _MOST_SLICES:
        return b.ReduceSum(b.Unfold(padded, dim=axis, size=span + 1, step=1), [-1], keepdims=0)
    shifted = [b.Slice(padded, [start], [start - span or np.iinfo(np.int64).max], [axis]) for start in range(span + 1)]
    return functools.reduce(b.Add, shifted)


def _expand_lrn(b: Builder, x: Value, *, alpha: float, beta: float, bias: float, size: int, order: str) -> Value:
    wide = widen(b, x)
    base = _sum_of_neighbours(b, wide * wide, _channel_axis(x, order), size) * (alpha / size) + bias
    if beta == 0.75:  # the default, and two square roots cost far less than a power
        root = b.Sqrt(base)
        return cast(b, wide / (root * b.Sqrt(root)), x.dtype)
    return cast(b, wide / base**beta, x.dtype)


_register("LRN", _infer_lrn, _expand_lrn)
