import numpy as np
import pytest

import opruntime
from opruntime.ir import TensorType
from opruntime.ir.rewriting import expand_node, inline, rewrite
from tests.support import assert_close, normal, run, run_graph

X = normal(2, 3)
EXPECTED = np.tile(-2 * X, [2, 1])


@pytest.fixture
def graph():
    b = opruntime.Builder()
    x = b.input("x", np.float64, ["n", 3])
    scaled = b.Mul(x, b.constant(np.full(3, 2.0), "scale"), name="scaled")
    return b.build(y=b.Tile(-scaled, [2, 1]))


def operators(graph):
    return [node.op.name for node in graph.nodes]


def test_a_copy_keeps_names_and_shares_weights(graph):
    copy = rewrite(graph)
    assert str(copy) == str(graph)
    assert np.shares_memory(copy.weights["scale"], graph.weights["scale"])


def test_a_rule_replaces_nodes_and_leaves_the_original_alone(graph):
    changed = rewrite(graph, lambda b, node, inputs: b.Abs(*inputs) if node.op.name == "Neg" else None)
    assert_close(run_graph(changed, {"x": X}), [abs(EXPECTED)])
    assert_close(run_graph(graph, {"x": X}), [EXPECTED])


def test_an_output_keeps_its_name_when_its_node_goes(graph):
    bypassed = rewrite(graph, lambda b, node, inputs: inputs[0])
    assert [value.name for value in (*bypassed.inputs, *bypassed.outputs)] == ["x", "y"]
    assert bypassed.weights == {}


def test_types_are_inferred_again_from_new_inputs(graph):
    assert graph.outputs[0].shape == ("2*n", 3)
    assert rewrite(graph, inputs={graph.inputs[0]: TensorType(np.float64, [5, 3])}).outputs[0].shape == (10, 3)


def test_a_graph_can_be_inlined_twice(graph):
    twice = run(lambda b, x: inline(b, graph, inline(b, graph, [x])), X)
    assert_close(twice, np.tile(4 * X, [4, 1]))


def test_an_expansion_computes_what_its_node_does(graph):
    expanded = rewrite(graph, lambda b, node, inputs: expand_node(b, node, inputs) if node.op.name == "Tile" else None)
    assert "Tile" not in operators(expanded)
    assert expanded.outputs[0].shape == graph.outputs[0].shape
    assert_close(run_graph(expanded, {"x": X}), [EXPECTED])
