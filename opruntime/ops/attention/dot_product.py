"""ONNX's Attention: its layouts, cache, masks and windows, around an Attend."""

import math
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import (
    Attribute,
    Builder,
    Dim,
    TensorType,
    Type,
    Value,
    dims,
    own_operator,
    proofs,
    register,
    shapes,
    types,
)
from opruntime.kernels.precision import accumulator
from opruntime.ops.attention.attend import check_operands, in_stages, positions, visible_keys
from opruntime.ops.attention.heads import check_rank, head_size, heads_first, heads_last
from opruntime.ops.common import cast, check_broadcasts, int_vector, scalar, size_of, widen

_STAGES = (0, 1, 2, 3)  # the values of qk_matmul_output_mode, in the order of `Stages`
_WIDEST_WINDOW = 1 << 62  # so that adding a position cannot overflow


def _by_heads(x: Value, heads: int | None, rank: int) -> tuple[Dim, ...]:
    check_rank(x, rank)
    if rank == 4:
        shapes.same_size(x.dims[1], heads or x.dims[1], f"the heads of {x.name!r} and their stated number")
        return x.dims
    if heads is None:
        raise Error("inputs of rank 3 need q_num_heads and kv_num_heads")
    return x.dims[0], heads, x.dims[1], head_size(x, heads)


def _with_past(current: tuple[Dim, ...], past: Value | None) -> tuple[Dim, ...]:
    if past is None:
        return current
    check_rank(past, 4)
    shapes.same_shape(past.dims, (*current[:2], past.dims[2], current[3]), f"{past.name!r} and the cache's shape")
    return *current[:2], past.dims[2] + current[2], current[3]


def _infer(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    valid_keys: Value | None = None,
    *,
    q_num_heads: int | None,
    kv_num_heads: int | None,
    left_window_size: int,
    right_window_size: int,
    **_: Any,
) -> list[Type]:
    if (past_key is None) != (past_value is None):
        raise Error("past_key and past_value must be given together")
    if past_key is not None and valid_keys is not None:
        raise Error("nonpad_kv_seqlen cannot be combined with past_key")
    if min(left_window_size, right_window_size) < -1:
        raise Error("a window size is -1, for no limit, or at least 0")
    check_rank(q, 3, 4)
    queries = _by_heads(q, q_num_heads, q.rank)
    keys = _with_past(_by_heads(k, kv_num_heads, q.rank), past_key)
    values = _with_past(_by_heads(v, kv_num_heads, q.rank), past_value)
    check_operands(queries, keys, values)
    batch, heads, length, _size = queries
    if mask is not None and mask.rank:
        check_broadcasts(mask.dims[:-1], queries[:3])
        if dims.below(keys[2], mask.dims[-1]):
            raise Error(f"attn_mask covers {mask.dims[-1]} keys, and there are only {keys[2]}")
    if valid_keys is not None:
        shapes.same_shape(valid_keys.dims, [batch], "the shape of nonpad_kv_seqlen and the batch size")
    y = (batch, heads, length, values[3]) if q.rank == 4 else (batch, length, heads * values[3])
    scores = (batch, heads, length, keys[2])
    return [TensorType(like.dtype, shape) for like, shape in ((q, y), (k, keys), (v, values), (q, scores))]


def _key_ranges(
    b: Builder, length: int | Value, past: int | Value, valid_keys: Value | None, left: int, right: int
) -> tuple[Value | None, Value | None]:
    """Where the keys that each query may see start and stop, going by positions alone."""
    limit = valid_keys and b.Unsqueeze(valid_keys, [1])
    query = b.Unsqueeze(positions(b, length), [0]) + (past if limit is None else limit - length)
    starts = query - left if left >= 0 else None
    if right < 0:
        return starts, limit
    stops = query + min(right + 1, _WIDEST_WINDOW)
    return starts, stops if limit is None else b.Min(stops, limit)


def _mask_as_bias(b: Builder, mask: Value, k: Value) -> Value:
    """What the mask adds to the scores. Keys past its end are hidden."""
    hidden = scalar(b, -math.inf, k)
    bias = b.Where(mask, 0, hidden) if mask.dtype == types.BOOL else cast(b, mask, k.dtype)
    if mask.rank == 0:
        return b.Unsqueeze(bias, [0])
    if proofs.equal(mask.dims[-1], k.dims[2]):
        return bias
    missing = b.Max(int_vector(b, [size_of(b, k, 2) - size_of(b, mask, -1)]), 0)
    return b.Pad(bias, int_vector(b, [0, missing]), hidden, [-1])


def _expand(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    valid_keys: Value | None = None,
    *,
    is_causal: int,
    kv_num_heads: int,
    left_window_size: int,
    q_num_heads: int,
    qk_matmul_output_mode: int,
    right_window_size: int,
    scale: float | None,
    softcap: float,
    softmax_precision: int | None,
    output_count: int | None,
) -> tuple[Value, ...]:
    q, k, v = query, key, value
    if query.rank == 3:
        q, k, v = heads_first(b, q, q_num_heads), heads_first(b, k, kv_num_heads), heads_first(b, v, kv_num_heads)
    if past_key is not None and past_value is not None:
        k, v = (b.Concat(old, cast(b, new, old.dtype), axis=2) for old, new in ((past_key, k), (past_value, v)))

    wide = [widen(b, q), widen(b, k), cast(b, v, accumulator(q.dtype))]
    bias = mask and _mask_as_bias(b, mask, wide[1])
    past, right = 0 if past_key is None else size_of(b, past_key, 2), 0 if is_causal else right_window_size
    ranges = _key_ranges(b, size_of(b, q, 2), past, valid_keys, left_window_size, right)
    may_be_blind = mask is not None or valid_keys is not None or left_window_size >= 0
    settings: dict[str, Any] = {"scale": scale, "softcap": softcap, "zeros_for": "blind" if may_be_blind else "nothing"}

    in_float64 = bool(softmax_precision) and types.as_dtype(softmax_precision) == np.float64
    scores = []
    if in_float64 or output_count in (None, 4):
        stages = in_stages(
            b, wide[0], wide[1], wide[2], bias, visible_keys(b, k, *ranges), **settings, in_float64=in_float64
        )
        y, scores = stages.y, [cast(b, stages[qk_matmul_output_mode], q.dtype)]
    else:
        y = own_operator(b, "Attend")(*wide, bias, *ranges, **settings)
    y = cast(b, y, q.dtype)
    return heads_last(b, y) if query.rank == 3 else y, k, v, *scores


register(
    "Attention",
    attributes={"qk_matmul_output_mode": Attribute("int", 0, choices=_STAGES)},
    infer=_infer,
    expand=_expand,
    caches={4: 1, 5: 2},
    settings=(3,),
    flops="parts",
)
