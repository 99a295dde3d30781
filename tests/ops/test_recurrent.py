import numpy as np
import pytest

import opruntime
from opruntime.ir.rewriting import expand_node, rewrite
from tests.support import assert_close, assert_differentiates, assert_exports, make_graph, normal, run, run_graph

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BATCH, FEATURES, HIDDEN = 3, 5, 2


def layer(name, steps, given="", dtype=np.float64, **attributes):
    """The function and arrays of a layer. `given` picks optional inputs: Bias, Lengths, h, c and Peepholes."""
    count, rows = 2 if attributes.get("direction") == "bidirectional" else 1, GATES[name] * HIDDEN
    layout = attributes.get("layout")
    state = (BATCH, count, HIDDEN) if layout else (count, BATCH, HIDDEN)
    optional = {
        "B": normal(count, 2 * rows),
        "L": np.array([steps, 0, (steps + 1) // 2], np.int32),
        "h": normal(*state, seed=1),
        "c": normal(*state, seed=2),
        "P": normal(count, 3 * HIDDEN, seed=3),
    }
    x = normal(BATCH, steps, FEATURES) if layout else normal(steps, BATCH, FEATURES)
    arrays = [x, normal(count, rows, FEATURES) / 2, normal(count, rows, HIDDEN) / 2, *map(optional.get, given)]

    def function(b, x, w, r, *others):
        inputs = map(dict(zip(given, others)).get, optional)
        return getattr(b, name)(x, w, r, *inputs, **{"hidden_size": HIDDEN, **attributes})

    return function, *(x.astype(dtype) if x.dtype.kind == "f" else x for x in arrays)


def expanded(graph):
    return rewrite(graph, lambda b, node, inputs: expand_node(b, node, inputs) if node.op.name in GATES else None)


def random_layer(seed):
    rng = np.random.default_rng(seed)
    name = list(GATES)[seed % 3]
    attributes = {"direction": rng.choice(["forward", "reverse", "bidirectional"]), "layout": rng.integers(2)}
    if rng.integers(2):
        attributes["clip"] = 0.7
    if name != "RNN":
        attributes["input_forget" if name == "LSTM" else "linear_before_reset"] = rng.integers(2)
    given = "".join(key for key in ("BLhcP" if name == "LSTM" else "BLh") if rng.integers(2))
    return layer(name, int(rng.choice([1, 4, 11])), given, np.float32, **attributes)


def check_kernel_and_expansion(function, *arrays):
    for dynamic in (False, True):
        graph, feeds = make_graph(function, *arrays, dynamic=dynamic)
        assert_exports(graph, feeds)
        assert_close(run_graph(expanded(graph), feeds), run_graph(graph, feeds))


@pytest.mark.parametrize("seed", range(36))
def test_layers_match_onnxruntime(seed):
    check_kernel_and_expansion(*random_layer(seed))


@pytest.mark.parametrize(
    ("name", "activations", "alpha", "beta"),
    [
        ("LSTM", ["HardSigmoid", "LeakyRelu", "ScaledTanh"], [0.3, 0.1, 1.5], [0.4, 0.5]),
        ("LSTM", ["Sigmoid", "Affine", "Elu"], [0.5, 0.8], [0.1]),
        ("GRU", ["HardSigmoid", "Softsign"], None, None),
        ("GRU", ["Sigmoid", "ThresholdedRelu"], [0.2], None),
        ("RNN", ["Softplus"], None, None),
        ("RNN", ["Relu"], None, None),
    ],
)
def test_activations_match_onnxruntime(name, activations, alpha, beta):
    settings = {"activations": activations, "activation_alpha": alpha, "activation_beta": beta}
    check_kernel_and_expansion(*layer(name, 3, "Bh", np.float32, **settings))


def test_lstm_matches_a_naive_loop():
    function, x, w, r, bias = layer("LSTM", 4, "B")
    h = c = np.zeros((BATCH, HIDDEN))
    for row in x:
        i, o, f, g = np.split(row @ w[0].T + h @ r[0].T + bias[0].reshape(2, -1).sum(0), 4, axis=1)
        c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        h = np.tanh(c) / (1 + np.exp(-o))
    assert_close(run(function, x, w, r, bias)[1:], [h[None], c[None]], 1e-12)


def test_no_steps_leave_the_initial_state():
    function, *arrays = layer("GRU", 0, "h")
    graph, feeds = make_graph(function, *arrays, dynamic=True)
    for variant in (graph, expanded(graph)):
        assert_close(run_graph(variant, feeds), [np.zeros((0, 1, BATCH, HIDDEN)), arrays[-1]])


def test_half_precision_computes_in_single():
    function, *arrays = layer("LSTM", 20, "B", np.float16)
    wide = run(function, *(x.astype(np.float32) for x in arrays))
    assert_close(run(function, *arrays), [y.astype(np.float16) for y in wide], 0)


@pytest.mark.parametrize(("steps", "scans"), [(1, 0), (8, 0), (9, 1)])
def test_only_short_sequences_are_unrolled(steps, scans):
    graph, _ = make_graph(*layer("LSTM", steps, "Bhc"))
    assert [node.op.name for node in expanded(graph).nodes].count("Scan") == scans


def test_inputs_of_unknown_rank_differentiate():
    function, *arrays = layer("GRU", 3, "Bh")
    graph, feeds = make_graph(function, *arrays)
    b = opruntime.Builder()
    open_graph = b.build(y0=function(b, *(b.input(name, np.float64) for name in feeds))[0])
    assert_close(*(run_graph(opruntime.grad(g, "y0", list(feeds)), feeds) for g in (open_graph, graph)))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"hidden_size": 3}, "the shape of W"),
        ({"direction": "both"}, "must be one of"),
        ({"activations": ["Sigmoid"]}, "must name 2 functions"),
        ({"activations": ["Sigmoid", "Tan"]}, "Did you mean 'Tanh'"),
        ({"clip": -1.0}, "must be positive"),
    ],
)
def test_mistakes_are_reported_at_the_call(attributes, message):
    with pytest.raises(opruntime.Error, match=message):
        make_graph(*layer("GRU", 2, **attributes))


def test_a_length_past_the_input_is_refused():
    function, *arrays, lengths = layer("RNN", 2, "L")
    with pytest.raises(opruntime.Error, match="sequence_lens must be from 0 to 2"):
        run(function, *arrays, lengths + 1)


GRADIENT_CASES = {
    "RNN": layer("RNN", 2, "BLh", direction="bidirectional", clip=1.5),
    "RNN, hidden size from R": (*layer("RNN", 2, hidden_size=None), {"export": False}),
    "GRU": layer("GRU", 2, "Bh", layout=1),
    "GRU, linear before reset": (*layer("GRU", 9, "BL", linear_before_reset=1), {"dynamic": [False]}),
    "LSTM": layer("LSTM", 2, "Bhc", direction="reverse"),
    "LSTM with peepholes": (*layer("LSTM", 2, "LcP", input_forget=1), {"dynamic": [True]}),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradient(case):
    *arguments, last = GRADIENT_CASES[case]
    assert_differentiates(*arguments, **last) if isinstance(last, dict) else assert_differentiates(*arguments, last)
