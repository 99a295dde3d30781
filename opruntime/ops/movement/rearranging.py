"""Operators that move, keep or mark elements by a fixed pattern of positions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Dim, Node, TensorType, Value, dims, register, shapes
from opruntime.ir.types import INT64
from opruntime.kernels import elementwise, memory
from opruntime.kernels.precision import accumulator
from opruntime.ops.batching import Batch, folded, leading
from opruntime.ops.common import cast, reshape, shape_of, size_of
from opruntime.ops.windows.padding import fill_value

# DepthToSpace and SpaceToDepth

_BLOCK_MODE = {"mode": Attribute("string", "DCR", choices=("DCR", "CRD"))}
_TO_SPACE = {"DCR": (0, 3, 4, 1, 5, 2), "CRD": (0, 1, 4, 2, 5, 3)}
"""From the six axes that the depth unfolds to, to (batch, channel, row, row in block, column, column in block)."""


def _image_sizes(b: Builder, x: Value, blocksize: int) -> list[Any]:
    if blocksize < 1:
        raise Error(f"blocksize must be positive, not {blocksize}")
    if not x.has_rank:
        return [b.Shape(x, start=axis, end=axis + 1) for axis in range(4)]
    if x.rank != 4:
        raise Error(f"the input must have rank 4, not {x.rank}")
    return [size_of(b, x, axis) for axis in range(4)]


def _blocks(b: Builder, size: int | Value, block: int, what: str) -> int | Value:
    if not isinstance(size, int):
        return b.Div(size, block)
    if size % block:
        raise Error(f"the {what}, {size}, must be a multiple of {block}")
    return size // block


def _shuffle(b: Builder, x: Value, unfolded: Sequence[Any], perm: Any, folded: Sequence[Any]) -> Value:
    moved = b.Transpose(reshape(b, x, *unfolded), perm=perm)
    return reshape(b, moved, *folded)


def _expand_depth_to_space(b: Builder, x: Value, *, blocksize: int, mode: str) -> Value:
    batch, depth, height, width = _image_sizes(b, x, blocksize)
    channels = _blocks(b, depth, blocksize**2, "depth")
    parts = (blocksize, blocksize, channels) if mode == "DCR" else (channels, blocksize, blocksize)
    folded = (batch, channels, height * blocksize, width * blocksize)
    return _shuffle(b, x, (batch, *parts, height, width), _TO_SPACE[mode], folded)


def _expand_space_to_depth(b: Builder, x: Value, *, blocksize: int, mode: str) -> Value:
    batch, channels, height, width = _image_sizes(b, x, blocksize)
    rows, columns = _blocks(b, height, blocksize, "height"), _blocks(b, width, blocksize, "width")
    unfolded = (batch, channels, rows, blocksize, columns, blocksize)
    return _shuffle(b, x, unfolded, np.argsort(_TO_SPACE[mode]), (batch, channels * blocksize**2, rows, columns))


def _export_space_to_depth(b: Builder, x: Value, *, blocksize: int, mode: str) -> Value | None:
    """Only the newest opsets have a mode here."""
    return None if mode == "DCR" else _expand_space_to_depth(b, x, blocksize=blocksize, mode=mode)


register(
    "DepthToSpace",
    attributes=_BLOCK_MODE,
    expand=_expand_depth_to_space,
    gradient=lambda b, node, dy: b.SpaceToDepth(dy, **node.attrs),
    kind="move",
    batch=folded(),
    images=(0,),
)

register(
    "SpaceToDepth",
    attributes=_BLOCK_MODE,
    expand=_expand_space_to_depth,
    export=_export_space_to_depth,
    gradient=lambda b, node, dy: b.DepthToSpace(dy, **node.attrs),
    kind="move",
    batch=folded(),
    images=(0,),
)


# Trilu


def _check_matrices(shape: Sequence[Dim]) -> None:
    if len(shape) < 2:
        raise Error(f"the input must have rank 2 or more, not {len(shape)}")


def _infer_trilu(x: Value, k: Value | None = None, *, upper: int) -> TensorType:
    if x.has_rank:
        _check_matrices(x.dims)
    return x.tensor_type


def _trilu(x: np.ndarray, k: np.ndarray | None = None, *, upper: int) -> np.ndarray:
    _check_matrices(x.shape)
    rows, columns = x.shape[-2:]
    diagonal = 0 if k is None else min(max(k.item(), -rows), columns)
    offsets = np.arange(-rows, columns)
    kept = offsets >= diagonal if upper else offsets <= diagonal

    def by_diagonal(flags: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(flags, columns)[:0:-1]

    if x.dtype.kind not in "biuf":
        return np.where(by_diagonal(kept), x, fill_value(None, x.dtype))
    bits = np.dtype(f"u{x.itemsize}")  # multiplying the bits clears NaN and infinity too
    return elementwise.threaded(np.multiply)(x.view(bits), by_diagonal(kept.astype(bits))).view(x.dtype)


register(
    "Trilu",
    infer=_infer_trilu,
    kernel=_trilu,
    gradient=lambda b, node, dy: b.Trilu(dy, node.input(1), **node.attrs),
    kind="move",
    batch=leading(),
)


# ReverseSequence


def _check_sequences(shape: Sequence[Dim], lengths: Sequence[Dim], batch_axis: int, time_axis: int) -> None:
    _check_matrices(shape)
    if {batch_axis, time_axis} != {0, 1}:
        raise Error("batch_axis and time_axis must be 0 and 1, in either order")
    shapes.same_shape(lengths, [shape[batch_axis]], "the shape of sequence_lens and the batch size")


def _infer_reverse_sequence(x: Value, lengths: Value, **axes: int) -> TensorType:
    _check_sequences(x.dims, lengths.dims, **axes)
    return x.tensor_type


def _reverse_sequence(x: np.ndarray, lengths: np.ndarray, *, batch_axis: int, time_axis: int) -> np.ndarray:
    _check_sequences(x.shape, lengths.shape, batch_axis, time_axis)
    if np.any((lengths < 0) | (lengths > x.shape[time_axis])):
        raise Error(f"sequence_lens must be between 0 and {x.shape[time_axis]}")
    times, samples = np.arange(x.shape[time_axis])[:, None], np.arange(len(lengths))
    sources = np.where(times < lengths, lengths - 1 - times, times)
    return x[sources, samples] if time_axis == 0 else x[samples[:, None], sources.T]


def _batch_reverse_sequence(batch: Batch) -> Value:
    axis, lengths = batch.node.attrs["batch_axis"], batch.full(1)
    (y,) = batch.apply({0: batch.merged(batch.full(0), axis), 1: batch.merged(lengths)})
    return batch.split(y, size_of(batch.b, lengths, 1), axis)


register(
    "ReverseSequence",
    infer=_infer_reverse_sequence,
    kernel=_reverse_sequence,
    gradient=lambda b, node, dy: b.ReverseSequence(dy, node.inputs[1], **node.attrs),
    kind="move",
    batch=_batch_reverse_sequence,
)


# OneHot


def _with_classes(shape: Sequence[Dim], classes: Dim | None, axis: int) -> tuple[Any, ...]:
    if classes is not None and dims.below(classes, 0):
        raise Error(f"depth must not be negative, but is {classes}")
    axis = shapes.axis_index(axis, len(shape) + 1)
    return (*shape[:axis], classes, *shape[axis:])


def _infer_one_hot(indices: Value, depth: Value, values: Value, *, axis: int) -> TensorType:
    for value, size in ((depth, 1), (values, 2)):
        if value.has_rank and dims.differ(dims.product(value.dims), size):
            raise Error("depth must hold one number, and values two: off, then on")
    classes = depth.items[0] if depth.items else None
    if depth.const is not None:
        classes = int(depth.const.item())  # it may be given as a float
    return TensorType(values.dtype, _with_classes(indices.dims, classes, axis))


def _one_hot(indices: np.ndarray, depth: np.ndarray, values: np.ndarray, *, axis: int) -> np.ndarray:
    classes = int(depth.item())
    y = memory.empty(_with_classes(indices.shape, classes, axis), values.dtype)
    y[...], on = values.reshape(2)
    chosen = indices.astype(INT64)
    marked = (chosen >= (0 if indices.dtype.kind == "u" else -classes)) & (chosen < classes)
    np.moveaxis(y, axis, -1)[marked, chosen[marked]] = on
    return y


def _one_hot_gradient(b: Builder, node: Node, dy: Value) -> tuple[Value | None, ...]:
    indices, depth, values = node.operands
    flags = b.OneHot(cast(b, indices, INT64), cast(b, depth, INT64), np.array([0, 1], np.float32), **node.attrs)
    wide = cast(b, dy, accumulator(dy.dtype))
    sums = [b.Reshape(b.ReduceSum(b.Where(b.Equal(flags, flag), wide, 0)), [1]) for flag in (0, 1)]
    return None, None, b.Reshape(cast(b, b.Concat(*sums, axis=0), dy.dtype), shape_of(b, values))


register(
    "OneHot",
    infer=_infer_one_hot,
    kernel=_one_hot,
    gradient=_one_hot_gradient,
    kind="move",
    batch=leading(axis="axis"),
    settings=(1, 2),
)
