"""Operators that join, part or repeat whole tensors."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime import limits
from opruntime.errors import Error
from opruntime.ir import (
    Attribute,
    Builder,
    Dim,
    Node,
    TensorType,
    Value,
    assumptions,
    dims,
    proofs,
    register,
    registry,
    shapes,
)
from opruntime.kernels import memory
from opruntime.kernels.pool import GRAIN, parallel_for
from opruntime.ops.axes import Axes, along_an_axis, move_axis, to_a_shape
from opruntime.ops.batching import Batch
from opruntime.ops.common import entries, int_vector, moves_contents, reshape, shape_of, size_of, zeros_like

# Concat


def _joined(parts: Sequence[Sequence[Any]], axis: int) -> list[Any]:
    axis = shapes.axis_index(axis, len(parts[0]))
    others: Sequence[Dim] = (*parts[0][:axis], *parts[0][axis + 1 :])
    for part in parts[1:]:
        if len(part) != len(parts[0]):
            raise Error(f"its inputs must have one rank, not {len(parts[0])} and {len(part)}")
        others = shapes.same_shape(others, (*part[:axis], *part[axis + 1 :]), f"the sizes beside axis {axis}")
    return [*others[:axis], sum(part[axis] for part in parts), *others[axis:]]


def _may_join(parts: Sequence[Sequence[Dim]], axis: int) -> bool:
    """Whether the sizes beside the axis can be taken to agree."""
    along = shapes.axis_index(axis, len(parts[0]))
    pairs = (pair for part in parts[1:] for i, pair in enumerate(zip(part, parts[0])) if i != along)
    return all(not dims.differ(a, b) and proofs.plausible(a, exactly=b) for a, b in pairs)


def _infer_concat(*inputs: Value, axis: int, skip_if_empty: Sequence[int] | None = None) -> TensorType:
    ranked = [x.dims for x in inputs if x.has_rank]
    if not ranked:
        return inputs[0].tensor_type
    if skip_if_empty and not _may_join(ranked, axis):  # only a run can tell whether an empty input is the reason
        return TensorType(inputs[0].dtype, shapes.unknown(len(ranked[0])))
    sizes = _joined(ranked, axis)
    along = axis % len(sizes)
    beside = [(size, sizes[i]) for part in ranked for i, size in enumerate(part) if i != along]
    if len(ranked) < len(inputs) or not all(proofs.plausible(joined, exactly=size) for size, joined in beside):
        sizes[axis] = None
    return TensorType(inputs[0].dtype, sizes)


def _concat(*arrays: np.ndarray, axis: int, skip_if_empty: Sequence[int] | None = None) -> np.ndarray:
    if skip_if_empty:
        skipped = {i for i in skip_if_empty if i < len(arrays) and arrays[i].shape[axis] == 0}
        arrays = tuple(x for i, x in enumerate(arrays) if i not in skipped) or arrays
    if sum(x.size for x in arrays) < GRAIN:
        return np.concatenate(arrays, axis)
    y = memory.empty(_joined([x.shape for x in arrays], axis), arrays[0].dtype)
    places = _cut(y, [x.shape[axis] for x in arrays], axis)

    def copy(some: slice) -> None:
        for place, x in zip(places[some], arrays[some]):
            place[...] = x

    parallel_for(len(arrays), copy, y.size)
    return y


def _concat_gradient(b: Builder, node: Node, dy: Value) -> tuple[Value, ...]:
    axis = node.attrs["axis"]
    lengths = [size_of(b, x, axis) if x.has_rank else b.Gather(b.Shape(x), [axis]) for x in node.operands]
    parts = registry.as_tuple(b.Split(dy, int_vector(b, lengths), axis=axis, outputs=len(lengths)))
    skippable = set(node.attrs["skip_if_empty"] or ())
    return tuple(
        b.Reshape(part, shape_of(b, x), allowzero=1) if i in skippable else part
        for i, (part, x) in enumerate(zip(parts, node.operands))
    )


def _export_concat(b: Builder, *inputs: Value, axis: int, skip_if_empty: Sequence[int] | None) -> Value | None:
    """Whether empty inputs are skipped is left to the runtime, as it was in the file that the node came from."""
    return None if skip_if_empty is None else b.Concat(*inputs, axis=axis)


register(
    "Concat",
    attributes={"skip_if_empty": Attribute("ints")},
    infer=_infer_concat,
    contents=moves_contents(_concat, data_inputs=None),
    kernel=_concat,
    gradient=_concat_gradient,
    export=_export_concat,
    kind="move",
    axes=lambda node: Axes(node.output.rank, range(len(node.inputs)), [0], move_axis),
)


# Split


def _cut(x: np.ndarray, lengths: Sequence[int], axis: int) -> tuple[np.ndarray, ...]:
    before = (slice(None),) * shapes.axis_index(axis, x.ndim)
    ends = itertools.accumulate(lengths)
    return tuple(x[(*before, slice(end - length, end))] for length, end in zip(lengths, ends))


def _part_lengths(total: Any, listed: Sequence[Any] | None, count: int) -> list[Any]:
    if listed is None:
        usual = dims.ceil_divide(total, count)
        listed = [usual] * (count - 1) + [total - usual * (count - 1)]
    if len(listed) != count:
        raise Error(f"split lists {len(listed)} parts for {count} outputs")
    if dims.differ(sum(listed), total) or any(dims.below(length, 0) for length in listed):
        raise Error(f"an axis of size {total} cannot be split into {shapes.describe(listed)}")
    return list(listed)


def _part_count(split: Value | None, num_outputs: int | None, output_count: int | None) -> int:
    if split is not None and num_outputs is not None:
        raise Error("give either split or num_outputs, not both")
    count = num_outputs
    if split is not None and split.has_rank and isinstance(length := dims.product(split.dims), int):
        count = length
    count = output_count if count is None else count
    if count is None:
        raise Error("the number of parts is unknown; give split, num_outputs or outputs")
    if not 1 <= count <= limits.expanded_nodes or output_count not in (None, count):
        raise Error(f"it cannot make {count} parts" + (f" for {output_count} outputs" if output_count else ""))
    return count


def _infer_split(
    x: Value, split: Value | None = None, *, axis: int, num_outputs: int | None, output_count: int | None
) -> list[TensorType]:
    count = _part_count(split, num_outputs, output_count)
    if not x.has_rank:
        return [x.tensor_type] * count
    axis = shapes.axis_index(axis, x.rank)
    total, lengths = x.dims[axis], [None] * count
    if split is None and assumptions.current.get() is not None and proofs.equal(total % count, 0):
        lengths = [total // count] * count  # type: ignore[list-item]
    elif split is None or split.items is not None:
        known = _part_lengths(total, None if split is None else split.items, count)
        if proofs.plausible(sum(known), exactly=total) and all(map(proofs.plausible, known)):
            lengths = known
    return [TensorType(x.dtype, (*x.dims[:axis], length, *x.dims[axis + 1 :])) for length in lengths]


def _split(
    x: np.ndarray, split: np.ndarray | None = None, *, axis: int, num_outputs: int | None, output_count: int
) -> tuple[np.ndarray, ...]:
    total = x.shape[shapes.axis_index(axis, x.ndim)]
    return _cut(x, _part_lengths(total, None if split is None else split.ravel().tolist(), output_count), axis)


def _split_contents(*inputs: Value | None, output_count: int, **attributes: Any) -> Any:
    return moves_contents(_split)(*inputs, output_count=output_count, **attributes)


def _export_split(
    b: Builder, x: Value, split: Value | None = None, *, axis: int, num_outputs: int | None, output_count: int
) -> Any:
    """ONNX does not take the number of parts from the outputs."""
    return b.Split(x, axis=axis, num_outputs=output_count) if split is None and num_outputs is None else None


def _split_gradient(b: Builder, node: Node, dys: Sequence[Value | None]) -> Value:
    return b.Concat(*(dy or zeros_like(b, y) for dy, y in zip(dys, node.outputs)), axis=node.attrs["axis"])


def _whole_part(b: Builder, node: Node, x: Value, split: Value | None = None) -> tuple[Value, ...] | None:
    """One part is the whole where the others are empty, as in the gradient of a Concat to an empty cache."""
    if split is None or split.items is None or not x.has_rank or len(split.items) != len(node.outputs):
        return None
    axis = node.attrs["axis"]
    if [size for size in split.items if size != 0] != [x.dims[shapes.axis_index(axis, x.rank)]]:
        return None
    return tuple(b.Slice(x, [0], [0], [axis]) if size == 0 else x for size in split.items)


register(
    "Split",
    infer=_infer_split,
    contents=_split_contents,
    kernel=_split,
    export=_export_split,
    gradient=_split_gradient,
    simplify=_whole_part,
    kind="move",
    axes=along_an_axis,
)


# Expand


def _infer_expand(x: Value, shape: Value) -> TensorType:
    target = entries(shape)
    if target is None or not x.has_rank:
        return TensorType(x.dtype, None)
    if any(dims.below(size, 0) for size in target):
        raise Error(f"shape {shapes.describe(target)} has a negative size")
    if shape.items is None or not all(map(proofs.plausible, target)):
        # Only a run can tell the target, but it cannot change a size other than 1.
        aligned = (1,) * (len(target) - x.rank) + x.dims
        untouched = len(aligned) - len(target)
        return TensorType(x.dtype, [n if i < untouched or dims.differ(n, 1) else None for i, n in enumerate(aligned)])
    return TensorType(x.dtype, shapes.broadcast(x.dims, target))


def _expand(x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    sizes: Any = shapes.broadcast(x.shape, shape.ravel().tolist())
    memory.check_size(sizes, x.dtype)
    return np.broadcast_to(x, sizes)


def _batch_expand(batch: Batch) -> Any:
    y = batch.node.output
    return batch.apply({0: batch.aligned(0, y.rank)}) if batch.only(0) and y.has_rank else None


register(
    "Expand",
    infer=_infer_expand,
    contents=moves_contents(_expand),
    kernel=_expand,
    gradient=lambda b, node, dy: dy,
    broadcasts=True,
    kind="move",
    axes=to_a_shape(1),
    batch=_batch_expand,
)


# Tile


def _tiled(shape: Sequence[Dim], repeats: Sequence[Dim]) -> list[Any]:
    if len(repeats) != len(shape) or any(dims.below(count, 0) for count in repeats):
        raise Error(f"repeats needs a count for each of {len(shape)} axes, not {shapes.describe(repeats)}")
    return [size * count for size, count in zip(shape, repeats)]


def _infer_tile(x: Value, repeats: Value) -> TensorType:
    counts = entries(repeats)
    if counts is None or not x.has_rank:
        return TensorType(x.dtype, [None] * x.rank if x.has_rank else counts and [None] * len(counts))
    sizes = _tiled(x.dims, counts)
    known = repeats.items is not None and all(map(proofs.plausible, counts))
    return TensorType(x.dtype, sizes if known else [None] * x.rank)


def _tile(x: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    counts = repeats.ravel().tolist()
    memory.check_size(_tiled(x.shape, counts), x.dtype)
    return np.tile(x, counts)


def _expand_tile(b: Builder, x: Value, repeats: Value) -> Value:
    """Put a new axis before each repeated one, broadcast it, and merge the two."""
    known = repeats.items or [None] * x.rank
    counts = [count if isinstance(count, int) else b.Gather(repeats, [axis]) for axis, count in enumerate(known)]
    new_axes: list[int] = []
    factors: list[int | Value] = []
    for count in counts:
        if count != 1:
            new_axes.append(len(factors))
            factors.append(count)
        factors.append(1)
    if not new_axes:
        return b.Identity(x)
    sizes = [size_of(b, x, axis) * count for axis, count in enumerate(counts)]
    return reshape(b, b.Expand(b.Unsqueeze(x, new_axes), int_vector(b, factors)), *sizes)


register(
    "Tile",
    infer=_infer_tile,
    contents=moves_contents(_tile),
    kernel=_tile,
    expand=_expand_tile,
    kind="move",
    axes=to_a_shape(1),
)
