import numpy as np
import pytest

import opruntime
from opruntime.passes.precision import to_float64
from tests.support import assert_close, make_graph, normal, run_graph

X = normal(3, 4, dtype=np.float32)


def layer(b, x):
    product = b.MatMul(x, b.constant(normal(4, 5, dtype=np.float32), "w"), name="product")
    return b.LayerNormalization(b.Tanh(product), b.constant(np.ones(5, np.float32), "gain"))


def branch(b, x):
    then, otherwise = b.subgraph(), b.subgraph()
    return b.If(
        b.ReduceSum(x * x, keepdims=0) > 0,
        then_branch=then.build(then.Sin(then.Mul(x, 3.0))),
        else_branch=otherwise.build(otherwise.Neg(x)),
    )


FLOAT32_GRAPHS = {
    "layer": layer,
    "branch": branch,
    "casts": lambda b, x: b.Cast(b.Exp(b.Cast(x, to=np.float16)), to=np.float32),
    "filled": lambda b, x: x * x + b.ConstantOfShape(b.Shape(x), value=np.ones(1, np.float32)),
    "float32 scales": lambda b, x: b.Resize(x * x, None, np.array([2, 1.5], np.float32), mode="linear"),
    "infinite mask": lambda b, x: b.Where(X > 0, x * x, -np.inf),
}


@pytest.mark.parametrize("case", FLOAT32_GRAPHS)
def test_float32_graphs_are_checked_in_float64(case):
    graph, feeds = make_graph(FLOAT32_GRAPHS[case], X, dynamic=True)
    assert max(opruntime.check_gradients(graph, feeds, order=2).errors.values()) < 1e-6
    wide = run_graph(to_float64(graph), {"x0": X.astype(np.float64)})
    assert wide[0].dtype == np.float64
    assert_close(wide, run_graph(graph, feeds), 2e-3)


def test_it_checks_feeds_and_weights_unless_told_otherwise():
    graph, feeds = make_graph(layer, X)
    assert list(opruntime.check_gradients(graph, feeds).errors) == ["x0", "w", "gain"]
    assert list(opruntime.check_gradients(graph, feeds, of="y0", wrt="product", order=2).errors) == ["product"]


def test_it_steps_off_kinks_and_fixes_random_draws():
    graph, feeds = make_graph(lambda b, x: b.Dropout(b.Relu(x), 0.5, True), np.maximum(X, 0))
    assert opruntime.check_gradients(graph, feeds).kinks == ["x0"]


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
@pytest.mark.parametrize("kinked", [False, True])
def test_a_slightly_wrong_gradient_is_named(scale, kinked):
    opruntime.custom_operator("NearlySquare", gradient=lambda b, dy, x: dy * 2.001 * x)(lambda x: x * x)
    x = np.maximum(X, 0) * np.float32(scale)
    graph, feeds = make_graph(lambda b, x: b.NearlySquare(b.Relu(x) if kinked else x), x)
    with pytest.raises(opruntime.Error, match="gradient of 'x0' is wrong"):
        opruntime.check_gradients(graph, feeds)


def test_a_gradient_that_is_wrong_only_at_second_order():
    opruntime.custom_operator("FlatSquare", gradient=lambda b, dy, x: dy * 2 * b.StopGradient(x))(lambda x: x * x)
    graph, feeds = make_graph(lambda b, x: b.FlatSquare(x), X)
    opruntime.check_gradients(graph, feeds)
    with pytest.raises(opruntime.Error, match="'x0' at order 2 is wrong"):
        opruntime.check_gradients(graph, feeds, order=2)


def test_outputs_that_are_not_finite_are_not_passed():
    with pytest.raises(opruntime.Error, match="cannot be checked"):
        opruntime.check_gradients(*make_graph(lambda b, x: b.Log(x), X))


def test_a_transform_that_disagrees_with_the_gradient_is_named():
    """This gradient is wrong only for seeds near zero, where `jvp` transposes it."""

    @opruntime.custom_operator("Twice", gradient=lambda b, dy, x: b.Where(abs(dy) < 1e-9, dy, 2 * dy))
    def twice(x):
        return 2 * x

    b = opruntime.Builder()
    graph, feeds = b.build(y=b.Twice(b.input("x", np.float64, [3]))), {"x": np.arange(3.0)}
    opruntime.check_gradients(graph, feeds, transforms=["hessian", "vmap"])
    with pytest.raises(opruntime.Error, match="jvp disagrees with grad"):
        opruntime.check_gradients(graph, feeds, transforms="jvp")
    with pytest.raises(opruntime.Error, match="'jacobean' is not"):
        opruntime.check_gradients(graph, feeds, transforms=["jacobean"])
