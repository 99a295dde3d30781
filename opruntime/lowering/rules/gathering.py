"""Gather and its gradient, and Range, which so often makes their indices."""

import functools
from typing import Any

import numpy as np

from opruntime.codegen.kinds.lookup import AddAtIndices, Lookup
from opruntime.ir import Node, Value, dims, shapes
from opruntime.ir.dims import Dim
from opruntime.ir.types import INT64, is_float
from opruntime.lowering.registry import ELEMENTS, NUMBERS, lowers
from opruntime.lowering.rows import long_axes, produce_rows
from opruntime.lowering.rules.movement import reshape
from opruntime.lowering.state import Lowering
from opruntime.lowering.steps import Launch
from opruntime.lowering.views import View
from opruntime.ops.sources.creation import whole_number

_GATHER_CYCLES = 20


@lowers("Gather", dtypes=ELEMENTS)
def _gather(r: Lowering, node: Node) -> View:
    x, indices = r.view(node.operands[0]), node.operands[1]
    axis = shapes.axis_index(node.attrs["axis"], x.rank)
    if indices.contents is not None and indices.contents.size == 1:
        (index,) = indices.items or ()
        index = index + x.dims[axis] if dims.below(index, 0) else index
        if r.bets.at_least(index, 0) and r.bets.at_least(x.dims[axis] - 1, index):
            return reshape(r, x.slice(axis, index, 1), node.output.dims)
    return reshape(r, _look_up(r, x, r.dense(r.view(indices)), axis), node.output.dims)


def _look_up(r: Lowering, x: View, indices: View, axis: int) -> View:
    """The result has the layout of x, and one axis for all the indices."""
    sizes = [indices.size if other == axis else size for other, size in enumerate(x.dims)]
    result = _checked_result(r, x.dtype, sizes, x.order)
    axes = long_axes(result)
    arguments = {
        "x": x,
        "x_strides": [0 if other == axis else x.strides[other] for other in axes],
        "indices": indices,
        "indices_strides": [int(other == axis) for other in axes],
        "length": x.dims[axis],
        "step": x.strides[axis],
    }
    along: Any = "indices" if axes[-1] == axis else "dense" if x.is_unit(axes[-1]) else "strided"
    kernel = functools.partial(
        Lookup, lanes=r.machine.lanes(x.dtype), dtype=x.dtype, index_dtype=indices.dtype, along_vector=along
    )
    produce_rows(r, kernel, arguments, result.permute(axes), 4 if along == "dense" else _GATHER_CYCLES)
    return result


def _checked_result(r: Lowering, dtype: np.dtype, sizes: Any, order: Any = None) -> View:
    """Only a run can report a fault, so a kernel that may raise one is never part of the setup."""
    result = r.allocate(dtype, sizes, order)
    result.buffer.may_be_constant = False
    return result


@lowers("GatherGradient", dtypes=NUMBERS, data_inputs=2, accepts=lambda node: is_float(node.output.dtype))
def _gather_gradient(r: Lowering, node: Node) -> View:
    dy, indices = (r.dense(r.view(value)) for value in node.operands[:2])
    sizes = node.output.dims
    axis = shapes.axis_index(node.attrs["axis"], len(sizes))
    r.require_same(dy.dims, (*sizes[:axis], *indices.dims, *sizes[axis + 1 :]))
    dx, kernel = _checked_result(r, dy.dtype, sizes), AddAtIndices(dy.dtype, indices.dtype)
    counts = {"length": sizes[axis], "count": indices.size, "width": dims.product(sizes[axis + 1 :])}
    arguments = {"dx": dx, "dy": dy, "indices": indices, **counts}
    r.launch(Launch(kernel, arguments, kernel.schedule, (dims.product(sizes[:axis]), *counts.values())), [dx])
    return dx


def _progression(dtype: np.dtype, count: int, start: Any, delta: Any) -> np.ndarray:
    wide = dtype if is_float(dtype) else INT64
    return np.arange(count, dtype=wide) * wide.type(delta) + wide.type(start)


def _known(value: Value) -> Dim | float | None:
    return whole_number(value) if value.const is None else value.const.item()


@lowers(
    "Range",
    dtypes=NUMBERS,
    data_inputs=0,
    accepts=lambda node: None not in map(_known, node.operands) and node.operands[2].const is not None,
    kind="view",
)
def _range(r: Lowering, node: Node) -> View:
    """A table, since it depends on the sizes alone."""
    (count,), dtype = node.output.dims, node.output.dtype
    start, _, delta = map(_known, node.operands)
    make = functools.partial(_progression, dtype, delta=delta)
    if isinstance(start, dims.Size):
        return r.table(dtype, [count], make, count, start)
    return r.table(dtype, [count], functools.partial(make, start=start), count)
