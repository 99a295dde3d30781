"""If, Loop and Scan as generated code, against the NumPy tier."""

import numpy as np
import pytest

import opruntime
from opruntime.codegen import compiler
from opruntime.lowering import optimisations
from opruntime.runtime import program
from opruntime.runtime.planner import control
from tests.codegen.test_compilation import AARCH64, AVX512, noted_routines
from tests.conftest import force_generated_code
from tests.support import assert_close, make_graph, run_graph
from tests.support import normal as normal64


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    force_generated_code(monkeypatch)


def normal(*shape, seed=0):
    return normal64(*shape, dtype=np.float32, seed=seed)


W = normal(9, 9) / 3


def loop(b, limit, condition, initial, step):
    """`step(body, turn, *carried)` gives the body's outputs, with None for a condition that stays true."""
    body = b.subgraph()
    turn, going = body.input("turn", np.int64, []), body.input("going", np.bool_, [])
    first, *rest = step(body, turn, *(body.input(f"s{i}", x.type) for i, x in enumerate(initial)))
    return b.Loop(limit, condition, *initial, body=body.build(going if first is None else first, *rest))


def scan(b, initial, scanned, step, **attributes):
    body = b.subgraph()
    inputs = [body.input(f"s{i}", x.dtype) for i, x in enumerate([*initial, *scanned])]
    return b.Scan(*initial, *scanned, body=body.build(*step(body, *inputs)), num_scan_inputs=len(scanned), **attributes)


def branch(b, condition, then, otherwise):
    yes, no = b.subgraph(), b.subgraph()
    return b.If(condition, then_branch=yes.build(*then(yes)), else_branch=no.build(*otherwise(no)))


def plan_of(session, feeds):
    return session._plans(feeds)[0].plan


def check(graph, feeds, *more_feeds):
    """One session agrees with the NumPy tier on all the feeds, and on the first it runs no subgraph from Python."""
    session = opruntime.Session(graph, threads=2)
    for given in (feeds, *({**feeds, **changes} for changes in more_feeds)):
        assert_close(session.run(None, given), run_graph(graph, given), 2e-5)
    plan = plan_of(session, feeds)
    assert plan.entry is not None and not [step.reason for step in plan.numpy_steps if step.node.subgraphs]
    return plan


def cell(body, h, x):
    h = body.Tanh(body.Gemm(h, W, x))
    return h, h * 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("axis", "backwards"), [(0, 0), (1, 1), (-1, 0)])
def test_scan_along_any_axis_either_way(axis, backwards, dynamic):
    def function(b, h, x):
        walks = {"scan_input_axes": [axis], "scan_output_axes": [1 - axis - (axis < 0)]}
        return scan(b, [h], [x], cell, scan_input_directions=[backwards], scan_output_directions=[axis & 1], **walks)

    x = np.moveaxis(normal(20, 3, 9), 0, axis)
    graph, feeds = make_graph(function, normal(3, 9), x, dynamic=dynamic)
    check(graph, feeds, *[{"x1": np.take(x, range(n), axis)} for n in (1, 0)] * dynamic)


def test_carried_values_swap_and_pass_through():
    def step(body, turn, p, q, kept, flags):
        return None, q, p + body.Cast(turn, to=np.float32), kept, ~flags, p, turn, flags, body.Shape(p)

    arrays = normal(5), normal(5, seed=1), normal(2, 3), np.array([True, False, True])
    check(*make_graph(lambda b, *xs: loop(b, 7, None, xs, step), *arrays, dynamic=True))


@pytest.mark.parametrize("stacks", [False, True])
@pytest.mark.parametrize("stops", [False, True])
def test_trip_count_and_condition_are_data(stacks, stops):
    def step(body, turn, x):
        return body.ReduceSum(x, keepdims=0) < 500 if stops else None, x * 1.5, *[x + 1] * stacks

    def function(b, limit, going, x):
        return loop(b, limit, going if stops else None, [x], step)

    graph, feeds = make_graph(function, np.array(30), np.array(True), np.ones(3, np.float32))
    limits = ({"x0": np.array(limit)} for limit in (1, 5, 0, -4, *[2**63 - 1] * stops))
    check(graph, feeds, *limits, {"x1": np.array(False)})


def nested(b, x, rows, turns):
    def inner(body, h):
        return loop(
            body, turns, None, [h], lambda body, turn, h: (None, h * 0.999 + body.Cast(turn, to=np.float32) / turns**2)
        )

    def step(body, h, row):
        h = branch(body, body.ReduceSum(row) > 0, lambda yes: [inner(yes, yes.Add(h, row))], lambda no: [no.Neg(h)])
        return h, h

    last, stacked = scan(b, [x], [rows], step)
    return last + 1, stacked


@pytest.mark.parametrize("turns", [3, 200_000])
def test_nested_loops_go_on_after_a_pause(turns):
    x, rows = normal64(2), normal64(6, 2)
    expected, stacked = x, []
    gain = np.sum(np.arange(turns) / turns**2 * 0.999 ** np.arange(turns)[::-1])
    for row in rows:
        expected = (expected + row) * 0.999**turns + gain if row.sum() > 0 else -expected
        stacked.append(expected)
    graph, feeds = make_graph(lambda b, x, rows: nested(b, x, rows, turns), np.float32(x), np.float32(rows))
    session = opruntime.Session(graph, kernels="generated")
    assert_close(session.run(None, feeds), [expected + 1, np.array(stacked)], 1e-4)
    assert not list(plan_of(session, feeds).numpy_steps)


def test_an_endless_loop_stops_at_its_timeout():
    graph, feeds = make_graph(lambda b, x: loop(b, None, None, [x], lambda body, turn, x: (None, x + 1)), normal(2))
    session = opruntime.Session(graph, kernels="generated")
    assert "Repeat" in str(session.explain())
    with pytest.raises(opruntime.Error, match="timeout"):
        session.run(None, feeds, timeout=0.1)


def test_a_fault_in_a_body_is_the_reference_plans_error():
    def function(b, x, table):
        return loop(b, None, None, [x], lambda body, turn, x: (None, x + body.Gather(table, turn)))

    graph, feeds = make_graph(function, normal(3), normal(40, 3))
    with pytest.raises(opruntime.Error, match="Gather"):
        opruntime.Session(graph).run(None, feeds)


def test_weights_are_packed_outside_the_turns():
    def function(b, h, x, fed):
        return scan(b, [h], [x], lambda body, h, x: [body.Tanh((h @ normal(40, 40) / 6 + x) @ fed)])

    plan = check(*make_graph(function, normal(2, 40), normal(5, 2, 40), normal(40, 40) / 6))
    *outside, repeat = plan.launches
    assert [launch.kernel_name for launch in (*plan.setup, *outside)].count("Pack") == 2
    assert {type(member.kernel).__name__ for member in repeat.call.members} == {"Move", "Product"}


@pytest.mark.parametrize("kind", ["scan", "loop", "while"])
def test_gradients_are_generated_too(kind):
    def function(b, h, x, w):
        def step(body, h, row):
            h = body.Tanh(h @ w + row)
            return branch(body, body.ReduceSum(row) > 0, lambda yes: [yes.Mul(h, h)], lambda no: [no.Neg(h)]), h

        if kind == "scan":
            return scan(b, [h], [x], step)
        return loop(
            b,
            b.Shape(x)[0],
            None,
            [h],
            lambda body, turn, h: (turn < 3 if kind == "while" else None, *step(body, h, body.Gather(x, turn))),
        )

    graph, feeds = make_graph(function, normal(2, 9), normal(6, 2, 9), W, dynamic=True)
    check(opruntime.grad(graph, of="y1", wrt=list(feeds)), feeds)


def counting(b, x):
    return loop(b, 20, None, [x], lambda body, turn, x: (None, body.Sqrt(x * x + 1)))


def test_the_switch_and_a_large_body_leave_the_loop_to_python(monkeypatch):
    graph, feeds = make_graph(counting, normal(4), dynamic=True)
    session, large = opruntime.Session(graph), {"x0": normal(control.MOST_WORK // 16)}
    assert [launch.kernel_name for launch in plan_of(session, feeds).launches][-1] == "Repeat"
    assert "work enough for all threads" in str(session.explain(large))
    monkeypatch.setattr(optimisations, "CONTROL_FLOW", False)
    assert not list(plan_of(opruntime.Session(graph), feeds).launches)


def test_a_long_loop_of_tiny_tensors_is_worth_generating(monkeypatch):
    monkeypatch.undo()
    graph, feeds = make_graph(counting, normal(4))
    assert "Repeat" in str(opruntime.Session(graph).explain(feeds))


@pytest.mark.parametrize("is_generated", [True, False])
def test_the_other_branch_costs_no_plan(monkeypatch, is_generated):
    def function(b, x):
        return branch(b, b.ReduceSum(x) > 0, lambda yes: [yes.MatMul(x, W)], lambda no: [no.Exp(x)])

    monkeypatch.setattr(optimisations, "CONTROL_FLOW", is_generated)
    graph, feeds = make_graph(function, np.abs(normal(2, 9)))
    session = opruntime.Session(graph)
    assert_close(session.run(None, feeds), [feeds["x0"] @ W])
    monkeypatch.setattr(program.Program, "_plan", None)
    assert_close(session.run(None, {"x0": -feeds["x0"]}), [np.exp(-feeds["x0"])])


@pytest.mark.parametrize("processor", [AARCH64, AVX512], ids=["aarch64", "avx512"])
def test_loops_and_recurrences_compile_elsewhere(monkeypatch, processor):
    def function(b, x):
        y = b.GRU(x, normal(1, 27, 9), normal(1, 27, 9), hidden_size=9)[0]
        return nested(b, y[0], b.grad(y * y, x), 3)

    routines = noted_routines(monkeypatch, processor)
    opruntime.Session(make_graph(function, normal(10, 2, 9))[0], threads=1, kernels="generated")
    kinds = {type(routine).__name__: function for routine, function in routines.items()}
    for name in ("Repeat", "Branch", "Move", "Recurrence", "ReverseRecurrence"):
        assembly = compiler.compile_object(kinds[name].source("routine"), processor, assembly=True)
        assert "\tret" in assembly and "memcpy" not in assembly and "memmove" not in assembly


def test_a_long_recurrent_layer_of_tiny_tensors_is_worth_generating(monkeypatch):
    monkeypatch.undo()
    graph, feeds = make_graph(lambda b, x: b.RNN(x, W[None], W[None], hidden_size=9)[0], normal(200, 1, 9))
    assert "ReverseRecurrence" in str(opruntime.Session(opruntime.grad(graph, of="y0", wrt="x0")).explain(feeds))
