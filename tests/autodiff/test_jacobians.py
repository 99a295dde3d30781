"""`jvp`, `jacobian` and `hessian`, against closed forms."""

import numpy as np
import pytest

import opruntime
from opruntime.autodiff import basis
from tests.support import assert_close, assert_exports, make_graph, normal, run_graph

X, W, V = (normal(*shape, dtype=np.float32) for shape in [(3,), (3, 5), (5, 2)])
HIDDEN = np.tanh(X @ W)
SLOPE = 1 - HIDDEN**2
JACOBIAN = (W * SLOPE @ V).T
HESSIAN = W * (-2 * HIDDEN * SLOPE * V.sum(1)) @ W.T
MODES = ["forward", "reverse"]


def network(size=3):
    b = opruntime.Builder()
    hidden = b.Tanh(b.input("x", np.float32, [size]) @ b.constant(W, "w"), name="hidden")
    b.input("unused", np.float32, [2], default=[0, 0])
    return b.build(y=hidden @ b.constant(V, "v"))


def names(graph):
    return [value.name for value in graph.outputs]


def operators(graph):
    return [node.op.name for node in opruntime.cut(graph, outputs=names(graph)).nodes]


def test_jvp():
    graph = opruntime.jvp(network(), ["y", "hidden"], {"x": "dx", "v": "dv"})
    feeds = {"x": X, "dx": X[::-1].copy(), "dv": V * V}
    assert names(graph) == ["y", "hidden", "y_tangent", "hidden_tangent"]
    assert_close(run_graph(graph, feeds)[2:], [JACOBIAN @ X[::-1] + HIDDEN @ (V * V), X[::-1] @ W * SLOPE])
    assert_exports(graph, feeds)


def test_no_dummy_gradient_is_left_in_a_jvp():
    graph, feeds = make_graph(
        lambda b, x: b.Reshape(b.Sqrt(x)[:, 1:], [-1]), np.float32([[0, 4], [0, 1]]), dynamic=True
    )
    forward = opruntime.jvp(graph, "y0", {"x0": "dx"})
    assert "Expand" not in operators(forward)
    assert_close(run_graph(forward, {**feeds, "dx": np.ones((2, 2), np.float32)})[1], [0.25, 0.5])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [3, "n"])
def test_a_block_for_each_pair(mode, size):
    graph = opruntime.jacobian(network(size), ["y", "hidden"], ["x", "v", "unused"], mode=mode)
    assert names(graph)[2:5] == ["y_x_jacobian", "y_v_jacobian", "y_unused_jacobian"]
    of_y = [JACOBIAN, np.einsum("h,yo->yho", HIDDEN, np.eye(2)), np.zeros((2, 2))]
    of_hidden = [(W * SLOPE).T, np.zeros((5, 5, 2)), np.zeros((5, 2))]
    assert_close(run_graph(graph, {"x": X})[2:], of_y + of_hidden)
    assert_exports(graph, {"x": X})


def test_hessian():
    graph = opruntime.hessian(network(), "y", ["x", "v"])
    assert names(graph) == ["y", "x_hessian", "x_v_hessian", "v_x_hessian", "v_hessian"]
    mixed = (W * SLOPE)[:, :, None].repeat(2, 2)
    assert_close(run_graph(graph, {"x": X})[1:], [HESSIAN, mixed, mixed.transpose(1, 2, 0), np.zeros((5, 2, 5, 2))])
    assert_exports(graph, {"x": X})


def test_the_transforms_compose():
    graph, feeds = network(), {"x": X, "dx": X}
    for inner in MODES:
        first = opruntime.jacobian(graph, "y", "x", mode=inner)
        for outer in MODES:
            second = opruntime.jacobian(first, "y_x_jacobian", "x", mode=outer)
            assert_close(run_graph(second, {"x": X})[1].sum(0), HESSIAN)
        assert_close(run_graph(opruntime.grad(first, "y_x_jacobian", "x"), {"x": X})[1], HESSIAN.sum(0))
    for product in (
        opruntime.jvp(opruntime.grad(graph, "y", "x"), "x_grad", {"x": "dx"}),
        opruntime.grad(opruntime.jvp(graph, "y", {"x": "dx"}), "y_tangent", "x"),
    ):
        assert_close(run_graph(product, feeds)[1], HESSIAN @ X)
    mapped = opruntime.vmap(opruntime.hessian(graph, "y", "x"), ["x"])
    assert_close(run_graph(mapped, {"x": np.stack([X, -X])})[1], np.stack([HESSIAN, -HESSIAN]))
    of_mapped = opruntime.jacobian(opruntime.vmap(graph, ["x"]), "y", "x")
    assert_close(run_graph(of_mapped, {"x": np.stack([X, -X])})[1], np.einsum("ab,yx->aybx", np.eye(2), JACOBIAN))


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 4000), (4000, 3)])
def test_the_sizes_choose_the_mode(inputs, outputs):
    graph, _ = make_graph(lambda b, x: b.Sin(b.Sin(x) @ np.ones((inputs, outputs))), np.ones(inputs))
    largest = max(np.prod(value.shape) for value in opruntime.jacobian(graph, "y0", "x0").values.values())
    assert largest == inputs * outputs


@pytest.mark.parametrize("shapes", [[(2,), (4,)], [(4,), (2,)], [(0,), (2,)]])
def test_open_sizes_choose_the_mode_in_the_run(shapes):
    b = opruntime.Builder()
    x, t = b.input("x", np.float32, ["n"]), b.input("t", np.float32, ["m"])
    graph = opruntime.jacobian(b.build(y=t * b.ReduceSum(x * x)), "y", "x")
    feeds = {name: normal(*shape, dtype=np.float32) for name, shape in zip("xt", shapes)}
    assert graph.outputs[1].shape == ("m", "n")
    assert_close(run_graph(graph, feeds)[1], np.outer(feeds["t"], 2 * feeds["x"]))
    assert_exports(graph, feeds)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_chunks(monkeypatch, mode, dynamic):
    x = normal(17, dtype=np.float32)
    graph, feeds = make_graph(lambda b, x: b.ReduceSum(b.Sin(x[:, None] * x), [1], keepdims=0), x, dynamic=dynamic)
    monkeypatch.setattr(basis, "CHUNK_BYTES", 5 * 17 * 17 * 4)
    graph = opruntime.jacobian(graph, "y0", "x0", mode=mode)
    monkeypatch.setattr(opruntime.limits, "tensor_bytes", 6 * 17 * 17 * 4)
    slopes = np.cos(np.outer(x, x))
    assert "Scan" in operators(graph)
    assert_close(run_graph(graph, feeds)[1], slopes * x[:, None] + np.diag(slopes @ x))
    assert_exports(graph, feeds)


@pytest.mark.parametrize("mode", MODES)
def test_unit_vectors_are_never_multiplied_by_a_matrix(mode):
    graph, feeds = make_graph(lambda b, x, w: b.Tanh(b.Sin(x) @ w), X, W, dynamic=True)
    graph = opruntime.jacobian(graph, "y0", "x0", mode=mode)
    assert operators(graph).count("MatMul") == 1
    assert_close(run_graph(graph, feeds)[1], (np.cos(X)[:, None] * W * (1 - np.tanh(np.sin(X) @ W) ** 2)).T)


@pytest.mark.parametrize("mode", MODES)
def test_a_custom_gradient_that_has_no_gradient_itself(mode):
    @opruntime.custom_operator("RunningCubeGradient")
    def gradient(dy, x):
        return np.cumsum(dy[::-1])[::-1] * 3 * x**2

    @opruntime.custom_operator("RunningCube", gradient=lambda b, dy, x: b.RunningCubeGradient(dy, x))
    def running_cube(x):
        return np.cumsum(x**3)

    graph, feeds = make_graph(lambda b, x: b.RunningCube(x), X)
    assert_close(run_graph(opruntime.jacobian(graph, "y0", "x0", mode=mode), feeds)[1], np.tri(3) * 3 * X**2)
    with pytest.raises(opruntime.Error, match="RunningCubeGradient"):
        opruntime.hessian(graph, "y0", "x0")


@pytest.mark.parametrize("mode", [None, *MODES])
def test_an_unknown_rank(mode):
    b = opruntime.Builder()
    graph = b.build(y=b.Tanh(b.input("x", np.float32) @ b.input("w", np.float32)) @ V)
    assert_close(run_graph(opruntime.jacobian(graph, "y", "x", mode=mode), {"x": X, "w": W})[1], JACOBIAN)


def test_bad_requests():
    with pytest.raises(opruntime.Error, match="mode is"):
        opruntime.jacobian(network(), "y", "x", mode="backward")
    with pytest.raises(opruntime.Error, match="'hidden' is taken"):
        opruntime.jvp(network(), "y", {"x": "hidden"})
    with pytest.raises(opruntime.Error, match="dx"):
        run_graph(opruntime.jvp(network(), "y", {"x": "dx"}), {"x": X, "dx": X[:1]})


def test_the_hessian_of_wide_layers_needs_no_sweep_back_through_them():
    first, second = normal(2, 32) / 2, normal(32, 32) / 4

    def energy(b, x):
        hidden = b.Tanh(x @ first)
        return b.Log(b.Softmax(b.Sin(hidden @ second) * hidden))[0]

    graph, feeds = make_graph(energy, normal(2))
    by_nodes = opruntime.hessian(graph, "y0", "x0")
    stacked_products = [n for n in by_nodes.nodes if n.op.name == "MatMul" and n.output.shape == (2, 32)]
    assert len(stacked_products) == 1
    expected = opruntime.jacobian(opruntime.grad(graph, "y0", "x0"), "x0_grad", "x0")
    assert_close(run_graph(by_nodes, feeds)[1], run_graph(expected, feeds)[1])
    opruntime.check_gradients(by_nodes, feeds)


def test_the_rows_of_a_weights_jacobian_are_not_matrix_products():
    graph, feeds = make_graph(lambda b, x, w: b.Tanh(x @ w) @ V, X, W)
    session = opruntime.Session(opruntime.jacobian(graph, "y0", "x1"), kernels="generated")
    assert_close(session.run(None, feeds)[1], np.einsum("i,h,ho->oih", X, SLOPE, V))
    kernels = [launch.kernel_name for launch in session._plans(feeds)[0].plan.launches]
    assert kernels.count("Product") == 1  # by V; the one row times w is a plain sum


def test_tangents_pass_straight_through_quantisation():
    def rounded(b, x):
        scale = np.float32(0.125)
        return b.DequantizeLinear(b.Transpose(b.QuantizeLinear(x, scale, np.int8(0))), scale, np.int8(0))

    graph, feeds = make_graph(rounded, np.float32([[0.3, 100, -1]]))
    for mode in MODES:
        assert_close(run_graph(opruntime.jacobian(graph, "y0", "x0", mode=mode), feeds)[1][:, 0, 0], np.diag([1, 0, 1]))


@pytest.mark.parametrize("mode", MODES)
def test_every_row_of_a_jacobian_sees_the_same_random_draw(mode):
    graph, feeds = make_graph(lambda b, x: b.Dropout(x, np.float32(0.5), True), np.ones(32, np.float32))
    y, jacobian = run_graph(opruntime.jacobian(graph, "y0", "x0", mode=mode), feeds)
    assert_close(jacobian, np.diag(y))


def test_a_custom_gradient_that_skips_zero_seeds():
    @opruntime.custom_operator("Logarithm", gradient=lambda b, dy, x: b.Where(b.Equal(dy, 0), 0, dy / x))
    def logarithm(x):
        return np.log(x)

    graph, feeds = make_graph(lambda b, x: b.Logarithm(x), np.float32([1, 4]))
    assert_close(run_graph(opruntime.jvp(graph, "y0", "x0"), feeds)[1], [1, 0.25])
