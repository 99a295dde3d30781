"""TensorScatter, which writes a step's rows into a cache, and the nodes that can update a cache in place."""

from typing import NamedTuple

import numpy as np

from opruntime.codegen.kinds.cache_rows import WriteRows, WriteRowsArguments
from opruntime.codegen.schedules import Evenly
from opruntime.ir import Node, Value, dims, shapes
from opruntime.ir.dims import Dim
from opruntime.lowering.context import Lowering
from opruntime.lowering.launch import Launch
from opruntime.lowering.registry import ELEMENTS, lowers, rule_of
from opruntime.lowering.rules.padding import zero_padded_axis
from opruntime.lowering.views import View

_CYCLES_FOR_A_ROW = 40


class Overwrite(NamedTuple):
    """Which rows of a cache a node replaces: that many from each batch entry's start."""

    starts: Value | None
    axis: int
    rows: Dim
    is_circular: bool


def overwrite_of(node: Node) -> Overwrite | None:
    if node.op.name != "TensorScatter" or not node.operands[1].has_rank:
        return None
    axis = shapes.axis_index(node.attrs["axis"], node.output.rank)
    return Overwrite(node.input(2), axis, node.operands[1].dims[axis], node.attrs["mode"] == "circular")


def growth_axis(node: Node) -> int | None:
    """The axis along which the node's output is its first input and then more."""
    if node.op.name == "Concat":
        return shapes.axis_index(node.attrs["axis"], node.output.rank)
    return zero_padded_axis(node) if node.op.name == "Pad" else None


def evicts(node: Node) -> bool:
    """Whether the node drops the oldest rows of a window's cache, along axis 2."""
    return node.op.name == "EvictRows"


def _writable(r: Lowering, node: Node) -> View:
    """The cache itself if a launch has just made it for this node alone, as by padding, and else a copy."""
    if (resident := r.values.resident(node.output)) is not None:
        return resident
    value = node.operands[0]
    view, maker = r.view(value), value.producer
    if maker is not None and value in r.values.makers and r.users[value] == [node] and value not in r.outputs:
        is_own = all(r.view(source).buffer is not view.buffer for source in rule_of(maker).data(maker))
        if is_own and view.buffer in r.drafts.writers and view.is_whole():
            return view
    copy = r.allocate(view.dtype, view.dims)
    copy.buffer.may_be_constant = False
    return r.copy(view, copy)


def _write_rows(r: Lowering, node: Node, cache: View) -> None:
    """Scatter the node's update into this view of its cache, whose last axis is contiguous."""
    update, starts = r.contiguous_last(r.view(node.operands[1])), node.input(2)
    axis = shapes.axis_index(node.attrs["axis"], cache.rank)
    places = r.broadcast(r.view(starts) if starts else r.constant(np.zeros(1, np.int64)), cache.dims[:1])
    r.require_same(starts.dims if starts else places.dims, cache.dims[:1])
    r.require_same(update.dims, [*cache.dims[:axis], update.dims[axis], *cache.dims[axis + 1 :]])
    r.require(r.assumptions.at_least(cache.dims[axis], update.dims[axis]), "the update may be longer than the cache")
    target = cache
    if axis == cache.rank - 1:
        target, update = (view.along([*range(view.rank), None]) for view in (cache, update))
    kernel = WriteRows(cache.dtype, update.rank, axis, node.attrs["mode"] == "circular").shared()
    arguments = WriteRowsArguments(
        cache=target, update=update, starts=places, shape=update.dims, length=cache.dims[axis]
    )
    schedule = Evenly(units=dims.product(update.dims[:-1]), cycles_each=update.dims[-1] + _CYCLES_FOR_A_ROW)
    r.launch(Launch(kernel, arguments, schedule), [cache])


@lowers("TensorScatter", dtypes=ELEMENTS)
def _tensor_scatter(r: Lowering, node: Node) -> View:
    cache = _writable(r, node)
    _write_rows(r, node, cache)
    return cache
