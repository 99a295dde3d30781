"""Unfold and UnfoldBackward."""

from opruntime.codegen.kinds.remap.axis_maps import Folding, Unfolding
from opruntime.ir import Node, Value, dims
from opruntime.ir.dims import Dim
from opruntime.kernels import geometry
from opruntime.lowering.context import Lowering
from opruntime.lowering.launchers.remaps import MOST_TAPS, launch_remap
from opruntime.lowering.registry import lowers, unless
from opruntime.lowering.views import View


def _window(r: Lowering, node: Node, whole: Value, unfolded: Value) -> tuple[int, geometry.Window]:
    r.require_same(geometry.unfolded_shape(whole.dims, **node.attrs), unfolded.dims)
    return geometry.unfold_window(whole.dims, **node.attrs)


def _around(view: View, order: list[int], axis: int) -> tuple[Dim, Dim]:
    """The sizes of all that lies outside the axis in memory, and of all inside it."""
    sizes, position = [view.dims[each] for each in order], order.index(axis)
    return dims.product(sizes[:position]), dims.product(sizes[position + 1 :])


@lowers("Unfold", refuses=unless(lambda node: node.operands[0].rank > 0, "a tensor without axes"))
def _unfold(r: Lowering, node: Node) -> View:
    x = r.view(node.operands[0])
    axis, window = _window(r, node, node.operands[0], node.output)
    target = r.allocate(x.dtype, node.output.dims, [*x.order, x.rank])
    if window.size >= r.machine.lanes(x.dtype):  # a window fills vectors, so this is an ordinary copy or transpose
        starts = x.slice(axis, 0, window.count, window.stride)
        return r.copy(starts.restride(target.dims, [*starts.strides, x.strides[axis]]), target)
    planes, inner = _around(x, x.order, axis)
    launch_remap(r, "copy", r.dense(x, x.order), target, planes, [Unfolding(**vars(window))], inner)
    return target


def _why_not_folded(node: Node) -> str | None:
    if node.output.rank == 0:
        return "a tensor without axes"
    return f"more than {MOST_TAPS} windows overlap" if node.attrs["size"] > MOST_TAPS * node.attrs["step"] else None


@lowers("UnfoldBackward", data_inputs=1, refuses=_why_not_folded)
def _unfold_backward(r: Lowering, node: Node) -> View:
    dy = r.view(node.operands[0])
    axis, window = _window(r, node, node.output, node.operands[0])
    tiles_the_axis = window.size == window.stride and window.count * window.size == window.length
    if tiles_the_axis and 2 * r.estimate(dy.buffer.nbytes) <= r.machine.level3_bytes:  # beyond it, Remap streams
        joined = dy.move_axis(-1, axis + 1).reshape(node.output.dims)
        if joined is not None:
            return joined
    taps = dy.rank - 1
    order = [each for each in dy.order if each != taps]
    target = r.allocate(dy.dtype, node.output.dims, order)
    planes, inner = _around(target, order, axis)
    # Where one load would hold a single lane's taps, transposing them out first is quicker.
    innermost = dy.is_unit(taps) and min(window.size, r.estimate(inner)) < r.machine.lanes(dy.dtype)
    order.insert(len(order) if innermost else order.index(axis) + 1, taps)
    folding = Folding(**vars(window), interleaves=innermost)
    launch_remap(r, "sum", r.dense(dy, order), target, planes, [folding], inner)
    return target
