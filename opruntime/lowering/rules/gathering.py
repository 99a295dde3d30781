"""The gathers, and Range, which so often makes their indices."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.codegen.fusion import access
from opruntime.codegen.kinds.lookup import Lookup, LookupArguments
from opruntime.codegen.recipes import Progression
from opruntime.ir import Node, Value, dims, shapes
from opruntime.ir.dims import Dim
from opruntime.ir.types import INT64
from opruntime.lowering.context import Lowering
from opruntime.lowering.expressions import Pending, apply, load, scalar
from opruntime.lowering.launchers.rows import long_axes, produce_rows
from opruntime.lowering.registry import ELEMENTS, NUMBERS, lowers, unless
from opruntime.lowering.requirements import MISFIT
from opruntime.lowering.rules.marking import positions
from opruntime.lowering.rules.movement import reshape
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
        if r.assumptions.at_least(index, 0) and r.assumptions.at_least(x.dims[axis] - 1, index):
            return reshape(r, x.slice(axis, index, 1), node.output.dims)
    flat = reshape(r, r.dense(r.view(indices)), (dims.product(indices.dims),))
    spread = flat.along([0 if other == axis else None for other in range(x.rank)])
    return reshape(r, _look_up_along(r, x, spread, axis, _resized(x, axis, flat.size), x.order), node.output.dims)


def _resized(x: View, axis: int, length: Dim) -> list[Dim]:
    return [length if other == axis else size for other, size in enumerate(x.dims)]


@lowers("GatherElements", dtypes=ELEMENTS)
def _gather_elements(r: Lowering, node: Node) -> View:
    x, indices = map(r.view, node.operands)
    axis = shapes.axis_index(node.attrs["axis"], x.rank)
    r.require(all(map(r.assumptions.at_least, _resized(x, axis, indices.dims[axis]), indices.dims)), MISFIT)
    return _look_up_along(r, x, indices, axis, indices.dims, None if indices.is_broadcast else indices.order)


@lowers("GatherND", dtypes=ELEMENTS)
def _gather_nd(r: Lowering, node: Node) -> View:
    (x, tuples), batch = map(r.view, node.operands), node.attrs["batch_dims"]
    r.require_same(x.dims[:batch], tuples.dims[:batch])
    picks, stop = tuples.rank - 1, batch + dims.evaluate(tuples.dims[-1], {})
    # A last axis of size 1 serves a result that has none.
    source = x.along([*range(batch), *[None] * (picks - batch), *range(stop, x.rank), None])
    spread = [*range(picks), *[None] * (x.rank - stop + 1)]
    indices = [tuples.slice(picks, component, 1).along(spread) for component in range(stop - batch)]
    sizes = (*node.output.dims, 1)
    return _look_up(r, source, indices, x.permute(range(batch, stop)), sizes, None).permute(range(len(sizes) - 1))


@lowers("ReverseSequence", dtypes=ELEMENTS)
def _reverse_sequence(r: Lowering, node: Node) -> View:
    (x, lengths), time = map(r.view, node.operands), node.attrs["time_axis"]
    sizes = x.dims[:2]
    r.require_same(lengths.dims, [sizes[1 - time]])
    length = load(r.broadcast(lengths.along([0, None] if time else [None, 0]), sizes))
    now, steps = positions(r, sizes, time).cast(INT64), scalar(sizes[time], INT64)
    mirrored = apply("subtract", apply("subtract", length, scalar(1, INT64)), now)
    source = apply("where", apply("less", now, length), mirrored, now)
    source = apply("where", apply("less", length, scalar(0, INT64)), steps, source)  # a fault, as one too long is
    indices = r.compute(Pending(source, sizes)).along([0, 1, *[None] * (x.rank - 2)])
    return _look_up_along(r, x, indices, time, x.dims, x.order)


def _look_up_along(r: Lowering, x: View, indices: View, axis: int, sizes: Sequence[Dim], order: Any) -> View:
    source = x.along([None if other == axis else other for other in range(x.rank)])
    return _look_up(r, source, [indices], x.permute([axis]), sizes, order)


def _look_up(r: Lowering, x: View, indices: Sequence[View], indexed: View, sizes: Sequence[Dim], order: Any) -> View:
    """x and the indices have the result's axes, and `indexed` has those of the data that the indices name."""
    result = checked_result(r, x.dtype, sizes, order)
    axes = long_axes(result)
    x, *indices = (view.restride(sizes, view.strides).permute(axes) for view in (x, *indices))
    x_access, index_access = access(x.strides[-1]), access(indices[0].strides[-1])
    kernel = functools.partial(
        Lookup,
        lanes=r.machine.lanes(x.dtype),
        dtype=x.dtype,
        index_dtype=indices[0].dtype,
        components=len(indices),
        x_access=x_access,
        index_access=index_access,
    )
    arguments = LookupArguments(x=x, indices=indices, lengths=indexed.dims, steps=indexed.strides)
    copies_rows = (x_access, index_access) == ("dense", "fixed")
    produce_rows(r, kernel, arguments, result.permute(axes), 4 if copies_rows else _GATHER_CYCLES)
    return result


def checked_result(r: Lowering, dtype: np.dtype, sizes: Any, order: Any = None) -> View:
    """Only a run can report a fault, so a kernel that may raise one is never part of the setup."""
    result = r.allocate(dtype, sizes, order)
    result.buffer.may_be_constant = False
    return result


def _known(value: Value) -> Any:
    return whole_number(value) if value.const is None else value.const.item()


@lowers(
    "Range",
    dtypes=NUMBERS,
    data_inputs=0,
    refuses=unless(
        lambda node: None not in map(_known, node.operands) and node.operands[2].const is not None,
        "its start, limit or delta is only known in a run",
    ),
    kind="view",
)
def _range(r: Lowering, node: Node) -> View:
    """A table, since it depends on the sizes alone."""
    (count,), dtype = node.output.dims, node.output.dtype
    start, _, delta = node.operands
    return r.table(dtype, [count], Progression(count, _known(start), _known(delta), dtype))
