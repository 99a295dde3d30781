"""LinearAttention and CausalConvWithState: layers that carry a state of fixed size from token to token."""

import functools
from typing import Any

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Dim, TensorType, Type, Value, dims, shapes
from opruntime.ops.attention.heads import (
    apply_scale,
    check_groups,
    check_rank,
    head_size,
    register_with_float64,
    repeat_heads,
    split_heads,
)
from opruntime.ops.common import cast, int_vector, reshape, scalar, shape_of, size_of, sizes_of, widen

_MOST_TAPS = 64  # a longer kernel is gathered whole, so that the graph stays small


# LinearAttention


def _check_gate(name: str, gate: Value | None, needed: bool, tokens: tuple[Dim, ...], widths: tuple[Dim, Dim]) -> None:
    if (gate is not None) != needed:
        raise Error(f"this update_rule {'needs' if needed else 'takes no'} {name}")
    if gate is not None:
        check_rank(gate, 3)
        shapes.same_shape(gate.dims[:2], tokens, f"the batch and sequence sizes of {name} and query")
        if all(dims.differ(gate.dims[2], width) for width in widths):
            raise Error(f"the last size of {name} must be {widths[0]} or {widths[1]}, not {gate.dims[2]}")


def _infer_linear(
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int,
    update_rule: str,
    **_: Any,
) -> list[Type]:
    if v_num_heads and q_num_heads != kv_num_heads:
        raise Error("with v_num_heads, q_num_heads must equal kv_num_heads")
    state_heads, output_heads = v_num_heads or kv_num_heads, v_num_heads or q_num_heads
    check_groups(output_heads, kv_num_heads)
    tokens = query.dims[:2]
    for x in (query, key, value):
        check_rank(x, 3)
        shapes.same_shape(x.dims[:2], tokens, f"the batch and sequence sizes of {x.name!r} and query")
    key_size = shapes.same_size(head_size(query, q_num_heads), head_size(key, kv_num_heads), "query and key head sizes")
    value_size = head_size(value, state_heads)
    if 0 in (key_size, value_size):
        raise Error("its heads must not be empty")
    _check_gate("decay", decay, "gated" in update_rule, tokens, (state_heads, state_heads * key_size))
    _check_gate("beta", beta, "delta" in update_rule, tokens, (state_heads, 1))
    state: tuple[Dim, ...] = (tokens[0], state_heads, key_size, value_size)
    if past is not None:
        state = shapes.same_shape(past.dims, state, "past_state and the state's shape")
    return [
        TensorType(query.dtype, (*tokens, output_heads * value_size)),
        TensorType((past or query).dtype, state),
        TensorType((past or query).dtype, (*tokens, *state[1:])),
    ]


def _recur(b: Builder, initial: Value, sequences: dict[str, Value], keep_states: bool) -> tuple[Value, ...]:
    """The final state, the outputs and, if kept, every state. Sequences are [batch, time, heads, rows, columns]."""
    step = b.subgraph("token")
    state = step.input("state", initial.type)
    token = {name: step.input(name, TensorType(x.dtype, x.dims[:1] + x.dims[2:])) for name, x in sequences.items()}
    if "decay" in token:
        state = state * token["decay"]
    update = token["value"]
    if "beta" in token:
        update = token["beta"] * (update - token["key"] @ state)
    state = state + step.Transpose(token["key"], perm=[0, 1, 3, 2]) * update
    per_token = [token["query"] @ state, step.Identity(state)][: 1 + keep_states]
    return b.Scan(
        initial,
        *sequences.values(),
        body=step.finish([state, *per_token]),
        num_scan_inputs=len(sequences),
        scan_input_axes=[1] * len(sequences),
        scan_output_axes=[1] * len(per_token),
    )


def _expand_linear(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int,
    scale: float,
    output_count: int,
    **_: Any,
) -> tuple[Value, ...]:
    state_heads, output_heads = v_num_heads or kv_num_heads, v_num_heads or q_num_heads
    q = repeat_heads(b, split_heads(b, widen(b, query), q_num_heads), output_heads, axis=2)
    k = repeat_heads(b, split_heads(b, widen(b, key), kv_num_heads), state_heads, axis=2)
    v = split_heads(b, widen(b, value), state_heads)
    batch, length, _heads, key_size = sizes_of(b, q)
    value_size = size_of(b, v, 3)
    sequences = {
        "query": reshape(b, q, batch, length, state_heads, output_heads // state_heads, key_size),
        "key": b.Unsqueeze(k, [3]),
        "value": b.Unsqueeze(v, [3]),
    }
    if decay is not None:
        sequences["decay"] = b.Unsqueeze(split_heads(b, b.Exp(widen(b, decay)), state_heads), [4])
    if beta is not None:
        sequences["beta"] = b.Unsqueeze(widen(b, beta), [3, 4])
    state_shape = int_vector(b, [batch, state_heads, key_size, value_size])
    initial = b.Expand(scalar(b, 0, q) if past is None else cast(b, past, q.dtype), state_shape)
    final, outputs, *states = _recur(b, initial, sequences, keep_states=output_count > 2)
    y = reshape(b, apply_scale(b, outputs, scale or None, key_size), batch, length, output_heads * value_size)
    return cast(b, y, query.dtype), *(cast(b, state, (past or query).dtype) for state in (final, *states))


register_with_float64(
    "LinearAttention",
    attributes={"update_rule": Attribute("string", "gated_delta", choices=("linear", "gated", "delta", "gated_delta"))},
    infer=_infer_linear,
    expand=_expand_linear,
)


# CausalConvWithState


def _infer_causal_conv(
    x: Value, weight: Value, bias: Value | None = None, past: Value | None = None, *, dilation: int, **_: Any
) -> list[Type]:
    check_rank(x, 3)
    check_rank(weight, 3)
    (batch, channels, _length), taps = x.dims, weight.dims[2]
    if dilation < 1 or taps == 0:
        raise Error("the kernel's size and its dilation must be at least 1")
    state = (batch, channels, (taps - 1) * dilation)
    for parameter, shape in ((weight, (channels, 1, taps)), (bias, (channels,)), (past, state)):
        if parameter is not None:
            shapes.same_shape(parameter.dims, shape, f"the shape of {parameter.name!r} and the expected one")
    return [x.type, TensorType(x.dtype, state)]


def _sum_of_taps(b: Builder, samples: Value, weight: Value, length: int | Value, dilation: int) -> Value:
    """A depthwise convolution. Unlike Conv, this allows an empty input and an unknown number of channels."""
    taps = size_of(b, weight, 2)
    if isinstance(taps, int) and taps <= _MOST_TAPS:
        starts = range(0, taps * dilation, dilation)
        shifted = [b.Slice(samples, [start], int_vector(b, [length + start]), [2]) for start in starts]
        return functools.reduce(b.Add, (part * b.Gather(weight, tap, axis=2) for tap, part in enumerate(shifted)))
    times, offsets = (b.Range(0, b.Squeeze(int_vector(b, [count]), [0]), 1) for count in (length, taps))
    windows = b.Gather(samples, b.Unsqueeze(times, [1]) + offsets * dilation, axis=2)
    return b.ReduceSum(windows * weight, [3], keepdims=0)


def _expand_causal_conv(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str,
    dilation: int,
) -> tuple[Value, Value]:
    batch, channels, length = sizes_of(b, x)
    history = (size_of(b, weight, 2) - 1) * dilation
    state_shape = int_vector(b, [batch, channels, history])
    samples = b.Concat(b.CheckShape(past, state_shape) if past else b.Expand(scalar(b, 0, x), state_shape), x, axis=2)
    y = _sum_of_taps(b, widen(b, samples), widen(b, weight), length, dilation)
    if bias is not None:
        y = y + reshape(b, widen(b, bias), channels, 1)
    if activation != "none":
        y = y * b.Sigmoid(y)
    state = b.Slice(samples, int_vector(b, [length]), int_vector(b, [length + history]), [2])
    return b.Reshape(cast(b, y, x.dtype), shape_of(b, x), allowzero=1), state


register_with_float64(
    "CausalConvWithState",
    attributes={"activation": Attribute("string", "none", choices=("none", "silu", "swish"))},
    infer=_infer_causal_conv,
    expand=_expand_causal_conv,
)
