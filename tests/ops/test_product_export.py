"""ReduceProd's gradient is made of CumProd, and still exports in the usual opset."""

import numpy as np
import onnx
import onnxruntime
import pytest

import opruntime


@pytest.mark.parametrize("length", [0, 1, 2, 5])
def test_the_gradient_of_a_product_exports_as_opset_21(length):
    b = opruntime.Builder()
    graph = b.build(y=b.ReduceProd(b.input("x", np.float32, [2, "n"]), [1]))
    model = opruntime.to_onnx(opruntime.grad(graph, "y", "x"))
    assert model.opset_import[0].version == 21
    onnx.checker.check_model(model, full_check=True)

    x = np.array([[2, 0, 3, -1, 4], [1, 2, 3, 4, 5]], np.float32)[:, :length].copy()
    (gradient,) = onnxruntime.InferenceSession(model.SerializeToString()).run(["x_grad"], {"x": x})
    np.testing.assert_array_equal(gradient, [[np.delete(row, i).prod() for i in range(length)] for row in x])
