"""MaxPoolGradient: one pass marks each window's winner, and another collects dY for each cell."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from opruntime.codegen.kinds.max_routing import (
    CellsOfWindows,
    FirstMaximum,
    RouteToMaxima,
    RoutingArguments,
    WindowArguments,
    WindowsOfCells,
)
from opruntime.codegen.language import I32, I64
from opruntime.codegen.schedules import Recipe
from opruntime.ir import Node, dims
from opruntime.kernels import geometry
from opruntime.kernels.geometry import Window
from opruntime.lowering.context import Lowering
from opruntime.lowering.launchers.rows import produce_rows
from opruntime.lowering.launchers.stencils import channels_last, in_order, slide
from opruntime.lowering.registry import lowers, unless
from opruntime.lowering.views import View

_VECTORS = 4  # of channels, which share one walk over a window


def _windows(node: Node) -> tuple[Window, ...]:
    return geometry.pooling_windows(node.operands[0].dims, **node.attrs)[1]


def _spans(r: Lowering, recipe: Callable[[Window], Recipe], windows: Sequence[Window], over: View) -> list[View]:
    return [r.table(I64, [length, 2], recipe(window)) for length, window in zip(over.dims[1:], windows)]


@lowers(
    "MaxPoolGradient",
    refuses=unless(lambda node: all(window.dilation == 1 for window in _windows(node)), "dilations other than 1"),
)
def _max_pool_gradient(r: Lowering, node: Node) -> View:
    windows, order, all_ties = _windows(node), node.attrs["order"], node.attrs["ties"] == "all"
    r.require_same(geometry.pooled_shape(node.operands[0].dims, **node.attrs), node.operands[1].dims)
    x, dy = (r.contiguous_last(channels_last(r.view(value), order, len(windows))) for value in node.operands)
    r.require(
        r.assumptions.at_least(np.iinfo(np.int32).max, dims.product(x.dims[1:-1])), "an image of more than 2**31 cells"
    )
    lanes, channels = r.machine.lanes(x.dtype), x.dims[-1]
    if isinstance(channels, int) and channels % (_VECTORS * lanes) == 0:
        lanes *= _VECTORS
    numbering = [dims.product(x.dims[axis + 1 : -1]) for axis in range(1, x.rank - 1)]
    cycles = dims.product(window.size for window in windows) * lanes // 4

    marks = r.allocate(x.dtype if all_ties else I32, dy.dims)
    if all_ties:
        slide(r, "largest", x, windows, marks)
    else:
        finder = functools.partial(FirstMaximum, lanes=lanes, dtype=x.dtype)
        spans = _spans(r, CellsOfWindows, windows, dy)
        produce_rows(r, finder, WindowArguments(x=x, spans=spans, numbering=numbering), marks, cycles)

    dx = r.allocate(x.dtype, x.dims)
    spans = _spans(r, WindowsOfCells, windows, x)
    arguments = RoutingArguments(x=x if all_ties else None, spans=spans, numbering=numbering, dy=dy, marks=marks)
    router = functools.partial(RouteToMaxima, lanes=lanes, dtype=x.dtype, all_ties=all_ties)
    produce_rows(r, router, arguments, dx, cycles // dims.product(window.stride for window in windows))
    return in_order(dx, order, node.output.rank)
