import json

import numpy as np
import pytest

import opruntime
from opruntime.tools import flops


def test_the_facts_of_a_layer(cli, layer):
    report = json.loads(cli("inspect m.onnx --json").out)
    assert report["inputs"] == [{"name": "x", "type": "float32[batch, 3]", "dtype": "float32", "shape": ["batch", 3]}]
    assert (report["opsets"], report["parameters"], report["runnable"]) == ({"ai.onnx": 21}, 12, True)
    assert report["flops_shapes"] == {"x": [1, 3]}

    report = json.loads(cli("inspect m.onnx --json --dim batch=10").out)
    assert report["flops"] == 2 * 10 * 3 * 4 + 10 * 4
    assert [node["outputs"][0]["shape"] for node in report["nodes"]] == [[10, 4], [10, 4]]
    assert "h: float32[batch, 4]" in cli("inspect m.onnx").out


def test_the_plan_of_a_layer(cli, layer):
    assert cli("inspect m.onnx --plan").out.strip() == opruntime.Session(opruntime.load("m.onnx")).explain()
    assert "batch = 5000" in cli("inspect m.onnx --plan --dim batch=5000").out


def test_a_model_with_an_unsupported_operator_is_still_described(cli, write_model):
    write_model("""g (float[n, 3] x) => (float[n, 3] y) <float[n, 3] typed> {
        a = Floor(x)  b = vendor.Magic(a)  c = Relu(b)  typed = vendor.Magic(c)  y = Relu(typed) }""")
    report = json.loads(cli("inspect m.onnx --json").out)
    rows = {row["name"]: (row["count"], row["runnable"], row["gradient"]["kind"]) for row in report["operators"]}
    assert rows == {"Magic": (2, False, "none"), "Relu": (2, True, "maker"), "Floor": (1, True, "zero")}
    assert [node["outputs"][0]["name"] for node in report["nodes"]] == ["a", "y"]
    assert [value["name"] for value in report["inputs"]] == ["x"]
    assert (report["runnable"], report["flops_uncounted_nodes"]) == (False, 3)
    assert "Not supported: vendor.Magic" in cli("inspect m.onnx").out


@pytest.mark.parametrize(
    ("operator", "shapes", "attributes", "expected"),
    [
        ("Conv", [(1, 4, 8, 8), (6, 2, 3, 3)], {"group": 2}, 2 * (6 * 6 * 6) * (2 * 3 * 3)),
        ("ConvTranspose", [(1, 4, 8, 8), (4, 5, 2, 2)], {"strides": [2, 2]}, 2 * (4 * 8 * 8) * (5 * 2 * 2)),
        ("Gemm", [(7, 2), (7, 3)], {"transA": 1}, 2 * 2 * 3 * 7),
        ("Einsum", [(2, 7), (7, 3)], {"equation": "ik,kj->ij"}, 2 * 2 * 3 * 7),
        ("MaxPool", [(1, 2, 8)], {"kernel_shape": [3]}, 2 * 6 * 3),
        ("LSTM", [(5, 2, 3), (1, 16, 3), (1, 16, 4)], {"hidden_size": 4}, 2 * 5 * 2 * 16 * (3 + 4)),
        ("ReduceSum", [(5, 6)], {}, 30),
        ("Transpose", [(5, 6)], {}, 0),
        ("MatMul", [("n", 3), (3, 4)], {}, None),
    ],
)
def test_flop_counts(operator, shapes, attributes, expected):
    b = opruntime.Builder()
    getattr(b, operator)(*(b.input(f"x{i}", np.float32, shape) for i, shape in enumerate(shapes)), **attributes)
    assert flops.count(b.nodes[-1]) == expected


def test_each_gradient_of_a_convolution_costs_what_it_does():
    b = opruntime.Builder()
    y = b.Conv(b.input("x", np.float32, [1, 4, 8, 8]), b.input("w", np.float32, [6, 4, 3, 3]))
    nodes = opruntime.grad(b.build(y=y), of={"y": "dy"}, wrt=["x", "w"]).nodes
    assert [flops.count(node) for node in nodes if callable(node.op.flops)] == [2 * 6 * 36 * 36] * 3
