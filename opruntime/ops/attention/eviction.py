"""EvictRows, by which the cache of a sliding window drops its oldest keys or values."""

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Parameter, Schema, TensorType, Value, register, shapes
from opruntime.ir.schema import FLOATS, INDICES
from opruntime.ops.attention.attend import positions
from opruntime.ops.attention.heads import check_rank
from opruntime.ops.common import entries, int_vector, reshape, sizes_of


def _infer(x: Value, counts: Value, length: Value) -> TensorType:
    check_rank(x, 4)
    shapes.same_shape(counts.dims, x.dims[:1], "the shape of counts and the batch size")
    shapes.same_shape(length.dims, [1], "the shape of length and one entry")
    return TensorType(x.dtype, (*x.dims[:2], *(entries(length) or [None]), x.dims[3]))


def _evict_rows(x: np.ndarray, counts: np.ndarray, length: np.ndarray) -> np.ndarray:
    shapes.same_shape(counts.shape, x.shape[:1], "the shape of counts and the batch size")
    kept, distinct = length.item(), set(counts.tolist()) or {0}
    if min(kept, *distinct) < 0 or max(distinct) + kept > x.shape[2]:
        raise Error(f"{x.shape[2]} rows cannot lose {counts.tolist()} and keep {kept}")
    if len(distinct) == 1:
        return x[:, :, min(distinct) : min(distinct) + kept]
    return np.stack([entry[:, count : count + kept] for entry, count in zip(x, counts)])


def _expand(b: Builder, x: Value, counts: Value, length: Value) -> Value:
    batch, heads, rows, size = sizes_of(b, x)
    firsts = reshape(b, positions(b, batch * heads) * rows, batch, heads, 1) + b.Unsqueeze(counts, [1, 2])
    return b.Gather(reshape(b, x, batch * heads * rows, size), firsts + positions(b, int_vector(b, [length])))


register(
    "EvictRows",
    Schema(
        "Each batch entry of X, which is [batch, heads, rows, size], drops its count of first rows and keeps `length`.",
        inputs=(Parameter("X", FLOATS), Parameter("counts", INDICES), Parameter("length", INDICES)),
        outputs=(Parameter("Y"),),
    ),
    infer=_infer,
    kernel=_evict_rows,
    expand=_expand,
    kind="move",
    fuses=False,  # as one node it is a view, and a stream moves no row for it
)
