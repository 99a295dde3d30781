"""Conv, and the pieces of it that its adjoint, its weight gradient and its 8-bit forms use too.

Inside, images are (batch, spatial..., contiguous channels).
"""

import dataclasses
import functools
from collections.abc import Sequence

from opruntime.codegen.kinds.borders import BorderArguments
from opruntime.codegen.kinds.tile import Tile
from opruntime.ir import Node, Value, dims
from opruntime.ir.dims import Dim
from opruntime.kernels.geometry import Window
from opruntime.lowering.context import Lowering
from opruntime.lowering.expressions import Expression, apply, load
from opruntime.lowering.launchers import winograd
from opruntime.lowering.launchers.products import multiply, narrow_tile_for, pack, pack_for_rows
from opruntime.lowering.launchers.stencils import channels_last, fits_stencil, in_order, slide
from opruntime.lowering.registry import lowers
from opruntime.lowering.rules.movement import pad_with
from opruntime.lowering.views import View
from opruntime.ops.windows.convolution import layer

_FEW_CHANNELS = 16  # below it, a tap is too short a run for the tile, and a row of taps is read as one


def image(r: Lowering, node: Node, value: Value) -> View:
    return channels_last(r.view(value), node.attrs.get("order", "NCHW"), value.rank - 2)


def new_image(r: Lowering, node: Node) -> View:
    output = node.output
    last = node.attrs.get("order") == "NHWC"
    return r.allocate(output.dtype, output.dims if last else (output.dims[0], *output.dims[2:], output.dims[1]))


def _with_bias(r: Lowering, target: View, bias: View | None) -> Expression:
    source = Expression("source", target.dtype)
    return source if bias is None else apply("add", source, load(r.broadcast(bias, target.dims)))


def _require_fit(r: Lowering, x: View, w: View, windows: Sequence[Window], batch: Dim) -> None:
    groups, *sizes, inputs, _ = w.dims
    r.require_same(x.dims, [batch, *(window.length for window in windows), groups * inputs])
    r.require([window.size for window in windows] == sizes, "kernel_shape is not known to be the weights' shape")


def _stays_inside(windows: Sequence[Window]) -> bool:
    return all(window.begin == 0 and dims.at_least(0, window.reach) for window in windows)


def convolve(
    r: Lowering,
    x: View,
    w: View,
    bias: View | None,
    windows: Sequence[Window],
    target: View,
    mends_border: bool = False,
) -> None:
    """By stencil if its groups are small, in Winograd's form where that pays, and otherwise by the direct sum.

    w is (groups, taps..., inputs in a group, outputs in a group). With `mends_border` the padding adds nothing to a
    sum even where a weight is not finite.
    """
    groups, *_, inputs, outputs = w.dims
    _require_fit(r, x, w, windows, target.dims[0])
    r.require_same([groups * outputs], target.dims[-1:])
    border = None
    if mends_border and not _stays_inside(windows):
        border = BorderArguments(x=x, w=w, windows=windows, inputs=inputs, outputs=outputs)
    if fits_stencil(r, w):
        slide(r, "weighted", x, windows, target, w, _with_bias(r, target, bias), border)
        return
    if groups == 1 and narrow_tile_for(r, w, 1) is None and (form := winograd.choose_form(r, w, windows, target)):
        weights, expression = w.permute(range(1, w.rank)), functools.partial(_with_bias, r, bias=bias)
        winograd.convolve(r, form, r.contiguous_last(x), weights, windows, target, expression, not mends_border)
        return
    grouped = target.split(target.rank - 1, groups, outputs).move_axis(-2, 0)
    if bias is not None:
        r.require_same(bias.dims, target.dims[-1:])
        bias = bias.split(0, groups, outputs)
        bias = bias.restride(
            [groups, *[1] * (grouped.rank - 2), outputs], [bias.strides[0], *[0] * (grouped.rank - 2), bias.strides[1]]
        )
    convolve_on_tile(r, x, w, windows, grouped, _with_bias(r, grouped, bias), border=border)


def convolve_on_tile(
    r: Lowering,
    x: View,
    w: View,
    windows: Sequence[Window],
    target: View,
    expression: Expression,
    tile: Tile | None = None,
    padding: View | int = 0,
    border: BorderArguments[Dim, View] | None = None,
) -> None:
    """The direct sum. The target is (groups, batch, spatial..., outputs in a group), and `padding` is one number."""
    _require_fit(r, x, w, windows, target.dims[1])
    groups, inputs, counts, last = w.dims[0], w.dims[-2], target.dims[2:-1], windows[-1]
    joins_taps = groups == 1 and last.dilation == 1 and last.size != 1 and dims.below(inputs, _FEW_CHANNELS)
    if joins_taps:
        x, (last,) = with_padding(r, x, [last], padding)
        windows = [*windows[:-1], last]
    x = r.contiguous_last(x).split(x.rank - 1, groups, inputs)
    a, packed = window_cells(x, windows, counts), pack(r, w, 1, tile) if tile else pack_for_rows(r, w, 1)
    if joins_taps:  # neighbouring pixels are contiguous, so the last axis's taps and the channels are one run
        depth = last.size * inputs
        a = a.restride([*a.dims[:-2], 1, depth], [*a.strides[:-2], 0, 1])
        view = packed.view
        view = view.restride([*view.dims[:-3], 1, depth, view.dims[-1]], [*view.strides[:-3], 0, view.dims[-1], 1])
        packed = dataclasses.replace(packed, view=view)
    windows = [dataclasses.replace(window, count=count) for window, count in zip(windows, counts)]
    # Where no tap falls in the padding, the kernel needs no windows to test them against.
    multiply(r, a, packed, target, () if _stays_inside(windows) else windows, expression, padding, border=border)


def window_cells(x: View, windows: Sequence[Window], counts: Sequence[Dim]) -> View:
    """(batch, spatial..., groups, channels) as (groups, batch, positions..., taps..., channels), padding included."""
    batch, *spatial, group, channel = x.strides
    return x.restride(
        [x.dims[-2], x.dims[0], *counts, *(window.size for window in windows), x.dims[-1]],
        [
            *(group, batch),
            *(stride * window.stride for stride, window in zip(spatial, windows)),
            *(stride * window.dilation for stride, window in zip(spatial, windows)),
            channel,
        ],
        -sum(stride * window.begin for stride, window in zip(spatial, windows)),
    )


def with_padding(r: Lowering, x: View, windows: Sequence[Window], padding: View | int = 0) -> tuple[View, list[Window]]:
    """x, dense, with the padding in place that these windows read on its last spatial axes."""

    def needed(amount: Dim, enough: Dim) -> Dim:
        return 0 if dims.at_least(0, amount) else amount if isinstance(amount, int) else enough

    begins = [needed(window.begin, window.begin) for window in windows]
    ends = [needed(window.reach, window.end) for window in windows]
    r.require(
        all(r.assumptions.at_least(end, window.reach) for end, window in zip(ends, windows)),
        "its windows may reach beyond the padding",
    )
    r.require(all(r.assumptions.at_least(amount, 0) for amount in begins + ends), "its padding may be negative")
    others: list[Dim] = [0] * (x.rank - 1 - len(windows))
    if any(amount != 0 for amount in begins + ends):
        x = pad_with(r, x, [*others, *begins, 0], [*others, *ends, 0], padding, None)
    return r.dense(x), [
        dataclasses.replace(window, length=window.length + begin + end, begin=window.begin - begin, end=0)
        for window, begin, end in zip(windows, begins, ends)
    ]


def grouped_weights(r: Lowering, w: View, groups: int) -> View:
    """ONNX's (outputs, inputs in a group, taps...) as (groups, taps..., inputs in a group, outputs in a group)."""
    r.require(
        r.assumptions.equal(w.dims[0] // groups * groups, w.dims[0]),
        "its channels are not known to divide into its groups",
    )
    return w.split(0, groups, w.dims[0] // groups).permute([0, *range(3, w.rank + 1), 2, 1])


def bias_of(r: Lowering, node: Node) -> View | None:
    bias = node.input(2)
    return None if bias is None else r.contiguous_last(r.view(bias))


@lowers("Conv")
def _conv(r: Lowering, node: Node) -> View:
    x, w = node.operands[:2]
    windows, shape = layer(x.dims, w.dims, None, node.attrs)
    r.require_same(shape, node.output.dims)
    target, weights = new_image(r, node), grouped_weights(r, r.view(w), node.attrs["group"])
    convolve(r, image(r, node, x), weights, bias_of(r, node), windows, target)
    return in_order(target, node.attrs["order"], x.rank)
