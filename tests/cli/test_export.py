import numpy as np
import onnx
import onnxruntime

import opruntime
from tests.support import assert_close


def test_a_gradient_graph_runs_in_onnxruntime(cli, layer):
    x, w = layer
    cli("grad m.onnx --of y=dy --wrt x --wrt w --output backward.onnx")
    dy = np.arange(8, dtype=np.float32).reshape(2, 4)
    y, x_grad, w_grad = onnxruntime.InferenceSession("backward.onnx").run(None, {"x": x, "dy": dy})
    np.testing.assert_allclose(x_grad, dy * (1 - y**2) @ w.T, atol=1e-5)
    np.testing.assert_allclose(w_grad, x.T @ (dy * (1 - y**2)), atol=1e-5)


def test_gradient_nodes_are_still_known_after_saving(cli, layer):
    cli("grad m.onnx --of y --wrt x --output backward.onnx --opset 13")
    onnx.checker.check_model("backward.onnx", full_check=True)
    graph = opruntime.load("backward.onnx")
    assert [node.op.name for node in graph.nodes if not node.is_gradient] == ["MatMul", "Tanh"]
    assert graph.value("x_grad").producer.is_gradient


def test_converting_to_another_opset(cli, write_model):
    write_model("g (float[1, 2] x) => (float[2] y) { y = Squeeze <axes = [0]> (x) }", opset=9)
    cli("convert m.onnx --output new.onnx --opset 17")
    assert onnx.load("new.onnx").opset_import[0].version == 17
    assert onnxruntime.InferenceSession("new.onnx").run(None, {"x": np.float32([[1, 2]])})[0].tolist() == [1, 2]


def test_an_unknown_rank_gets_a_warning(cli, write_model):
    write_model("g (float[] x) => (float[] y) { y = Relu(x) }")
    assert "'x', 'y' is unknown" in cli("convert m.onnx --output new.onnx", warns=True).err
    cli("convert m.onnx --output new.onnx --shape x=n,3")
    onnx.checker.check_model("new.onnx")


def test_the_other_derivatives(cli, layer):
    x, w = layer
    y = np.tanh(x @ w)
    slope, rows = 1 - y**2, np.eye(len(x))

    def written(arguments, **feeds):
        cli(f"grad m.onnx --output out.onnx {arguments}")
        return onnxruntime.InferenceSession("out.onnx").run(None, {"x": x, **feeds})[-1]

    assert_close(written("--kind jvp --of y --wrt x=dx", dx=x), x @ w * slope)
    assert_close(written("--kind jacobian --of y --wrt x"), np.einsum("ab,ao,io->aobi", rows, slope, w))
    assert_close(written("--kind hessian --of y --wrt x"), np.einsum("ab,ao,io,jo->aibj", rows, -2 * y * slope, w, w))
    assert_close(written("--of y --wrt w --vmap x", x=x[:, None]), x[:, :, None] * slope[:, None])
    assert_close(written("--vmap x", x=x[None]), y[None])
