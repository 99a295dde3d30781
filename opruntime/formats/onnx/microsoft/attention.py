"""Attention, QAttention and MultiHeadAttention: the forms in which ONNX Runtime's optimiser fuses a transformer."""

import functools
import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from opruntime.errors import Error
from opruntime.formats.onnx.microsoft.signature import translation
from opruntime.ir import Builder, Value, dims, own_operator
from opruntime.ops.attention.attend import in_stages, positions, visible_keys
from opruntime.ops.attention.heads import check_rank, heads_first, heads_last
from opruntime.ops.common import cast, int_vector, reshape, scalar, shape_of, size_of, sizes_of

_FILTER = -10000.0


def _kept_by_lengths(b: Builder, mask: Value, batch: int | Value, keys: int | Value) -> Value:
    """[batch, keys], from each entry's end, which each entry's start follows in a mask of twice that length."""
    rows = b.Unsqueeze(cast(b, mask, np.int64), [1])
    count, zero, key = int_vector(b, [batch]), int_vector(b, [0]), positions(b, keys)
    has_starts = b.Equal(int_vector(b, [size_of(b, mask, 0)]), count * 2)
    starts = b.Where(has_starts, b.Slice(rows, size_of(b, mask, 0) - count, count * 3), 0)
    return (key >= starts) & (key < b.Slice(rows, zero, count))


def _mask_bias(b: Builder, mask: Value, q: Value, k: Value, fill: float) -> Value:
    """What a mask of any kind adds to the scores."""
    if mask.rank not in (1, 2, 3):
        raise Error(f"a mask of rank {mask.rank} is not supported")
    kept = _kept_by_lengths(b, mask, size_of(b, q, 0), size_of(b, k, 2)) if mask.rank == 1 else mask > 0
    return b.Unsqueeze(b.Where(kept, 0, scalar(b, fill, q)), [1] if mask.rank == 3 else [1, 2])


def _biases(b: Builder, q: Value, k: Value, mask: Value | None, fill: float, bias: Value | None) -> Value | None:
    terms = [term for term in (mask and _mask_bias(b, mask, q, k, fill), bias) if term is not None]
    return functools.reduce(b.Add, terms) if terms else None


def _causal_stops(b: Builder, q: Value, k: Value, past: int | Value) -> Value:
    """ONNX Runtime hides nothing from the last query, even where there are more keys than queries."""
    length = size_of(b, q, 2)
    counted = b.Unsqueeze(positions(b, length), [0]) + 1
    return b.Where(counted < length, counted + past, size_of(b, k, 2))


def _columns(b: Builder, x: Value, widths: Sequence[int | Value]) -> list[Value]:
    """The last axis, cut into parts of these widths."""
    return list(b.Split(x, int_vector(b, widths), axis=-1, outputs=len(widths)))


def _past_length(b: Builder, length: Value) -> Value:
    return b.Reshape(cast(b, length, np.int64), [1])


def _self_attention(
    b: Builder,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    past_length: Value | None,
    *,
    widths: Sequence[int],
    heads: int,
    unidirectional: int,
    fill: float,
    scale: float,
    output_count: int,
) -> tuple[Value, ...]:
    """Attention on the queries, keys and values that lie side by side in `projected`. The cache stacks the last two."""
    check_rank(projected, 3)
    if len(widths) not in (0, 3):
        raise Error(f"qkv_hidden_sizes must have 3 entries, not {len(widths)}")
    parts = _columns(b, projected, widths or [size_of(b, projected, 2) // 3] * 3)
    q, k, v = (heads_first(b, part, heads) for part in parts)
    present: list[Value] = []
    offset: int | Value = 0
    if past is not None or output_count > 1:
        cache = b.Concat(b.Unsqueeze(k, [0]), b.Unsqueeze(v, [0]), axis=0)
        if past is not None and past_length is not None:
            offset = _past_length(b, past_length)
            cache = b.TensorScatter(past, cache, b.Expand(offset, [2]), axis=3)
            used = b.Slice(cache, [0], offset + size_of(b, q, 2), [3])
        elif past is not None:
            offset = size_of(b, past, 3)
            used = cache = b.Concat(past, cache, axis=3)
        if past is not None:
            k, v = b.Gather(used, 0), b.Gather(used, 1)
        present = [cache]
    stops = _causal_stops(b, q, k, offset) if unidirectional else None
    y = own_operator(b, "Attend")(q, k, v, _biases(b, q, k, mask, fill, bias), None, stops, scale=scale or None)
    return heads_last(b, y), *present


@translation("Attention")
def _attention(
    b: Builder,
    input: Value,
    weights: Value,
    bias: Value | None,
    mask_index: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    past_sequence_length: Value | None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    qkv_hidden_sizes: tuple[int, ...] = (),
    past_present_share_buffer: int = 0,
    mask_filter_value: float = _FILTER,
    scale: float = 0.0,
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,
    output_count: int,
) -> tuple[Value, ...]:
    if past_present_share_buffer and past is not None and past_sequence_length is None:
        raise Error("past_present_share_buffer needs the input past_sequence_length")
    projected = b.MatMul(input, weights)
    return _self_attention(
        b,
        projected if bias is None else projected + bias,
        mask_index,
        past,
        attention_bias,
        past_sequence_length if past_present_share_buffer else None,
        widths=qkv_hidden_sizes,
        heads=num_heads,
        unidirectional=unidirectional,
        fill=mask_filter_value,
        scale=scale,
        output_count=output_count,
    )


@translation("QAttention")
def _quantised_attention(
    b: Builder,
    input: Value,
    weight: Value,
    bias: Value,
    input_scale: Value,
    weight_scale: Value,
    mask_index: Value | None,
    input_zero_point: Value | None,
    weight_zero_point: Value | None,
    past: Value | None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
    scale: float = 0.0,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    output_count: int,
) -> tuple[Value, ...]:
    sums = b.MatMulInteger(input, weight, input_zero_point, weight_zero_point)
    return _self_attention(
        b,
        b.Cast(sums, to=bias.dtype) * (input_scale * weight_scale) + bias,
        mask_index,
        past,
        None,
        None,
        widths=(),
        heads=num_heads,
        unidirectional=unidirectional,
        fill=mask_filter_value,
        scale=scale,
        output_count=output_count,
    )


def _unpacked(b: Builder, query: Value, key: Value | None, value: Value | None, heads: int) -> list[Value]:
    """Queries, keys and values by heads, from any of their layouts."""

    def apart(packed: Value, count: int) -> list[Value]:
        check_rank(packed, 5)
        if dims.differ(packed.dims[3], count):
            raise Error(f"axis 3 of {packed.name!r} must pack {count} tensors, not {packed.dims[3]}")
        return [b.Transpose(b.Gather(packed, i, axis=3), perm=[0, 2, 1, 3]) for i in range(count)]

    if key is None:
        return apart(query, 3)
    check_rank(query, 3)
    if value is None:
        return [heads_first(b, query, heads), *apart(key, 2)]
    return [x if x.rank == 4 else heads_first(b, x, heads) for x in (query, key, value)]


def _with_biases(b: Builder, parts: Sequence[Value], bias: Value, heads: int, count: int) -> list[Value]:
    """The first `count` parts, each plus its share of the bias, and the rest as they are."""
    shares = _columns(b, bias, [heads * size_of(b, part, 3) for part in parts])[:count]
    return [x + b.Reshape(share, [heads, 1, -1]) if share else x for x, share in itertools.zip_longest(parts, shares)]


def _from_beams(b: Builder, cache: Value, beams: Value, past: Value) -> Value:
    """Each past position's row from the beam that `beams`, of [batch, beams, positions], names for it."""
    batch, width, _ = sizes_of(b, beams)
    length = size_of(b, cache, 2)
    chosen = b.Slice(cast(b, beams, np.int64), [0], int_vector(b, [length]), [2])
    chosen = b.Where(positions(b, length) < past, chosen, b.Unsqueeze(positions(b, width), [1]))
    entries = reshape(b, chosen + b.Unsqueeze(positions(b, batch), [1, 2]) * width, batch * width, 1, length, 1)
    return b.GatherElements(cache, b.Expand(entries, shape_of(b, cache)), axis=0)


@translation("MultiHeadAttention")
def _multi_head_attention(
    b: Builder,
    query: Value,
    key: Value | None,
    value: Value | None,
    bias: Value | None,
    key_padding_mask: Value | None,
    attention_bias: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    past_sequence_length: Value | None,
    cache_indirection: Value | None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
    scale: float = 0.0,
    output_count: int,
) -> tuple[Value, ...]:
    if (past_key is None) != (past_value is None):
        raise Error("past_key and past_value must be given together")
    q, k, v = _unpacked(b, query, key, value, num_heads)
    if bias is not None:  # keys and values that come by heads are a cache, and have had theirs
        q, k, v = _with_biases(b, [q, k, v], bias, num_heads, 1 if key is not None and key.rank == 4 else 3)
    offset: int | Value = 0
    present = k, v
    if past_key is not None and past_sequence_length is not None:
        offset = _past_length(b, past_sequence_length)
        places, stop = b.Expand(offset, int_vector(b, [size_of(b, q, 0)])), offset + size_of(b, k, 2)
        present = b.TensorScatter(past_key, k, places, axis=2), b.TensorScatter(past_value, v, places, axis=2)
        k, v = (b.Slice(cache, [0], stop, [2]) for cache in present)
        if cache_indirection is not None:
            k, v = (_from_beams(b, cache, cache_indirection, offset) for cache in (k, v))
    elif cache_indirection is not None:
        raise Error("cache_indirection needs past_key and past_sequence_length")
    elif past_key is not None:
        offset = size_of(b, past_key, 2)
        k, v = present = b.Concat(past_key, k, axis=2), b.Concat(past_value, v, axis=2)

    added = _biases(b, q, k, key_padding_mask, mask_filter_value, attention_bias)
    stops = _causal_stops(b, q, k, offset) if unidirectional else None
    if output_count < 4:
        return heads_last(b, own_operator(b, "Attend")(q, k, v, added, None, stops, scale=scale or None)), *present
    visible = visible_keys(b, k, None, stops)
    stages = in_stages(b, q, k, v, added, visible, scale=scale or None, softcap=0, zeros_for="nothing")
    return heads_last(b, stages.y), *present, cast(b, stages.masked, q.dtype)
