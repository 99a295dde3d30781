"""TensorScatter, which writes a step's rows into a cache."""

import numpy as np

from opruntime.codegen.kinds.cache_rows import WriteRows, WriteRowsArguments
from opruntime.codegen.schedules import Evenly
from opruntime.ir import Node, dims, shapes
from opruntime.lowering.context import Lowering
from opruntime.lowering.launch import Launch
from opruntime.lowering.registry import ELEMENTS, lowers, rule_of
from opruntime.lowering.views import View

_CYCLES_FOR_A_ROW = 40


def _writable(r: Lowering, node: Node) -> View:
    """The cache itself if a launch has just made it for this node alone, as by padding, and else a copy."""
    value = node.operands[0]
    view, maker = r.view(value), value.producer
    if maker is not None and value in r.values.makers and r.users[value] == [node] and value not in r.outputs:
        is_own = all(r.view(source).buffer is not view.buffer for source in rule_of(maker).data(maker))
        if is_own and view.buffer in r.drafts.writers and view.is_whole():
            return view
    copy = r.allocate(view.dtype, view.dims)
    copy.buffer.may_be_constant = False
    return r.copy(view, copy)


def write_rows(r: Lowering, node: Node, cache: View) -> None:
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
    write_rows(r, node, cache)
    return cache
