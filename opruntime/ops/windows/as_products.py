"""How convolutions are batched. Under shared weights the examples are just more images.

Where each example has weights of its own, `group` cannot count the examples, whose number is open. So the node is
written for one example as a matrix product with its patches, and that is batched. Channels come last throughout.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from opruntime.ir import Builder, Value
from opruntime.kernels import geometry
from opruntime.kernels.geometry import Window
from opruntime.ops.batching import Batch, folded
from opruntime.ops.common import int_vector, reshape, size_of, sizes_of
from opruntime.ops.windows.graph_geometry import (
    Amount,
    last_entries,
    last_sizes,
    pad_last_axes,
    run_time_windows,
    slice_axis,
)


def _product(sizes: Sequence[Amount]) -> Amount:
    return functools.reduce(operator.mul, sizes)


def _channels_last(b: Builder, x: Value, order: str = "NCHW") -> Value:
    return x if order == "NHWC" else b.Transpose(x, perm=geometry.to_channels_last(x.rank))


def _in_order(b: Builder, x: Value, order: str = "NCHW") -> Value:
    return x if order == "NHWC" else b.Transpose(x, perm=geometry.to_channels_first(x.rank))


def _by_group(b: Builder, x: Value, group: int, taps: int = 0) -> Value:
    """[*places, *taps, channel] as [group, place, tap and channel]."""
    *sizes, channels = sizes_of(b, x)
    rows, cells, channels = (
        _product(sizes[: len(sizes) - taps]),
        math.prod(sizes[len(sizes) - taps :]),
        channels // group,
    )
    if group == 1:
        return reshape(b, x, rows, cells * channels)
    return reshape(
        b, b.Transpose(reshape(b, x, rows, cells, group, channels), perm=[2, 0, 1, 3]), group, rows, cells * channels
    )


def _from_groups(b: Builder, x: Value, places: Sequence[Amount], taps: Sequence[int], channels: Amount) -> Value:
    """The inverse of `_by_group`, for groups of so many channels."""
    if x.rank == 2:
        return reshape(b, x, *places, *taps, channels)
    group = size_of(b, x, 0)
    x = b.Transpose(reshape(b, x, group, _product(places), math.prod(taps), channels), perm=[1, 2, 0, 3])
    return reshape(b, x, *places, *taps, channels * group)


def _filters(b: Builder, w: Value, group: int) -> Value:
    """[group, filter, tap and channel]."""
    count, *rest = sizes_of(b, w)
    return reshape(b, _channels_last(b, w), *[group] * (group > 1), count // group, _product(rest))


def _swapped(b: Builder, x: Value) -> Value:
    return b.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _patches(b: Builder, x: Value, windows: Sequence[Window], group: int) -> Value:
    """[group, window, tap and channel]: what each window reads."""
    x, rank = pad_last_axes(b, x, [w.begin for w in windows], [w.end for w in windows], order="NHWC"), len(windows)
    for axis, window in enumerate(windows, start=1):
        x = b.Unfold(x, dim=axis, size=window.span, step=window.stride)
        x = slice_axis(b, x, x.rank - 1, 0, step=window.dilation)
    return _by_group(b, b.Transpose(x, perm=[*range(rank + 1), *range(rank + 2, x.rank), rank + 1]), group, rank)


def _spread(b: Builder, y: Value, w: Value, windows: Sequence[Window], group: int) -> Value:
    """The adjoint of a convolution: each cell of y adds its filters to the cells of its window."""
    rank, places = len(windows), sizes_of(b, y)[:-1]
    shares = _by_group(b, y, group) @ _filters(b, w, group)
    x = _from_groups(b, shares, places, [window.size for window in windows], size_of(b, w, 1))
    x = b.Transpose(x, perm=[*range(rank + 1), 2 * rank + 1, *range(rank + 1, 2 * rank + 1)])
    for axis, window in reversed(list(enumerate(windows, start=1))):
        sizes = sizes_of(b, x)[:-1]
        if window.dilation > 1:
            x = b.SliceGradient(x, int_vector(b, [*sizes, window.span]), [0], [window.span], [-1], [window.dilation])
        sizes[axis] = window.begin + window.length + window.end
        x = b.UnfoldBackward(x, int_vector(b, sizes), dim=axis, size=window.span, step=window.stride)
    return pad_last_axes(b, x, [-w.begin for w in windows], [-w.end for w in windows], order="NHWC")


def _windows(b: Builder, x: Value, w: Value, attributes: Any, rule: Any = geometry.windows) -> list[Window]:
    return run_time_windows(
        b, last_sizes(b, x, x.rank - 2, attributes["order"]), _taps(w, attributes), attributes, rule
    )


def _taps(w: Value, attributes: Any) -> Any:
    return attributes["kernel_shape"] or w.dims[2:]


def _conv(b: Builder, x: Value, w: Value, bias: Value | None = None, **attributes: Any) -> Value:
    order, group, windows = attributes["order"], attributes["group"], _windows(b, x, w, attributes)
    rows = _patches(b, _channels_last(b, x, order), windows, group) @ _swapped(b, _filters(b, w, group))
    y = _from_groups(b, rows, [size_of(b, x, 0), *(window.count for window in windows)], [], size_of(b, w, 0) // group)
    return _in_order(b, y if bias is None else y + bias, order)


def _transposed(b: Builder, x: Value, w: Value, bias: Value | None = None, **attributes: Any) -> Value:
    order, windows = attributes["order"], _windows(b, x, w, attributes, geometry.transposed_windows)
    y = _spread(b, _channels_last(b, x, order), w, windows, attributes["group"])
    return _in_order(b, y if bias is None else y + bias, order)


def _input_gradient(b: Builder, dy: Value, w: Value, input_shape: Value, **attributes: Any) -> Value:
    order = attributes["order"]
    windows = run_time_windows(b, last_entries(b, input_shape, dy.rank - 2, order), _taps(w, attributes), attributes)
    return _in_order(b, _spread(b, _channels_last(b, dy, order), w, windows, attributes["group"]), order)


def _weight_gradient(b: Builder, x: Value, dy: Value, weight_shape: Value, **attributes: Any) -> Value:
    order, group, rank = attributes["order"], attributes["group"], x.rank - 2
    taps = attributes["kernel_shape"] or last_entries(b, weight_shape, rank)
    windows = run_time_windows(b, last_sizes(b, x, rank, order), taps, attributes)
    x, dy = _channels_last(b, x, order), _channels_last(b, dy, order)
    dw = _swapped(b, _by_group(b, dy, group)) @ _patches(b, x, windows, group)
    return _in_order(b, reshape(b, dw, size_of(b, dy, -1), *taps, size_of(b, x, -1) // group))


def _by_patches(batch: Batch, build: Callable[..., Value], w: Value) -> Any:
    """Unfold needs the filters' spatial sizes as numbers."""
    is_fixed = w.has_rank and all(isinstance(size, int) for size in _taps(w, batch.node.attrs))
    return batch.through(build) if is_fixed else None


def batch_conv(batch: Batch) -> Any:
    return folded()(batch) or _by_patches(batch, _conv, batch.node.operands[1])


def batch_transposed(batch: Batch) -> Any:
    return folded()(batch) or _by_patches(batch, _transposed, batch.node.operands[1])


def batch_input_gradient(batch: Batch) -> Any:
    return folded(shape=2)(batch) or _by_patches(batch, _input_gradient, batch.node.operands[1])


def batch_weight_gradient(batch: Batch) -> Any:
    return _by_patches(batch, _weight_gradient, batch.node.output)
