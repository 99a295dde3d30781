import numpy as np
import onnx
import pytest

import opruntime
from tests.support import assert_close, assert_exports, normal, run_graph

X = normal(2, 2, dtype=np.float32)
HIDDEN = np.maximum(np.tile(X, [2, 1]) * [2, 3], 0).astype(np.float32)


@pytest.fixture
def graph():
    return opruntime.load(
        onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21], doc_string: "two layers">
        net (float[n, 2] x, float[2] shift) => (float[m, 2] y) <float[2] w = {2, 3}> {
            twice = Concat<axis = 0>(x, x)
            scaled = Mul(twice, w)
            hidden = Relu(scaled)
            y = Add(hidden, shift)
        }""")
    )


def test_a_new_head_keeps_names_weights_and_metadata(graph):
    b = opruntime.Builder.from_graph(opruntime.cut(graph, outputs="hidden"))
    b.Neg(b.value("hidden"), name="negated")
    edited = b.build(y=b.value("negated") * b.value("w"))
    assert [value.name for value in edited.inputs] == ["x"]
    assert list(edited.weights) == ["w"]
    assert opruntime.to_onnx(edited).doc_string == "two layers"
    assert_close(run_graph(edited, {"x": X}), [-HIDDEN * [2, 3]])
    assert_exports(edited, {"x": X})


def test_values_and_weights_become_inputs(graph):
    tail = opruntime.cut(graph, inputs=["twice", "w"])
    assert [value.name for value in tail.inputs] == ["twice", "w", "shift"]
    assert not tail.weights
    feeds = {"twice": X[:1], "w": X[0], "shift": X[1]}
    assert_close(run_graph(tail, feeds), [np.maximum(X[:1] * X[0], 0) + X[1]])
    assert_exports(tail, feeds)


def test_mistakes_are_named(graph):
    with pytest.raises(opruntime.Error, match="Did you mean 'hidden'"):
        opruntime.cut(graph, outputs="hiden")
    with pytest.raises(opruntime.Error, match="Did you mean 'hidden'"):
        opruntime.Builder.from_graph(graph).value("hiden")
    with pytest.raises(opruntime.Error, match="'hidden' cannot be an input"):
        opruntime.cut(graph, inputs="hidden", outputs="scaled")
