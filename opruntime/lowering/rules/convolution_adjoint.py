"""ConvTranspose and Conv's input gradient, which are one map: the adjoint of a convolution.

The outputs that lie a stride apart use the same taps, so each such *phase* is an ordinary convolution.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from opruntime.ir import Node, dims
from opruntime.ir.dims import Dim
from opruntime.kernels.geometry import Window
from opruntime.lowering.context import Lowering
from opruntime.lowering.launchers.stencils import in_order
from opruntime.lowering.registry import lowers
from opruntime.lowering.rules.convolution import bias_of, convolve, grouped_weights, image, new_image
from opruntime.lowering.views import View
from opruntime.ops.windows.convolution import layer

_MOST_PHASES = 256  # each is a launch of its own


@lowers("ConvTranspose")
def _conv_transpose(r: Lowering, node: Node) -> View:
    x, w = node.operands[:2]
    windows, _ = layer(x.dims, w.dims, None, node.attrs, transposed=True)
    return _adjoint(r, node, windows, bias_of(r, node))


@lowers("ConvInputGradient", data_inputs=2)
def _input_gradient(r: Lowering, node: Node) -> View:
    windows, _ = layer(node.output.dims, node.operands[1].dims, None, node.attrs)
    return _adjoint(r, node, windows, None)


def _adjoint(r: Lowering, node: Node, windows: Sequence[Window], bias: View | None) -> View:
    """`windows` are the forward convolution's, so they slide over this node's output."""
    dy, target = r.contiguous_last(image(r, node, node.operands[0])), new_image(r, node)
    w = grouped_weights(r, r.view(node.operands[1]), node.attrs["group"]).move_axis(-1, -2)
    r.require_same(dy.dims[1:-1], [window.count for window in windows])
    r.require_same(target.dims[1:-1], [window.length for window in windows])
    r.require(
        all(isinstance(window.begin, int) and isinstance(window.size, int) for window in windows),
        "its padding or its kernel's size is only known in a run",
    )
    r.require(
        math.prod(window.stride for window in windows) <= _MOST_PHASES,
        f"strides whose product is beyond {_MOST_PHASES}",
    )
    known = node.operands[1].const
    is_finite = known is not None and np.isfinite([known.min(), known.max()]).all()
    phases = [[p for p in range(window.stride) if not dims.at_least(p, window.length)] for window in windows]
    for offsets in itertools.product(*phases):
        part, weights, phase_windows = target, w, []
        for axis, (window, offset) in enumerate(zip(windows, offsets), 1):
            count = dims.ceil_divide(window.length - offset, window.stride)
            r.require(r.assumptions.at_least(count, 1), "an axis may be shorter than its stride")
            part = part.slice(axis, offset, count, window.stride)
            if taps := _taps_of_phase(window, offset):
                tap_step = window.stride // math.gcd(window.stride, window.dilation)
                weights = weights.slice(axis, taps[-1], len(taps), -tap_step)  # the adjoint reads them backwards
                phase_windows.append(_window_of_phase(window, offset, taps, count))
        if len(phase_windows) == len(windows):
            convolve(r, dy, weights, bias, phase_windows, part, mends_border=not is_finite)
        elif bias is None:  # no tap reaches this phase
            r.fill(part, 0)
        else:
            r.copy(r.broadcast(bias, part.dims), part)
    return in_order(target, node.attrs["order"], target.rank)


def _taps_of_phase(window: Window, offset: int) -> list[int]:
    """The taps that land on the cells offset, offset + stride, and so on."""
    return [tap for tap in range(window.size) if (offset + window.begin - tap * window.dilation) % window.stride == 0]


def _window_of_phase(window: Window, offset: int, taps: Sequence[int], count: Dim) -> Window:
    """The window over the incoming tensor, of stride 1, that gives the phase's `count` cells."""
    dilation = window.dilation // math.gcd(window.stride, window.dilation)
    begin = (taps[-1] * window.dilation - (offset + window.begin)) // window.stride
    end = count + (len(taps) - 1) * dilation - begin - window.count
    if not isinstance(end, int):  # any padding that is enough will do
        end = window.span + window.begin + window.stride
    return Window(window.count, len(taps), 1, dilation, begin, end, count)
