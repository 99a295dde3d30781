"""MaxPoolGradient: one pass marks each window's winner, and another collects dY for each cell."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.codegen.kinds.max_routing import FirstMaximum, RouteToMaxima
from opruntime.codegen.language import I32, I64
from opruntime.ir import Node, dims
from opruntime.kernels import geometry
from opruntime.kernels.geometry import Window
from opruntime.lowering.registry import lowers
from opruntime.lowering.rows import produce_rows
from opruntime.lowering.state import Lowering
from opruntime.lowering.stencils import channels_last, in_order, slide
from opruntime.lowering.views import View

_VECTORS = 4  # of channels, which share one walk over a window


def _windows(node: Node) -> tuple[Window, ...]:
    return geometry.pooling_windows(node.operands[0].dims, **node.attrs)[1]


def _cells_of_windows(length: int, count: int, size: int, stride: int, begin: int) -> np.ndarray:
    return (np.arange(count)[:, None] * stride - begin + [0, size]).clip(0, length)


def _windows_of_cells(length: int, count: int, size: int, stride: int, begin: int) -> np.ndarray:
    return ((np.arange(length)[:, None] + begin - [size, 0]) // stride + 1).clip(0, count)


def _spans(r: Lowering, make: Callable[..., np.ndarray], windows: Sequence[Window], over: View) -> dict[str, View]:
    return {
        f"spans{axis}": r.table(I64, [over.dims[axis + 1], 2], make, w.length, w.count, w.size, w.stride, w.begin)
        for axis, w in enumerate(windows)
    }


@lowers("MaxPoolGradient", accepts=lambda node: all(window.dilation == 1 for window in _windows(node)))
def _max_pool_gradient(r: Lowering, node: Node) -> View:
    windows, order, all_ties = _windows(node), node.attrs["order"], node.attrs["ties"] == "all"
    r.require_same(geometry.pooled_shape(node.operands[0].dims, **node.attrs), node.operands[1].dims)
    x, dy = (r.contiguous_last(channels_last(r.view(value), order, len(windows))) for value in node.operands)
    r.require(r.bets.at_least(np.iinfo(np.int32).max, dims.product(x.dims[1:-1])))
    lanes, channels = r.machine.lanes(x.dtype), x.dims[-1]
    if isinstance(channels, int) and channels % (_VECTORS * lanes) == 0:
        lanes *= _VECTORS
    numbering = [dims.product(x.dims[axis + 1 : -1]) for axis in range(1, x.rank - 1)]
    shared: dict[str, Any] = {"numbering": numbering, "x_strides": x.strides}
    cycles = dims.product(window.size for window in windows) * lanes // 4

    marks = r.allocate(x.dtype if all_ties else I32, dy.dims)
    if all_ties:
        slide(r, "largest", x, windows, marks)
        shared["x"] = x
    else:
        finder = functools.partial(FirstMaximum, lanes=lanes, dtype=x.dtype)
        produce_rows(r, finder, {**shared, "x": x, **_spans(r, _cells_of_windows, windows, dy)}, marks, cycles)

    dx = r.allocate(x.dtype, x.dims)
    arguments = {**shared, **_spans(r, _windows_of_cells, windows, x)}
    arguments.update(dy=dy, dy_strides=dy.strides, marks=marks, marks_strides=marks.strides)
    router = functools.partial(RouteToMaxima, lanes=lanes, dtype=x.dtype, all_ties=all_ties)
    produce_rows(r, router, arguments, dx, cycles // dims.product(window.stride for window in windows))
    return in_order(dx, order, node.output.rank)
