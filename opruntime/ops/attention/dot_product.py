"""Scaled dot-product attention. Its heart stays MatMul, Mul, Add, Softmax, MatMul: the chain that a plan fuses."""

import functools
import math
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Dim, TensorType, Type, Value, dims, register, shapes, types
from opruntime.ops.attention.heads import (
    apply_scale,
    check_groups,
    check_rank,
    head_size,
    merge_heads,
    repeat_heads,
    split_heads,
)
from opruntime.ops.common import cast, check_broadcasts, int_vector, scalar, size_of, widen

_RAW, _CAPPED, _MASKED, _PROBABILITIES = _STAGES = (0, 1, 2, 3)  # the values of qk_matmul_output_mode


def check_operands(q: tuple[Dim, ...], k: tuple[Dim, ...], v: tuple[Dim, ...]) -> None:
    """Each shape is [batch, heads, sequence, head size]."""
    shapes.same_shape(k[:3], v[:3], "the batch, head and sequence sizes of K and V")
    shapes.same_size(q[0], k[0], "the batch sizes of Q and K")
    shapes.same_size(q[3], k[3], "the head sizes of Q and K")
    check_groups(q[1], k[1])


def scores_of(b: Builder, q: Value, k: Value, scale: float | None) -> Value:
    keys = repeat_heads(b, k, size_of(b, q, 1), axis=1)
    return apply_scale(b, b.MatMul(q, b.Transpose(keys, perm=[0, 1, 3, 2])), scale, size_of(b, q, 3))


def weigh_values(b: Builder, probabilities: Value, v: Value) -> Value:
    return b.MatMul(cast(b, probabilities, v.dtype), repeat_heads(b, v, size_of(b, probabilities, 1), axis=1))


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


def _positions(b: Builder, count: int | Value) -> Value:
    return b.Range(0, b.Squeeze(int_vector(b, [count]), [0]), 1)


def _visible_keys(
    b: Builder, q: Value, k: Value, past: int | Value, valid_keys: Value | None, left: int, right: int
) -> Value | None:
    """Which keys each query may see, going by positions alone. None where it sees them all."""
    key, length = _positions(b, size_of(b, k, 2)), size_of(b, q, 2)
    conditions = []
    if valid_keys is not None:
        limit = b.Unsqueeze(valid_keys, [1, 2, 3])
        conditions.append(key < limit)
        past = limit - length
    query = b.Unsqueeze(_positions(b, length), [1]) + past
    if left >= 0:
        conditions.append(query - key <= left)
    if right >= 0:
        conditions.append(key - query <= right)
    return functools.reduce(b.And, conditions) if conditions else None


def _mask_as_bias(b: Builder, mask: Value, scores: Value) -> Value:
    """What the mask adds to the scores. Keys past its end are hidden."""
    hidden = scalar(b, -math.inf, scores)
    bias = b.Where(mask, 0, hidden) if mask.dtype == types.BOOL else cast(b, mask, scores.dtype)
    if mask.rank == 0:
        return b.Unsqueeze(bias, [0])
    if mask.dims[-1] == scores.dims[-1]:
        return bias
    missing = b.Max(int_vector(b, [size_of(b, scores, -1) - size_of(b, mask, -1)]), 0)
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
) -> tuple[Value, ...]:
    q, k, v = query, key, value
    if query.rank == 3:
        packed = ((q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads))
        q, k, v = (b.Transpose(split_heads(b, x, heads), perm=[0, 2, 1, 3]) for x, heads in packed)
    if past_key is not None:
        k, v = b.Concat(past_key, k, axis=2), b.Concat(past_value, v, axis=2)

    raw = scores_of(b, widen(b, q), widen(b, k), scale)
    capped = b.Tanh(raw / softcap) * softcap if softcap > 0 else raw

    past = 0 if past_key is None else size_of(b, past_key, 2)
    bias = mask and _mask_as_bias(b, mask, raw)
    if visible := _visible_keys(b, q, k, past, valid_keys, left_window_size, 0 if is_causal else right_window_size):
        bias = b.Where(visible, bias or scalar(b, 0, raw), -math.inf)
    logits = masked = capped if bias is None else capped + bias

    # A query that sees no key gives zeros. Its row is unmasked first, so that no NaN arises here or in a gradient.
    blind = None
    if mask is not None or valid_keys is not None or left_window_size >= 0:
        blind = b.Equal(b.ReduceMax(bias, [-1]), -math.inf)
        logits = capped + b.Where(blind, 0, bias)

    def zero_if_blind(rows: Value) -> Value:
        return rows if blind is None else b.Where(blind, 0, rows)

    if softmax_precision and types.as_dtype(softmax_precision) == np.float64:
        logits = cast(b, logits, np.float64)
    probabilities = b.Softmax(logits, axis=-1)
    y = cast(b, zero_if_blind(weigh_values(b, probabilities, widen(b, v))), q.dtype)
    if query.rank == 3:
        y = merge_heads(b, b.Transpose(y, perm=[0, 2, 1, 3]))
    stages = {_RAW: raw, _CAPPED: capped, _MASKED: masked, _PROBABILITIES: zero_if_blind(probabilities)}
    return y, k, v, cast(b, stages[qk_matmul_output_mode], q.dtype)


register(
    "Attention",
    attributes={"qk_matmul_output_mode": Attribute("int", _RAW, choices=_STAGES)},
    infer=_infer,
    expand=_expand,
)
