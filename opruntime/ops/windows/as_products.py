"""How convolutions are batched. Under shared weights the examples are just more images.

Where each example has weights of its own, `group` cannot count the examples, whose number is open. So the node is
written for one example as a matrix product with its patches, and that is batched. Channels come last throughout.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from opruntime.ir import Builder, Value
from opruntime.kernels import geometry
from opruntime.kernels.geometry import Window
from opruntime.ops.batching import Batch, folded
from opruntime.ops.common import int_vector, reshape, size_of, sizes_of
from opruntime.ops.math.matmul import transposed
from opruntime.ops.windows.graph_geometry import (
    Amount,
    last_entries,
    last_sizes,
    pad_last_axes,
    run_time_windows,
    tap_cells,
)


def _product(sizes: Sequence[Amount]) -> Amount:
    return functools.reduce(operator.mul, sizes) if sizes else 1


def _channels_last(b: Builder, x: Value, order: str = "NCHW") -> Value:
    return x if order == "NHWC" else b.Transpose(x, perm=geometry.to_channels_last(x.rank))


def _in_order(b: Builder, x: Value, order: str = "NCHW") -> Value:
    return x if order == "NHWC" else b.Transpose(x, perm=geometry.to_channels_first(x.rank))


def _by_group(b: Builder, x: Value, group: int, taps: int = 0) -> Value:
    """[*places, *taps, channel] as [group, place, tap and channel]."""
    *sizes, channels = sizes_of(b, x)
    rows, cells, channels = (
        _product(sizes[: len(sizes) - taps]),
        _product(sizes[len(sizes) - taps :]),
        channels // group,
    )
    if group == 1:
        return reshape(b, x, rows, cells * channels)
    return reshape(
        b, b.Transpose(reshape(b, x, rows, cells, group, channels), perm=[2, 0, 1, 3]), group, rows, cells * channels
    )


def _from_groups(b: Builder, x: Value, places: Sequence[Amount], taps: Sequence[Amount], channels: Amount) -> Value:
    """The inverse of `_by_group`, for groups of so many channels."""
    if x.rank == 2:
        return reshape(b, x, *places, *taps, channels)
    group = size_of(b, x, 0)
    x = b.Transpose(reshape(b, x, group, _product(places), _product(taps), channels), perm=[1, 2, 0, 3])
    return reshape(b, x, *places, *taps, channels * group)


def _filters(b: Builder, w: Value, group: int) -> Value:
    """[group, filter, tap and channel]."""
    count, *rest = sizes_of(b, w)
    return reshape(b, _channels_last(b, w), *[group] * (group > 1), count // group, _product(rest))


def _padded_lengths(windows: Sequence[Window]) -> list[Amount]:
    return [window.begin + window.length + window.end for window in windows]


def _cells(b: Builder, windows: Sequence[Window]) -> Value:
    """[*windows, *taps]: the cell of the padded, flattened image that each tap of each window reads."""
    rank, cells = len(windows), b.constant(0)
    for axis, (window, length) in enumerate(zip(windows, _padded_lengths(windows))):
        others = [other for other in range(2 * rank) if other % rank != axis]
        own = b.Transpose(tap_cells(b, window))
        cells = cells * length + (b.Unsqueeze(own, others) if others else own)
    return cells


def _patches(b: Builder, x: Value, windows: Sequence[Window], group: int) -> Value:
    """[group, window, tap and channel]: what each window reads."""
    x = pad_last_axes(b, x, [w.begin for w in windows], [w.end for w in windows], order="NHWC")
    flat = reshape(b, x, size_of(b, x, 0), _product(_padded_lengths(windows)), size_of(b, x, -1))
    return _by_group(b, b.Gather(flat, _cells(b, windows), axis=1), group, len(windows))


def _spread(b: Builder, y: Value, w: Value, windows: Sequence[Window], group: int) -> Value:
    """The adjoint of a convolution: each cell of y adds its filters to the cells of its window."""
    places, lengths = sizes_of(b, y)[:-1], _padded_lengths(windows)
    rows = _by_group(b, y, group) @ _filters(b, w, group)
    shares = _from_groups(b, rows, places, [window.size for window in windows], size_of(b, w, 1))
    channels = size_of(b, shares, -1)
    flat = b.GatherGradient(shares, _cells(b, windows), int_vector(b, [places[0], _product(lengths), channels]), axis=1)
    x = reshape(b, flat, places[0], *lengths, channels)
    return pad_last_axes(b, x, [-w.begin for w in windows], [-w.end for w in windows], order="NHWC")


def _windows(b: Builder, x: Value, w: Value, attributes: Any, rule: Any = geometry.windows) -> list[Window]:
    return run_time_windows(
        b, last_sizes(b, x, x.rank - 2, attributes["order"]), _taps(b, w, attributes), attributes, rule
    )


def _taps(b: Builder, w: Value, attributes: Any) -> Sequence[Amount]:
    return attributes["kernel_shape"] or sizes_of(b, w)[2:]


def _conv(b: Builder, x: Value, w: Value, bias: Value | None = None, **attributes: Any) -> Value:
    order, group, windows = attributes["order"], attributes["group"], _windows(b, x, w, attributes)
    rows = _patches(b, _channels_last(b, x, order), windows, group) @ transposed(b, _filters(b, w, group))
    y = _from_groups(b, rows, [size_of(b, x, 0), *(window.count for window in windows)], [], size_of(b, w, 0) // group)
    return _in_order(b, y if bias is None else y + bias, order)


def _conv_transpose(b: Builder, x: Value, w: Value, bias: Value | None = None, **attributes: Any) -> Value:
    order, windows = attributes["order"], _windows(b, x, w, attributes, geometry.transposed_windows)
    y = _spread(b, _channels_last(b, x, order), w, windows, attributes["group"])
    return _in_order(b, y if bias is None else y + bias, order)


def _input_gradient(b: Builder, dy: Value, w: Value, input_shape: Value, **attributes: Any) -> Value:
    order = attributes["order"]
    windows = run_time_windows(b, last_entries(b, input_shape, dy.rank - 2, order), _taps(b, w, attributes), attributes)
    return _in_order(b, _spread(b, _channels_last(b, dy, order), w, windows, attributes["group"]), order)


def _weight_gradient(b: Builder, x: Value, dy: Value, weight_shape: Value, **attributes: Any) -> Value:
    order, group, rank = attributes["order"], attributes["group"], x.rank - 2
    taps = attributes["kernel_shape"] or last_entries(b, weight_shape, rank)
    windows = run_time_windows(b, last_sizes(b, x, rank, order), taps, attributes)
    x, dy = _channels_last(b, x, order), _channels_last(b, dy, order)
    dw = transposed(
        b, transposed(b, _patches(b, x, windows, group)) @ _by_group(b, dy, group)
    )  # packs the smaller side
    return _in_order(b, reshape(b, dw, size_of(b, dy, -1), *taps, size_of(b, x, -1) // group))


def batch_conv(batch: Batch) -> Any:
    return folded()(batch) or batch.through(_conv)


def batch_transposed(batch: Batch) -> Any:
    return folded()(batch) or batch.through(_conv_transpose)


def batch_input_gradient(batch: Batch) -> Any:
    return folded(shape=2)(batch) or batch.through(_input_gradient)


def batch_weight_gradient(batch: Batch) -> Any:
    return batch.through(_weight_gradient)
