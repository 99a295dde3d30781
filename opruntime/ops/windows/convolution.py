"""Conv, its two adjoints, and ConvTranspose. `order` moves the images' channel axis; weights keep ONNX's layout."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Dim, Node, Parameter, Schema, TensorType, Value, register, shapes
from opruntime.ir.schema import FLOATS, INDICES
from opruntime.kernels import convolution, geometry
from opruntime.kernels.geometry import Window
from opruntime.kernels.precision import widened
from opruntime.ops.common import INPUT_SHAPE, ORDER, cells, entries, int_vector, reshape, shape_of, size_of
from opruntime.ops.windows import as_products, graph_geometry
from opruntime.ops.windows.graph_geometry import (
    all_known,
    from_standard_layout,
    pad_last_axes,
    slice_axis,
    to_standard_layout,
)
from opruntime.ops.windows.padding import zero_border

_ATTRIBUTES = {"kernel_shape": Attribute("ints"), **graph_geometry.SLIDING, "group": Attribute("int", 1)}
Shape = Sequence[Any]


def layer(
    x: Shape, w: Shape, bias: Shape | None, attributes: Mapping[str, Any], transposed: bool = False
) -> tuple[tuple[Window, ...], tuple[Any, ...]]:
    """The windows and the output's shape, for images, weights and a bias of these shapes, if they fit together."""
    group, order = attributes["group"], attributes.get("order", "NCHW")
    if len(x) < 3 or len(w) != len(x):
        raise Error(f"the images and the weights need the same rank, at least 3, but have {len(x)} and {len(w)}")
    if group < 1 or (isinstance(w[0], int) and w[0] % group):
        raise Error(f"group must be a positive divisor of the weights' first size, {w[0]}, not {group}")
    taken, given = (w[0], w[1] * group) if transposed else (w[1] * group, w[0])
    shapes.same_size(x[geometry.channel_axis(len(x), order)], taken, "the images' channels and the weights'")
    if bias is not None:
        shapes.same_shape(bias, [given], "the bias's shape and the number of output channels")
    sizes = w[2:]
    if attributes["kernel_shape"]:
        sizes = shapes.same_shape(attributes["kernel_shape"], sizes, "kernel_shape and the weights' spatial sizes")
    rule = geometry.transposed_windows if transposed else geometry.windows
    lengths = [x[axis] for axis in geometry.spatial_axes(len(x), len(sizes), order)]
    windows = rule(lengths, **{**attributes, "kernel_shape": sizes})
    lengths = [window.length if transposed else window.count for window in windows]
    return windows, (x[0], *lengths, given) if order == "NHWC" else (x[0], given, *lengths)


def _rank(*tensors: Value) -> int:
    """The rank that images and weights share."""
    return next((x for x in tensors if x.has_rank), tensors[0]).rank


def _dims(x: Value, rank: int) -> Shape:
    return x.dims if x.has_rank else shapes.unknown(rank)


def _infer(x: Value, w: Value, bias: Value | None, attributes: Mapping[str, Any], transposed: bool) -> TensorType:
    rank = _rank(x, w)
    _, shape = layer(_dims(x, rank), _dims(w, rank), _dims(bias, 1) if bias else None, attributes, transposed)
    return TensorType(x.dtype, shape)


def _kernel(transposed: bool) -> Any:
    compute = convolution.input_gradient if transposed else convolution.convolve

    @widened
    def kernel(x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None, **attributes: Any) -> np.ndarray:
        windows, _ = layer(x.shape, w.shape, None if bias is None else bias.shape, attributes, transposed)
        y = compute(x, w, windows, attributes["group"], attributes["order"])
        if bias is not None:
            y += bias if attributes["order"] == "NHWC" else bias.reshape(-1, *[1] * len(windows))
        return y

    return kernel


def _bias_gradient(b: Builder, dy: Value, rank: int, order: str) -> Value:
    return b.ReduceSum(dy, [axis for axis in range(rank) if axis != geometry.channel_axis(rank, order)], keepdims=0)


def _windows(
    b: Builder, x: Value, w: Value, attributes: Mapping[str, Any], rule: Any = geometry.windows
) -> list[Window]:
    rank = _rank(x, w) - 2
    sizes = attributes["kernel_shape"] or graph_geometry.last_sizes(b, w, rank)
    lengths = graph_geometry.last_sizes(b, x, rank, attributes["order"])
    return graph_geometry.run_time_windows(b, lengths, sizes, attributes, rule)


def _unpadded(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: attributes[name] for name in ("kernel_shape", "strides", "dilations", "group")}


# Conv


def _conv_gradient(b: Builder, node: Node, dy: Value, wanted: Sequence[bool]) -> list[Value | None]:
    x, w = node.operands[:2]
    return [
        b.ConvInputGradient(dy, w, shape_of(b, x), **node.attrs) if wanted[0] else None,
        b.ConvWeightGradient(x, dy, shape_of(b, w), **node.attrs) if wanted[1] else None,
        _bias_gradient(b, dy, _rank(x, w), node.attrs["order"]) if any(wanted[2:]) else None,
    ]


def _export_conv(b: Builder, x: Value, w: Value, bias: Value | None = None, **attributes: Any) -> Value | None:
    order = attributes["order"]
    if order == "NCHW" and attributes["auto_pad"] == "NOTSET":
        return None
    windows = _windows(b, x, w, attributes)
    padding = graph_geometry.portable_padding(windows, attributes)
    images = to_standard_layout(b, x, len(windows), order)
    if padding is None:
        images = pad_last_axes(b, images, [window.begin for window in windows], [window.end for window in windows])
    elif images is x and graph_geometry.unchanged(padding, attributes):
        return None
    y = b.Conv(images, w, bias, **_unpadded(attributes), **(padding or {}))
    return from_standard_layout(b, y, x, len(windows), order)


def _absorb_padding(b: Builder, node: Node, x: Value, *weights: Value | None) -> Value | None:
    """Only a convolution treats its own padding as zeros; a pool would count other cells."""
    pad, attrs = x.producer, node.attrs
    pads = zero_border(pad)
    if pad is None or pads is None or attrs["auto_pad"] not in ("NOTSET", "VALID") or len(pads) < 6:
        return None
    rank = len(pads) // 2
    axes = geometry.spatial_axes(rank, rank - 2, attrs["order"])
    spatial = [pads[side + axis] for side in (0, rank) for axis in axes]
    own = attrs["pads"] if attrs["pads"] and attrs["auto_pad"] == "NOTSET" else [0] * len(spatial)
    if sum(spatial) != sum(pads) or len(own) != len(spatial):
        return None
    merged = {**attrs, "auto_pad": "NOTSET", "pads": tuple(a + b for a, b in zip(own, spatial))}
    return b.add_node(node.op, [pad.inputs[0], *weights], merged, 1)[0]


def _input_flops(node: Node) -> Dim:
    """For a node each of whose first input's cells meets one filter."""
    return 2 * cells(node.inputs[0]) * cells(node.inputs[1], 1)


register(
    "Conv",
    attributes={"order": ORDER},
    infer=lambda x, w, bias=None, **attributes: _infer(x, w, bias, attributes, transposed=False),
    kernel=_kernel(transposed=False),
    gradient=_conv_gradient,
    export=_export_conv,
    batch=as_products.batch_conv,
    weights=(1, 2),
    flops=lambda node: 2 * cells(node.output) * cells(node.inputs[1], 1),
    simplify=_absorb_padding,
)


# ConvInputGradient and ConvWeightGradient


def _gradient_windows(x: Shape, w: Shape, dy: Shape, attributes: Mapping[str, Any]) -> tuple[Window, ...]:
    windows, shape = layer(x, w, None, attributes)
    shapes.same_shape(dy, shape, "the shapes of dY and Conv's output")
    return windows


def _infer_input_gradient(dy: Value, w: Value, input_shape: Value, **attributes: Any) -> TensorType:
    shape = entries(input_shape) or shapes.unknown(_rank(dy, w))
    _gradient_windows(shape, _dims(w, len(shape)), _dims(dy, len(shape)), attributes)
    return TensorType(dy.dtype, shape)


@widened
def _input_gradient(dy: np.ndarray, w: np.ndarray, input_shape: np.ndarray, **attributes: Any) -> np.ndarray:
    windows = _gradient_windows(input_shape.tolist(), w.shape, dy.shape, attributes)
    return convolution.input_gradient(dy, w, windows, attributes["group"], attributes["order"])


def _input_second_gradient(b: Builder, node: Node, ddx: Value, wanted: Sequence[bool]) -> list[Value | None]:
    dy, w, _ = node.operands
    return [
        b.Conv(ddx, w, **node.attrs) if wanted[0] else None,
        b.ConvWeightGradient(ddx, dy, shape_of(b, w), **node.attrs) if wanted[1] else None,
    ]


def _transposed_padding(windows: Sequence[Window], reaches: Sequence[Any]) -> dict[str, Any] | None:
    """`pads` and `output_padding` of a ConvTranspose with these windows, where ONNX allows ones that are constants."""
    begins = [window.begin for window in windows]
    if not all_known(*begins, *reaches) or any(-reach >= window.stride for reach, window in zip(reaches, windows)):
        return None
    return {
        "pads": (*begins, *(max(reach, 0) for reach in reaches)),
        "output_padding": tuple(max(-reach, 0) for reach in reaches),
    }


def _export_input_gradient(b: Builder, dy: Value, w: Value, input_shape: Value, **attributes: Any) -> Value:
    rank, order = _rank(dy, w) - 2, attributes["order"]
    sizes = attributes["kernel_shape"] or graph_geometry.last_sizes(b, w, rank)
    windows = graph_geometry.run_time_windows(
        b, graph_geometry.last_entries(b, input_shape, rank, order), sizes, attributes
    )
    padding = _transposed_padding(windows, [window.reach for window in windows])
    longest = {"output_padding": [window.stride - 1 for window in windows]}  # covers any tail that the windows left
    dx = b.ConvTranspose(to_standard_layout(b, dy, rank, order), w, **_unpadded(attributes), **(padding or longest))
    if padding is None:
        for axis, window in enumerate(windows, start=2):
            dx = slice_axis(b, dx, axis, window.begin, window.begin + window.length)
    return from_standard_layout(b, dx, dy, rank, order)


register(
    "ConvInputGradient",
    Schema(
        "The adjoint of Conv in its images, which had the shape `input_shape`.",
        inputs=(Parameter("dY", FLOATS, "T"), Parameter("W", FLOATS, "T"), INPUT_SHAPE),
        outputs=(Parameter("dX"),),
        attributes=_ATTRIBUTES,
    ),
    infer=_infer_input_gradient,
    kernel=_input_gradient,
    gradient=_input_second_gradient,
    export=_export_input_gradient,
    batch=as_products.batch_input_gradient,
    flops=_input_flops,
)


def _infer_weight_gradient(x: Value, dy: Value, weight_shape: Value, **attributes: Any) -> TensorType:
    shape = entries(weight_shape) or shapes.unknown(_rank(x, dy))
    _gradient_windows(_dims(x, len(shape)), shape, _dims(dy, len(shape)), attributes)
    return TensorType(x.dtype, shape)


@widened
def _weight_gradient(x: np.ndarray, dy: np.ndarray, weight_shape: np.ndarray, **attributes: Any) -> np.ndarray:
    windows = _gradient_windows(x.shape, weight_shape.tolist(), dy.shape, attributes)
    return convolution.weight_gradient(x, dy, windows, attributes["group"], attributes["order"])


def _weight_second_gradient(b: Builder, node: Node, ddw: Value, wanted: Sequence[bool]) -> list[Value | None]:
    x, dy, _ = node.operands
    return [
        b.ConvInputGradient(dy, ddw, shape_of(b, x), **node.attrs) if wanted[0] else None,
        b.Conv(x, ddw, **node.attrs) if wanted[1] else None,
    ]


def _export_weight_gradient(b: Builder, x: Value, dy: Value, weight_shape: Value, **attributes: Any) -> Value:
    """A Conv of X by dY, in which batch and channels change places, and so do strides and dilations."""
    rank, order, group = _rank(x, dy) - 2, attributes["order"], attributes["group"]
    x, dy = (to_standard_layout(b, value, rank, order) for value in (x, dy))
    lengths, sizes = graph_geometry.last_sizes(b, x, rank), graph_geometry.last_entries(b, weight_shape, rank)
    windows = graph_geometry.run_time_windows(b, lengths, sizes, attributes)
    swap = [1, 0, *range(2, rank + 2)]
    if group == 1:
        images = b.Transpose(x, perm=swap)
    else:
        batch, channels = size_of(b, x, 0), size_of(b, x, 1) // group
        split = reshape(b, x, batch, group, channels, *lengths)
        swapped = b.Transpose(split, perm=[2, 1, 0, *range(3, rank + 3)])
        images = reshape(b, swapped, channels, batch * group, *lengths)
    pads: Any = [window.begin for window in windows] + [window.end for window in windows]
    if not all_known(*pads):
        images, pads = pad_last_axes(b, images, pads[:rank], pads[rank:]), None
    strides, dilations = attributes["dilations"], attributes["strides"]
    dw = b.Conv(images, b.Transpose(dy, perm=swap), strides=strides, dilations=dilations, pads=pads, group=group)
    # A tail that the windows left uncovered shows as extra taps.
    return b.Transpose(b.Slice(dw, [0] * rank, int_vector(b, sizes), swap[2:]), perm=swap)


register(
    "ConvWeightGradient",
    Schema(
        "The adjoint of Conv in its weights, which had the shape `weight_shape`.",
        inputs=(Parameter("X", FLOATS, "T"), Parameter("dY", FLOATS, "T"), Parameter("weight_shape", INDICES)),
        outputs=(Parameter("dW"),),
        attributes=_ATTRIBUTES,
    ),
    infer=_infer_weight_gradient,
    kernel=_weight_gradient,
    gradient=_weight_second_gradient,
    export=_export_weight_gradient,
    batch=as_products.batch_weight_gradient,
    flops=lambda node: 2 * cells(node.inputs[1]) * cells(node.output, 1),
)


# ConvTranspose


def _conv_transpose_gradient(b: Builder, node: Node, dy: Value, wanted: Sequence[bool]) -> list[Value | None]:
    """ConvTranspose is the adjoint of a Conv, so its gradients are that Conv and the Conv's weight gradient."""
    (x, w), order = node.operands[:2], node.attrs["order"]
    windows = _windows(b, x, w, node.attrs, geometry.transposed_windows)
    begins, ends = [window.begin for window in windows], [window.end for window in windows]
    attributes, images = {**_unpadded(node.attrs), "order": order}, dy
    if all_known(*begins, *ends) and all(-window.end < window.stride for window in windows):
        attributes["pads"] = [*begins, *(max(end, 0) for end in ends)]
    else:
        images = pad_last_axes(b, dy, begins, ends, order=order)
    return [
        b.Conv(images, w, **attributes) if wanted[0] else None,
        b.ConvWeightGradient(images, x, shape_of(b, w), **attributes) if wanted[1] else None,
        _bias_gradient(b, dy, _rank(x, w), order) if any(wanted[2:]) else None,
    ]


def _export_conv_transpose(b: Builder, x: Value, w: Value, bias: Value | None = None, **attributes: Any) -> Any:
    """Runtimes disagree about `auto_pad`, `output_shape` and long output padding, so only plain pads are written."""
    order, strides = attributes["order"], attributes["strides"]
    is_long = any(
        extra >= (strides[axis] if strides else 1) for axis, extra in enumerate(attributes["output_padding"] or ())
    )
    if order == "NCHW" and attributes["auto_pad"] == "NOTSET" and not attributes["output_shape"] and not is_long:
        return None
    windows = _windows(b, x, w, attributes, geometry.transposed_windows)
    images = to_standard_layout(b, x, len(windows), order)
    if (padding := _transposed_padding(windows, [window.end for window in windows])) is not None:
        y = b.ConvTranspose(images, w, bias, **_unpadded(attributes), **padding)
    else:
        y = b.ConvTranspose(images, w, **_unpadded(attributes))
        y = pad_last_axes(b, y, [0] * len(windows), [window.length for window in windows])
        for axis, window in enumerate(windows, start=2):
            y = slice_axis(b, y, axis, window.begin, window.begin + window.length)
        if bias is not None:
            y = y + b.Unsqueeze(bias, list(range(1, len(windows) + 1)))
    return from_standard_layout(b, y, x, len(windows), order)


register(
    "ConvTranspose",
    attributes={"order": ORDER},
    infer=lambda x, w, bias=None, **attributes: _infer(x, w, bias, attributes, transposed=True),
    kernel=_kernel(transposed=True),
    gradient=_conv_transpose_gradient,
    export=_export_conv_transpose,
    batch=as_products.batch_transposed,
    weights=(1, 2),
    flops=_input_flops,
)
