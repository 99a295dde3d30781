"""What plans hold and say. Each optimisation has a test here that fails when it is switched off."""

import pickle

import numpy as np
import pytest

import opruntime
from opruntime.codegen import machine
from opruntime.ir import dims
from opruntime.lowering import optimisations
from opruntime.lowering.context import Lowering
from opruntime.runtime.executor import native_steps
from opruntime.runtime.plan.constants import Packed
from opruntime.runtime.planner import arena, optimised
from tests.runtime.models import layer, layer_result, rows
from tests.support import assert_close, make_graph, normal


def floats(*shape, seed=0):
    return normal(*shape, dtype=np.float32, seed=seed)


def plan_of(function, *shapes, transform=lambda graph: graph):
    b = opruntime.Builder()
    graph = b.build(y=function(b, *(b.input(f"x{i}", np.float32, shape) for i, shape in enumerate(shapes))))
    return opruntime.Session(transform(graph), threads=2)._plans()[0].plan


def kernels_of(plan):
    return [launch.kernel_name for launch in plan.launches]


def arena_bytes(plan):
    return sum(max(dims.evaluate_all(slot, {})) for step in plan.steps for slot in step.arena)


def fuses_an_epilogue():
    plan = plan_of(lambda b, x: b.Relu(x @ floats(64, 96) + floats(96)), [128, 64])
    fused = [(launch.kernel_name, *(node.operator for node in launch.nodes)) for launch in plan.launches]
    return fused == [("Product", "MatMul", "Add", "Relu")]


def chains_products_by_rows():
    plan = plan_of(lambda b, q, k, v: b.LogSoftmax(q @ k) @ v, [4, 256, 32], [4, 32, 256], [4, 256, 32])
    return arena_bytes(plan) < 4 * 256 * 256 * 4


def reuses_the_arena():
    def deep(b, x):
        for seed in range(8):
            x = b.Softmax(x @ floats(64, 64, seed=seed), axis=0)
        return x

    return arena_bytes(plan_of(deep, [256, 64])) <= 3 * 256 * 64 * 4


def recomputes_in_the_backward_pass():
    def net(b, x):
        return b.Tanh(b.Sigmoid(b.Exp(x @ floats(64, 64)))) @ floats(64, 8)

    plan = plan_of(net, [256, 64], transform=lambda graph: opruntime.grad(graph, "y", "x0"))
    first = next(launch for launch in plan.launches if launch.nodes[-1].operator == "Tanh")
    return sum(step.op == "store" for step in first.call.kernel.epilogue.instructions) <= 2


def packs_once():
    plan = plan_of(lambda b, x: x @ floats(64, 96), [128, 64])
    return kernels_of(plan) == ["Product"] and [launch.kernel_name for launch in plan.setup] == ["Pack"]


def takes_winograds_form():
    plan = plan_of(lambda b, x: b.Conv(x, floats(64, 64, 3, 3), pads=[1] * 4), [1, 64, 56, 56])
    return "FromImage" in str(plan)


def concatenates_in_place():
    plan = plan_of(lambda b, x: b.Concat(x @ floats(64, 96), x @ floats(64, 32), axis=1), [128, 64])
    return kernels_of(plan) == ["Product", "Product"]


@pytest.mark.parametrize(
    ("holds", "module", "switch"),
    [
        (fuses_an_epilogue, optimisations, "FUSION"),
        (chains_products_by_rows, optimisations, "CHAINS"),
        (reuses_the_arena, arena, "SHARES_SLOTS"),
        (recomputes_in_the_backward_pass, optimisations, "RECOMPUTATION"),
        (packs_once, optimisations, "SETUP"),
        (takes_winograds_form, optimisations, "WINOGRAD"),
        (concatenates_in_place, optimisations, "CONCAT_IN_PLACE"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_an_optimisation_shows_in_the_plan(monkeypatch, holds, module, switch):
    assert holds()
    monkeypatch.setattr(module, switch, False)
    assert not holds()


def test_a_plan_compares_and_pickles_without_its_weights():
    first, second = (opruntime.Session(layer())._plans({"x": rows(300)})[0].plan for _ in range(2))
    assert first == second == pickle.loads(pickle.dumps(first))
    assert first != plan_of(lambda b, x: x @ floats(48, 40), ["rows", 48])
    assert len(pickle.dumps(plan_of(lambda b, x: x @ floats(512, 512), [8, 512]))) < 20_000


def with_a_numpy_step(b, x):
    return b.Relu(b.Det(b.Reshape(b.MatMul(x, floats(48, 64), name="hidden"), [-1, 8, 8]), name="volume"))


def test_explain_shows_launches_memory_assumptions_and_reasons():
    graph, feeds = make_graph(with_a_numpy_step, rows(300), dynamic=True)
    session = opruntime.Session(graph)
    text = session.explain(feeds)
    for part in ("n300 = 300", "not zero: n300", "Product: MatMul 'hidden'", "row-major", "packed once", "arena"):
        assert part in text
    assert "Det 'volume': no generated kernel" in text
    assert "(made up)" in session.explain() and "(made up)" not in text
    assert "Det" not in session.explain(feeds, outputs=["hidden"])


def test_explain_says_why_the_reference_plan_runs(monkeypatch):
    assert "fewer than 8,192 elements" in opruntime.Session(layer()).explain({"x": rows(2)})
    assert 'kernels="numpy"' in opruntime.Session(layer(), kernels="numpy").explain()
    graph, feeds = make_graph(lambda b, x: b.Sin(x), np.full(9000, 1e30, np.float32))
    assert "data beyond it" in opruntime.Session(graph).explain(feeds)

    def fail(*_):
        raise opruntime.Error("a planner's fault")

    monkeypatch.setattr(optimised, "optimised_plan", fail)
    assert "a planner's fault" in opruntime.Session(graph).explain()


def test_generated_kernels_refuse_to_fall_back(monkeypatch):
    session = opruntime.Session(layer(), kernels="generated")
    assert_close(session.run(None, {"x": rows(2)}), [layer_result(rows(2))])
    assert kernels_of(session._plans({"x": rows(2)})[0].plan) == ["Product"]
    assert session.run(None, {"x": rows(0)})[0].shape == (0, 40)
    with pytest.raises(opruntime.Error, match=r"Det node of 'volume'.*no generated kernel"):
        opruntime.Session(make_graph(with_a_numpy_step, rows(300))[0], kernels="generated")
    graph, feeds = make_graph(lambda b, x: b.Sin(x), np.full(9, 1e30, np.float32))
    with pytest.raises(opruntime.Error, match="huge angle"):
        opruntime.Session(graph, kernels="generated").run(None, feeds)
    monkeypatch.setattr(machine, "why_unsupported", lambda host: "the processor lacks AVX2")
    with pytest.raises(opruntime.Error, match="lacks AVX2"):
        opruntime.Session(layer(), kernels="generated")


def test_a_refused_node_has_nothing_lowered_twice(monkeypatch):
    lowered, lower = [], Lowering.lower

    def refusing(r, node):
        lowered.append(node.output.name)
        r.require(node.op.name != "Tanh", "a rule's own reason")
        lower(r, node)

    monkeypatch.setattr(Lowering, "lower", refusing)
    graph, feeds = make_graph(lambda b, x: b.Exp(b.Tanh(-b.Tanh(x @ floats(48, 40)))), rows(300))
    session = opruntime.Session(graph)
    assert len(lowered) == len(set(lowered)) == 5
    assert session.explain().count("a rule's own reason") == 2
    assert_close(session.run(None, feeds), [np.exp(np.tanh(-np.tanh(rows(300) @ floats(48, 40))))])


def test_plans_share_their_packed_weights_and_leave_the_graph_alone(monkeypatch):
    b, weights = opruntime.Builder(), [floats(200, 200, seed=seed) for seed in range(3)]
    h = b.input("x", np.float32, ["n", 200])
    for number, weight in enumerate(weights):
        h = b.Tanh(h @ b.constant(weight, f"w{number}"), name=f"h{number}")
    graph, feeds = b.build(y=-h), {"x": floats(5, 200) / 9}
    before, session = graph.weights, opruntime.Session(graph)
    assert all(graph.weights[name] is array for name, array in before.items())
    monkeypatch.setattr(native_steps.Native, "set_up", lambda *_: pytest.fail("it packed again"))
    assert_close(session.run(["y", "h0"], feeds)[1], np.tanh(feeds["x"] @ weights[0]))
    assert sum(isinstance(each, Packed) for each in session._plans(feeds, ["h1"])[0].plan.constants) == 2


def test_a_long_region_returns_to_python_between_kernels(monkeypatch):
    """That is where Ctrl-C lands."""
    graph, feeds = make_graph(
        lambda b, x: b.Softmax(b.Softmax(x @ floats(48, 40), axis=0) @ floats(40, 8), axis=0), rows(300)
    )
    calls, run = [], native_steps.Native.run
    sessions = opruntime.Session(graph), opruntime.Session(graph)
    monkeypatch.setattr(native_steps.Native, "run", lambda *given: calls.append(1) or run(*given))
    expected = sessions[0].run(None, feeds)
    assert len(calls) == 1
    monkeypatch.setattr(native_steps, "SLICE_FLOPS", 100)
    assert_close(sessions[1].run(None, feeds), expected, tolerance=0)
    assert len(calls) == 1 + len(kernels_of(sessions[1]._plans()[0].plan)) > 3


def test_an_input_that_chooses_a_branch_gets_a_plan_for_each():
    b, w = opruntime.Builder(), floats(200, 200)
    x, weight = b.input("x", np.float32, ["n", 200]), b.constant(w)
    yes, no = b.subgraph(), b.subgraph()
    branches = {"then_branch": yes.build(yes.MatMul(x, weight)), "else_branch": no.build(no.Neg(no.MatMul(x, weight)))}
    session = opruntime.Session(b.build(y=b.If(b.input("flag", bool, [1]), **branches)))
    for flag in (True, False):
        feeds = {"x": floats(3, 200), "flag": [flag]}
        assert_close(session.run(None, feeds), [feeds["x"] @ w * (1 if flag else -1)])
        (chosen,) = session._plans(feeds)
        assert kernels_of(chosen.plan) == ["Product"] and not any(chosen.plan.numpy_steps)
