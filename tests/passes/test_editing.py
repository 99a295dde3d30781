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


def test_with_weights(graph):
    edited = graph.with_weights({"w": [1, -1]})
    feeds = {"x": X, "shift": np.zeros(2, np.float32)}
    assert_close(run_graph(edited, feeds)[0], np.maximum(np.tile(X, [2, 1]) * np.float32([1, -1]), 0))
    assert (edited.values.keys(), edited.metadata) == (graph.values.keys(), graph.metadata)
    assert graph.weights["w"].tolist() == [2, 3]


def test_two_calls_share_their_weights(graph):
    b = opruntime.Builder()
    x, zero = b.input("points", np.float32, [2, 2]), np.zeros(2, np.float32)
    body = b.subgraph()
    inside = body.build(body.call(graph, x=-x, shift=zero))
    y = b.call(graph, x, shift=zero) + b.If(b.input("flag", bool, []), then_branch=inside, else_branch=inside)
    both = b.build(y=y)  # which takes the name from the first call's output
    assert list(both.weights) == ["w"]
    assert both.metadata.fields["doc_string"] == "two layers"
    feeds = {"points": X, "flag": np.array(True)}
    assert_close(run_graph(both, feeds)[0], np.abs(np.tile(X, [2, 1]) * np.float32([2, 3])))
    assert_close(opruntime.Session(both).run(["hidden"], feeds)[0], HIDDEN)
    assert_close(run_graph(opruntime.grad(both, "y", "w"), feeds)[1], 2 * np.abs(X).sum(0))
    assert_exports(both, feeds)


def test_other_weights_of_the_same_name_stay_apart(graph):
    b = opruntime.Builder()
    x = b.input("x", np.float32, [2, 2])
    ys = [b.call(each, x=x, shift=[0, 0]) for each in (graph, graph.with_weights({"w": [4, 6]}))]
    assert_close(run_graph(b.build(*ys), {"x": X}), [HIDDEN, 2 * HIDDEN])


def test_replace(graph):
    changes = {
        "x": lambda b, x: x * 2,
        "w": lambda b, w: b.constant(np.float32([[2, 3]]), "w"),
        "hidden": lambda b, hidden: hidden * b.input("gate", np.float32, [2]),
        "y": lambda b, y: y[:, :1] + b.value("scaled")[:, :1] * 0,
    }
    edited = opruntime.replace(graph, changes)
    feeds = {"x": X, "shift": np.ones(2, np.float32), "gate": np.float32([3, 0])}
    assert_close(
        opruntime.Session(edited).run(["y", "hidden"], feeds), [HIDDEN[:, :1] * 6 + 1, HIDDEN * np.float32([6, 0])]
    )
    assert edited.weights["w"].shape == (1, 2)
    assert edited.values.keys() >= graph.values.keys()
    assert edited.metadata.fields == graph.metadata.fields
    assert_exports(edited, feeds)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda g: g.with_weights({"w": np.ones(2)}), r"must be float32\[2\], but the array is float64"),
        (lambda g: g.with_weights({"w": np.ones(1, np.float32)}), r"the array is float32\[1\]"),
        (lambda g: g.with_weights({"hidden": [1, 2]}), "no weight named 'hidden'"),
        (lambda g: opruntime.Builder().call(g, x=X), "input 'shift'"),
        (lambda g: opruntime.Builder().call(g, x=X[:, :1], shift=X[0]), "'x' must be"),
        (lambda g: opruntime.Builder().call(g, x=X.astype(np.float64), shift=X[0]), "'x' must be"),
        (lambda g: opruntime.Builder().call(g, X, shfit=X[0]), "Did you mean 'shift'"),
        (lambda g: opruntime.replace(g, {"hidden": lambda b, x: b.Cast(x, to=np.int32)}), "cannot replace"),
        (lambda g: opruntime.replace(g, {"hidden": lambda b, x: b.Concat(x, x, axis=1)}), "Add"),
        (lambda g: opruntime.replace(g, {"hidden": lambda b, x: None}), "must return a Value"),
        (lambda g: opruntime.replace(g, {"hiden": lambda b, x: x}), "Did you mean"),
    ],
)
def test_a_misfit_is_an_error_at_the_call(graph, edit, message):
    with pytest.raises(opruntime.Error, match=message):
        edit(graph)
