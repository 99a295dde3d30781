"""The operators that write a tensor at given places."""

from collections.abc import Sequence
from typing import Any

from opruntime.codegen.kinds.folding import FoldArguments, FoldedAxis, FoldPatches
from opruntime.codegen.kinds.scatter import Scatter, ScatterArguments, ScatterSchedule
from opruntime.codegen.schedules import Evenly
from opruntime.ir import Node, dims, shapes
from opruntime.ir.dims import Dim
from opruntime.ir.types import INT64, is_float
from opruntime.kernels import geometry
from opruntime.lowering.context import Lowering
from opruntime.lowering.launch import Launch
from opruntime.lowering.registry import FLOATS, NUMBERS, lowers, unless
from opruntime.lowering.requirements import MISFIT
from opruntime.lowering.rules.gathering import checked_result
from opruntime.lowering.rules.movement import reshape
from opruntime.lowering.views import View

_SCATTER_OPERATIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@lowers(
    "GatherGradient",
    dtypes=NUMBERS,
    data_inputs=2,
    refuses=unless(lambda node: is_float(node.output.dtype), "no generated kernel for integers"),
)
def _gather_gradient(r: Lowering, node: Node) -> View:
    dy, indices = (r.dense(r.view(value)) for value in node.operands[:2])
    sizes = node.output.dims
    axis = shapes.axis_index(node.attrs["axis"], len(sizes))
    r.require_same(dy.dims, (*sizes[:axis], *indices.dims, *sizes[axis + 1 :]))
    return _scatter(r, Scatter(dy.dtype, indices.dtype, "add"), sizes, axis, indices=indices, updates=dy)


def _why_not_reduced(node: Node) -> str | None:
    return None if node.attrs["reduction"] in _SCATTER_OPERATIONS else f"reduction={node.attrs['reduction']!r}"


def _why_not_scattered(node: Node) -> str | None:
    x, indices, _ = node.operands
    if indices.rank == 0 or indices.dims[-1] not in range(1, x.rank + 1):
        return "the number of axes that an index names is not known"
    return _why_not_reduced(node)


@lowers("ScatterND", dtypes=NUMBERS, refuses=_why_not_scattered)
def _scatter_nd(r: Lowering, node: Node) -> View:
    x, indices, updates = (r.dense(r.view(value)) for value in node.operands)
    components = dims.evaluate(indices.dims[-1], {})
    r.require_same(updates.dims, (*indices.dims[:-1], *x.dims[components:]))
    operation = _SCATTER_OPERATIONS[node.attrs["reduction"]]
    kernel = Scatter(x.dtype, indices.dtype, operation, components, has_start=True)
    return _scatter(r, kernel, x.dims, 0, x=x, indices=indices, updates=updates)


@lowers("ScatterElements", dtypes=NUMBERS, refuses=_why_not_reduced)
def _scatter_elements(r: Lowering, node: Node) -> View:
    x, indices, updates = map(r.view, node.operands)
    axis = shapes.axis_index(node.attrs["axis"], x.rank)
    r.require_same(indices.dims, updates.dims)
    r.require_same(
        [size for at, size in enumerate(x.dims) if at != axis],
        [size for at, size in enumerate(indices.dims) if at != axis],
    )
    # Indices that were only broadcast along the other axes move whole rows.
    by_cell = x.rank == 1 or not set(indices.moving_axes) <= {axis}
    operation, is_zero = _SCATTER_OPERATIONS[node.attrs["reduction"]], _is_zeros(x)
    indexed: Any = "rows" if not by_cell else "line" if dims.product(x.dims[axis + 1 :]) == 1 else "cells"
    kernel = Scatter(x.dtype, indices.dtype, operation, has_start=not is_zero, indexed=indexed)
    indices = r.dense(indices if by_cell else indices.permute([axis]))
    return _scatter(r, kernel, x.dims, axis, indices, r.dense(updates), None if is_zero else r.dense(x))


def _is_zeros(x: View) -> bool:
    return x.buffer.size == 1 and x.buffer.data is not None and not any(x.buffer.data.tobytes())


@lowers("MaxUnpool", dtypes=FLOATS | {INT64}, data_inputs=2)
def _max_unpool(r: Lowering, node: Node) -> View:
    x, indices = (r.dense(r.view(value)) for value in node.operands[:2])
    r.require_same(x.dims, indices.dims)
    kernel = Scatter(x.dtype, INT64, None, indexed="line", wraps=False)
    flat = (view.restride([view.size], [1]) for view in (indices, x))
    return reshape(r, _scatter(r, kernel, [dims.product(node.output.dims)], 0, *flat), node.output.dims)


def _scatter(
    r: Lowering, kernel: Scatter, sizes: Sequence[Dim], axis: int, indices: View, updates: View, x: View | None = None
) -> View:
    """The indices name the result's axes from `axis` on."""
    y, stop = checked_result(r, kernel.dtype, sizes), axis + kernel.components
    length, count, width = dims.product(sizes[axis:stop]), indices.size // kernel.components, dims.product(sizes[stop:])
    count = indices.dims[axis] if kernel.indexed != "rows" else count
    arguments = ScatterArguments(
        y=y, indices=indices, updates=updates, x=x, lengths=sizes[axis:stop], length=length, count=count, width=width
    )
    schedule = ScatterSchedule(kernel=kernel, outer=dims.product(sizes[:axis]), length=length, count=count, width=width)
    r.launch(Launch(kernel, arguments, schedule), [y])
    return y


def _windows(node: Node) -> Sequence[geometry.Window] | None:
    lengths, sizes = node.output.dims[2:], node.operands[2].const
    return None if sizes is None else geometry.windows(lengths, sizes.tolist(), **node.attrs)


@lowers(
    "Col2Im",
    data_inputs=1,
    refuses=unless(lambda node: _windows(node) is not None, "its shapes are only known in a run"),
)
def _col2im(r: Lowering, node: Node) -> View:
    x, windows, (images, channels, *lengths) = r.dense(r.view(node.operands[0])), _windows(node) or (), node.output.dims
    sizes, counts, planes = [w.size for w in windows], [w.count for w in windows], images * channels
    r.require_same(x.dims, (images, channels * dims.product(sizes), dims.product(counts)))
    r.require(all(r.assumptions.at_least(count, 1) for count in counts), MISFIT)
    y, rank = r.allocate(x.dtype, node.output.dims), len(windows)
    x = reshape(r, x, (planes, *sizes, *counts))
    if all((w.stride, w.dilation, w.begin, w.count * w.size) == (w.size, 1, 0, w.length) for w in windows):
        tiles = x.permute([0, *(at for axis in range(1, rank + 1) for at in (rank + axis, axis))])
        r.copy(tiles, reshape(r, y, tiles.dims))
        return y
    arguments = FoldArguments(
        x=x,
        y=reshape(r, y, (planes, *lengths)),
        axes=[
            FoldedAxis(length=w.length, size=w.size, count=w.count, dilation=w.dilation, begin=w.begin) for w in windows
        ],
    )
    schedule = Evenly(units=planes, cycles_each=dims.product([*sizes, *counts]))
    r.launch(Launch(FoldPatches(x.dtype, tuple(w.stride for w in windows)).shared(), arguments, schedule), [y])
    return y
