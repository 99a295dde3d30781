"""Written-out attention becomes one kernel in a plan, and rows that nothing reads are not computed."""

import numpy as np
import pytest

import opruntime
from opruntime.ops.common import reshape, sizes_of
from tests.support import assert_close, normal, run_graph

LOWEST = np.finfo(np.float32).min


def floats(*shape, seed=0):
    return normal(*shape, dtype=np.float32, seed=seed)


def launches(graph, feeds):
    """The steps of a run, whose results are checked against the NumPy tier."""
    session = opruntime.Session(graph)
    assert_close(session.run(None, feeds), run_graph(graph, feeds))
    return session._trace(None, feeds)


def attention_graph(function, shared_heads=4):
    b = opruntime.Builder()
    mask = np.tril(np.ones((2, 1, 19, 23), bool), 4)
    mask[1, :, :, :6] = False  # left padding, which leaves the first queries no key
    feeds = {"q": floats(2, 4, 19, 8), "k": floats(2, shared_heads, 23, 8), "v": floats(2, shared_heads, 23, 8, seed=1)}
    feeds["mask"] = mask
    names = {2: "batch", 19: "queries", 23: "keys"}
    inputs = [
        b.input(name, x.dtype, [n if axis == 1 else names.get(n, n) for axis, n in enumerate(x.shape)])
        for name, x in feeds.items()
    ]
    outputs = function(b, *inputs)
    return b.build(*(outputs if isinstance(outputs, tuple) else [outputs])), feeds


def turned(b, k):
    return b.Transpose(k, perm=[*range(k.rank - 2), k.rank - 1, k.rank - 2])


def repeated(b, x):
    batch, heads, length, size = sizes_of(b, x)
    return reshape(b, b.Expand(b.Unsqueeze(x, [2]), [1, 1, 2, 1, 1]), batch, heads * 2, length, size)


def folded(b, x):
    batch, heads, length, size = sizes_of(b, x)
    return reshape(b, x, batch * heads, length, size)


def llama(b, q, k, v, mask):
    weights = b.Softmax((q * 0.6) @ (turned(b, repeated(b, k)) * 0.6) + b.Where(mask, 0.0, -np.inf))
    return b.Where(b.IsNaN(weights), 0, weights) @ repeated(b, v)


def gpt2(b, q, k, v, mask):
    return b.Softmax(b.Where(mask, q @ turned(b, k) / 3, LOWEST) + b.Cast(mask[:, :, -1:], to=np.float32)) @ v


def gemma(b, q, k, v, mask):
    return b.Softmax(b.Where(b.Not(mask), LOWEST, b.Tanh(q @ turned(b, k) * 0.5 / 2) * 2)) @ v


def bart(b, q, k, v, mask):
    scores = reshape(b, folded(b, q) @ turned(b, folded(b, k)), *sizes_of(b, q)[:3], sizes_of(b, k)[2])
    return b.Softmax(folded(b, scores + b.Where(mask, 0.0, LOWEST))) @ folded(b, v)


def one_head(b, q, k, v, _):
    return b.Softmax(q[:, 0] @ turned(b, k[:, 0])) @ v[:, 0]


def expanded_padding(b, q, k, v, mask):
    kept = b.Cast(b.Expand(mask[:, :, -1:], b.Shape(mask)), to=np.float32)
    return b.Softmax((1 - kept) * LOWEST + q @ turned(b, k)) @ v


def attention_kernels(steps):
    return [step.kernel for step in steps if "Queries" in str(step.kernel)]


@pytest.mark.parametrize(
    ("form", "shared_heads"),
    [(llama, 2), (gpt2, 4), (gpt2, 1), (gemma, 4), (bart, 4), (one_head, 4), (expanded_padding, 4)],
)
def test_written_out_attention_is_one_kernel(generated, form, shared_heads):
    steps = launches(*attention_graph(form, shared_heads))
    assert attention_kernels(steps)
    assert not [step for step in steps if "Product" in str(step.kernel) or "Chain" in str(step.kernel)]


def weights_are_read(b, q, k, v, _):
    weights = b.Softmax(q @ turned(b, k))
    return weights @ v, weights


def along_queries(b, q, k, v, _):
    return b.Softmax(q @ turned(b, k), axis=2) @ v


def mild_fill(b, q, k, v, mask):
    return b.Softmax(b.Where(mask, q @ turned(b, k), -5.0)) @ v


def scaled_bias(b, q, k, v, mask):
    return b.Softmax((q @ turned(b, k) + b.Cast(mask, to=np.float32)) * 0.5) @ v


@pytest.mark.parametrize("form", [weights_are_read, along_queries, mild_fill, scaled_bias])
def test_lookalikes_stay_as_they_are(generated, form):
    assert not attention_kernels(launches(*attention_graph(form)))


def test_tiled_heads_are_not_taken_for_grouped_ones(generated):
    def tiled(b, x):
        batch, heads, length, size = sizes_of(b, x)
        return reshape(b, b.Expand(b.Unsqueeze(x, [1]), [1, 2, 1, 1, 1]), batch, heads * 2, length, size)

    launches(*attention_graph(lambda b, q, k, v, _: b.Softmax(q @ turned(b, tiled(b, k))) @ tiled(b, v), 2))


def test_a_gradient_graph_keeps_the_weights_of_its_forward_pass(generated):
    graph, feeds = attention_graph(lambda b, q, k, v, _: b.Attention(q, k, v, is_causal=1, name="y"))
    assert attention_kernels(launches(graph, feeds))
    assert not attention_kernels(launches(opruntime.grad(graph, of="y", wrt="q"), feeds))


def head(b, x, pick, also_read=False):
    """A block's last layers, with one product on flattened rows, as Gemm needs them."""
    batch, length, _ = sizes_of(b, x)
    hidden = b.Gelu(b.Gemm(reshape(b, x, batch * length, 16), floats(16, 16), floats(1, 16)))
    normal = b.LayerNormalization(x + reshape(b, hidden, batch, length, 16) * floats(1, 1, 16), floats(16))
    logits = normal @ floats(16, 24)
    return (pick(b, logits), logits) if also_read else pick(b, logits)


PICKS = {
    "last": (lambda b, x: x[:, -1:], 3),
    "first": (lambda b, x: b.Gather(x, 0, axis=1), 3),
    "some": (lambda b, x: b.Gather(x, [[4], [-2]], axis=-2), 6),
    "columns": (lambda b, x: x[:, -1:, ::-1], 60),
}


@pytest.mark.parametrize("name", PICKS)
def test_only_picked_rows_are_computed(generated, name):
    pick, rows = PICKS[name]
    for also_read in (False, True):
        b = opruntime.Builder()
        outputs = head(b, b.input("x", np.float32, ["batch", "length", 16]), pick, also_read)
        steps = launches(b.build(*(outputs if also_read else [outputs])), {"x": floats(3, 20, 16)})
        in_products = 2 * (60 if also_read else rows) * 16 * (16 + 24)
        assert in_products <= sum(step.flops for step in steps) < 2 * in_products
