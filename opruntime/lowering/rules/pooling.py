"""MaxPool, AveragePool and its gradient.

A channels-last image inside a model goes to the stencil kernel, which later elementwise nodes fuse into. The remap
kernel takes the rest, in the layout that they have.
"""

import math
from collections.abc import Sequence

import numpy as np

from opruntime.codegen.kinds.remap.axis_maps import Divisors, Sliding, Spreading
from opruntime.codegen.kinds.remap.combining import Combine
from opruntime.ir import Node, Value
from opruntime.kernels import geometry
from opruntime.kernels.geometry import Window
from opruntime.lowering.context import Lowering
from opruntime.lowering.expressions import Expression, Pending, apply, load
from opruntime.lowering.launchers.remaps import MOST_TAPS, memory_order, remap
from opruntime.lowering.launchers.stencils import channels_last, in_order, slide
from opruntime.lowering.registry import lowers, unless
from opruntime.lowering.views import View


def _windows(node: Node, image: Value) -> Sequence[Window]:
    return geometry.pooling_windows(image.dims, **node.attrs)[1]


def _reduced(r: Lowering, node: Node, op: str) -> View | None:
    """A pool whose one window is the whole image is a reduction."""
    x = node.operands[0]
    axes, windows = geometry.pooling_windows(x.dims, **node.attrs)
    if not all((w.count, w.begin, w.dilation, w.size) == (1, 0, 1, w.length) for w in windows):
        return None
    result = r.reduce(op, Pending(r.expression(x, x.dims), x.dims), axes)
    r.require_same(result.dims, node.output.dims)
    return result


def _suits_stencil(r: Lowering, node: Node) -> bool:
    x = node.operands[0]
    windows = _windows(node, x)
    if max(window.size for window in windows) > MOST_TAPS:
        return True
    image = channels_last(r.view(x), node.attrs["order"], len(windows))
    fills_vectors = image.strides[-1] == 1 and 2 * r.estimate(image.dims[-1]) >= r.machine.lanes(x.dtype)
    return fills_vectors and bool(r.users[node.output])


def _remapped(r: Lowering, node: Node, combine: Combine, kind: type[Sliding], image: Value, neutral: float = 0) -> View:
    """`image` is the pool's input, or its gradient."""
    override = node.attrs.get("divisor_override")
    include_pad = node.attrs.get("count_include_pad") if override is None else None
    axes, windows = geometry.pooling_windows(image.dims, **node.attrs)
    maps = {axis: kind(**vars(window), include_pad=include_pad) for axis, window in zip(axes, windows)}
    source = r.view(node.operands[0])
    target = remap(r, combine, source, maps, memory_order(r, node, source), neutral, override or 1)
    r.require_same(target.dims, node.output.dims)
    return target


def _prepare(r: Lowering, node: Node) -> tuple[View, Sequence[Window], View]:
    x = node.operands[0]
    windows = _windows(node, x)
    r.require_same(geometry.pooled_shape(x.dims, **node.attrs), node.output.dims)
    image = channels_last(r.view(x), node.attrs["order"], len(windows))
    return image, windows, r.allocate(x.dtype, [image.dims[0], *(window.count for window in windows), image.dims[-1]])


def _why_no_max_pool(node: Node) -> str | None:
    if len(node.outputs) > 1:
        return "no generated kernel for the Indices output"
    windows = _windows(node, node.operands[0])
    same = node.attrs["auto_pad"].startswith("SAME")
    if all((w.dilation == 1 and (same or max(w.begin, w.end) < w.size)) or w.begin == w.end == 0 for w in windows):
        return None
    return "a window may hold nothing but padding"


@lowers("MaxPool", refuses=_why_no_max_pool)
def _max_pool(r: Lowering, node: Node) -> View:
    if (largest := _reduced(r, node, "largest")) is not None:
        return largest
    if not _suits_stencil(r, node):
        return _remapped(r, node, "largest", Sliding, node.operands[0], -np.inf)
    x, windows, target = _prepare(r, node)
    slide(r, "largest", x, windows, target)
    return in_order(target, node.attrs["order"], node.output.rank)


@lowers("AveragePool")
def _average_pool(r: Lowering, node: Node) -> View:
    if (sums := _reduced(r, node, "sum")) is not None:
        cells = node.attrs["divisor_override"] or math.prod(node.attrs["kernel_shape"])
        return r.compute(Pending(apply("divide", load(sums), r.number(cells, sums.dtype, sums.dims)), sums.dims))
    if not _suits_stencil(r, node):
        return _remapped(r, node, "mean", Sliding, node.operands[0])
    x, windows, target = _prepare(r, node)
    divisor = r.number(node.attrs["divisor_override"] or 1, x.dtype, target.dims)
    for axis, w in enumerate(windows if node.attrs["divisor_override"] is None else (), 1):
        taps = r.table(x.dtype, [w.count], Divisors(Sliding(**vars(w), include_pad=node.attrs["count_include_pad"])))
        along_axis = taps.restride(target.dims, [taps.strides[0] * (other == axis) for other in range(target.rank)])
        divisor = apply("multiply", divisor, load(along_axis))
    slide(r, "sum", x, windows, target, expression=apply("divide", Expression("source", x.dtype), divisor))
    return in_order(target, node.attrs["order"], node.output.rank)


def _few_windows_overlap(node: Node) -> bool:
    return all(window.span <= MOST_TAPS * window.stride for window in _windows(node, node.output))


@lowers(
    "AveragePoolGradient", data_inputs=1, refuses=unless(_few_windows_overlap, f"more than {MOST_TAPS} windows overlap")
)
def _average_pool_gradient(r: Lowering, node: Node) -> View:
    return _remapped(r, node, "weighted", Spreading, node.output)
