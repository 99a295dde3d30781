"""Slice, its adjoint, and CenterCropPad."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Node, Parameter, Schema, TensorType, Value, dims, proofs, register, shapes
from opruntime.ir.schema import NUMBERS, tensors
from opruntime.kernels import memory
from opruntime.ops.axes import Axes, Move, listed_axes, of_first_input
from opruntime.ops.batching import with_listed_axes
from opruntime.ops.common import (
    INPUT_SHAPE,
    cast,
    entries,
    moves_contents,
    scalar,
    shape_of,
    type_from_shape,
)

Range: TypeAlias = tuple[Dim, Dim, int]
"""The first index, how many are taken, and the step between them."""

_FAR = 10**9  # exporters write bounds from here up to mean "to the end"


def _position(bound: Dim, length: Dim, low: int, high: Dim) -> Dim | None:
    """A bound counted from the front and clamped to [low, high]. None where its sign is unknown."""
    if bound == length:
        return high
    if isinstance(bound, int) and abs(bound) > dims.LARGEST:
        return high if bound > 0 else low if high == length else proofs.capped(low, high)
    if bound == 0 and high == length:
        return 0
    if bound == -1 and high != length:
        return high
    far = isinstance(bound, int) and abs(bound) >= _FAR
    if proofs.at_least(bound, 0):
        return proofs.capped(high, bound) if far else proofs.capped(bound, high)
    if proofs.at_least(-1, bound):
        position = proofs.floored(low, bound + length) if far else proofs.floored(bound + length, low)
        return position if high == length or low < 0 else proofs.capped(position, high)
    return None


def _axis_range(length: Dim, start: Dim, end: Dim, step: Dim) -> Range | None:
    if step == 0:
        raise Error("a step must not be 0")
    if not isinstance(step, int):
        return None
    if step > 0:
        first, stop = _position(start, length, 0, length), _position(end, length, 0, length)
    else:
        first, stop = _position(start, length, 0, length - 1), _position(end, length, -1, length - 1)
    if first is None or stop is None:
        return None
    span = stop - first if step > 0 else first - stop
    if (first != 0 and span != length) or step < 0:
        span = proofs.floored(span, 0)
    return first, dims.ceil_divide(span, abs(step)), step


def _ranges(shape: Sequence[Dim], starts: Any, ends: Any, axes: Any, steps: Any) -> list[Range | None]:
    axes = shapes.axis_indices(range(len(starts)) if axes is None else axes, len(shape))
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise Error("starts, ends, axes and steps must have the same length")
    ranges: list[Range | None] = [(0, length, 1) for length in shape]
    for axis, start, end, step in zip(axes, starts, ends, steps):
        ranges[axis] = _axis_range(shape[axis], start, end, step)
    return ranges


def _known_ranges(x: Value, starts: Value, ends: Value, axes: Value | None, steps: Value | None) -> list[Range | None]:
    """The range of each axis, or None for one that only a run can tell."""
    listed = entries(starts)
    if (axes is not None and axes.const is None) or (axes is None and listed is None):
        return [None] * x.rank
    if all(value is None or value.items is not None for value in (starts, ends, steps)):
        return _ranges(x.dims, starts.items, ends.items, axes and axes.items, steps and steps.items)
    named: Any = range(len(listed or ())) if axes is None else axes.items
    sliced = shapes.axis_indices(named, x.rank)
    return [None if axis in sliced else (0, length, 1) for axis, length in enumerate(x.dims)]


def slice_ranges(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> list[Range] | None:
    """What a Slice takes from every axis of x, or None where only a run can tell."""
    if not x.has_rank:
        return None
    ranges = [taken for taken in _known_ranges(x, starts, ends, axes, steps) if taken is not None]
    return ranges if len(ranges) == x.rank else None


def _infer_slice(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> TensorType:
    return TensorType(x.dtype, [taken and taken[1] for taken in _known_ranges(x, starts, ends, axes, steps)])


def _slice(x: np.ndarray, starts: np.ndarray, ends: np.ndarray, axes: Any = None, steps: Any = None) -> np.ndarray:
    bounds = [None if array is None else array.ravel().tolist() for array in (starts, ends, axes, steps)]
    ranges: Any = _ranges(x.shape, *bounds)
    key: list[Any] = []
    for first, count, step in ranges:
        stop = first + count * step
        key.append(slice(first, stop if stop >= 0 else None, step))
    return x[(*key, ...)]


def _slice_gradient(b: Builder, node: Node, dy: Value) -> Value:
    x, *bounds = node.operands[0], *node.inputs[1:]
    ranges = slice_ranges(x, *bounds)  # type: ignore[arg-type]
    if ranges and node.output.dims == x.dims and {step for _, _, step in ranges} - {1} == {-1}:
        return b.Slice(dy, *bounds)  # a reversal is its own adjoint, and a view
    if not ranges or not all(isinstance(first, int) and step == 1 for first, _, step in ranges):
        return b.SliceGradient(dy, shape_of(b, x), *bounds)
    begins = [first for first, _, _ in ranges]
    ends = [length - first - count for length, (first, count, _) in zip(x.dims, ranges)]
    if all(isinstance(pad, int) for pad in ends):
        return b.Pad(dy, begins + ends)
    return b.Pad(dy, b.Concat(begins, b.Shape(x) - b.Shape(node.output) - begins, axis=0))


def _sliced_axes(node: Node, starts: int = 1) -> Axes | None:
    first = node.operands[starts]
    count = dims.product(first.dims)
    return listed_axes(node, starts + 2, range(count) if isinstance(count, int) else None, dtype=first.dtype)


register(
    "Slice",
    infer=_infer_slice,
    contents=moves_contents(_slice),
    kernel=_slice,
    gradient=_slice_gradient,
    kind="move",
    axes=_sliced_axes,
    batch=with_listed_axes(3),
)


# SliceGradient


def _place_slice(dy: np.ndarray, input_shape: np.ndarray, *bounds: Any) -> np.ndarray:
    dx = memory.zeros(input_shape.tolist(), dy.dtype)
    place = _slice(dx, *bounds)
    shapes.same_shape(dy.shape, place.shape, "the shapes of dY and the slice")
    place[...] = dy
    return dx


def _export_slice_gradient(b: Builder, dy: Value, input_shape: Value, *bounds: Value | None) -> Value:
    """Slice the cells' numbers to learn which were read, then scatter to those."""
    zeros = b.Reshape(b.Expand(scalar(b, 0, dy), input_shape), [-1])
    cells = b.Reshape(b.Range(0, b.Size(zeros), 1), input_shape, allowzero=1)
    read = b.Reshape(b.Slice(cells, *bounds), [-1])
    return b.Reshape(b.ScatterElements(zeros, read, b.Reshape(dy, [-1])), input_shape, allowzero=1)


def _placed_axes(node: Node) -> Axes | None:
    if (sliced := _sliced_axes(node, starts=2)) is None:
        return None

    def adapt(move: Move, inputs: list[Any], attrs: dict[str, Any]) -> None:
        sliced.adapt(move, inputs, attrs)
        inputs[1] = move.entries(inputs[1], move.size)

    return of_first_input(node, adapt)


_BOUND = tensors("int32", "int64")

register(
    "SliceGradient",
    Schema(
        "The adjoint of Slice: zeros of `input_shape`, with dY in the cells that Slice reads.",
        inputs=(
            Parameter("dY", NUMBERS),
            INPUT_SHAPE,
            Parameter("starts", _BOUND, "Tind"),
            Parameter("ends", _BOUND, "Tind"),
            Parameter("axes", _BOUND, "Tind", "optional"),
            Parameter("steps", _BOUND, "Tind", "optional"),
        ),
        outputs=(Parameter("dX"),),
    ),
    infer=lambda dy, input_shape, *bounds: type_from_shape(dy, input_shape),
    kernel=_place_slice,
    export=_export_slice_gradient,
    gradient=lambda b, node, dx: b.Slice(dx, *node.inputs[2:]),
    kind="move",
    axes=_placed_axes,
)


# CenterCropPad


def _centred_axes(x: Value, shape: Value, axes: Sequence[int] | None) -> tuple[int, ...]:
    listed = tuple(range(x.rank)) if axes is None else shapes.axis_indices(axes, x.rank)
    if (sizes := entries(shape)) is not None and len(sizes) != len(listed):
        raise Error(f"shape needs a size for each of {len(listed)} axes, but has {len(sizes)}")
    return listed


def _infer_center_crop_pad(x: Value, shape: Value, *, axes: Sequence[int] | None) -> TensorType:
    listed = _centred_axes(x, shape, axes)
    new = dict(zip(listed, shape.items or [None] * len(listed)))
    return TensorType(x.dtype, [new.get(axis, size) for axis, size in enumerate(x.dims)])


def _expand_center_crop_pad(b: Builder, x: Value, shape: Value, *, axes: Sequence[int] | None) -> Value:
    sizes = shape_of(b, x) if axes is None else b.Gather(shape_of(b, x), list(axes))
    growth = cast(b, shape, np.int64) - sizes
    begins = b.Div(growth, 2)  # truncation leaves the odd cell at the end, for a pad and for a crop
    return b.Pad(x, b.Concat(begins, growth - begins, axis=0), None, axes and list(axes))


register("CenterCropPad", infer=_infer_center_crop_pad, expand=_expand_center_crop_pad, kind="move")
