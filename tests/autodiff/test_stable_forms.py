"""Functions that exporters write as several nodes, at the points where node-by-node gradients are NaN."""

import numpy as np
import pytest
from scipy.special import expit, log_expit, logsumexp, softmax

import opruntime
from tests.support import assert_close, assert_differentiates, assert_exports, make_graph, normal, run_graph

ROWS = np.float32([[0, 0, 0, 0], [1, -2, 0, 2]])
UNIT = ROWS / 3
LOGITS = np.float32([[-200, -90, -17, 0, 1, 17, 90, 200]])


def value_and_gradients(function, *arrays):
    graph, feeds = make_graph(function, *arrays, dynamic=True)
    return run_graph(opruntime.grad(graph, "y0", list(feeds)), feeds)


def std(b, x):
    """As PyTorch's tracing exporter writes it."""
    centred, count = x - b.ReduceMean(x, [1]), b.Cast(b.ReduceProd(b.Shape(x)[1:], keepdims=0), to=x.dtype)
    return b.Sqrt(b.ReduceMean(centred * centred, [1], keepdims=0) * count / (count - 1))


def distance_by_product(b, x):
    y, total = np.zeros((1, 4), np.float32), b.ReduceSum(x**2, [1])
    rows = b.Concat(x * -2, total, b.Expand(np.float32(1), b.Shape(total)), axis=1)
    columns = b.Concat(y, np.float32([[1]]), b.ReduceSum(b.Pow(y, 2), [1]), axis=1)
    return b.Sqrt(b.Clip(rows @ b.Transpose(columns), 0))


ROOTS = {
    "Mul": (lambda b, x: b.Sqrt(b.ReduceSum(x * x, [1])), UNIT),
    "Pow": (lambda b, x: b.ReduceSum(x**2, [1]) ** 0.5, UNIT),
    "ReduceSumSquare": (lambda b, x: b.Sqrt(b.ReduceSumSquare(x, [1])), UNIT),
    "Einsum": (lambda b, x: b.Sqrt(b.Einsum(x, x, equation="ij,ij->i")), UNIT),
    "dot": (lambda b, x: sum(b.Sqrt(row @ row) for row in (x[0], x[1])), UNIT),
    "ReduceL2": (lambda b, x: b.ReduceL2(x, [1]), UNIT),
    "GlobalLpPool": (lambda b, x: b.GlobalLpPool(x[None]), UNIT),
    "LpPool": (lambda b, x: b.LpPool(x[None], kernel_shape=[4]), UNIT),
    "twins": (lambda b, x: b.Sqrt(b.ReduceSum((x - 0) * (x - 0), [1])), UNIT),
    "parts": (lambda b, x: b.Sqrt(sum(x[:, i] * x[:, i] for i in range(4))), UNIT),
    "moved": (lambda b, x: b.Sqrt(b.Cast(b.ReduceMean(b.Transpose(x * x), [0]) * 4, to=np.float64)), UNIT),
    "weighted": (lambda b, x: b.Sqrt(b.ReduceSum(4 * x * x, [1])), 2 * UNIT),
    "filter bank": (lambda b, x: b.Sqrt(x**2 @ np.ones((4, 1), np.float32)), UNIT),
    "product of norms": (lambda b, x: b.Sqrt(b.ReduceSumSquare(x, [1]) * b.ReduceSumSquare(np.float32([2]))), 2 * UNIT),
    "3-norm": (lambda b, x: b.ReduceSum(abs(x) ** 3, [1]) ** (1 / 3), ROWS * abs(ROWS) / 17 ** (2 / 3)),
    "std": (std, (ROWS - ROWS.mean(1, keepdims=True)) / (3 * ROWS[1].std(ddof=1))),
    "cdist": (distance_by_product, UNIT),
}


@pytest.mark.parametrize("case", ROOTS)
def test_a_norm_is_flat_at_zero(case):
    function, expected = ROOTS[case]
    assert_close(value_and_gradients(function, ROWS)[1], expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda b, x: b.Sqrt(x),
        lambda b, x: b.Sqrt(b.ReduceSum(x)),
        lambda b, x: b.Sqrt(x * x + x),
        lambda b, x: b.Sqrt((x + 1) * (x + 1) * x),
        lambda b, x: b.Sqrt((x + 1) ** 2 + -1 * (x - 1) ** 2),
        lambda b, x: (x * x) ** 0.25,
        lambda b, x: b.Sqrt(b.Sqrt(x * x)),
        lambda b, x: b.Log(x),
    ],
)
def test_an_infinite_gradient_is_not_made_finite(function):
    assert not np.isfinite(value_and_gradients(function, np.float32([0]))[1]).any()


def one(b, x):
    return b.constant(1, "one", x.dtype)  # exporters store such numbers as weights


wide = LOGITS.astype(np.float64)
LOGARITHMS = {
    "sigmoid": (lambda b, x: b.Log(b.Sigmoid(x)), log_expit(wide), expit(-wide)),
    "1 - sigmoid": (lambda b, x: b.Log(1 - b.Sigmoid(x)), log_expit(-wide), -expit(wide)),
    "-sigmoid + weight": (lambda b, x: b.Log(-b.Sigmoid(x) + one(b, x)), log_expit(-wide), -expit(wide)),
    "moved sigmoid": (lambda b, x: b.Log(1 - b.Sigmoid(x)[0]), log_expit(-wide[0]), -expit(wide)),
    "sigmoid by hand": (lambda b, x: b.Log(1 / (1 + b.Exp(-x))), log_expit(wide), expit(-wide)),
    "1 + exp": (lambda b, x: b.Log(one(b, x) + b.Exp(x)), -log_expit(-wide), expit(wide)),
    "log1p exp": (lambda b, x: b.Log1p(b.Exp(x)), -log_expit(-wide), expit(wide)),
    "softmax": (lambda b, x: b.Log(b.Softmax(x)[:, 0]), [-400], np.eye(8)[:1] - softmax(wide)),
    "sum of exp": (lambda b, x: b.Log(b.ReduceSum(b.Exp(x))), [[logsumexp(wide)]], softmax(wide)),
    "mean of exp": (lambda b, x: b.Log(b.ReduceMean(b.Exp(x))), [[200 - np.log(8)]], softmax(wide)),
    "exp + exp": (lambda b, x: b.Log(b.Exp(x) + b.Exp(-x)), np.logaddexp(wide, -wide), np.tanh(wide)),
}


@pytest.mark.parametrize("case", LOGARITHMS)
def test_a_logarithm_of_exponentials_stays_finite(case):
    function, *expected = LOGARITHMS[case]
    for got, wanted in zip(value_and_gradients(function, LOGITS), expected):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-30)


def atan2(b, y, x):
    angle = b.Atan(y / x)
    return b.Where(x < 0, b.Where(y > 0, angle + np.pi, angle - np.pi), angle)


def test_an_angle_on_the_axes_and_at_the_origin():
    y, x = np.float32([0, 0, 2, -2, 3, 1]), np.float32([0, 2, 0, 0, -4, 1e-30])
    squares = np.float32([1, 4, 4, 4, 25, 1])
    assert_close(value_and_gradients(atan2, y, x), [np.arctan2(y, x), x / squares, -y / squares])


GRADIENT_CASES = {
    "std": (std, normal(2, 3)),
    "cross-entropy": (
        lambda b, x, t: t * b.Log(p := b.Sigmoid(x)) + b.Log(one(b, x) - p),
        normal(3),
        normal(3, seed=1),
    ),
    "atan2": (atan2, normal(5), normal(5, seed=1)),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_the_forms_are_right_to_second_order(case):
    assert_differentiates(*GRADIENT_CASES[case], dynamic=(True,))


def test_a_weight_that_was_one_can_be_fed_another_number():
    graph, feeds = make_graph(lambda b, x: b.Log((c := one(b, x)) - b.Sigmoid(x)) + b.Log(c + b.Exp(x)), wide[:, 2:7])
    x, p = feeds["x0"], expit(feeds["x0"])
    got = run_graph(opruntime.grad(graph, "y0", ["x0", "one"]), {**feeds, "one": np.float64(3)})
    slope = np.exp(x) / (3 + np.exp(x)) - p * (1 - p) / (3 - p)
    assert_close(got, [np.log(3 - p) + np.log(3 + np.exp(x)), slope, np.sum(1 / (3 - p) + 1 / (3 + np.exp(x)))])


def test_values_inside_a_form_keep_their_names_and_their_gradients():
    def loss(b, x):
        return b.Log(b.Sigmoid(x, name="p")) + b.Sqrt(b.Mul(x, x, name="square"))

    graph, feeds = make_graph(loss, np.float32([0, 2]))
    x = feeds["x0"]
    _, dx, dp, d_square = run_graph(opruntime.grad(graph, "y0", ["x0", "p", "square"]), feeds)
    assert_close([dx, dp, d_square], [expit(-x) + np.sign(x), 1 / expit(x), [np.inf, 0.25]])
    assert_close(run_graph(opruntime.jvp(graph, "y0", ["x0", "p"]), feeds)[1], dx + dp)
    assert_close(opruntime.Session(opruntime.grad(graph, "y0", "x0")).run(["p"], feeds), [expit(x)])


def test_every_sweep_finds_the_forms(kernels):
    def scanned(b, x):
        body = b.subgraph()
        row = body.input("row", np.float32, [8])
        step = body.Log(body.Sigmoid(row)) + body.Sqrt(body.ReduceSumSquare(row - row))
        return b.Scan(x, body=body.build(step), num_scan_inputs=1)

    graph, feeds = make_graph(scanned, LOGITS)
    first = opruntime.grad(graph, "y0", "x0")
    expected = [log_expit(wide), expit(-wide)]
    for derived in (first, opruntime.jvp(graph, "y0", "x0")):
        assert_close(opruntime.Session(derived, kernels=kernels).run(None, feeds), expected)
    assert_close(run_graph(opruntime.grad(first, "x0_grad", "x0"), feeds)[1], -expit(wide) * expit(-wide))
    assert_exports(first, feeds)


def test_a_trainers_loss_is_stable():
    b = opruntime.Builder()
    p = b.Sigmoid(b.input("x", np.float32, ["n", 1]) @ b.constant([[100.0]], "w"))
    trainer = opruntime.Trainer(
        b.build(p=p), lambda b, p: -b.ReduceMean(b.Log(1 - p), keepdims=0), optimizer=opruntime.SGD(1.0)
    )
    assert [trainer.step({"x": np.float32([[2]])}) for _ in range(2)] == [200, 196]


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_the_logarithm_of_a_running_sum_of_exponentials(exclusive, reverse):
    """As PyTorch's dynamo exporter writes logcumsumexp. Under the largest logit, the first sums are zero."""
    counted = slice(exclusive, None) if not reverse else slice(8 - exclusive)

    def function(b, x):
        top = b.ReduceMax(x, [1])
        return (b.Log(b.CumSum(b.Exp(x - top), 1, exclusive=exclusive, reverse=reverse)) + top)[:, counted]

    x = LOGITS[:, ::-1] if reverse else LOGITS
    is_summed = (np.triu(np.ones((8, 8)), exclusive) if reverse else np.tri(8, k=-exclusive))[counted]
    terms = np.where(is_summed, x.astype(np.float64), -np.inf)
    y, gradient = value_and_gradients(function, x)
    np.testing.assert_allclose(y[0], logsumexp(terms, 1), atol=1e-4)
    np.testing.assert_allclose(gradient[0], softmax(terms, 1).sum(0), atol=1e-4)
