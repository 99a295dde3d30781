"""Operators that keep every element and change only how they are addressed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Node, TensorType, Value, assumptions, dims, proofs, register, shapes
from opruntime.ir.inference import symbolic_array
from opruntime.ops.axes import Axes, elementwise, reduction
from opruntime.ops.batching import Batch, leading
from opruntime.ops.common import entries, moves_contents, pass_on, reshape, same_type, shape_of, sizes_of


def _same_contents(x: Value, *_: Value | None, **__: Any) -> np.ndarray | None:
    """The Builder gives contents the output's shape."""
    return symbolic_array(x)


def _reshape_back(b: Builder, node: Node, dy: Value) -> Value:
    return b.Reshape(dy, shape_of(b, node.operands[0]), allowzero=1)


register(
    "Identity",
    infer=same_type,
    contents=_same_contents,
    kernel=lambda x: x,
    gradient=lambda b, node, dy: dy,
    kind="reshape",
    axes=elementwise,
    simplify=pass_on,
)


# Reshape


def _reshaped(old: Sequence[Dim], requested: Sequence[Dim], allowzero: int) -> list[Dim]:
    """The requested shape with its 0s and its -1 worked out."""
    if requested.count(-1) > 1 or any(dims.below(size, -1) for size in requested):
        raise Error(f"a shape holds sizes and at most one -1, not {shapes.describe(requested)}")
    if not allowzero and 0 in requested[len(old) :]:
        raise Error(f"a 0 in {shapes.describe(requested)} copies an axis that the input lacks; see allowzero")
    new = [old[axis] if size == 0 and not allowzero else size for axis, size in enumerate(requested)]
    if -1 in new:
        if allowzero and 0 in new:
            raise Error(f"with allowzero, the -1 in {shapes.describe(requested)} could be any size")
        # Empty axes on both sides cancel, so that [0, -1] flattens an empty batch as it does any other.
        total = dims.product(size for size in old if size != 0 or 0 not in new)
        rest = dims.product(size for size in new if size not in (0, -1))
        new[new.index(-1)] = total // rest
    if dims.differ(dims.product(old), dims.product(new)):
        raise Error(f"shape {shapes.describe(old)} cannot be reshaped to {shapes.describe(requested)}")
    return new


def _meaning(entry: Dim, axis: int, old: Sequence[Dim], allowzero: int) -> Dim | None:
    """An entry of a requested shape as a size, a 0 or a -1. None where only a run can tell which of them it is."""
    if isinstance(entry, int) or (entry in old if allowzero else entry in old[axis : axis + 1]):
        return entry
    if proofs.at_least(entry, 0 if allowzero else 1):
        return entry
    for special in (0, -1):
        if proofs.equal(entry, special):
            return special
    # Only an empty tensor can make a 0 of it.
    return entry if entry in old or dims.at_least(entry, 0) else None


def _known_entries(vector: Value) -> list[Dim | None]:
    """The entries of a vector of known length, with None for each that only a run can tell."""
    if vector.items is not None:
        return list(vector.items)
    if vector.producer is not None and vector.producer.op.name == "Concat":
        return [entry for part in vector.producer.operands for entry in _known_entries(part)]
    return [None] * len(entries(vector) or ())


def _infer_reshape(x: Value, shape: Value, *, allowzero: int) -> TensorType:
    if entries(shape) is None:
        return TensorType(x.dtype, None)
    old = x.dims if x.has_rank else ()
    known = _known_entries(shape)
    meanings = [entry and _meaning(entry, axis, old, allowzero) for axis, entry in enumerate(known)]
    # A lone doubtful entry must come to what the others leave, as a -1 does.
    requested = [-1 if size is None else size for size in meanings]
    solvable = requested.count(-1) == 1 and not (allowzero and 0 in requested) and assumptions.current.get() is None
    if not x.has_rank or (None in meanings and not solvable):
        # A plan takes a Reshape whose sizes are all known for a view, and would never see a doubtful entry.
        copied = [] if allowzero else old
        stated = [copied[axis] if size == 0 and axis < len(copied) else size for axis, size in enumerate(requested)]
        return TensorType(x.dtype, [None if size == -1 or (size == 0 and not allowzero) else size for size in stated])
    new = _reshaped(x.dims, requested, allowzero)
    others = [size for size, entry in zip(new, requested) if entry != -1 and size != 0]
    holds = -1 not in requested or proofs.plausible(dims.product(others) - 1)
    if holds and proofs.plausible(dims.product(new), exactly=dims.product(x.dims)):
        return TensorType(x.dtype, new)
    return TensorType(x.dtype, [None] * len(new))


def _reshape(x: np.ndarray, shape: np.ndarray, *, allowzero: int) -> np.ndarray:
    requested = shape.ravel().tolist()
    if min(requested, default=1) < 1:
        requested = _reshaped(x.shape, requested, allowzero)
    return x.reshape(requested)


def _batch_reshape(batch: Batch) -> Any:
    """A 0 that copies a size still finds it, since the entries and the axes move by one together."""
    if not batch.only(0):
        return None
    y, shape = batch.node.output, batch.inputs[1]
    if y.has_rank and all(isinstance(size, int) for size in y.dims):
        return reshape(batch.b, batch.inputs[0], batch.size, *y.dims)  # type: ignore[arg-type]
    return batch.apply({1: batch.shape(shape if shape.rank == 1 else batch.b.Reshape(shape, [-1]))})


register(
    "Reshape",
    infer=_infer_reshape,
    contents=_same_contents,
    kernel=_reshape,
    gradient=_reshape_back,
    kind="reshape",
    batch=_batch_reshape,
)


# Flatten


def _flattened(shape: Sequence[Dim], axis: int) -> tuple[Any, Any]:
    if not -len(shape) <= axis <= len(shape):
        raise Error(f"axis {axis} is out of range for rank {len(shape)}")
    return dims.product(shape[:axis]), dims.product(shape[axis:])


def _expand_flatten(b: Builder, x: Value, *, axis: int) -> Value:
    if x.has_rank:
        halves = _flattened(sizes_of(b, x), axis)  # type: ignore[arg-type]
    else:
        halves = b.ReduceProd(b.Shape(x, end=axis)), b.ReduceProd(b.Shape(x, start=axis))
    return reshape(b, x, *halves)


register(
    "Flatten",
    infer=lambda x, *, axis: TensorType(x.dtype, _flattened(x.dims, axis) if x.has_rank else [None, None]),
    contents=_same_contents,
    kernel=lambda x, *, axis: x.reshape(_flattened(x.shape, axis)),
    expand=_expand_flatten,
    gradient=_reshape_back,
    kind="reshape",
)


# Squeeze and Unsqueeze


def _open_sizes(x: Value, axes: Value, sign: int) -> TensorType:
    """The type after adding or removing axes that only a run can name."""
    listed = entries(axes)
    if listed is not None and x.rank + sign * len(listed) < 0:
        raise Error(f"{len(listed)} axes cannot be removed from rank {x.rank}")
    return TensorType(x.dtype, None if listed is None else [None] * (x.rank + sign * len(listed)))


def _infer_squeeze(x: Value, axes: Value | None = None) -> TensorType:
    if not x.has_rank:
        return x.tensor_type
    if axes is None:
        kept = [size for size in x.dims if proofs.at_least(size, 2) or not proofs.equal(size, 1)]
        certain = all(proofs.at_least(size, 2) or proofs.equal(size, 0) for size in kept)
        return TensorType(x.dtype, kept if certain else None)
    if axes.const is None:
        return _open_sizes(x, axes, -1)
    removed = shapes.axis_indices(axes.const.flat, x.rank)
    for axis in removed:
        if dims.differ(x.dims[axis], 1):
            raise Error(f"axis {axis} has size {x.dims[axis]}, and only an axis of size 1 can be removed")
    holds = all(proofs.plausible(x.dims[axis], exactly=1) for axis in removed)
    return TensorType(x.dtype, [size if holds else None for axis, size in enumerate(x.dims) if axis not in removed])


def _squeeze_gradient(b: Builder, node: Node, dy: Value) -> Value:
    return _reshape_back(b, node, dy) if node.input(1) is None else b.Unsqueeze(dy, node.inputs[1])


def _batch_squeeze(batch: Batch) -> Any:
    x = batch.node.operands[0]
    if batch.node.input(1) is not None:
        return leading(axis=1)(batch)
    if not batch.node.output.has_rank:
        return None
    ones = [axis + 1 for axis, size in enumerate(x.dims) if size == 1]
    return batch.apply({1: ones}) if ones else batch.inputs[0]


def _squeezed_axes(node: Node) -> Axes | None:
    axes = node.input(1)
    return reduction(node) if axes is not None and axes.items else None


register(
    "Squeeze",
    infer=_infer_squeeze,
    contents=_same_contents,
    kernel=lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes.ravel().tolist())),
    gradient=_squeeze_gradient,
    kind="reshape",
    axes=_squeezed_axes,
    batch=_batch_squeeze,
)


def _unsqueezed(shape: Sequence[Dim], axes: np.ndarray) -> list[Any]:
    new = list(shape)
    for axis in sorted(shapes.axis_indices(axes.ravel().tolist(), len(shape) + axes.size)):
        new.insert(axis, 1)
    return new


def _infer_unsqueeze(x: Value, axes: Value) -> TensorType:
    return _open_sizes(x, axes, 1) if axes.const is None else TensorType(x.dtype, _unsqueezed(x.dims, axes.const))


register(
    "Unsqueeze",
    infer=_infer_unsqueeze,
    contents=_same_contents,
    kernel=lambda x, axes: x.reshape(_unsqueezed(x.shape, axes)),
    gradient=lambda b, node, dy: b.Squeeze(dy, node.inputs[1]),
    kind="reshape",
    batch=leading(axis=1),
)


# Transpose


def _infer_transpose(x: Value, *, perm: Sequence[int] | None) -> TensorType:
    if perm is None:
        return TensorType(x.dtype, x.dims[::-1])
    sizes = x.dims if x.has_rank else shapes.unknown(len(perm))
    if sorted(perm) != list(range(len(sizes))):
        raise Error(f"perm must list each of the {len(sizes)} axes once, not {list(perm)}")
    return TensorType(x.dtype, [sizes[axis] for axis in perm])


def _transpose(x: np.ndarray, *, perm: Sequence[int] | None) -> np.ndarray:
    return x.transpose(perm)


def _transpose_gradient(b: Builder, node: Node, dy: Value) -> Value:
    perm = node.attrs["perm"]
    return b.Transpose(dy, perm=np.argsort(perm) if perm else None)


def _batch_transpose(batch: Batch) -> Any:
    perm = batch.node.attrs["perm"] or reversed(range(batch.node.output.rank))
    return batch.apply({}, perm=[0, *(axis + 1 for axis in perm)])


register(
    "Transpose",
    infer=_infer_transpose,
    contents=moves_contents(_transpose),
    kernel=_transpose,
    gradient=_transpose_gradient,
    kind="move",
    batch=_batch_transpose,
)
