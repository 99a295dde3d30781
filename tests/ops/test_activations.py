import ml_dtypes
import numpy as np
import pytest

import opruntime
from opruntime.ir.rewriting import expand_node, rewrite
from tests.ops.shorthand import call, gradients
from tests.support import assert_close, assert_differentiates, make_graph, normal, run, run_graph

X = 3 * normal(2, 3, 4)
LABELS, WEIGHTS = np.array([[0, 2, 1, 1], [2, 2, 0, 1]]), abs(normal(3)) + 0.1
PLAIN = ["Relu", "Sigmoid", "Tanh", "Elu", "Selu", "HardSwish", "Softplus", "Softsign", "Mish", "Gelu", "Softmax"]

ACTIVATIONS = {
    **{name: (call(name), X) for name in PLAIN},
    "LeakyRelu": (call("LeakyRelu", alpha=1.5), X),
    "PRelu": (call("PRelu"), X, normal(3, 1)),
    "Celu": (call("Celu", alpha=2), X),
    "Selu scaled": (call("Selu", alpha=2, gamma=3), X),
    "HardSigmoid": (call("HardSigmoid", alpha=0.25, beta=0.375), X),
    "ThresholdedRelu": (call("ThresholdedRelu", alpha=0.5), X),
    "Shrink": (call("Shrink", bias=0.25, lambd=1.5), X),
    "Gelu tanh": (call("Gelu", approximate="tanh"), X),
    "Swish": (call("Swish", alpha=1.5), X),
    "SwiGLU": (call("SwiGLU", alpha=0.5), X, normal(2, 3, 4, seed=1)),
    "GeGLU": (call("GeGLU"), X, normal(2, 3, 4, seed=1)),
    "Softmax axis": (call("Softmax", axis=1), X),
    "LogSoftmax": (call("LogSoftmax", axis=0), X),
}

GRADIENT_CASES = {
    **ACTIVATIONS,
    "likelihood": (call("NegativeLogLikelihoodLoss", reduction="none"), X, LABELS),
    "likelihood weighted": (call("NegativeLogLikelihoodLoss", ignore_index=1), X, LABELS, WEIGHTS),
    "cross-entropy": (call("SoftmaxCrossEntropyLoss", outputs=2), X[..., 0], LABELS[:, 0].astype(np.int32)),
    "cross-entropy ignoring": (call("SoftmaxCrossEntropyLoss", ignore_index=-100), X, np.where(LABELS, LABELS, -100)),
    "cross-entropy summed": (call("SoftmaxCrossEntropyLoss", reduction="sum"), X, LABELS, WEIGHTS),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradient(case):
    assert_differentiates(*GRADIENT_CASES[case])


def expanded(b, node, inputs):
    return expand_node(b, node, inputs, rule=expanded) if node.op.expand else None


@pytest.mark.parametrize("case", ACTIVATIONS)
def test_the_expansion_and_narrow_floats_agree_with_the_kernel(case):
    function, *arrays = ACTIVATIONS[case]
    for dtype, tolerance in [(np.float64, 1e-12), (np.float16, 2e-3), (ml_dtypes.bfloat16, 1e-2)]:
        if case == "Shrink" and dtype is ml_dtypes.bfloat16:
            continue  # ONNX does not allow it
        narrowed = [x.astype(dtype) for x in arrays]
        expected = [run(function, *(x.astype(np.float64) for x in narrowed))]
        graph, feeds = make_graph(function, *narrowed)
        assert_close(run_graph(graph, feeds), expected, tolerance)
        assert_close(run_graph(rewrite(graph, expanded), feeds), expected, tolerance)


@pytest.mark.parametrize("case", ACTIVATIONS)
def test_large_inputs_have_finite_gradients(case):
    function, *arrays = ACTIVATIONS[case]
    assert np.isfinite(gradients(function, *((1e4 * x).astype(np.float32) for x in arrays))[0]).all()


def test_masked_logits_get_a_zero_gradient():
    logits, labels = np.array([[1e4, -np.inf, 1e4]], np.float32), np.array([0])
    assert_close(gradients(lambda b, x: b.Softmax(x)[:, 0], logits), [np.array([[0.25, 0, -0.25]])])
    assert_close(gradients(call("SoftmaxCrossEntropyLoss"), logits, labels), [np.array([[-0.5, 0, 0.5]])])


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (call("Relu"), [0], [0]),
        (call("LeakyRelu", alpha=0.5), [0], [0.5]),
        (call("Elu", alpha=2), [0], [2]),
        (call("Softplus"), [0], [0.5]),
        (call("HardSwish"), [-3, 3], [0, 1]),
        (call("HardSigmoid", alpha=0.25), [-2, 2], [0, 0]),
    ],
)
def test_gradient_at_kinks(function, x, expected):
    assert gradients(function, np.array(x, np.float32))[0].tolist() == expected


def test_log_softmax_keeps_a_tiny_loss_and_counts_ties():
    graph, feeds = make_graph(call("LogSoftmax"), np.array([[0, -20], [5, 5]], np.float32))
    for version in (graph, rewrite(graph, expanded)):
        np.testing.assert_allclose(run_graph(version, feeds)[0][:, 0], [-np.exp(-20), -np.log(2)], rtol=1e-5)


def test_softmax_of_a_large_array():
    x = normal(3, 400, 300)
    for axis in range(3):
        assert_close(run(call("Softmax", axis=axis), x), np.exp(x) / np.exp(x).sum(axis, keepdims=True))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("function", "arrays", "message"),
    [
        (call("Softmax", axis=3), [X], "out of range"),
        (call("PRelu"), [X[:, :1], normal(3, 1)], "slope of .* does not broadcast"),
        (call("SwiGLU"), [X, X[:1]], "must be equal"),
        (call("Gelu", approximate="fast"), [X], "must be one of"),
        (call("SoftmaxCrossEntropyLoss"), [X, LABELS[:, :2]], "must be equal"),
    ],
)
def test_mistakes_are_reported(function, arrays, message, dynamic):
    with pytest.raises(opruntime.Error, match=message):
        run(function, *arrays, dynamic=dynamic)
