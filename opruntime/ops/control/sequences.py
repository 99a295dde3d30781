"""Sequences of tensors. At run time one is a list, which no kernel changes."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import (
    Builder,
    Dim,
    Node,
    NoGradient,
    SequenceType,
    TensorType,
    Type,
    Value,
    dims,
    register,
    shapes,
    types,
)
from opruntime.kernels import memory
from opruntime.ops.common import zeros_like
from opruntime.ops.control.bodies import close
from opruntime.ops.control.branch import check_single
from opruntime.ops.control.containers import loop_body, shaped_like
from opruntime.ops.control.merging import EmptySequenceType, content_type, item_type, merge, settled

_VIEW_BYTES = 128  # what a list pays for each array in it, however small


def _index(items: list[np.ndarray], position: np.ndarray | None, past_the_end: bool = False) -> int:
    """The position counted from the front. None is the last one allowed."""
    last = len(items) - 1 + past_the_end
    index = last if position is None else position.item()
    if not -len(items) <= index <= last:
        raise Error(f"position {index} is out of range for a sequence of {len(items)} items")
    return index + len(items) if index < 0 else index


def _from_front(b: Builder, sequence: Value, position: Value) -> Value:
    if position.const is not None and position.const.item() >= 0:
        return position
    position = b.Cast(position, to=np.int64)
    return b.Where(position < 0, position + b.SequenceLength(sequence), position)


register(
    "SequenceEmpty",
    infer=lambda *, dtype: EmptySequenceType(TensorType(types.FLOAT32 if dtype is None else dtype, None)),
    kernel=lambda *, dtype: [],
    gradient=NoGradient("it has no input", zero=True),
)

register(
    "SequenceLength",
    infer=lambda sequence: TensorType(types.INT64, []),
    kernel=lambda items: np.array(len(items), np.int64),
    gradient=NoGradient("its output is a count", zero=True),
)

register(
    "SequenceConstruct",
    infer=lambda *items: SequenceType(settled(functools.reduce(merge, (item.type for item in items)))),
    kernel=lambda *items: list(items),
    gradient=lambda b, node, dy: [shaped_like(b, b.SequenceAt(dy, i), item) for i, item in enumerate(node.inputs)],
)


# SequenceAt, SequenceInsert and SequenceErase


def _infer_at(sequence: Value, position: Value) -> TensorType:
    check_single(position, "the position")
    return item_type(sequence)


def _at_gradient(b: Builder, node: Node, dy: Value) -> Value:
    sequence, position = node.operands
    position = _from_front(b, sequence, position)
    return b.SequenceInsert(b.SequenceErase(b.ZeroSequence(sequence), position), dy, position)


register("SequenceAt", infer=_infer_at, kernel=lambda items, at: items[_index(items, at)], gradient=_at_gradient)


def _infer_insert(sequence: Value, item: Value, position: Value | None = None) -> Type:
    check_single(position, "the position")
    if item.dtype != item_type(sequence).dtype:
        raise Error("the new item must have the dtype of the others")
    return settled(merge(sequence.type, SequenceType(item.type)))


def _insert(items: list[np.ndarray], item: np.ndarray, position: np.ndarray | None = None) -> list[np.ndarray]:
    grown = list(items)
    grown.insert(_index(items, position, past_the_end=True), item)
    return grown


def _insert_gradient(b: Builder, node: Node, dy: Value) -> tuple[Value, Value]:
    position = node.input(2)
    # Counted from the back, the new item lies one further than the position that it was given.
    place = b.constant(np.int64(-1)) if position is None else b.Where(b.Less(position, 0), b.Sub(position, 1), position)
    return b.SequenceErase(dy, place), shaped_like(b, b.SequenceAt(dy, place), node.operands[1])


register("SequenceInsert", infer=_infer_insert, kernel=_insert, gradient=_insert_gradient)


def _infer_erase(sequence: Value, position: Value | None = None) -> Type:
    check_single(position, "the position")
    return content_type(sequence.type)


def _erase(items: list[np.ndarray], position: np.ndarray | None = None) -> list[np.ndarray]:
    index = _index(items, position)
    return items[:index] + items[index + 1 :]


def _erase_gradient(b: Builder, node: Node, dy: Value) -> Value:
    sequence, position = node.operands[0], node.input(1)
    erased = b.SequenceAt(sequence, position or -1)
    return b.SequenceInsert(dy, zeros_like(b, erased), position and _from_front(b, sequence, position))


register("SequenceErase", infer=_infer_erase, kernel=_erase, gradient=_erase_gradient)


# SplitToSequence


def _check_split(length: Dim, split: np.ndarray) -> None:
    if split.ndim == 0 and split <= 0:
        raise Error(f"split must be positive, not {split}")
    if split.ndim == 1 and (split.min(initial=0) < 0 or dims.differ(sum(split.tolist()), length)):
        raise Error(f"split must hold sizes that add up to {length}, not {split.tolist()}")


def _unbinds(split: np.ndarray | None, keepdims: int) -> bool:
    """Whether the parts lose the axis. ONNX ignores keepdims given a split, but torch's unbind gives a split of 1."""
    return not keepdims and (split is None or (split.ndim == 0 and split.item() == 1))


def _known_to_unbind(split: Value | None, keepdims: int) -> bool | None:
    """None where only a run can tell."""
    if split is None or split.const is not None:
        return _unbinds(split.const if split else None, keepdims)
    return False if keepdims or (split.has_rank and split.rank) else None


def _shared_part_size(length: Dim, split: Value) -> Dim | None:
    if split.const is None:
        return None
    _check_split(length, split.const)
    if split.rank == 0:
        return None if dims.exact_quotient(length, split.const.item()) is None else split.const.item()
    sizes = set(split.const.tolist())
    return sizes.pop() if len(sizes) == 1 else None


def _infer_split(x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> SequenceType:
    if split is not None and split.has_rank and split.rank > 1:
        raise Error("split must be a number or a vector")
    unbinds = _known_to_unbind(split, keepdims)
    if not x.has_rank or unbinds is None:
        return SequenceType(TensorType(x.dtype, None))
    axis = shapes.axis_index(axis, x.rank)
    part = [] if unbinds else [1 if split is None else _shared_part_size(x.dims[axis], split)]
    return SequenceType(TensorType(x.dtype, [*x.dims[:axis], *part, *x.dims[axis + 1 :]]))


def _split(x: np.ndarray, split: np.ndarray | None = None, *, axis: int, keepdims: int) -> list[np.ndarray]:
    axis = shapes.axis_index(axis, x.ndim)
    length, before = x.shape[axis], (slice(None),) * axis
    if split is not None:
        _check_split(length, split)
    if split is not None and split.ndim:
        edges = [0, *itertools.accumulate(split.tolist())]
        return [x[(*before, slice(start, stop))] for start, stop in itertools.pairwise(edges)]
    size = 1 if split is None else split.item()
    memory.check_size((length // size, _VIEW_BYTES), np.uint8)
    if _unbinds(split, keepdims):
        rows = np.moveaxis(x, axis, 0)
        return [rows[index, ...] for index in range(length)]
    return [x[(*before, slice(start, start + size))] for start in range(0, length, size)]


def _split_gradient(b: Builder, node: Node, dy: Value) -> Value:
    if (unbound := _known_to_unbind(node.input(1), node.attrs["keepdims"])) is None:
        raise Error("with keepdims=0, the parts' rank depends on a split that only a run can tell; set keepdims=1")
    return shaped_like(b, b.ConcatFromSequence(dy, axis=node.attrs["axis"], new_axis=int(unbound)), node.operands[0])


def _export_split(b: Builder, x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> Value | None:
    """Write it so that ONNX's text and ONNX Runtime agree on what keepdims does."""
    unbinds = _known_to_unbind(split, keepdims)
    if split is None or keepdims or unbinds is None:
        return None
    return b.SplitToSequence(x, axis=axis, keepdims=0) if unbinds else b.SplitToSequence(x, split, axis=axis)


register("SplitToSequence", infer=_infer_split, kernel=_split, gradient=_split_gradient, export=_export_split)


# ConcatFromSequence


def _infer_concat(sequence: Value, *, axis: int, new_axis: int) -> TensorType:
    item = item_type(sequence)
    if item.dims is None:
        return item
    axis = shapes.axis_index(axis, len(item.dims) + bool(new_axis))
    return TensorType(item.dtype, [*item.dims[:axis], None, *item.dims[axis + (not new_axis) :]])


def _concat(items: Sequence[np.ndarray], *, axis: int, new_axis: int) -> np.ndarray:
    if not items:
        raise Error("the sequence is empty")
    axis = shapes.axis_index(axis, items[0].ndim + bool(new_axis))
    parts = [np.expand_dims(item, axis) for item in items] if new_axis else items
    shape: list[Any] = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return np.concatenate(parts, axis, out=memory.empty(shape, parts[0].dtype))


def _concat_gradient(b: Builder, node: Node, dy: Value) -> Value:
    sequence, axis = node.operands[0], node.attrs["axis"]
    if node.attrs["new_axis"]:
        return b.SplitToSequence(dy, axis=axis, keepdims=0)
    body, position, condition = loop_body(b)
    size = body.Gather(body.Shape(body.SequenceAt(sequence, position)), axis)
    sizes = b.Loop(b.SequenceLength(sequence), True, body=close(body, [condition, size]))
    return b.SplitToSequence(dy, sizes, axis=axis)


register("ConcatFromSequence", infer=_infer_concat, kernel=_concat, gradient=_concat_gradient, kind="move")
