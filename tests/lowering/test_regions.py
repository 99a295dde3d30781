"""What lowering hands to the planner: plain launches, reasons for refusals, and each optimisation's effect."""

import pickle

import numpy as np
import pytest

import opruntime
from opruntime.codegen import machine
from opruntime.codegen.schedules import parts_of, with_sizes
from opruntime.ir import dims
from opruntime.ir.assumptions import Assumptions
from opruntime.lowering import optimisations
from opruntime.lowering.region import lower_region
from opruntime.lowering.registry import lowers, why_not_generated
from tests.conftest import force_generated_code
from tests.support import assert_close, make_graph, normal, run_graph


def floats(*shape):
    return normal(*shape, dtype=np.float32) / 4


def lowered(graph):
    return lower_region(graph.nodes, graph.outputs, set(graph.outputs), {}, machine.current(), Assumptions(), {})


def kernels_of(launches):
    return [type(launch.kernel).__name__ for launch in launches]


def test_a_refused_node_ends_only_what_depends_on_it():
    def net(b, x, w):
        early = b.Tanh(x)
        refused = b.ConvTranspose(early, w, strides=[300])
        return b.Relu(refused) + b.ReduceSum(b.Exp(x)), b.Sigmoid(x)

    graph, _ = make_graph(net, floats(1, 2, 9), floats(2, 2, 3))
    region = lowered(graph)
    assert {node.op.name: why for node, why in region.refused.items()} == {
        "ConvTranspose": "strides whose product is beyond 256"
    }
    assert [node.op.name for node in region.left_over] == ["Relu", "Add"]
    assert {value.producer.op.name for value in region.outputs} == {"Tanh", "ReduceSum", "Sigmoid"}
    assert "Transpose" not in kernels_of(region.launches)  # the refused rule had asked for one


@pytest.mark.parametrize(
    ("function", "x", "why"),
    [
        (lambda b, x: b.Relu(x), floats(3), None),
        (lambda b, x: b.Det(x), floats(3, 3), "no generated kernel"),
        (lambda b, x: b.Transpose(x), np.ones(3, np.complex64), "no generated kernel for complex64"),
        (lambda b, x: b.Relu(x), floats(*[1] * 13), "a tensor of more than 12 axes"),
        (lambda b, x: b.Relu(x), floats(0, 3), "an empty tensor"),
        (lambda b, x: b.Cast(x, to=np.float16), np.ones(3), "a cast from float64 to 16 bits"),
    ],
)
def test_a_refusal_says_why(function, x, why):
    assert why_not_generated(make_graph(function, x)[0].outputs[0].producer, Assumptions()) == why


@pytest.mark.parametrize(("name", "message"), [("Rellu", "no operator 'Rellu'"), ("Relu", "already has")])
def test_a_rule_needs_an_operator_that_has_none(name, message):
    with pytest.raises(opruntime.Error, match=message):
        lowers(name)(lambda r, node: None)


def test_schedules_are_plain_data():
    def net(b, x):
        y = b.AveragePool(b.Conv(x, floats(32, 32, 3, 3), pads=[1] * 4), kernel_shape=[2, 2])
        return b.Resize(b.Pad(y, np.int64([0, 0, 1, 1] * 2), mode="reflect"), None, np.float32([1, 1, 2, 2]))

    b = opruntime.Builder()
    region = lowered(b.build(y=net(b, b.input("x", np.float32, ["n", 32, 20, "w"]))))
    assert not region.refused and {"Stencil", "Remap", "Resample"} <= set(kernels_of(region.launches))
    for launch in region.launches:
        sizes = set(parts_of(launch.schedule, dims.Size))
        numbers = {size: dims.evaluate(size, dict.fromkeys(dims.symbols(size), 9)) for size in sizes}
        bound = with_sizes(launch.schedule, numbers)
        assert sizes and not list(parts_of(bound, dims.Size))
        kernel, copy = pickle.loads(pickle.dumps((launch.kernel, bound)))
        assert (repr(kernel), copy, hash(copy)) == (repr(launch.kernel), bound, hash(bound))
        assert copy.cut(machine.current(), 2).tasks >= 1


def backward(graph):
    return opruntime.grad(graph, "y0", "x0")


W, FILTERS = floats(40, 40), floats(32, 32, 3, 3)
CASES = {
    "FUSION": (lambda b, x: b.Relu(x @ W), floats(9, 40)),
    "CHAINS": (lambda b, x: b.Tanh(x @ b.Transpose(x, perm=[0, 2, 1])) @ x, floats(3, 30, 40)),
    "RECOMPUTATION": (lambda b, x: b.Sin(b.Exp(b.Tanh(x @ W))), floats(9, 40)),
    "SETUP": (lambda b, x: x @ W, floats(9, 40)),
    "WINOGRAD": (lambda b, x: b.Conv(x, FILTERS, pads=[1] * 4), floats(1, 32, 32, 32)),
    "SMALL_GROUPS": (lambda b, x: b.Conv(x, FILTERS[:, :4], group=8), floats(1, 32, 9, 9)),
    "UNPACKED_OPERANDS": (lambda b, x: b.Slice(x, [0], [3]) @ x, floats(40, 40)),
    "PACKED_ROWS": (lambda b, x: b.Transpose(x) @ W, floats(40, 9)),
    "CONCAT_IN_PLACE": (lambda b, x: b.Concat(b.Concat(x @ W, b.Relu(x), axis=1), b.Tanh(x), axis=1), floats(9, 40)),
}


@pytest.mark.parametrize("switch", CASES)
def test_each_optimisation_changes_the_launches_and_not_the_result(monkeypatch, switch):
    def outline():
        nodes = [node for node in graph.nodes if why_not_generated(node, Assumptions()) is None]
        made = [value for node in nodes for value in node.outputs if value in graph.outputs]
        region = lower_region(nodes, made, made, {}, machine.current(), Assumptions(), {})
        return [(type(launch.kernel).__name__, len(launch.writes)) for launch in region.launches]

    graph, feeds = make_graph(*CASES[switch])
    graph = backward(graph) if switch == "RECOMPUTATION" else graph
    optimised = outline()
    force_generated_code(monkeypatch)
    monkeypatch.setattr(optimisations, switch, False)
    assert outline() != optimised
    assert_close(opruntime.Session(graph).run(None, feeds), run_graph(graph, feeds), 1e-4)


def test_constants_that_meet_a_size_are_not_computed_in_the_setup(generated):
    graph, feeds = make_graph(lambda b, x: b.Trilu(x, np.array(1)), floats(5, 7), dynamic=True)
    (y,) = opruntime.Session(graph, kernels="generated").run(None, feeds)
    np.testing.assert_array_equal(y, np.triu(feeds["x0"], 1))


@pytest.mark.parametrize("size", [lambda a, b: a - b, lambda a, b: 12 / (a - b), lambda a, b: 20 / a])
def test_an_output_keeps_its_layout_whatever_its_sizes_are_guessed_to_be(generated, size):
    def function(b, x):
        lengths = b.Shape(x)
        return b.Slice(x, [0], b.Unsqueeze(size(lengths[1], lengths[0]), [0]), [1]) * 2

    x = floats(3, 7, 5)
    graph, feeds = make_graph(function, x, dynamic=True)
    session = opruntime.Session(graph)
    np.testing.assert_array_equal(session.run(None, feeds)[0], x[:, : int(size(7, 3))] * 2)
    assert "1 launch" in session.explain()
