import pickle

import numpy as np
import onnx
import pytest

import opruntime
from opruntime.ir import NoGradient, Operator, Parameter, Schema
from tests.support import assert_close, assert_differentiates, assert_exports, make_graph, normal, run_graph

X, Y = normal(2, 3), normal(2, 3, seed=1)


def gradients(function, *arrays, dynamic=False):
    graph, feeds = make_graph(function, *arrays, dynamic=dynamic)
    return run_graph(opruntime.grad(graph, "y0", list(feeds)), feeds)[1:]


def names(values):
    return [value.name for value in values]


GRADIENT_CASES = {
    "SumToShape": (lambda b, x: b.SumToShape(x * x, [3, 1]), normal(2, 3, 4)),
    "SumToShape at run time": (
        lambda b, x, shape: b.SumToShape(x * x, b.Reshape(shape, [2])),
        normal(2, 3, 4),
        np.array([1, 4]),
    ),
    "Deferred": (lambda b, x, y: b.Squeeze(x) @ b.Squeeze(y * y), X, normal(3, 1), {"export": False}),
    "After": (lambda b, x: b.After(x * x, b.Tanh(x)), X),
    "CheckShape": (lambda b, x: b.CheckShape(x * x, [2, 3]), X),
    "broadcasting both ways": (lambda b, x, y: x * y * y, normal(2, 1, 4), normal(3, 1)),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradient(case):
    function, *rest = GRADIENT_CASES[case]
    options = rest.pop() if isinstance(rest[-1], dict) else {}
    assert_differentiates(function, *rest, **options)


def test_a_rank_that_only_a_run_can_tell():
    b = opruntime.Builder()
    x, w = b.input("x", np.float64), b.input("w", np.float64)
    backward = pickle.loads(pickle.dumps(opruntime.grad(b.build(y=x @ w), "y", "w")))
    session = opruntime.Session(backward)
    assert_close(session.run(None, {"x": X, "w": Y[0]})[1], X.sum(0))
    assert_close(session.run(None, {"x": X[0], "w": Y.T})[1], np.outer(X[0], [1, 1]))
    with pytest.raises(opruntime.Error, match="declare the shapes"):
        opruntime.to_onnx(backward)


def test_every_use_of_a_value_adds_its_share():
    assert_close(gradients(lambda b, x, y: x * x + x * y + x, X, Y), [2 * X + Y + 1, X])


@pytest.mark.parametrize("shapes", [[(1, 3), (2, 1)], [(2, 3), (2, 3)], [(1, 1), (2, 3)], [(0, 3), (1, 3)]])
@pytest.mark.parametrize("declared", [(["a", "b"], ["c", "d"]), ([None, None], [None, None]), (None, None)])
def test_sizes_that_are_one_only_at_run_time(declared, shapes):
    b = opruntime.Builder()
    product = b.input("x", np.float64, declared[0]) * b.input("y", np.float64, declared[1])
    x, y = normal(*shapes[0]), normal(*shapes[1], seed=1)
    _, dx, dy = run_graph(opruntime.grad(b.build(z=product), "z", ["x", "y"]), {"x": x, "y": y})
    for gradient, own, other in ((dx, x, y), (dy, y, x)):
        stretched = tuple(axis for axis in range(2) if own.shape[axis] == 1)
        assert_close(gradient, (other + 0 * own).sum(stretched, keepdims=True))


def test_only_what_was_asked_for_is_built():
    graph, _ = make_graph(lambda b, x, y: (x * b.Sin(y), b.Exp(x)), X, Y)
    assert {"Cos", "Exp"}.isdisjoint(node.op.name for node in opruntime.grad(graph, "y0", "x0").nodes)


def test_stop_gradient_blocks_one_path():
    assert_close(gradients(lambda b, x: x * b.StopGradient(x), X), [X])


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_unreachable_value_gets_zeros(dynamic):
    assert_close(gradients(lambda b, x, y: x + b.Floor(y), X, Y, dynamic=dynamic), [np.ones_like(X), np.zeros_like(Y)])


@pytest.fixture
def graph():
    b = opruntime.Builder()
    hidden = b.Mul(b.input("x", np.float64, ["n", 3]), b.constant(Y[0], "weight"), name="hidden")
    b.input("count", np.int64, [], default=1)
    return b.build(y=hidden * hidden, z=b.Concat(hidden, hidden, axis=0))


def test_weights_and_intermediates(graph):
    backward = opruntime.grad(graph, "y", ["weight", "hidden", "y"])
    assert names(backward.outputs) == ["y", "weight_grad", "hidden_grad", "y_grad"]
    hidden = X * Y[0]
    assert_close(run_graph(backward, {"x": X}), [hidden**2, (2 * hidden * X).sum(0), 2 * hidden, np.ones_like(X)])


def test_a_list_seeds_each_value_with_ones(graph):
    assert_close(run_graph(opruntime.grad(graph, ["y", "z"], "hidden"), {"x": X})[2], 2 * X * Y[0] + 2)


def test_a_dict_names_the_inputs_that_carry_the_seeds(graph):
    backward, dz = opruntime.grad(graph, {"y": "dy", "z": "dz"}, "hidden"), normal(4, 3)
    assert names(backward.inputs)[-2:] == ["dy", "dz"]
    assert_close(run_graph(backward, {"x": X, "dy": Y, "dz": dz})[2], 2 * X * Y[0] * Y + dz[:2] + dz[2:])


@pytest.mark.parametrize("of", ["y", "z"])
@pytest.mark.parametrize("shape", [(1, 3), (3, 3), (3,)])
def test_a_seed_of_the_wrong_shape_is_an_error(graph, of, shape):
    with pytest.raises(opruntime.Error, match="seed"):
        run_graph(opruntime.grad(graph, {of: "seed"}, "x"), {"x": X, "seed": normal(*shape)})


def test_later_gradients_are_numbered_and_keep_the_earlier_results(graph):
    second = opruntime.grad(opruntime.grad(graph, "y", "x"), "x_grad", "x")
    assert names(second.outputs) == ["x_grad", "x_grad_2"]
    assert_close(run_graph(second, {"x": X})[1], np.tile(2 * Y[0] ** 2, [2, 1]))
    third = opruntime.grad(second, "x_grad_2", "x")
    assert names(third.outputs) == ["x_grad_2", "x_grad_3"]
    earlier = opruntime.Session(third).run(["y", "x_grad"], {"x": X})
    assert_close(earlier, [(X * Y[0]) ** 2, 2 * X * Y[0] ** 2])


@pytest.mark.parametrize(
    ("of", "wrt", "message"),
    [
        ("y", "wieght", "Did you mean 'weight'"),
        ("y", "count", "only float tensors"),
        ([], "x", "names no value"),
        ({"y": "hidden"}, "x", "'hidden' is taken"),
        ({"y": "seed", "z": "seed"}, "x", "'seed' is taken"),
    ],
)
def test_bad_requests(graph, of, wrt, message):
    with pytest.raises(opruntime.Error, match=message):
        opruntime.grad(graph, of, wrt)


@pytest.mark.parametrize(
    ("gradient", "reason"),
    [(None, "no gradient maker"), (NoGradient("it is opaque"), "it is opaque"), (lambda b, node, dy: dy, "input B")],
)
def test_a_path_without_a_gradient_is_an_error_that_names_the_node(gradient, reason):
    schema = Schema("", inputs=(Parameter("A"), Parameter("B")), outputs=(Parameter("Y"),))
    opaque = Operator(name="Opaque", op_type="Opaque", signature=schema, infer=lambda a, b: a.type, gradient=gradient)
    b = opruntime.Builder()
    x, other = b.input("x", np.float32, [2]), b.input("other", np.float32, [2])
    b.node_name = "culprit"
    graph = b.build(y=b.apply(opaque, [x, x], {})[0] * other)
    with pytest.raises(opruntime.Error, match=rf"node 'culprit' \(Opaque\).*{reason}"):
        opruntime.grad(graph, "y", "x")
    assert names(opruntime.grad(graph, "y", "other").outputs) == ["y", "other_grad"]


def test_a_fully_masked_row_that_attention_discards_has_no_gradient(kernels):
    def attend(b, scores, mask):
        weights = b.Softmax(scores + mask)
        return b.Where(b.IsNaN(weights), 0, weights) * np.float32([1, 2, 3])

    mask = np.float32([[0, -np.inf, 0], [-np.inf] * 3])
    graph, feeds = make_graph(attend, np.zeros((2, 3), np.float32), mask)
    _, gradient = opruntime.Session(opruntime.grad(graph, "y0", "x0"), kernels=kernels).run(None, feeds)
    np.testing.assert_allclose(gradient, [[-0.5, 0, 0.5], [0, 0, 0]], atol=1e-6)


def test_seeds_and_gradients_export_with_the_ranks_that_the_file_declared():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        g (float[n, 1, 3] x) => (float[n, 3] y) { squeezed = Squeeze(x) y = Tanh(squeezed) }""")
    first = opruntime.grad(opruntime.load(model), {"y": "dy"}, "x")
    feeds = {"x": normal(2, 1, 3, dtype=np.float32), "dy": normal(2, 3, dtype=np.float32)}
    assert_exports(first, feeds)
    assert_exports(opruntime.grad(first, {"x_grad": "v"}, ["x", "dy"]), {**feeds, "v": feeds["x"]})
