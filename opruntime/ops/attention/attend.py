"""Attend, the heart of every form of softmax attention: heads have an axis, and positions are ranges of keys."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from opruntime.ir import Attribute, Builder, Dim, Parameter, Schema, TensorType, Value, proofs, register, shapes
from opruntime.ir.schema import FLOATS, INDICES
from opruntime.kernels.attention import attend
from opruntime.ops.attention.heads import apply_scale, check_groups, check_rank, repeat_heads
from opruntime.ops.batching import Batch
from opruntime.ops.common import cast, check_broadcasts, int_vector, scalar, size_of, widen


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


def positions(b: Builder, count: int | Value) -> Value:
    return b.Range(0, b.Squeeze(int_vector(b, [count]), [0]), 1)


def visible_keys(b: Builder, k: Value, starts: Value | None, stops: Value | None) -> Value | None:
    """Which keys each query's range holds, as [batch, 1, queries, keys]. None where there are no ranges."""
    limits = [(test, limit) for test, limit in ((b.GreaterOrEqual, starts), (b.Less, stops)) if limit is not None]
    if not limits:
        return None
    key = positions(b, size_of(b, k, 2))
    return functools.reduce(b.And, (test(key, b.Unsqueeze(limit, [1, 3])) for test, limit in limits))


class Stages(NamedTuple):
    raw: Value
    capped: Value
    masked: Value
    probabilities: Value
    y: Value


def in_stages(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    visible: Value | None,
    sinks: Value | None = None,
    *,
    scale: float | None,
    softcap: float,
    zeros_for: str,
    in_float64: bool = False,
) -> Stages:
    """Attention written out, for its gradient and for the operators that give their scores as an output."""
    raw = scores_of(b, widen(b, q), widen(b, k), scale)
    capped = b.Tanh(raw / softcap) * softcap if softcap > 0 else raw
    bias = bias and widen(b, bias)
    if visible is not None:
        bias = b.Where(visible, bias or scalar(b, 0, raw), -math.inf)
    logits = masked = capped if bias is None else capped + bias

    # A blind query's row is unmasked first, so that no NaN arises here or in a gradient.
    blind = None
    if zeros_for == "blind" and bias is not None:
        blind = b.Equal(b.ReduceMax(bias, [-1]) if bias.rank else bias, -math.inf)
        logits = capped + b.Where(blind, 0, bias)

    def zero_if_blind(rows: Value) -> Value:
        return rows if blind is None else b.Where(blind, 0, rows)

    if sinks is not None:
        column = int_vector(b, [*(size_of(b, q, axis) for axis in range(3)), 1])
        logits = b.Concat(b.Expand(b.Unsqueeze(widen(b, sinks), [1, 2]), column), logits, axis=3)
    probabilities = b.Softmax(cast(b, logits, np.float64) if in_float64 else logits, axis=-1)
    if sinks is not None:
        probabilities = probabilities[..., 1:]
    if zeros_for == "nan":
        probabilities = b.Where(b.IsNaN(probabilities), 0, probabilities)
    y = cast(b, zero_if_blind(weigh_values(b, probabilities, widen(b, v))), q.dtype)
    return Stages(raw, capped, masked, zero_if_blind(probabilities), y)


def _infer(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    starts: Value | None = None,
    stops: Value | None = None,
    sinks: Value | None = None,
    **_: Any,
) -> TensorType:
    for x in (q, k, v):
        check_rank(x, 4)
    check_operands(q.dims, k.dims, v.dims)
    if bias is not None:
        check_broadcasts(bias.dims, (*q.dims[:3], k.dims[2]), "a bias")
    for limit in filter(None, (starts, stops)):
        check_rank(limit, 2)
        check_broadcasts(limit.dims, (q.dims[0], q.dims[2]), "a table of key ranges")
    if sinks is not None:
        shapes.same_shape(sinks.dims, q.dims[1:2], "the shape of the sinks and the number of heads")
    # Exporters leave a cache's head size open, and a plan gains by taking it for the queries'.
    is_alike = not isinstance(v.dims[3], int) and proofs.equal(v.dims[3], q.dims[3])
    return TensorType(q.dtype, (*q.dims[:3], q.dims[3] if is_alike else v.dims[3]))


def _kernel(q: np.ndarray, k: np.ndarray, v: np.ndarray, *others: np.ndarray | None, **attributes: Any) -> np.ndarray:
    check_operands(q.shape, k.shape, v.shape)
    return attend(q, k, v, *others, **attributes)


def _expand(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    starts: Value | None = None,
    stops: Value | None = None,
    sinks: Value | None = None,
    **attributes: Any,
) -> Value:
    visible = visible_keys(b, k, starts, stops)
    if visible is not None:
        seen = b.Unsqueeze(b.ReduceMax(b.Cast(visible, to=np.float32), [2], keepdims=0), [3]) > 0
        k, v = b.Where(seen, k, 0), b.Where(seen, v, 0)
    return in_stages(b, q, k, v, bias, visible, sinks, **attributes).y


def _batch(batch: Batch) -> Value | None:
    """The examples join the batch axis. A shared bias or table that broadcasts along it can stay as it is."""
    if not batch.only(*range(6)):
        return None
    b, inputs, count = batch.b, {}, size_of(batch.b, batch.full(0), 1)
    for position, (x, rank) in enumerate(zip(batch.node.inputs, (4, 4, 4, 4, 2, 2))):
        if x is not None and (position < 3 or batch.mapped[position] or (x.rank == rank and x.dims[0] != 1)):
            full = batch.aligned(position, rank)
            if position >= 3:
                full = b.Expand(full, int_vector(b, [count, *[1] * (rank - 1)]))
            inputs[position] = batch.merged(full)
    return batch.split(batch.apply(inputs)[0], count)


register(
    "Attend",
    Schema(
        "Softmax(Q K' * scale + bias) V, on tensors of [batch, heads, sequence, head size]. Neighbouring heads of Q may"
        " share one of K and V. A query sees the keys from its entry of `starts` up to that of `stops`, both"
        " [batch, queries]; a key that none sees is never read, and may hold anything. A head's sink is one more logit,"
        " with no value. `zeros_for` puts zeros for the results of `blind` queries, which see no key, or for weights"
        " that are `nan`.",
        inputs=(
            *(Parameter(name, FLOATS, "T") for name in "QKV"),
            Parameter("bias", FLOATS, "T", "optional"),
            *(Parameter(name, INDICES, arity="optional") for name in ("starts", "stops")),
            Parameter("sinks", FLOATS, "T", "optional"),
        ),
        outputs=(Parameter("Y"),),
        attributes={
            "scale": Attribute("float"),
            "softcap": Attribute("float", 0.0),
            "zeros_for": Attribute("string", "nothing", choices=("nothing", "blind", "nan")),
        },
    ),
    infer=_infer,
    kernel=_kernel,
    expand=_expand,
    flops="parts",
    batch=_batch,
)
