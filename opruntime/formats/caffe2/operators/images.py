"""PadImage, the pools and the convolutions."""

import math
from typing import Any

from opruntime.errors import Error
from opruntime.formats.caffe2.arguments import Arguments
from opruntime.formats.caffe2.derivatives import swept_gradients, translates_with_gradient
from opruntime.formats.caffe2.table import Call, Gradient, translates
from opruntime.formats.caffe2.windows import LegacyPad, Windows, image_ranks, per_axis
from opruntime.ir import Value
from opruntime.kernels import geometry


def _with_aliases(name: str) -> list[str]:
    return [name, f"{name}1D", f"{name}2D", f"{name}3D"]


def _padding(call: Call, x: Value) -> dict[str, Any]:
    windows, mode = Windows.read(call.type, call.args), call.args.text("mode", "constant")
    windows.check_image(x)
    if not windows.is_dense or windows.legacy_pad != LegacyPad.NOTSET:
        raise Error("it takes no stride, dilation or legacy_pad")
    if mode not in ("constant", "reflect", "edge"):
        raise Error(f"mode must be constant, reflect or edge, not {mode!r}")
    return {"pads": windows.pads, "mode": mode, "order": windows.order}


@translates("PadImage", ranks=image_ranks, gradient=Gradient("PadImageGradient", "dy0"))
def _pad_image(call: Call, x: Value) -> Value:
    return call.b.PadImage(x, value=call.args.number("value", 0), **_padding(call, x))


@translates("PadImageGradient", ranks=image_ranks)
def _pad_image_gradient(call: Call, dy: Value) -> Value:
    return call.b.PadImageGradient(dy, **_padding(call, dy))


def _is_global(call: Call, windows: Windows) -> bool:
    is_global = bool(call.args.integer("global_pooling", 0))
    if is_global and (any(windows.pads) or not windows.is_dense):
        raise Error("global_pooling takes no padding, stride or dilation")
    return is_global


def _pooling(call: Call, windows: Windows, x: Value) -> tuple[Value, dict[str, Any]]:
    x, attributes = windows.sliding(call.b, x)
    if max(windows.dilations) > 1:
        raise Error(f"a pool takes no dilation, but has {windows.dilations}")
    if any(pad >= size for pad, size in zip(windows.pads, windows.kernel * 2)):
        raise Error(f"each pad must be smaller than the kernel, but they are {windows.pads} and {windows.kernel}")
    rounds_up = windows.legacy_pad == LegacyPad.CAFFE_LEGACY_POOLING or call.args.integer("ceil_mode", 0)
    return x, {**attributes, "ceil_mode": int(bool(rounds_up) and "pads" in attributes)}


@translates_with_gradient(*_with_aliases("MaxPool"), reads="x0 y0 dy0", ranks=image_ranks)
def _max_pool(call: Call, x: Value) -> Value:
    windows = Windows.read(call.type, call.args)
    if _is_global(call, windows):
        return call.b.GlobalMaxPool(x, order=windows.order, ties="all")
    x, attributes = _pooling(call, windows, x)
    return call.b.MaxPool(x, ties="all", **attributes)


@translates_with_gradient(*_with_aliases("AveragePool"), reads="x0 y0 dy0", ranks=image_ranks)
def _average_pool(call: Call, x: Value) -> Value:
    windows = Windows.read(call.type, call.args)
    if _is_global(call, windows):
        return call.b.GlobalAveragePool(x, order=windows.order)
    x, attributes = _pooling(call, windows, x)
    include_pad = int(bool(call.args.integer("count_include_pad", 0)))
    if include_pad and windows.legacy_pad == LegacyPad.CAFFE_LEGACY_POOLING:
        attributes["divisor_override"] = math.prod(windows.kernel)  # ONNX would not count the tail that rounding adds
    return call.b.AveragePool(x, count_include_pad=include_pad, **attributes)


def _filters(call: Call, windows: Windows, w: Value) -> Value:
    """Our convolutions take their filters channels first, whatever the order of the images."""
    for name in ("global_pooling", "ceil_mode"):
        if call.args.integer(name, 0):
            raise Error(f"{name} is for pools only")
    return call.b.Transpose(w, perm=geometry.to_channels_first(windows.rank + 2)) if windows.order == "NHWC" else w


def _conv(call: Call, x: Value, w: Value, bias: Value | None = None) -> Value:
    windows = Windows.read(call.type, call.args)
    x, attributes = windows.sliding(call.b, x)
    if windows.legacy_pad == LegacyPad.CAFFE_LEGACY_POOLING:
        heads = windows.pads[: windows.rank]
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(windows.kernel, windows.dilations)]
        # Unlike `ceil_mode`, Caffe2 keeps a last window that misses an unpadded image. Here it reads zeros.
        attributes["pads"] = heads + [
            geometry.ceil_mode_end(span, stride, head) if head else stride - 1
            for span, stride, head in zip(spans, windows.strides, heads)
        ]
    group = call.args.integer("group", 1)
    return call.b.Conv(x, _filters(call, windows, w), bias, dilations=windows.dilations, group=group, **attributes)


def _conv_transpose(call: Call, x: Value, w: Value, bias: Value | None = None) -> Value:
    windows = Windows.read(call.type, call.args)
    windows.check_image(x)
    windows.check_kernel()
    if max(windows.dilations) > 1:
        raise Error(f"Caffe2 ignores a ConvTranspose's dilation; remove {windows.dilations} to get what it computed")
    adjustments = per_axis(call.args, "adj", windows.rank, 0)
    if any(extra > stride for extra, stride in zip(adjustments, windows.strides)):
        raise Error(f"adj must not exceed the stride, but they are {adjustments} and {windows.strides}")
    return call.b.ConvTranspose(
        x,
        _filters(call, windows, w),
        bias,
        kernel_shape=windows.kernel,
        strides=windows.strides,
        pads=windows.pads,
        output_padding=adjustments,
        group=call.args.integer("group", 1),
        order=windows.order,
    )


def _convolution_signature(type_: str, has_bias: bool) -> Gradient:
    if has_bias:
        return Gradient(type_, "x0 x1 dy0", (1, 2, 0))
    return Gradient(type_, "x0 x1 dy0", (1, 0), {"no_bias": 1})


def _convolution_gradient(call: Call, *given: Value) -> list[Value]:
    signature = _convolution_signature(call.type, has_bias=not call.args.integer("no_bias", 0))
    return swept_gradients(call, call.type.removesuffix("Gradient"), signature, given)


def _convolution_ranks(type_: str, args: Arguments) -> list[int]:
    return [*image_ranks(type_, args) * 2, 1]


for _name, _build in {**dict.fromkeys(_with_aliases("Conv"), _conv), "ConvTranspose": _conv_transpose}.items():
    translates(
        _name,
        inputs=(2, 3),
        weighted=True,
        ranks=_convolution_ranks,
        gradient=lambda op: _convolution_signature(f"{op.type}Gradient", has_bias=len(op.input) == 3),
    )(_build)
    translates(f"{_name}Gradient", inputs=(3, 3), outputs=(1, 3))(_convolution_gradient)
