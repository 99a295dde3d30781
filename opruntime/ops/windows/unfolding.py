"""Unfold and its adjoint. docs/semantics.md gives the rules."""

from typing import Any

from opruntime.ir import Attribute, Builder, Parameter, Schema, TensorType, Value, register, shapes
from opruntime.ir.schema import NUMBERS, tensors
from opruntime.kernels import geometry, unfolding
from opruntime.kernels.geometry import Window
from opruntime.kernels.precision import accumulator
from opruntime.ops.batching import Batch, leading, shifted
from opruntime.ops.common import INPUT_SHAPE, cast, int_vector, scalar, shape_of, size_of, type_from_shape
from opruntime.ops.windows.graph_geometry import Amount, tap_cells

_ELEMENTS = NUMBERS | tensors("bool")
_ATTRIBUTES = {name: Attribute("int", required=True) for name in ("dim", "size", "step")}


def _cells(b: Builder, count: Amount, size: int, step: int) -> Value:
    """[tap, window]: the cell that each reads."""
    return tap_cells(b, Window(None, size, step, 1, 0, 0, count))


def _export_unfold(b: Builder, x: Value, *, dim: int, size: int, step: int) -> Value:
    if x.rank == 0:
        return b.Unsqueeze(x, [0])[:size]
    axis = shapes.axis_index(dim, x.rank)
    taps_first = b.Gather(x, _cells(b, (size_of(b, x, axis) - size) // step + 1, size, step), axis=axis)
    return b.Transpose(taps_first, perm=[*range(axis), *range(axis + 1, x.rank + 1), axis])


register(
    "Unfold",
    Schema(
        "Cuts axis `dim` into windows of `size` cells, `step` apart. Their cells go on a new last axis.",
        inputs=(Parameter("X", _ELEMENTS),),
        outputs=(Parameter("Y"),),
        attributes=_ATTRIBUTES,
    ),
    infer=lambda x, **attributes: TensorType(x.dtype, geometry.unfolded_shape(x.dims, **attributes)),
    kernel=unfolding.unfold,
    gradient=lambda b, node, dy: b.UnfoldBackward(dy, shape_of(b, node.inputs[0]), **node.attrs),
    export=_export_unfold,
    kind="move",
    batch=lambda batch: leading(axis="dim")(batch) if batch.node.operands[0].rank else None,
)


def _infer_unfold_backward(dy: Value, input_shape: Value, **attributes: Any) -> TensorType:
    result = type_from_shape(dy, input_shape)
    if result.dims is None:
        return TensorType(dy.dtype, [None] * (dy.rank - 1))
    expected = geometry.unfolded_shape(result.dims, **attributes)
    unfolding.check_unfolded(dy.dims if dy.has_rank else expected, result.dims, **attributes)
    return result


def _export_unfold_backward(b: Builder, dy: Value, input_shape: Value, *, dim: int, size: int, step: int) -> Value:
    rank = dy.rank - 1
    if size == 0 or 0 in dy.dims:
        return b.Expand(scalar(b, 0, dy), input_shape)
    if rank == 0:
        return b.Squeeze(dy, [0])
    axis = shapes.axis_index(dim, rank)
    sizes = [size_of(b, dy, other) for other in range(rank)]
    merged = int_vector(b, geometry.with_lengths(sizes, [axis], [sizes[axis] * size]))
    taps_first = b.Transpose(cast(b, dy, accumulator(dy.dtype)), perm=[*range(axis), rank, *range(axis, rank)])
    shares = b.Reshape(taps_first, merged, allowzero=1)
    cells = b.Reshape(_cells(b, sizes[axis], size, step), [-1] + [1] * (rank - 1 - axis))
    zeros = b.Expand(scalar(b, 0, shares), input_shape)
    return cast(b, b.ScatterElements(zeros, b.Expand(cells, merged), shares, axis=axis, reduction="add"), dy.dtype)


def _batch_unfold_backward(batch: Batch) -> Any:
    if not batch.only(0) or batch.node.operands[0].rank < 2:
        return None
    return batch.apply({1: batch.shape(batch.inputs[1])}, dim=shifted(batch.node.attrs["dim"]))


register(
    "UnfoldBackward",
    Schema(
        "The adjoint of Unfold: adds each cell of dY into the cell that Unfold read it from.",
        inputs=(Parameter("dY", _ELEMENTS), INPUT_SHAPE),
        outputs=(Parameter("dX"),),
        attributes=_ATTRIBUTES,
    ),
    infer=_infer_unfold_backward,
    kernel=unfolding.unfold_backward,
    gradient=lambda b, node, dx: b.Unfold(dx, **node.attrs),
    export=_export_unfold_backward,
    batch=_batch_unfold_backward,
)
