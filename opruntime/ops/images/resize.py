"""Resize and its adjoint."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Dim, Node, Parameter, Schema, TensorType, Value, dims, register, shapes
from opruntime.ir.schema import FLOATS, INDICES, tensors
from opruntime.kernels import resampling
from opruntime.kernels.resampling import Method
from opruntime.ops.axes import Axes, Move, of_first_input
from opruntime.ops.batching import Batch
from opruntime.ops.common import INPUT_SHAPE, cast, entries, int_vector, shape_of, size_of, type_from_shape

_TRANSFORMATIONS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
    "tf_half_pixel_for_nn",  # only opset 11 has it
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_ATTRIBUTES = {
    "mode": Attribute("string", "nearest", choices=("nearest", "linear", "cubic")),
    "coordinate_transformation_mode": Attribute("string", "half_pixel", choices=_TRANSFORMATIONS),
    "nearest_mode": Attribute("string", "round_prefer_floor", choices=_ROUNDINGS),
    "keep_aspect_ratio_policy": Attribute("string", "stretch", choices=("stretch", "not_larger", "not_smaller")),
    "cubic_coeff_a": Attribute("float", -0.75),
    "exclude_outside": Attribute("int", 0),
    "antialias": Attribute("int", 0),
    "axes": Attribute("ints"),
}


def present(vector: Value | None) -> Value | None:
    """Opset 11 writes an empty tensor for an input that is left out."""
    return None if vector is None or (vector.has_rank and 0 in vector.dims) else vector


def _resized_dims(
    shape: Sequence[Dim], scales: Value | None, sizes: Value | None, attributes: Mapping[str, Any]
) -> list[Dim | None]:
    scales, sizes = present(scales), present(sizes)
    target = sizes or scales
    if target is None or (scales and sizes and entries(sizes) and entries(scales)):
        raise Error("it needs exactly one of scales and sizes")
    wanted = None if scales and sizes else entries(target)
    count = len(attributes["axes"] or shape) if wanted is None else len(wanted)
    axes = resampling.resized_axes(len(shape), attributes["axes"], count)
    lengths = [shape[axis] for axis in axes]
    new_lengths: Sequence[Dim | None] = [None] * count
    if wanted is not None and target is scales:
        if target.const is not None:
            new_lengths = list(map(resampling.scaled_length, lengths, target.const.ravel().tolist()))
    elif wanted is not None and attributes["keep_aspect_ratio_policy"] == "stretch":
        new_lengths = wanted
    elif wanted is not None and all(isinstance(size, int) for size in (*lengths, *wanted)):
        _, new_lengths = resampling.fit(lengths, wanted, attributes["keep_aspect_ratio_policy"])  # type: ignore[arg-type]
    changed = dict(zip(axes, new_lengths))
    return [changed.get(axis, size) for axis, size in enumerate(shape)]


def _result_dtype(x: Value | np.ndarray, attributes: Mapping[str, Any]) -> np.dtype:
    return np.dtype(np.float32) if attributes.get("widened") else x.dtype


def _infer_resize(x: Value, roi: Any = None, scales: Any = None, sizes: Any = None, **attributes: Any) -> TensorType:
    if attributes["coordinate_transformation_mode"] == "tf_crop_and_resize" and present(roi) is None:
        raise Error("tf_crop_and_resize needs a roi")
    return TensorType(_result_dtype(x, attributes), _resized_dims(x.dims, scales, sizes, attributes))


def _resize(x: np.ndarray, roi: Any = None, scales: Any = None, sizes: Any = None, **attributes: Any) -> np.ndarray:
    changes = resampling.axis_changes(x.shape, roi, scales, sizes, attributes)
    return resampling.resize(
        x, changes, Method.of(attributes), attributes["extrapolation_value"], _result_dtype(x, attributes)
    )


def _resize_gradient(b: Builder, node: Node, dy: Value) -> Value:
    attributes = {name: node.attrs[name] for name in _ATTRIBUTES}
    return b.ResizeGradient(dy, shape_of(b, node.operands[0]), *node.inputs[1:], **attributes)


def _export_resize(b: Builder, x: Value, roi: Any = None, scales: Any = None, sizes: Any = None, **attrs: Any) -> Any:
    """Later opsets want unused inputs left out, and dropped the transformation that lies half a cell further on."""
    inputs = (present(roi), _unambiguous(b, x, present(scales), attrs["axes"]), present(sizes))
    shifted = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}.get(attrs["nearest_mode"])
    if (attrs["coordinate_transformation_mode"], attrs["mode"]) == ("tf_half_pixel_for_nn", "nearest") and shifted:
        attrs.update(coordinate_transformation_mode="half_pixel", nearest_mode=shifted)
    elif all(new is old for new, old in zip(inputs, (roi, scales, sizes))):
        return None
    return b.Resize(x, *inputs, **attrs)


def _unambiguous(b: Builder, x: Value, scales: Value | None, axes: Sequence[int] | None) -> Value | None:
    """10 * 0.7f is 7 in float32 but under 7 in float64, where ONNX's checker computes. One step up, both give 7."""
    if scales is None or scales.const is None or not x.has_rank:
        return scales
    lengths = [x.dims[axis] for axis in resampling.resized_axes(x.rank, axes, scales.const.size)]
    short = [
        isinstance(length, int) and int(length * scale) != resampling.scaled_length(length, scale)
        for length, scale in zip(lengths, scales.const.tolist())
    ]
    return b.constant(np.where(short, np.nextafter(scales.const, np.inf), scales.const)) if any(short) else scales


def _resized_axes(node: Node) -> Axes:
    """Other runtimes interpolate with the channels last only in two dimensions, and only linearly."""
    permutes = node.attrs["mode"] == "nearest" or (node.attrs["mode"], node.output.rank) == ("linear", 4)
    permutes = permutes and all(isinstance(size, int) for vector in node.operands[1:] for size in vector.dims)

    def adapt(move: Move, inputs: list[Any], attrs: dict[str, Any]) -> None:
        rank = len(move.perm)
        for position, vector in enumerate(inputs[1:], start=1):
            role = node.op.schema.parameter(position).name
            if role == "input_shape":
                inputs[position] = move.entries(vector, move.size)
            elif vector and not attrs["axes"] and move.size is None:
                runs = [None] * (2 if role == "roi" else 1)
                inputs[position] = move.entries(vector, *runs) if vector.dims == (len(runs) * rank,) else vector
        listed = attrs["axes"] or (None if move.size is None else range(rank))
        attrs["axes"] = listed and tuple(move.axes(listed))

    return of_first_input(node, adapt, permutes=permutes, resamples=True)


def _batch_resize(batch: Batch) -> Any:
    """Other runtimes know images best, so the examples join the first axis where the node leaves that alone."""
    node, attrs = batch.node, batch.node.attrs
    given = {node.op.schema.parameter(i).name: i for i, x in enumerate(node.inputs) if present(x)}
    x, y = node.operands[0], node.output
    if not x.rank or not y.has_rank or attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
        return None
    scales = batch.inputs[given["scales"]].const if "scales" in given else None
    if attrs["axes"]:
        is_kept = 0 not in shapes.axis_indices(attrs["axes"], x.rank)
    elif "sizes" in given:
        is_kept = x.dims[0] == y.dims[0] and attrs["keep_aspect_ratio_policy"] == "stretch"
    else:
        is_kept = scales is not None and scales.flat[0] == 1
    if not is_kept or not batch.only(0):
        return None
    b, inputs = batch.b, {0: batch.merged(batch.inputs[0])}
    for role, position in given.items():
        if role == "input_shape" or (role == "sizes" and not attrs["axes"]):
            inputs[position] = b.Concat(b.Shape(inputs[0], end=1), batch.inputs[position][1:], axis=0)
    return batch.split(batch.apply(inputs)[0], size_of(b, batch.inputs[0], 1))


register(
    "Resize",
    attributes=_ATTRIBUTES,
    infer=_infer_resize,
    kernel=_resize,
    gradient=_resize_gradient,
    export=_export_resize,
    axes=_resized_axes,
    batch=_batch_resize,
    settings=(1, 2),
    widens=True,
)


def _infer_adjoint(
    dy: Value, shape: Value, roi: Any = None, scales: Any = None, sizes: Any = None, **attributes: Any
) -> TensorType:
    result = type_from_shape(dy, shape)
    if result.dims is not None and dy.has_rank:
        expected = [dims.unknown() if n is None else n for n in _resized_dims(result.dims, scales, sizes, attributes)]
        if len(expected) != dy.rank or any(map(dims.differ, expected, dy.dims)):
            raise Error(f"dY must have the resized shape, {shapes.describe(expected)}")
    return result


def _adjoint(
    dy: np.ndarray, shape: np.ndarray, roi: Any = None, scales: Any = None, sizes: Any = None, **attributes: Any
) -> np.ndarray:
    changes = resampling.axis_changes(shape.tolist(), roi, scales, sizes, attributes)
    return resampling.resize_gradient(dy, shape.tolist(), changes, Method.of(attributes))


def _export_adjoint(
    b: Builder, dy: Value, shape: Value, roi: Any = None, scales: Any = None, sizes: Any = None, **attributes: Any
) -> Value:
    """Resizing an identity matrix gives one axis's linear map, and a product with that is the axis's adjoint."""
    scales, sizes = None if present(sizes) else scales, present(sizes)
    roi = roi if attributes["coordinate_transformation_mode"] == "tf_crop_and_resize" else None
    listed = attributes.pop("axes")
    axes = range(dy.rank) if listed is None else shapes.axis_indices(listed, dy.rank)
    lengths = b.Gather(shape, list(axes))
    keeps_ratio = sizes is not None and attributes["keep_aspect_ratio_policy"] != "stretch"
    dx = dy
    for entry, axis in enumerate(axes):
        length, scale, size = (vector and vector[entry : entry + 1] for vector in (lengths, scales, sizes))
        start, end = (0.0, 1.0) if roi is None else (roi[entry : entry + 1], roi[len(axes) :][entry : entry + 1])
        whole = roi is None or (start.items, end.items) == ((0,), (1,))  # type: ignore[union-attr]
        same = scale.items == (1,) if scale else size.items is not None and size.items == length.items
        if whole and same and not keeps_ratio:
            continue
        cells = b.Range(0, b.Squeeze(length, [0]), 1)
        identity = cast(b, b.Equal(b.Unsqueeze(cells, [1]), cells), np.float32)
        region = roi and b.Concat(start, np.zeros(1, roi.dtype), end, np.ones(1, roi.dtype), axis=0)
        if keeps_ratio:
            matrix = _map_at_common_scale(b, identity, region, entry, lengths, sizes, attributes)
        else:
            factors = scale and b.Concat(scale, [1.0], axis=0)
            matrix = b.Resize(identity, region, factors, size and int_vector(b, [size, length]), **attributes)
        others = [other for other in range(dy.rank) if other != axis]
        product = b.Transpose(dx, perm=[*others, axis]) @ cast(b, matrix, dy.dtype)
        dx = b.Transpose(product, perm=np.argsort([*others, axis]))
    return b.Reshape(dx, shape, allowzero=1)


def _map_at_common_scale(
    b: Builder, identity: Value, region: Any, entry: int, lengths: Value, sizes: Value, attributes: Mapping[str, Any]
) -> Value:
    """Under an aspect-ratio policy one axis sets the scale of all, so a copy of that axis is resized alongside."""
    choose = b.ArgMin if attributes["keep_aspect_ratio_policy"] == "not_larger" else b.ArgMax
    leader = choose(cast(b, sizes, np.float32) / cast(b, lengths, np.float32))
    probe = b.Expand(b.Unsqueeze(identity, [0, 3]), b.Gather(lengths, leader))
    resized = b.Resize(probe, region, None, b.Gather(sizes, int_vector(b, [entry, leader])), axes=[2, 3], **attributes)
    return b.Transpose(resized[0, :, :, 0])


register(
    "ResizeGradient",
    Schema(
        "The adjoint of Resize: shares each cell of dY among the cells that it was interpolated from.",
        inputs=(
            Parameter("dY", FLOATS | tensors("complex64", "complex128")),
            INPUT_SHAPE,
            Parameter("roi", FLOATS, arity="optional"),
            Parameter("scales", tensors("float"), arity="optional"),
            Parameter("sizes", INDICES, arity="optional"),
        ),
        outputs=(Parameter("dX"),),
        attributes=_ATTRIBUTES,
    ),
    infer=_infer_adjoint,
    kernel=_adjoint,
    gradient=lambda b, node, dx: b.Resize(dx, *node.inputs[2:], **node.attrs),
    export=_export_adjoint,
    axes=_resized_axes,
    batch=_batch_resize,
)
