"""Layer normalisations, with a residual sum or BERT's embeddings fused in."""

import functools
import operator
from typing import Literal

import numpy as np

from opruntime.errors import Error
from opruntime.formats.onnx.microsoft.signature import translation
from opruntime.ir import Builder, Value, types
from opruntime.ir.types import FLOAT32
from opruntime.ops.common import cast, int_vector, size_of, widen, zeros_like
from opruntime.ops.layers.normalisation import inverse_root


def _sum(*terms: Value | None) -> Value:
    return functools.reduce(operator.add, filter(None, terms))


def _inverse_rms(b: Builder, x: Value, axis: int, epsilon: float) -> Value:
    wide = widen(b, x)
    return inverse_root(b, b.ReduceMean(wide * wide, list(range(axis, 0 if axis < 0 else x.rank))), epsilon)


@translation("SimplifiedLayerNormalization", domain="")
def _simplified(
    b: Builder, X: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, output_count: int
) -> Value | tuple[Value, ...]:
    stash_type = stash_type or types.onnx_code(FLOAT32)
    y = b.RMSNormalization(X, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return y if output_count == 1 else (y, cast(b, _inverse_rms(b, X, axis, epsilon), types.as_dtype(stash_type)))


@translation("SkipLayerNormalization")
def _skip(
    b: Builder,
    input: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None,
    bias: Value | None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _sum(input, bias, skip)
    y, *statistics = b.LayerNormalization(total, gamma, beta, epsilon=epsilon, outputs=3)
    return y, *statistics, total


@translation("SkipSimplifiedLayerNormalization")
def _skip_simplified(
    b: Builder, input: Value, skip: Value, gamma: Value, bias: Value | None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _sum(input, bias, skip)
    y = b.RMSNormalization(total, gamma, epsilon=epsilon)
    inverse = cast(b, _inverse_rms(b, total, -1, epsilon), FLOAT32)
    return y, zeros_like(b, inverse), inverse, total


def _first_rows(b: Builder, table: Value, ids: Value) -> Value:
    """The embeddings of the positions 0, 1, 2... of these ids."""
    return b.Slice(table, [0], int_vector(b, [size_of(b, ids, 1)]), [0])


def _lengths(b: Builder, ids: Value, mask: Value | None) -> Value:
    """The mask as Attention takes it: the number of tokens before each sequence's padding. Zeros without a mask."""
    if mask is None:
        return b.Expand(np.zeros(1, np.int32), b.Shape(ids, end=1))
    counts = b.ReduceSum(cast(b, b.Equal(mask, 1), FLOAT32), [1], keepdims=0)  # generated code sums only floats
    return cast(b, counts, np.int32)


def _segments(b: Builder, table: Value | None, ids: Value | None) -> Value | None:
    if (table is None) != (ids is None):
        raise Error("segment_ids and segment_embedding must be given together")
    return table and b.Gather(table, ids)


@translation("EmbedLayerNormalization")
def _embed(
    b: Builder,
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    position_ids: Value | None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,  # it only says whether the second output is read
) -> tuple[Value, ...]:
    if position_ids is None:
        positions = _first_rows(b, position_embedding, input_ids)
    else:
        positions = b.Gather(position_embedding, position_ids)
    total = _sum(b.Gather(word_embedding, input_ids), positions, _segments(b, segment_embedding, segment_ids))
    y = b.LayerNormalization(total, gamma, beta, epsilon=epsilon)
    return y, _lengths(b, input_ids, mask), total


@translation("QEmbedLayerNormalization")
def _quantised_embed(
    b: Builder,
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    *scales_and_zero_points: Value | None,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    """Rows are picked before they are dequantised, so the tables stay at their size."""
    picked = [
        b.Gather(word_embedding, input_ids),
        _first_rows(b, position_embedding, input_ids),
        _segments(b, segment_embedding, segment_ids),
        gamma,
        beta,
    ]
    if len(scales_and_zero_points) != 2 * len(picked):
        raise Error("it takes a scale and a zero point for each of the three embeddings, gamma and beta")
    *terms, scale, bias = (
        x and b.DequantizeLinear(x, *scales_and_zero_points[position :: len(picked)])
        for position, x in enumerate(picked)
    )
    return b.LayerNormalization(_sum(*terms), scale, bias, epsilon=epsilon), _lengths(b, input_ids, mask)
