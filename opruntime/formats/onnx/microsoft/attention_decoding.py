"""GroupQueryAttention and RotaryEmbedding, which language models are built from.

The first becomes a rotation, an update of the cache in forms that a stream can run in place, and an Attend.
"""

from typing import Any, Literal

import numpy as np

from opruntime.errors import Error
from opruntime.formats.onnx.microsoft.signature import Unsupported, translation
from opruntime.ir import Builder, Value, own_operator
from opruntime.ops.attention.attend import in_stages, positions, visible_keys
from opruntime.ops.attention.heads import check_rank, heads_first, heads_last
from opruntime.ops.common import cast, int_vector, reshape, size_of, sizes_of

_PROBABILITIES = 2  # the value of qk_output that asks for them, and not for the scores


def _in_table(b: Builder, places: Value, table: Value) -> Value:
    last = int_vector(b, [size_of(b, table, 0) - 1])
    return own_operator(b, "CheckBounds")(
        places, last, counted="a token's position", bound="the table of rotary embeddings"
    )


def _counted_from(b: Builder, first: Value, length: int | Value) -> Value:
    """[batch, length] positions, given each entry's first."""
    return b.Unsqueeze(first, [1]) + positions(b, length)


def _rotated(b: Builder, x: Value, cos: Value, sin: Value, places: Value, interleaved: int) -> Value:
    """x, by heads, with as much of each head turned as the tables are wide."""
    check_rank(cos, 2)
    pairs = cos.dims[1]
    part = 2 * pairs if isinstance(pairs, int) and 2 * pairs != x.dims[3] else 0
    return b.RotaryEmbedding(x, cos, sin, places, interleaved=interleaved, rotary_embedding_dim=part)


@translation("RotaryEmbedding")
def _rotary_embedding(
    b: Builder,
    input: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,  # it only lifts a check that the sequence is no longer than the table
) -> Value:
    if scale != 1:
        raise Error("its attribute scale is not supported")
    check_rank(input, 3, 4)
    check_rank(cos_cache, 2)
    x, places = input, cast(b, position_ids, np.int64)
    if input.rank == 3:
        batch, length, width = sizes_of(b, input)
        whole_heads = 2 * size_of(b, cos_cache, 1)
        size = width // num_heads if num_heads and rotary_embedding_dim else whole_heads
        x = b.Transpose(reshape(b, input, batch, length, width // size, size), perm=[0, 2, 1, 3])
    if places.rank < 2:
        places = _counted_from(b, b.Reshape(places, [1]), size_of(b, x, 2))
    places = _in_table(b, places, cos_cache)
    if rotary_embedding_dim and cos_cache.dims[1] != rotary_embedding_dim // 2:
        cos_cache, sin_cache = (table[:, : rotary_embedding_dim // 2] for table in (cos_cache, sin_cache))
    part = 0 if rotary_embedding_dim == x.dims[3] else rotary_embedding_dim
    y = b.RotaryEmbedding(x, cos_cache, sin_cache, places, interleaved=interleaved, rotary_embedding_dim=part)
    return heads_last(b, y) if input.rank == 3 else y


def _written(b: Builder, cache: Value, growth: int | Value, rows: Value, places: Value) -> Value:
    """The cache, longer by `growth`, with the new rows at these places."""
    return b.TensorScatter(b.Pad(cache, int_vector(b, [0, 0, 0, 0, 0, 0, growth, 0])), rows, places, axis=2)


def _evicted(b: Builder, tokens: Value, capacity: Value, window: int) -> Value:
    """How many positions a window's cache has dropped after this many tokens. It drops all its slack at once."""
    stride = capacity - (window - 1)
    return (b.Max(tokens - capacity, 0) + stride - 1) / stride * stride


def _columns_from(b: Builder, bias: Value, first: Value, count: int | Value) -> Value:
    places = b.Min(_counted_from(b, first, count), int_vector(b, [size_of(b, bias, 3) - 1]))
    batch, (_, heads, length, total) = size_of(b, first, 0), sizes_of(b, bias)
    places = b.Expand(b.Unsqueeze(places, [1, 2]), int_vector(b, [batch, heads, length, count]))
    return b.GatherElements(b.Expand(bias, int_vector(b, [batch, heads, length, total])), places, axis=3)


def _first(b: Builder, x: Value, count: int | Value, axis: int) -> Value:
    return b.Slice(x, [0], int_vector(b, [count]), [axis])


@translation("GroupQueryAttention")
def _group_query_attention(
    b: Builder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None,
    sin_cache: Value | None,
    position_ids: Value | None,
    attention_bias: Value | None,
    head_sink: Value | None,
    k_scale: Unsupported,
    v_scale: Unsupported,
    q_norm_weight: Unsupported,
    k_norm_weight: Unsupported,
    query_seqlens: Value | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: Literal[0, 1] = 1,
    local_window_size: int = -1,
    sliding_window_cache: Literal[0, 1] = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: Literal[0, 1, 2] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    qk_norm_epsilon: float = 0.0,  # these three go with the norms' weights
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    output_count: int,
) -> tuple[Value, ...]:
    if (key is None) != (value is None) or (past_key is None) != (past_value is None):
        raise Error("keys and values must be given together")
    if not causal and local_window_size != -1:
        raise Error("local_window_size needs causal=1")
    if sliding_window_cache and (local_window_size < 1 or past_key is None or qk_output):
        raise Error("sliding_window_cache needs a local_window_size and a past, and gives no qk_output")
    check_rank(query, 3)
    batch, length, _ = sizes_of(b, query)

    # Each batch entry holds `tokens` after this step, of which `offsets` came before it.
    total = b.Reshape(cast(b, total_sequence_length, np.int64), [1])
    tokens = reshape(b, cast(b, seqlens_k, np.int64), batch) + 1
    tokens = own_operator(b, "CheckBounds")(tokens, total, counted="seqlens_k + 1", bound="total_sequence_length")
    fresh = length if query_seqlens is None else reshape(b, cast(b, query_seqlens, np.int64), batch)
    offsets = b.Max(tokens - fresh, 0)

    def rotated(x: Value) -> Value:
        if not do_rotary:
            return x
        if cos_cache is None or sin_cache is None:
            raise Error("do_rotary needs cos_cache and sin_cache")
        if position_ids is not None:
            given = cast(b, position_ids, np.int64)
            from_first = _counted_from(b, b.Reshape(given, [-1])[:1], length)
            is_prompt = b.Equal(total, length) if query_seqlens is None else False
            places = _in_table(b, b.Where(is_prompt, from_first, given), cos_cache)
        else:
            last = offsets + (length - 1) if query_seqlens is None else b.Max(tokens - 1, 0)
            places = b.Min(_counted_from(b, offsets, length), b.Unsqueeze(_in_table(b, last, cos_cache), [1]))
        if x.dims[2] != query.dims[1]:  # a layer that reads another's cache brings no keys
            places = _first(b, places, size_of(b, x, 2), 1)
        return _rotated(b, x, cos_cache, sin_cache, places, rotary_interleaved)

    if key is None or value is None:
        packed = heads_first(b, query, num_heads + 2 * kv_num_heads)
        both, v = b.Split(packed, [num_heads + kv_num_heads, kv_num_heads], axis=1, outputs=2)
        q, k = b.Split(rotated(both), [num_heads, kv_num_heads], axis=1, outputs=2)
    else:
        q, k = rotated(heads_first(b, query, num_heads)), rotated(heads_first(b, key, kv_num_heads))
        v = heads_first(b, value, kv_num_heads)

    bias, present = attention_bias, (k, v)
    if past_key is None or past_value is None:
        offsets = own_operator(b, "CheckBounds")(
            offsets, [0], counted="the number of earlier tokens", bound="the lack of a past"
        )
    elif sliding_window_cache:
        # A step may need keys that it evicts, so the cache first grows, by as many rows as a step can evict.
        held = int_vector(b, [size_of(b, past_key, 2)])
        capacity = b.Max(held, local_window_size)
        origins, next_origins = (_evicted(b, count, capacity, local_window_size) for count in (offsets, tokens))
        tokens, offsets = tokens - origins, offsets - origins
        growth = b.Max(local_window_size - held, 0) + b.Max(held - local_window_size, 0) + length
        k, v = _written(b, past_key, growth, k, offsets), _written(b, past_value, growth, v, offsets)
        present = (
            own_operator(b, "EvictRows")(k, next_origins - origins, capacity),
            own_operator(b, "EvictRows")(v, next_origins - origins, capacity),
        )
        bias = bias and _columns_from(b, bias, origins, size_of(b, k, 2))
    else:
        held = int_vector(b, [size_of(b, past_key, 2)])
        offsets = own_operator(b, "CheckBounds")(
            offsets, held, counted="the number of earlier tokens", bound="the length of past_key"
        )
        growth = b.Max(total - held, 0)
        k, v = present = _written(b, past_key, growth, k, offsets), _written(b, past_value, growth, v, offsets)
        if bias is not None or qk_output:
            k, v = (_first(b, x, total if bias is None else size_of(b, bias, 3), 2) for x in (k, v))
            bias = bias and _first(b, bias, size_of(b, k, 2), 3)

    starts, stops = None, b.Unsqueeze(tokens, [1])
    if causal:
        following = _counted_from(b, offsets, length) + 1
        starts, stops = following - local_window_size if local_window_size >= 0 else None, b.Min(following, stops)
    sinks = head_sink or (b.constant(np.zeros(num_heads, q.dtype)) if smooth_softmax == 1 else None)
    zeros_for = "nothing" if starts is None else "blind"  # padding may lie more than a window past the last token
    settings: dict[str, Any] = {"scale": scale or None, "softcap": softcap, "zeros_for": zeros_for}
    y = own_operator(b, "Attend")(q, k, v, bias, starts, stops, sinks, **settings)
    # Exporters leave the cache's head size open, so the result takes its shape from the queries.
    y = reshape(b, b.Transpose(y, perm=[0, 2, 1, 3]), batch, length, num_heads * size_of(b, q, 3))
    if output_count < 4 or not qk_output:
        return y, *present
    visible = visible_keys(b, k, starts, stops)
    stages = in_stages(b, q, k, v, bias, visible, sinks, **settings)
    scores = stages.probabilities if qk_output == _PROBABILITIES else b.Where(visible, stages.masked, 0)
    return y, *present, cast(b, scores, q.dtype)
