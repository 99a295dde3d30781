"""MaxPool and AveragePool, over channels-last images."""

import numpy as np

from opruntime.ir import Node
from opruntime.kernels import geometry
from opruntime.kernels.geometry import Window
from opruntime.lowering.lowering import Lowering
from opruntime.lowering.registry import lowers
from opruntime.lowering.stencils import channels_last, in_order, slide
from opruntime.lowering.terms import Term, apply, load
from opruntime.lowering.views import View


def _prepare(r: Lowering, node: Node) -> tuple[View, tuple[Window, ...], View]:
    x = node.operands[0]
    _, windows = geometry.pooling_windows(x.dims, **node.attrs)
    r.require_same(geometry.pooled_shape(x.dims, **node.attrs), node.output.dims)
    image = channels_last(r.view(x), node.attrs["order"], len(windows))
    return image, windows, r.allocate(x.dtype, [image.dims[0], *(window.count for window in windows), image.dims[-1]])


def _every_window_has_a_cell(node: Node) -> bool:
    _, windows = geometry.pooling_windows(node.operands[0].dims, **node.attrs)
    same = node.attrs["auto_pad"].startswith("SAME")
    return all(w.dilation == 1 and (same or max(w.begin, w.end) < w.size) or w.begin == w.end == 0 for w in windows)


@lowers("MaxPool", accepts=lambda node: len(node.outputs) == 1 and _every_window_has_a_cell(node))
def _max_pool(r: Lowering, node: Node) -> View:
    x, windows, target = _prepare(r, node)
    slide(r, "largest", x, windows, target)
    return in_order(target, node.attrs["order"], node.output.rank)


def _counted_taps(count: int, size: int, stride: int, dilation: int, low: int, high: int) -> np.ndarray:
    """For each window, how many of its taps lie in [low, high); at least 1, so that an empty window averages to 0."""
    cells = np.arange(count)[:, None] * stride + np.arange(size) * dilation
    return np.maximum(((cells >= low) & (cells < high)).sum(axis=1), 1)


@lowers("AveragePool")
def _average_pool(r: Lowering, node: Node) -> View:
    x, windows, target = _prepare(r, node)
    divisor = r.number(node.attrs["divisor_override"] or 1, x.dtype, target.dims)
    for axis, w in enumerate(windows if node.attrs["divisor_override"] is None else (), 1):
        span = (0, w.begin + w.length + w.end) if node.attrs["count_include_pad"] else (w.begin, w.begin + w.length)
        taps = r.table(x.dtype, [w.count], _counted_taps, w.count, w.size, w.stride, w.dilation, *span)
        along_axis = taps.restride(target.dims, [taps.strides[0] * (other == axis) for other in range(target.rank)])
        divisor = apply("multiply", divisor, load(along_axis))
    slide(r, "sum", x, windows, target, term=apply("divide", Term("source", x.dtype), divisor))
    return in_order(target, node.attrs["order"], node.output.rank)
