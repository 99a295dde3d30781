"""AveragePool and its adjoint, and LpPool. docs/semantics.md gives the rules."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Parameter, Schema, TensorType, Value, register
from opruntime.ir.schema import FLOATS, tensors
from opruntime.ir.types import FLOAT32
from opruntime.kernels import geometry, pooling
from opruntime.kernels.geometry import Window
from opruntime.kernels.precision import accumulator
from opruntime.ops.common import INPUT_SHAPE, ORDER, cast, scalar, shape_of, type_from_shape
from opruntime.ops.windows import graph_geometry
from opruntime.ops.windows.graph_geometry import (
    OVERHANG,
    POOLING,
    from_standard_layout,
    pad_last_axes,
    slice_axis,
    to_standard_layout,
)
from opruntime.ops.windows.pool_facts import batch_pool, pool_flops

_DIVISOR_OVERRIDE = Attribute("int")
_PORTABLE_DTYPES = (FLOAT32, np.dtype(np.float16))  # those in which ONNX Runtime has AveragePool and LpPool


def _infer_average_pool(x: Value, **attributes: Any) -> TensorType:
    pooling.check_divisor(attributes["divisor_override"])
    return TensorType(x.dtype, geometry.pooled_shape(x.dims, **attributes))


def _export_average_pool(b: Builder, x: Value, **attributes: Any) -> Value | None:
    windows, order = graph_geometry.pool_windows(b, x, attributes), attributes["order"]
    portable = _portable_average(windows, attributes) if x.dtype in _PORTABLE_DTYPES else None
    images = to_standard_layout(b, x, len(windows), order)
    if portable is None:
        ends = graph_geometry.covering_ends(windows, attributes)
        padded = pad_last_axes(b, cast(b, images, accumulator(x.dtype)), [window.begin for window in windows], ends)
        if x.dtype in _PORTABLE_DTYPES and attributes["divisor_override"] == math.prod(attributes["kernel_shape"]):
            means = b.AveragePool(
                padded, **{name: attributes[name] for name in ("kernel_shape", "strides", "dilations")}
            )
        else:
            means = _window_sums(b, padded, windows) / _divisors(b, padded, windows, attributes)
        y = cast(b, means, x.dtype)
    elif images is x and graph_geometry.unchanged(portable, attributes):
        return None
    else:
        y = b.AveragePool(images, **portable)
    return from_standard_layout(b, y, x, len(windows), order)


def _portable_average(windows: Sequence[Window], attributes: Mapping[str, Any]) -> dict[str, Any] | None:
    """The attributes of a standard AveragePool that gives our numbers in every runtime, if there is one."""
    portable = graph_geometry.portable_pooling(windows, attributes)
    if portable is None or attributes["divisor_override"] is not None:
        return None
    padded = any(window.begin != 0 or window.end != 0 for window in windows)
    include_pad = attributes["count_include_pad"]
    is_widened = any(pad != window.end for pad, window in zip((portable["pads"] or ())[len(windows) :], windows))
    if is_widened or (attributes["ceil_mode"] and not portable["ceil_mode"]):  # the added pads must not count
        if include_pad and padded:
            return None
        include_pad = 0
    # Dilated taps can step over a short axis, and runtimes disagree about a window with no real cell.
    may_be_empty = any(
        w.dilation > 1 and not (graph_geometry.all_known(w.length) and w.length >= w.dilation) for w in windows
    )
    return None if padded and may_be_empty else {**portable, "count_include_pad": include_pad}


def _window_sums(b: Builder, padded: Value, windows: Sequence[Window]) -> Value:
    for axis, window in enumerate(windows, start=-len(windows)):
        padded = slice_axis(
            b, _running_sums(b, padded, axis, window.size, window.dilation), axis, 0, step=window.stride
        )
    return padded


def _running_sums(b: Builder, x: Value, axis: int, size: int, dilation: int) -> Value:
    """The sum of `size` taps at every place where they fit. Doubling keeps the graph small for a wide window."""
    if size == 1:
        return x
    halves, shift = _running_sums(b, x, axis, size // 2, dilation), size // 2 * dilation
    sums = slice_axis(b, halves, axis, 0, -shift) + slice_axis(b, halves, axis, shift)
    return slice_axis(b, sums, axis, 0, -dilation) + slice_axis(b, x, axis, 2 * shift) if size % 2 else sums


def _divisors(b: Builder, like: Value, windows: Sequence[Window], attributes: Mapping[str, Any]) -> Value:
    """Each window's divisor, over the spatial axes alone and in `like`'s dtype."""
    if attributes["divisor_override"] is not None:
        return scalar(b, attributes["divisor_override"], like)
    product = None
    for axis, window in enumerate(windows):
        cells = graph_geometry.tap_cells(b, window)
        if attributes["count_include_pad"]:
            counts = cells < window.begin + window.length + window.end
        else:
            counts = (cells >= window.begin) & (cells < window.begin + window.length)
        count = b.Max(b.ReduceSum(cast(b, counts, like.dtype), [0], keepdims=0), 1)
        count = b.Reshape(count, [-1] + [1] * (len(windows) - 1 - axis))
        product = count if product is None else product * count
    assert product is not None
    return product


register(
    "AveragePool",
    attributes={"order": ORDER, "divisor_override": _DIVISOR_OVERRIDE, **OVERHANG},
    also_takes=tensors("int64"),
    infer=_infer_average_pool,
    kernel=pooling.average_pool,
    gradient=lambda b, node, dy: b.AveragePoolGradient(dy, shape_of(b, node.inputs[0]), **node.attrs),
    export=_export_average_pool,
    batch=batch_pool,
    flops=pool_flops,
)


# AveragePoolGradient


def _infer_average_pool_gradient(dy: Value, input_shape: Value, **attributes: Any) -> TensorType:
    pooling.check_divisor(attributes["divisor_override"])
    result = type_from_shape(dy, input_shape)
    if result.dims is None:
        return TensorType(dy.dtype, [None] * dy.rank)
    expected = geometry.pooled_shape(result.dims, **attributes)
    pooling.check_pooled(dy.dims if dy.has_rank else expected, result.dims, **attributes)
    return result


def _export_average_pool_gradient(b: Builder, dy: Value, input_shape: Value, **attributes: Any) -> Value:
    """Put each share where its window starts, with zeros between; a cell then sums the windows that reach it."""
    sizes, order = attributes["kernel_shape"], attributes["order"]
    lengths = graph_geometry.last_entries(b, input_shape, len(sizes), order)
    windows = graph_geometry.run_time_windows(b, lengths, sizes, attributes)
    dx = cast(b, to_standard_layout(b, dy, len(sizes), order), accumulator(dy.dtype))
    dx = dx / _divisors(b, dx, windows, attributes)
    for axis, window in enumerate(windows, start=-len(windows)):
        if window.stride > 1:
            spaced = b.Pad(b.Unsqueeze(dx, [axis]), [0, window.stride - 1], None, [axis])
            dx = b.Reshape(spaced, graph_geometry.shape_with(b, dx, axis, window.count * window.stride), allowzero=1)
        dx = _running_sums(b, b.Pad(dx, [window.span - 1] * 2, None, [axis]), axis, window.size, window.dilation)
        dx = slice_axis(b, dx, axis, window.begin, window.begin + window.length)
    return from_standard_layout(b, cast(b, dx, dy.dtype), dy, len(sizes), order)


register(
    "AveragePoolGradient",
    Schema(
        "The adjoint of AveragePool: each window's share of dY goes to every real cell of that window.",
        inputs=(Parameter("dY", FLOATS | tensors("int64")), INPUT_SHAPE),
        outputs=(Parameter("dX"),),
        attributes={**POOLING, "count_include_pad": Attribute("int", 0), "divisor_override": _DIVISOR_OVERRIDE},
    ),
    infer=_infer_average_pool_gradient,
    kernel=pooling.average_pool_gradient,
    gradient=lambda b, node, dx: b.AveragePool(dx, **node.attrs),
    export=_export_average_pool_gradient,
    batch=lambda batch: batch_pool(batch, shape=1),
    flops=pool_flops,
)


# LpPool


def lp_norm(b: Builder, x: Value, p: float, add_up: Any) -> Value:
    """The p-norm, where `add_up` sums each window. A window of zeros has a zero gradient."""
    if p <= 0:
        raise Error(f"p must be positive, not {p}")
    wide = cast(b, x, accumulator(x.dtype))
    if p == 1:
        return cast(b, add_up(b.Abs(wide)), x.dtype)
    sums = add_up(wide * wide if p == 2 else b.Abs(wide) ** scalar(b, p, wide))
    is_zero = b.Equal(sums, 0)
    safe = b.Where(is_zero, 1, sums)
    return cast(b, b.Where(is_zero, 0, b.Sqrt(safe) if p == 2 else safe ** scalar(b, 1 / p, wide)), x.dtype)


def _expand_lp_pool(b: Builder, x: Value, *, p: float, **attributes: Any) -> Value:
    return lp_norm(b, x, p, lambda powers: b.AveragePool(powers, divisor_override=1, **attributes))


def _export_lp_pool(b: Builder, x: Value, *, p: float, **attributes: Any) -> Value | None:
    windows, order = graph_geometry.pool_windows(b, x, attributes), attributes["order"]
    portable = graph_geometry.portable_pooling(windows, attributes)
    if portable is None or x.dtype not in _PORTABLE_DTYPES or p != int(p):
        return _expand_lp_pool(b, x, p=p, **attributes)
    images = to_standard_layout(b, x, len(windows), order)
    if images is x and graph_geometry.unchanged(portable, attributes):
        return None
    return from_standard_layout(b, b.LpPool(images, p=p, **portable), x, len(windows), order)


register(
    "LpPool",
    attributes={"order": ORDER, **OVERHANG},
    expand=_expand_lp_pool,
    export=_export_lp_pool,
    batch=batch_pool,
    flops=pool_flops,
)
