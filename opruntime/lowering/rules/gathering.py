"""Gather and its gradient, ScatterND, and Range, which so often makes their indices."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.codegen.kinds.lookup import Lookup, Scatter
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
_SCATTER_OPERATIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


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
    return _scatter(r, Scatter(dy.dtype, indices.dtype, "add"), sizes, axis, indices=indices, updates=dy)


def _scatters_rows(node: Node) -> bool:
    x, indices, _ = node.operands
    reduction = node.attrs["reduction"]
    names_axes = indices.rank > 0 and indices.dims[-1] in range(1, x.rank + 1)
    return names_axes and (reduction == "none" or (reduction in _SCATTER_OPERATIONS and is_float(x.dtype)))


@lowers("ScatterND", dtypes=NUMBERS, accepts=_scatters_rows)
def _scatter_nd(r: Lowering, node: Node) -> View:
    x, indices, updates = (r.dense(r.view(value)) for value in node.operands)
    components = dims.evaluate(indices.dims[-1], {})
    r.require_same(updates.dims, (*indices.dims[:-1], *x.dims[components:]))
    operation = _SCATTER_OPERATIONS[node.attrs["reduction"]]
    kernel = Scatter(x.dtype, indices.dtype, operation, components, has_start=True)
    return _scatter(r, kernel, x.dims, 0, x=x, indices=indices, updates=updates)


def _scatter(r: Lowering, kernel: Scatter, sizes: Sequence[Dim], axis: int, **inputs: View) -> View:
    """The indices name the result's axes from `axis` on."""
    y, stop = _checked_result(r, kernel.dtype, sizes), axis + kernel.components
    counts = {
        "length": dims.product(sizes[axis:stop]),
        "count": inputs["indices"].size // kernel.components,
        "width": dims.product(sizes[stop:]),
    }
    arguments = {"y": y, "lengths": sizes[axis:stop], **inputs, **counts}
    r.launch(Launch(kernel, arguments, kernel.schedule, (dims.product(sizes[:axis]), *counts.values())), [y])
    return y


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
