"""RoiAlign, MaxRoiPool and NonMaxSuppression. The pools' gradients follow from their expansions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Dim, NoGradient, TensorType, Value, dims, register, shapes
from opruntime.kernels import memory, regions, suppression
from opruntime.kernels.precision import accumulator
from opruntime.ops.common import cast, int_vector, reshape, size_of

_ANY_ROOM = 2**31 - 1


def _read_taps(b: Builder, x: Value, images: Value, ys: Value, xs: Value) -> Value:
    """[regions, bins down, bins across, taps, channels], from each axis's cells as [regions, bins, taps].

    The cell just past the end of an axis reads zero.
    """
    height, width = size_of(b, x, 2) + 1, size_of(b, x, 3) + 1
    rows = b.Flatten(b.Transpose(b.Pad(x, [0, 0, 0, 0, 0, 0, 1, 1]), perm=[0, 2, 3, 1]), axis=-1)
    lines = (b.Unsqueeze(images, [1, 2]) * height + ys) * width
    return b.Gather(cast(b, rows, accumulator(x.dtype)), _combine(b, b.Add, lines, xs))


def _combine(b: Builder, how: Any, down: Value, across: Value) -> Value:
    """Every pair of a tap down and a tap across, as [regions, bins down, bins across, taps]."""
    pairs = how(b.Unsqueeze(down, [2, 4]), b.Unsqueeze(across, [1, 3]))
    leading = [size_of(b, pairs, axis) for axis in range(3)]
    return reshape(b, pairs, *leading, size_of(b, down, 2) * size_of(b, across, 2))


def _pooled(b: Builder, values: Value, mode: str, like: Value) -> Value:
    if mode == "max":  # by position, so that the gradient goes to the first of equal maxima
        values = b.GatherElements(values, b.ArgMax(values, axis=3), axis=3)
    return cast(b, b.Transpose(b.ReduceSum(values, [3], keepdims=0), perm=[0, 3, 1, 2]), like.dtype)


def _count_to(count: int, dtype: np.dtype) -> np.ndarray:
    memory.check_size([count], dtype)
    return np.arange(count, dtype=dtype)


def _sample_numbers(b: Builder, counts: Value) -> Value:
    """0, 1, ... for as many samples as any bin takes, and at least one."""
    most = b.Max(b.ReduceMax(cast(b, counts, np.int64), keepdims=0), 1)
    return cast(b, b.Range(0, most, 1), counts.dtype)


def _scaled_corners(b: Builder, rois: Value, spatial_scale: float) -> Value:
    return b.Unsqueeze(cast(b, rois, accumulator(rois.dtype)) * spatial_scale, [1, 2])


def _infer_roi_align(x: Value, rois: Value, batch_indices: Value, **attributes: Any) -> TensorType:
    shape = regions.output_shape(x.dims, rois.dims, 4, (attributes["output_height"], attributes["output_width"]))
    shapes.same_shape(batch_indices.dims, shape[:1], "the shape of batch_indices and the number of regions")
    return TensorType(x.dtype, shape)


def _expand_roi_align(b: Builder, x: Value, rois: Value, batch_indices: Value, **attributes: Any) -> Value:
    centred, ratio = attributes["coordinate_transformation_mode"] == "half_pixel", attributes["sampling_ratio"]
    corners = _scaled_corners(b, rois, attributes["spatial_scale"]) - 0.5 * centred
    cells, weights = [], []
    for axis, column, bins in ((2, 1, attributes["output_height"]), (3, 0, attributes["output_width"])):
        start = corners[..., column]
        extent = corners[..., column + 2] - start
        step = (extent if centred else b.Max(extent, 1)) / bins
        count = b.constant(ratio, dtype=step.dtype) if ratio > 0 else b.Ceil(step)
        numbers = b.constant(_count_to(ratio, step.dtype)) if ratio > 0 else _sample_numbers(b, count)
        # A region with fewer samples than the most repeats its last one, which an average then leaves out.
        divisor = b.Max(count, 1)
        offsets = (b.Min(numbers, divisor - 1) + 0.5) * step / divisor
        position = start + _count_to(bins, step.dtype)[:, None] * step + offsets
        length = cast(b, int_vector(b, [size_of(b, x, axis)]), step.dtype)
        inside = (position >= -1) & (position <= length) & (count > 0)
        position = b.Min(b.Max(position, 0), length - 1)
        before = b.Floor(position)
        pair = [b.Where(inside, cell, length) for cell in (before, b.Min(before + 1, length - 1))]
        cells.append(cast(b, b.Concat(*pair, axis=2), np.int64))
        share = cast(b, numbers < count, step.dtype) / divisor if attributes["mode"] == "avg" else 1
        weights.append(b.Concat((1 - (position - before)) * share, (position - before) * share, axis=2))
    values = _read_taps(b, x, batch_indices, *cells) * b.Unsqueeze(_combine(b, b.Mul, *weights), [4])
    return _pooled(b, values, attributes["mode"], x)


register(
    "RoiAlign",
    attributes={
        "mode": Attribute("string", "avg", choices=("avg", "max")),
        "coordinate_transformation_mode": Attribute(
            "string", "half_pixel", choices=("half_pixel", "output_half_pixel")
        ),
    },
    infer=_infer_roi_align,
    kernel=regions.roi_align,
    expand=_expand_roi_align,
    images=(0,),
)


def _expand_max_roi_pool(
    b: Builder, x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float
) -> Value:
    scaled = _scaled_corners(b, rois, spatial_scale)
    corners = b.Sign(scaled) * b.Floor(abs(scaled) + 0.5)
    cells = []
    for axis, column, bins in zip((2, 3), (2, 1), pooled_shape):
        start = corners[..., column]
        length = cast(b, int_vector(b, [size_of(b, x, axis)]), start.dtype)
        step = b.Max(corners[..., column + 2] - start + 1, 1) / bins
        edges = _count_to(bins + 1, step.dtype)[:, None] * step
        first = b.Min(b.Max(start + b.Floor(edges[:, :-1]), 0), length)
        stop = b.Min(b.Max(start + b.Ceil(edges[:, 1:]), 0), length)
        along = b.Min(first + _sample_numbers(b, stop - first), stop - 1)
        cells.append(cast(b, b.Where(stop > first, along, length), np.int64))
    return _pooled(b, _read_taps(b, x, cast(b, rois[:, 0], np.int64), *cells), "max", x)


register(
    "MaxRoiPool",
    infer=lambda x, rois, *, pooled_shape, spatial_scale: TensorType(
        x.dtype, regions.output_shape(x.dims, rois.dims, 5, pooled_shape)
    ),
    kernel=regions.max_roi_pool,
    expand=_expand_max_roi_pool,
    images=(0,),
)


def _check_candidates(boxes: Sequence[Dim], scores: Sequence[Dim]) -> None:
    if len(scores) != 3:
        raise Error("scores must be [images, classes, boxes]")
    shapes.same_shape(boxes, (scores[0], scores[2], 4), "the shape of boxes and [images, boxes, 4]")


def _infer_suppression(boxes: Value, scores: Value, *_: Any, center_point_box: int, room: int) -> TensorType:
    if room < 0:
        raise Error(f"room must not be negative, but is {room}")
    if boxes.has_rank and scores.has_rank:
        _check_candidates(boxes.dims, scores.dims)
    return TensorType(np.int64, [_padded_rows(scores.dims, room) if room and scores.has_rank else None, 3])


def _padded_rows(scores: Sequence[Dim], room: int) -> Any:
    return scores[0] * scores[1] * dims.minimum(room, scores[2])


def _suppress(
    boxes: np.ndarray,
    scores: np.ndarray,
    limit: Any = None,
    iou: Any = None,
    score: Any = None,
    *,
    center_point_box: int,
    room: int,
) -> np.ndarray:
    _check_candidates(boxes.shape, scores.shape)
    limit, iou, score = (None if x is None or not x.size else x.item() for x in (limit, iou, score))
    if not 0 <= (iou or 0) <= 1:
        raise Error(f"iou_threshold must be between 0 and 1, not {iou}")
    limit = min(limit or 0, room or _ANY_ROOM)
    rows = suppression.suppress(boxes, scores, limit, iou or 0.0, score, bool(center_point_box))
    return (
        np.pad(rows, [(0, _padded_rows(scores.shape, room) - len(rows)), (0, 0)], constant_values=-1) if room else rows
    )


def _expand_suppression(
    b: Builder, boxes: Value, scores: Value, limit: Any = None, *thresholds: Any, **attributes: Any
) -> Value:
    """Generated code needs a result whose shape follows from its inputs' shapes."""
    if attributes["room"] or limit is None:
        raise Error("it is as simple as it can be")
    room = _ANY_ROOM if limit.const is None else int(limit.const.max(initial=1).clip(1, _ANY_ROOM))
    rows = b.NonMaxSuppression(boxes, scores, limit, *thresholds, **{**attributes, "room": room})
    return b.Compress(rows, rows[:, 0] >= 0, axis=0)


def _export_suppression(
    b: Builder, boxes: Value, scores: Value, limit: Any = None, *thresholds: Any, **attributes: Any
) -> Any:
    if not (room := attributes["room"]):
        return None
    rows = b.NonMaxSuppression(boxes, scores, limit and b.Min(limit, room), *thresholds, **{**attributes, "room": 0})
    wanted = b.ReduceProd(b.Min(b.Shape(scores), np.array([_ANY_ROOM, _ANY_ROOM, room])))
    return b.Pad(rows, int_vector(b, [0, 0, wanted - b.Shape(rows, end=1), 0]), -1)


register(
    "NonMaxSuppression",
    # With `room`, a class keeps at most that many boxes, and rows of -1 fill up what the classes leave.
    attributes={"center_point_box": Attribute("int", 0, choices=(0, 1)), "room": Attribute("int", 0)},
    infer=_infer_suppression,
    kernel=_suppress,
    expand=_expand_suppression,
    export=_export_suppression,
    gradient=NoGradient("its output is indices", zero=True),
    counts=(0, 1, 2, 3, 4),
    searches=True,
)
