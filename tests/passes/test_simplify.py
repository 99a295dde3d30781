"""The simplifier's rules and peepholes: what each removes, what it must leave, and that results stay as they were."""

import numpy as np
import pytest

import opruntime
from opruntime.ir.rewriting import rewrite
from opruntime.passes.simplify import Simplifier
from tests.runtime.models import numpy_kernel
from tests.support import assert_close, make_graph, normal

X, W = normal(1, 2, 9, 9), normal(3, 2, 3, 3)
BORDER = [0, 0, 1, 2, 0, 0, 2, 1]


def interpret(graph, feeds):
    """Run each node's kernel, with no plan and so no simplifier."""
    arrays = {value: feeds.get(value.name, value.const) for value in (*graph.inputs, *graph.constants)}
    for node in graph.nodes:
        results = numpy_kernel(node)(*(None if x is None else arrays[x] for x in node.inputs))
        arrays.update(zip(node.outputs, results if isinstance(results, tuple) else [results]))
    return [arrays[value] for value in graph.outputs]


def simplified(function, x=X, expands=False):
    graph, feeds = make_graph(lambda b, x: b.Abs(function(b, x)), x)
    return graph, rewrite(graph, Simplifier(lambda node, inputs: expands)), feeds


def operators(graph):
    return " ".join(node.op.name for node in graph.nodes[:-1])


def branch(b, x, condition):
    then, otherwise = b.subgraph(), b.subgraph()
    return b.If(condition, then_branch=then.build(then.Exp(x)), else_branch=otherwise.build(otherwise.Sin(x)))


CASES = {
    "constants fold": (lambda b, x: x + b.Exp(b.Neg(X)), "Add"),
    "static shapes fold": (lambda b, x: b.Reshape(x, b.Shape(b.Transpose(x))), "Reshape"),
    "twins merge": (lambda b, x: b.Exp(x + 1) * b.Exp(x + 1), "Add Exp Mul"),
    "other constants make no twins": (lambda b, x: (x + 1) * (x + 2), "Add Add Mul"),
    "other attributes make no twins": (lambda b, x: b.Softmax(x, axis=1) * b.Softmax(x), "Softmax Softmax Mul"),
    "zeros of either sign make no twins": (lambda b, x: x / 0.0 - x / -0.0, "Div Div Sub"),
    "a true If is its first branch": (lambda b, x: branch(b, x, b.Size(x) > 0), "Exp"),
    "a false If is its second branch": (lambda b, x: branch(b, x, False), "Sin"),
    "an open If stays": (lambda b, x: branch(b, x, b.ReduceSum(x) > 0), "ReduceSum Greater If"),
    "Identity and StopGradient go": (lambda b, x: b.StopGradient(b.Identity(x)), ""),
    "an idle Cast goes": (lambda b, x: b.Cast(x, to=np.float64), ""),
    "a narrowing Cast stays": (lambda b, x: b.Cast(b.Cast(x, to=np.float16), to=np.float64), "Cast Cast"),
    "an idle Dropout goes": (lambda b, x: b.Dropout(x, 0.5, False), ""),
    "a factor of one goes": (lambda b, x: x * 1 / 1, ""),
    "a one that divides by x stays": (lambda b, x: 1 / x, "Div"),
    "a one that adds an axis stays": (lambda b, x: x * np.ones([1] * 5), "Mul"),
    "ones that broadcast stay": (lambda b, x: x * np.ones([3, 1, 1, 1]), "Mul"),
    "zero padding joins a Conv": (lambda b, x: b.Conv(b.Pad(x, BORDER), W, pads=[1, 0, 0, 1], strides=[2, 2]), "Conv"),
    "PadImage joins a VALID Conv": (lambda b, x: b.Conv(b.PadImage(x, pads=[1] * 4), W, auto_pad="VALID"), "Conv"),
    "a SAME Conv keeps its Pad": (lambda b, x: b.Conv(b.Pad(x, BORDER), W, auto_pad="SAME_UPPER"), "Pad Conv"),
    "a fill stays": (lambda b, x: b.Conv(b.Pad(x, BORDER, 1.0), W), "Pad Conv"),
    "an image's fill stays": (lambda b, x: b.Conv(b.PadImage(x, pads=[1] * 4, value=1), W), "PadImage Conv"),
    "a mirror stays": (lambda b, x: b.Conv(b.Pad(x, BORDER, mode="reflect"), W), "Pad Conv"),
    "a crop stays": (lambda b, x: b.Conv(b.PadImage(x, pads=[1, 1, -1, 1]), W), "PadImage Conv"),
    "a padded batch stays": (lambda b, x: b.Conv(b.Pad(x, [1, 0, 1, 1, 0, 0, 1, 1]), W), "Pad Conv"),
    "padding in the other order stays": (
        lambda b, x: b.Conv(b.PadImage(x[:, :1], pads=[1, 1, 0, 0], order="NHWC"), W),
        "Slice PadImage Conv",
    ),
    "a pool keeps its Pad": (lambda b, x: b.MaxPool(b.Pad(x, BORDER), kernel_shape=[2, 2]), "Pad MaxPool"),
}


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    function, remaining = CASES[name]
    graph, result, feeds = simplified(function)
    assert operators(result) == remaining
    with np.errstate(all="ignore"):
        assert_close(interpret(result, feeds), interpret(graph, feeds), 1e-12)


def test_fills_of_either_sign_make_no_twins():
    def difference(b, x):
        positive, negative = (b.PadImage(x, pads=[1] * 4, value=zero) for zero in (0.0, -0.0))
        return positive - negative

    assert operators(simplified(difference)[1]) == "PadImage PadImage Sub"


def test_random_nodes_are_neither_merged_nor_folded():
    result = simplified(lambda b, x: b.RandomUniformLike(X) - b.RandomUniformLike(X))[1]
    assert operators(result) == "RandomUniformLike RandomUniformLike Sub"


def test_a_training_dropout_stays():
    assert operators(simplified(lambda b, x: b.Dropout(x, 0.5, True))[1]) == "Dropout"


def test_a_composite_is_expanded_only_on_request():
    graph, result, feeds = simplified(lambda b, x: b.Softmax(x), expands=True)
    assert "Exp" in operators(result)
    assert_close(interpret(result, feeds), interpret(graph, feeds), 1e-12)
    assert operators(simplified(lambda b, x: b.Softmax(x))[1]) == "Softmax"


def test_folding_stops_at_its_limit_and_the_run_does_the_rest(monkeypatch):
    monkeypatch.setattr(opruntime.limits, "folded_bytes", 10_000)

    def three_tables(b, x):
        tables = [b.Tile(np.float64([n]), [1000]) for n in range(3)]
        return b.Sum(x, *tables)

    graph, result, feeds = simplified(three_tables, np.ones(1))
    assert operators(result).count("Tile") == 2
    assert_close(opruntime.Session(graph).run(None, feeds), [np.full(1000, 4.0)])
