"""An average pool next to a 1 x 1 convolution. Both are linear and on different axes, so either may go first."""

from collections.abc import Sequence

import numpy as np

from opruntime.ir import Builder, Node, Value, dims
from opruntime.kernels import geometry
from opruntime.kernels.geometry import Window
from opruntime.ops.windows.convolution import layer
from opruntime.passes.patching import made_by, patched, readers_of


def with_pools_on_the_smaller_side(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    """A pool that shrinks the image goes first, and one that does not goes where the channels are fewer."""
    if not any(node.op.name == "AveragePool" for node in nodes):
        return list(nodes)
    readers, original = readers_of(nodes, outputs), set(nodes)

    def patch(b: Builder, second: Node) -> Value | None:
        other = {"AveragePool": "Conv", "Conv": "AveragePool"}.get(second.op.name)
        first = made_by(second.operands[0], other) if other else None
        if first is None or first not in original or list(readers.get(first.output, ())) != [second]:
            return None
        pool, convolution = (first, second) if other == "AveragePool" else (second, first)
        if not _commute(pool, convolution) or _belongs_first(pool, convolution) == (pool is first):
            return None
        if not np.isfinite(np.asarray(convolution.operands[1].const)).all():
            return None
        value = first.operands[0]
        for node in (second, first):
            value = b.add_node(node.op, [value, *node.inputs[1:]], node.attrs, 1)[0]
        return value

    return patched(nodes, patch)


def _pool_windows(pool: Node) -> Sequence[Window]:
    return geometry.pooling_windows(pool.operands[0].dims, **pool.attrs)[1]


def _commute(pool: Node, convolution: Node) -> bool:
    x, w = convolution.operands[:2]
    if w.const is None or not x.has_rank or not pool.operands[0].has_rank:
        return False
    if (pool.attrs["order"], len(pool.attrs["kernel_shape"])) != (convolution.attrs["order"], x.rank - 2):
        return False
    taps, _ = layer(x.dims, w.dims, None, convolution.attrs)
    if any((tap.size, tap.stride, tap.begin, tap.end) != (1, 1, 0, 0) for tap in taps):
        return False
    pads = [(pad, window) for window in _pool_windows(pool) for pad in (window.begin, window.end) if pad != 0]
    has_pixels = all(window.dilation == 1 and dims.below(pad, window.size) for pad, window in pads)
    counts_zeros = pool.attrs["count_include_pad"] and (pads or pool.attrs["overhang"])
    keeps_bias = convolution.input(2) is None or not (counts_zeros or pool.attrs["divisor_override"])
    return has_pixels and keeps_bias


def _belongs_first(pool: Node, convolution: Node) -> bool:
    outputs, inputs = convolution.operands[1].dims[:2]
    shrinks = any(window.stride > 1 for window in _pool_windows(pool))
    return shrinks or dims.at_least(outputs, inputs * convolution.attrs["group"])
