"""Pad and PadImage, and their adjoints. docs/semantics.md gives the rules."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Node, Parameter, Schema, TensorType, Value, dims, register, shapes
from opruntime.ir.schema import INDICES, INTEGERS, NUMBERS, tensors
from opruntime.ir.types import STRING
from opruntime.kernels import geometry, padding
from opruntime.kernels.precision import accumulator
from opruntime.ops.axes import Axes, Move, listed_axes, of_first_input
from opruntime.ops.batching import expanded, with_listed_axes
from opruntime.ops.common import ORDER, cast, int_vector, scalar, zeros_like
from opruntime.ops.windows.graph_geometry import counting, last_sizes, shape_with

MODE = Attribute("string", "constant", choices=padding.MODES)


def full_pads(rank: int, pads: Sequence[Any], axes: Sequence[int] | None) -> list[Any]:
    """Begins then ends for every axis, given those for some."""
    axes = range(rank) if axes is None else shapes.axis_indices(axes, rank)
    if len(pads) != 2 * len(axes):
        raise Error(f"pads needs a begin and an end for each of {len(axes)} axes, but has {len(pads)} entries")
    full: list[Any] = [0] * (2 * rank)
    for axis, begin, end in zip(axes, pads, pads[len(axes) :]):
        full[axis], full[rank + axis] = begin, end
    return full


def image_pads(rank: int, pads: Sequence[int], order: str) -> list[int]:
    if len(pads) not in (2, 4, 6):
        raise Error(f"pads needs a begin and an end for each of 1 to 3 spatial axes, not {list(pads)}")
    return full_pads(rank, pads, geometry.spatial_axes(rank, len(pads) // 2, order))


def fill_value(value: Any, dtype: np.dtype) -> np.ndarray:
    """The fill in the tensor's own dtype; None is zero, or the empty string."""
    if dtype == STRING:
        return np.array(value or "", object)
    return np.zeros((), dtype) if value is None else np.array(value, dtype)


def known_pads(x: Value, pads: Value, axes: Value | None) -> list[Any] | None:
    """Pad's amounts for every axis, where they are known before a run. They may be symbolic."""
    if pads.items is None or (axes is not None and axes.const is None):
        return None
    return full_pads(x.rank, pads.items, axes and axes.items)  # type: ignore[arg-type]


def _runtime_pads(x: np.ndarray, pads: np.ndarray, axes: np.ndarray | None) -> list[int]:
    return full_pads(x.ndim, pads.ravel().tolist(), None if axes is None else axes.ravel().tolist())


def _open_type(x: Value, axes: Value | None) -> TensorType:
    """The type after padding by unknown amounts."""
    padded = range(x.rank) if axes is None or axes.const is None else shapes.axis_indices(axes.const.flat, x.rank)
    return TensorType(x.dtype, [None if axis in padded else size for axis, size in enumerate(x.dims)])


# Pad


def _infer_pad(x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None, *, mode: str) -> TensorType:
    if fill is not None and fill.has_rank and dims.below(1, dims.product(fill.dims)):
        raise Error("constant_value must be one number")
    amounts = known_pads(x, pads, axes)
    return _open_type(x, axes) if amounts is None else TensorType(x.dtype, padding.padded_shape(x.dims, amounts, mode))


def _pad(x: np.ndarray, pads: np.ndarray, fill: Any = None, axes: Any = None, *, mode: str) -> np.ndarray:
    value = fill.reshape(()) if fill is not None and fill.size else fill_value(None, x.dtype)
    return padding.pad(x, _runtime_pads(x, pads, axes), mode, value)


def _pad_gradient(b: Builder, node: Node, dy: Value) -> tuple[Value | None, ...]:
    x, pads, fill, axes = (node.input(position) for position in range(4))
    assert x is not None
    mode = node.attrs["mode"]
    d_fill = None
    if fill is not None and mode == "constant":
        filled = b.Pad(zeros_like(b, x), pads, scalar(b, 1, x), axes)
        d_fill = b.Reshape(b.ReduceSum(b.Where(filled > 0, dy, 0)), b.Shape(fill))
    return b.PadGradient(dy, pads, axes, mode=mode), None, d_fill


def _export_pad(b: Builder, x: Value, pads: Value, fill: Any = None, axes: Any = None, *, mode: str) -> Value | None:
    """ONNX Runtime crops before it pads and refuses some crops, so a crop is written as a Slice of its own."""
    if axes is not None and axes.items is not None and x.has_rank:  # its optimiser overlooks `axes` after a Transpose
        places = full_pads(x.rank, range(1, 2 * len(axes.items) + 1), axes.items)  # type: ignore[arg-type]
        spread = b.Gather(b.Pad(pads, [1, 0]), places)
        return b.Pad(x, spread if spread.const is None else spread.const, fill, mode=mode)
    if mode == "wrap" and x.has_rank and 0 in x.dims:  # it cannot wrap an empty tensor, whose result is empty too
        return b.Pad(x, pads, None, axes)
    if pads.const is None or (axes is not None and axes.const is None) or pads.const.min(initial=0) >= 0:
        return None
    if x.type.onnx_name not in NUMBERS | tensors("bool", "string"):  # Slice lacks float8 and the sub-byte types
        return None
    begins, ends = pads.const.reshape(2, -1)
    grow = np.maximum(pads.const, 0)

    def crop(value: Value) -> Value:
        stops = np.where(ends < 0, ends, np.iinfo(np.int64).max)
        return b.Slice(value, np.maximum(-begins, 0), stops, axes and cast(b, axes, np.int64))

    if not grow.any():
        return crop(x)
    if mode == "wrap":
        return b.Pad(crop(x), grow, None, axes, mode=mode)
    return crop(b.Pad(x, grow, fill, axes, mode=mode))


def _padded_axes(node: Node, position: int) -> Axes | None:
    """`position` is that of the `axes` input."""

    def adapt(move: Move, inputs: list[Any], attrs: dict[str, Any]) -> None:
        inputs[1] = move.entries(inputs[1], 0, 0)

    return listed_axes(node, position) if node.input(position) else of_first_input(node, adapt)


register(
    "Pad",
    attributes={"mode": MODE},
    infer=_infer_pad,
    kernel=_pad,
    gradient=_pad_gradient,
    export=_export_pad,
    kind="move",
    axes=lambda node: _padded_axes(node, 3),
    settings=(2,),
    batch=with_listed_axes(3),
)


# PadGradient


def _infer_pad_gradient(dy: Value, pads: Value, axes: Value | None = None, *, mode: str) -> TensorType:
    amounts = known_pads(dy, pads, axes)
    if amounts is None:
        return _open_type(dy, axes)
    return TensorType(dy.dtype, padding.unpadded_shape(dy.dims, amounts, mode))


def _export_pad_gradient(b: Builder, dy: Value, pads: Value, axes: Value | None = None, *, mode: str) -> Value:
    if mode == "constant":
        return b.Pad(dy, -pads if pads.const is None else -pads.const, None, axes)
    if axes is not None and axes.const is None:
        # Spread the pads over every axis, since which ones they name is known only at run time.
        places = cast(b, axes, np.int64) % dy.rank
        pads = b.ScatterElements(np.zeros(2 * dy.rank, np.int64), b.Concat(places, places + dy.rank, axis=0), pads)
        axes = None
    # Counting axes from the back serves a dY of unknown rank.
    named: Any = range(dy.rank) if axes is None else axes.items
    listed = [axis if axis < 0 else axis - dy.rank for axis in named]
    amounts = [pads[i : i + 1] for i in range(2 * len(listed))] if pads.const is None else pads.const.ravel().tolist()
    dx = cast(b, dy, accumulator(dy.dtype))
    for axis, begin, end in zip(listed, amounts, amounts[len(listed) :]):
        if (begin, end) != (0, 0):
            dx = _add_back(b, dx, axis, begin, end, mode)
    return cast(b, dx, dy.dtype)


def _add_back(b: Builder, dy: Value, axis: int, begin: Any, end: Any, mode: str) -> Value:
    """The adjoint along one axis: pad the cells' numbers to learn where each was read, then scatter-add to there."""
    length = last_sizes(b, dy, -axis)[0] - begin - end
    sources = b.Pad(counting(b, length), int_vector(b, [begin, end]), mode=mode)
    along_axis = b.Reshape(sources, [-1] + [1] * (-axis - 1))
    zeros = b.Expand(scalar(b, 0, dy), shape_with(b, dy, axis, length))
    return b.ScatterElements(zeros, b.Expand(along_axis, b.Shape(dy)), dy, axis=axis, reduction="add")


register(
    "PadGradient",
    Schema(
        "The adjoint of Pad: adds each cell of dY into the cell that Pad read it from.",
        inputs=(
            Parameter("dY", NUMBERS | tensors("bool")),
            Parameter("pads", INDICES),
            Parameter("axes", INTEGERS, arity="optional"),
        ),
        outputs=(Parameter("dX"),),
        attributes={"mode": MODE},
    ),
    infer=_infer_pad_gradient,
    kernel=lambda dy, pads, axes=None, *, mode: padding.pad_gradient(dy, _runtime_pads(dy, pads, axes), mode),
    gradient=lambda b, node, dx: b.Pad(dx, node.inputs[1], None, node.input(2), **node.attrs),
    export=_export_pad_gradient,
    axes=lambda node: _padded_axes(node, 2),
    batch=with_listed_axes(2),
)


# PadImage and PadImageGradient

_IMAGE_ATTRIBUTES = {"pads": Attribute("ints", required=True), "mode": MODE, "order": ORDER}


def _infer_pad_image(x: Value, *, pads: Sequence[int], mode: str, order: str, value: Any) -> TensorType:
    fill_value(value, x.dtype)
    return TensorType(x.dtype, padding.padded_shape(x.dims, image_pads(x.rank, pads, order), mode))


def _pad_image(x: np.ndarray, *, pads: Sequence[int], mode: str, order: str, value: Any) -> np.ndarray:
    return padding.pad(x, image_pads(x.ndim, pads, order), mode, fill_value(value, x.dtype))


def _as_pad_inputs(x: Value, pads: Sequence[int], order: str) -> tuple[Sequence[int], list[int] | None]:
    """Pad's `pads` and `axes`. Counting axes from the back serves an image of unknown rank."""
    if x.has_rank:
        return image_pads(x.rank, pads, order), None
    return pads, [axis - (order == "NHWC") for axis in range(-(len(pads) // 2), 0)]


def _expand_pad_image(b: Builder, x: Value, *, pads: Sequence[int], mode: str, order: str, value: Any) -> Value:
    amounts, axes = _as_pad_inputs(x, pads, order)
    return b.Pad(x, amounts, fill_value(value, x.dtype) if mode == "constant" else None, axes, mode=mode)


def _pad_image_gradient(b: Builder, node: Node, dy: Value) -> Value:
    return b.PadImageGradient(dy, **{name: node.attrs[name] for name in _IMAGE_ATTRIBUTES})


def _padded_image_axes(node: Node) -> Axes:
    """Its only move is between the two orders. The node's own `order` may name either, as pads that leave both the
    second axis and the last alone fit both.
    """
    rank, count = node.output.rank, len(node.attrs["pads"]) // 2

    def adapt(move: Move, inputs: list[Any], attrs: dict[str, Any]) -> None:
        amounts = np.reshape(image_pads(rank, attrs["pads"], attrs["order"]), (2, rank))[:, move.perm]
        attrs["order"] = "NHWC" if move.perm[-1] == rank - count - 1 else "NCHW"
        attrs["pads"] = tuple(amounts[:, geometry.spatial_axes(rank, count, attrs["order"])].ravel().tolist())

    return of_first_input(node, adapt)


def zero_border(pad: Node | None) -> list[Any] | None:
    """The amounts for every axis, if this node only adds a border of zeros."""
    if pad is None or pad.op.name not in ("Pad", "PadImage") or pad.attrs["mode"] != "constant":
        return None
    x, fill = pad.operands[0], pad.input(2)
    if not x.has_rank or pad.attrs.get("value") or (fill is not None and (fill.const is None or fill.const.any())):
        return None
    if pad.op.name == "Pad":
        pads = known_pads(x, pad.operands[1], pad.input(3))
    else:
        pads = image_pads(x.rank, pad.attrs["pads"], pad.attrs["order"])
    return pads if pads and all(isinstance(amount, int) and amount >= 0 for amount in pads) else None


register(
    "PadImage",
    Schema(
        "Pads or crops the spatial axes of an image. `pads` lists all begins, then all ends.",
        inputs=(Parameter("X"),),
        outputs=(Parameter("Y"),),
        attributes={**_IMAGE_ATTRIBUTES, "value": Attribute("scalar", 0)},
    ),
    infer=_infer_pad_image,
    kernel=_pad_image,
    expand=_expand_pad_image,
    gradient=_pad_image_gradient,
    kind="move",
    axes=_padded_image_axes,
    batch=expanded,
)

register(
    "PadImageGradient",
    Schema(
        "The adjoint of PadImage: adds each cell of dY into the cell that PadImage read it from.",
        inputs=(Parameter("dY", NUMBERS | tensors("bool")),),
        outputs=(Parameter("dX"),),
        attributes=_IMAGE_ATTRIBUTES,
    ),
    infer=lambda dy, *, pads, mode, order: TensorType(
        dy.dtype, padding.unpadded_shape(dy.dims, image_pads(dy.rank, pads, order), mode)
    ),
    kernel=lambda dy, *, pads, mode, order: padding.pad_gradient(dy, image_pads(dy.ndim, pads, order), mode),
    expand=lambda b, dy, *, pads, mode, order: b.PadGradient(dy, *_as_pad_inputs(dy, pads, order), mode=mode),
    gradient=lambda b, node, dx: b.PadImage(dx, **node.attrs),
    axes=_padded_image_axes,
    batch=expanded,
)
