"""Operators that only move elements. The gradient of each is another of them."""

from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.formats.caffe2.arguments import Arguments
from opruntime.formats.caffe2.table import MANY, STOPS, Call, Gradient, translates
from opruntime.ir import Value, shapes
from opruntime.kernels import geometry
from opruntime.ops.common import cast, int_vector, reshape, shape_of, size_of, sizes_of


@translates("Copy", "Alias", keeps_rank=True, gradient=Gradient("Copy", "dy0"))
def _copy(call: Call, x: Value) -> Value:
    return x


@translates("StopGradient", keeps_rank=True, gradient=STOPS)
def _stop_gradient(call: Call, x: Value) -> Value:
    return call.b.StopGradient(x)


def _joining_axis(args: Arguments) -> int:
    if "axis" in args and "order" in args:
        raise Error("it takes `axis` or `order`, not both")
    return args.integer("axis", 3 if args.order == "NHWC" else 1)


def _concat_signature(op: Any) -> Gradient:
    if len(op.output) < 2:
        raise Error("its gradient needs the sizes of the parts as a second output")
    return Gradient("Split", "dy0 y1", range(len(op.input)))


@translates("Concat", inputs=(1, MANY), outputs=(1, 2), by_products=True, keeps_rank=True, gradient=_concat_signature)
def _concat(call: Call, *parts: Value) -> tuple[Value, Value]:
    b, axis = call.b, _joining_axis(call.args)
    if call.args.integer("add_axis", 0):
        parts = tuple(b.Unsqueeze(part, [axis]) for part in parts)
    lengths = [size_of(b, part, axis) if part.has_rank else b.Gather(b.Shape(part), [axis]) for part in parts]
    return b.Concat(*parts, axis=axis), cast(b, int_vector(b, lengths), np.int32)


def _split_signature(op: Any) -> Gradient:
    return Gradient("Concat", " ".join(f"dy{index}" for index in range(len(op.output))), (0, None))


@translates("Split", inputs=(1, 2), outputs=(1, MANY), keeps_rank=True, dtypes={1: np.int32}, gradient=_split_signature)
def _split(call: Call, x: Value, lengths: Value | None = None) -> Any:
    b, axis, count = call.b, _joining_axis(call.args), call.output_count
    if lengths is not None:
        sizes = cast(b, lengths, np.int64)
    elif listed := call.args.integers("split", None):
        sizes = int_vector(b, listed)
    else:  # unlike ONNX's equal parts, these must leave no remainder
        total = size_of(b, x, axis) if x.has_rank else b.Gather(b.Shape(x), [axis])
        if isinstance(total, int) and total % count:
            raise Error(f"the {total} cells of axis {axis} do not make {count} equal parts")
        sizes = int_vector(b, [total // count] * count)
    parts = b.Split(x, sizes, axis=axis, outputs=count)
    parts = parts if count > 1 else [parts]
    return [b.Squeeze(part, [axis]) for part in parts] if call.args.integer("add_axis", 0) else parts


def _reshape_signature(op: Any) -> Gradient:
    if len(op.output) < 2:
        raise Error("its gradient needs the old shape as a second output")
    return Gradient("Reshape", "dy0 y1", (0, None), {"shape": None})


@translates(
    "Reshape",
    inputs=(1, 2),
    outputs=(1, 2),
    by_products=True,
    weighted=True,
    dtypes={1: np.int64},
    gradient=_reshape_signature,
)
def _reshape(call: Call, x: Value, shape: Value | None = None) -> tuple[Value, Value]:
    b = call.b
    if shape is not None and "shape" in call.args:
        raise Error("it takes the shape as an argument or as a second input, not both")
    target = int_vector(b, call.args.integers("shape")) if shape is None else cast(b, shape, np.int64)
    return b.Reshape(x, target), b.Shape(x)


@translates("Flatten", gradient=Gradient("ResizeLike", "dy0 x0"))
def _flatten(call: Call, x: Value) -> Value:
    return call.b.Flatten(x, axis=call.args.integer("axis", 1))


@translates("ResizeLike", inputs=(2, 2), gradient=Gradient("ResizeLike", "dy0 x0"))
def _resize_like(call: Call, x: Value, like: Value) -> Value:
    return call.b.Reshape(x, shape_of(call.b, like), allowzero=1)


@translates("ExpandDims", gradient=Gradient("Squeeze", "dy0"))
def _expand_dims(call: Call, x: Value) -> Value:
    return call.b.Unsqueeze(x, sorted(set(call.args.integers("dims"))))


@translates("Squeeze", gradient=Gradient("ExpandDims", "dy0"))
def _squeeze(call: Call, x: Value) -> Value:
    return call.b.Squeeze(x, sorted(set(call.args.integers("dims"))))


def _transpose_signature(op: Any) -> Gradient:
    axes = Arguments(op.arg).integers("axes", None)
    return Gradient("Transpose", "dy0", arguments={"axes": np.argsort(axes) if axes else None})


@translates("Transpose", ranks=lambda _, args: [len(args.integers("axes", [])) or None], gradient=_transpose_signature)
def _transpose(call: Call, x: Value) -> Value:
    return call.b.Transpose(x, perm=call.args.integers("axes", None) or None)


@translates("NHWC2NCHW", keeps_rank=True, ranks=lambda *_: [4], gradient=Gradient("NCHW2NHWC", "dy0"))
def _to_channels_first(call: Call, x: Value) -> Value:
    return call.b.Transpose(x, perm=geometry.to_channels_first(x.rank))


@translates("NCHW2NHWC", keeps_rank=True, ranks=lambda *_: [4], gradient=Gradient("NHWC2NCHW", "dy0"))
def _to_channels_last(call: Call, x: Value) -> Value:
    return call.b.Transpose(x, perm=geometry.to_channels_last(x.rank))


@translates("ChannelShuffleGradient", keeps_rank=True, ranks=lambda *_: [4])
@translates("ChannelShuffle", keeps_rank=True, ranks=lambda *_: [4], gradient=Gradient("ChannelShuffleGradient", "dy0"))
def _channel_shuffle(call: Call, x: Value) -> Value:
    b, group = call.b, call.args.integer("group", 1)
    axis = shapes.axis_index(geometry.channel_axis(x.rank, call.args.order), x.rank)
    sizes = sizes_of(b, x)
    if group < 1 or (isinstance(sizes[axis], int) and sizes[axis] % group):
        raise Error(f"group must be a positive divisor of the {x.dims[axis]} channels, not {group}")
    halves = [group, sizes[axis] // group] if call.type == "ChannelShuffle" else [sizes[axis] // group, group]
    grouped = reshape(b, x, *sizes[:axis], *halves, *sizes[axis + 1 :])
    swapped = b.Transpose(grouped, perm=[*range(axis), axis + 1, axis, *range(axis + 2, x.rank + 1)])
    return b.Reshape(swapped, shape_of(b, x), allowzero=1)
