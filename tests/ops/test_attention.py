import numpy as np
import pytest

import opruntime
from tests.ops.shorthand import call
from tests.support import assert_close, assert_differentiates, make_graph, normal, run, run_graph

Q, K, V = normal(2, 4, 3, 6), normal(2, 2, 5, 6), normal(2, 2, 5, 7)
MASK = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], bool)
POSITIONS = np.array([[4, 0, 0], [1, 2, 3]])
LINEAR = normal(2, 3, 8), normal(2, 3, 4), normal(2, 3, 6)


def with_valid_keys(**attributes):
    return lambda b, q, k, v, valid: b.Attention(q, k, v, nonpad_kv_seqlen=valid, **attributes)


def flex(b, q, k, v, bias):
    scores, probabilities = b.subgraph(), b.subgraph()
    score_mod = scores.build(scores.Tanh(scores.input("scores", q.dtype)) + bias)
    prob_mod = probabilities.build(probabilities.input("probabilities", q.dtype) * 0.5)
    return b.FlexAttention(q, k, v, score_mod=score_mod, prob_mod=prob_mod, scale=0.25)


GRADIENT_CASES = {
    "grouped heads": (call("Attention"), Q, K, V),
    "masked row": (call("Attention", scale=0.3), Q, K, V, MASK),
    "packed heads": (
        call("Attention", q_num_heads=4, kv_num_heads=2, softcap=1.5, is_causal=1),
        *(normal(2, 3, 8), normal(2, 5, 4), normal(2, 5, 6)),
    ),
    "cache": (
        call("Attention", is_causal=1, outputs=4, qk_matmul_output_mode=3),
        *(Q, K, V, normal(3, 9), normal(2, 2, 4, 6), normal(2, 2, 4, 7)),
    ),
    "valid keys": (with_valid_keys(is_causal=1), Q, K, V, np.array([2, 5])),
    "sinks": (
        lambda b, q, k, v, *rest: b.Attend(q, k, v, None, *rest, softcap=2.0),
        Q,
        K,
        V,
        POSITIONS - 1,
        POSITIONS + 2,
        normal(4),
    ),
    "evicted rows": (lambda b, x, counts: b.EvictRows(x, counts, [3]), K, np.array([2, 0])),
    "flex": (flex, Q, K, V, normal(3, 5)),
    "rotary": (call("RotaryEmbedding"), Q, normal(5, 3), normal(5, 3, seed=1), POSITIONS),
    "rotary partial": (
        call("RotaryEmbedding", num_heads=2, interleaved=1, rotary_embedding_dim=4),
        *(normal(2, 3, 12), normal(2, 3, 2), normal(2, 3, 2, seed=1)),
    ),
    "linear": (call("LinearAttention", q_num_heads=4, kv_num_heads=2, update_rule="linear"), *LINEAR),
    "gated delta": (
        call("LinearAttention", q_num_heads=4, kv_num_heads=2, outputs=3),
        *(*LINEAR, normal(2, 2, 2, 3), -np.abs(normal(2, 3, 4, seed=1)), normal(2, 3, 1)),
    ),
    "causal convolution": (
        call("CausalConvWithState", activation="silu", dilation=2),
        *(normal(2, 3, 5), normal(3, 1, 3), normal(3), normal(2, 3, 4)),
    ),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradients_and_exports(case):
    assert_differentiates(*GRADIENT_CASES[case])


def naive_attention(sees, modify=lambda scores, query: scores / np.sqrt(6)):
    y = np.zeros((2, 4, 3, 7))
    for batch, head, query in np.ndindex(2, 4, 3):
        if keys := [key for key in range(5) if sees(batch, query, key)]:
            weights = np.exp(modify(K[batch, head // 2] @ Q[batch, head, query], query))[keys]
            y[batch, head, query] = weights / weights.sum() @ V[batch, head // 2, keys]
    return y


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("left", "right"), [(-1, -1), (0, 0), (1, -1), (-1, 1), (2, 1)])
def test_windows_over_a_padded_cache(left, right, dynamic):
    valid = np.array([1, 4])

    def sees(batch, query, key):
        ahead = key - (query + valid[batch] - 3)
        return key < valid[batch] and (left < 0 or ahead >= -left) and (right < 0 or ahead <= right)

    function = with_valid_keys(left_window_size=left, right_window_size=right)
    assert_close(run(function, Q, K, V, valid, dynamic=dynamic), naive_attention(sees))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_short_mask_hides_the_keys_past_its_end(dynamic):
    y = run(call("Attention"), Q, K, V, MASK[:, :4], dynamic=dynamic)
    assert_close(y, naive_attention(lambda _, query, key: key < 4 and MASK[query, key]))


def test_flex_attention_reads_outer_values():
    bias = normal(3, 5)
    expected = naive_attention(lambda *_: True, lambda scores, query: np.tanh(scores / 4) + bias[query]) / 2
    assert_close(run(flex, Q, K, V, bias), expected)


def test_gradients_are_finite_under_an_infinite_mask():
    graph, feeds = make_graph(call("Attention"), Q * 100, K, V, np.where(MASK, 0, -np.inf))
    results = run_graph(opruntime.grad(graph, of="y0", wrt=list(feeds)), feeds)
    assert all(np.isfinite(result).all() for result in results)
    assert not results[0][:, :, 1].any()
    assert not results[1][:, :, 1].any()


@pytest.mark.parametrize("dynamic", [False, True])
def test_causal_convolution_continues_across_chunks(dynamic):
    x, weight = normal(2, 3, 9), normal(3, 1, 3)
    padded = np.pad(x, [(0, 0), (0, 0), (4, 0)])
    expected = sum(padded[..., 2 * tap : 2 * tap + 9] * weight[:, :, tap] for tap in range(3))

    def in_chunks(b, x, weight):
        state, parts = None, []
        for chunk in (x[..., :2], x[..., 2:2], x[..., 2:]):
            y, state = b.CausalConvWithState(chunk, weight, None, state, dilation=2)
            parts.append(y)
        return b.Concat(*parts, axis=2)

    assert_close(run(in_chunks, x, weight, dynamic=dynamic), expected)


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (call("Attention"), [(2, 3, 8)] * 3, "need q_num_heads"),
        (call("Attention", q_num_heads=3, kv_num_heads=3), [(2, 3, 8)] * 3, "does not split"),
        (call("Attention"), [(2, 3, 4, 8), (2, 2, 4, 8), (2, 2, 4, 8)], "cannot share"),
        (call("Attention"), [(2, 2, 4, 8)] * 3 + [(4, 5)], "covers 5 keys"),
        (call("Attention"), [(2, 2, 4, 8)] * 3 + [(4, 4), (2, 2, 1, 8)], "together"),
        (call("RotaryEmbedding"), [(2, 2, 3, 8), (2, 3, 3), (2, 3, 3)], "number of pairs"),
        (call("LinearAttention", q_num_heads=2, kv_num_heads=2), [(2, 3, 8)] * 3, "needs decay"),
        (call("CausalConvWithState"), [(2, 3, 8), (4, 1, 2)], "expected one"),
    ],
)
def test_mistakes_are_reported_at_the_call(function, shapes, message):
    with pytest.raises(opruntime.Error, match=message):
        make_graph(function, *(np.zeros(shape, np.float32) for shape in shapes))
