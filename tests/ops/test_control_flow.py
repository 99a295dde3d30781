import numpy as np
import pytest

import opruntime
from opruntime.ir import rewriting
from tests.support import (
    assert_close,
    assert_differentiates,
    assert_exports,
    assert_matches_onnxruntime,
    make_graph,
    normal,
    run,
)


def loop(b, limit, condition, initial, step):
    """A Loop whose body is `step(builder, iteration, *carried) -> (condition or None, *outputs)`."""
    body = b.subgraph()
    iteration, proceed = body.input("i", np.int64, []), body.input("proceed", np.bool_, [])
    stop, *outputs = step(body, iteration, *(body.input(f"v{i}", x.type) for i, x in enumerate(initial)))
    return b.Loop(limit, condition, *initial, body=body.build(stop or proceed, *outputs))


def branch(b, condition, then, otherwise):
    first, second = b.subgraph(), b.subgraph()
    return b.If(condition, then_branch=first.build(*then(first)), else_branch=second.build(*otherwise(second)))


def choose(b, x, y, flag):
    return branch(b, flag, lambda t: (t.Sin(t.Mul(x, y)), x), lambda e: (e.Mul(x, x), e.Cos(y)[None]))


def counted(b, x, w, trips):
    def step(body, i, h):
        return None, body.Tanh(h @ w) + body.Cast(i, to=x.dtype), h * h

    return loop(b, trips, None, [x], step)


def until_large(b, x, gain):
    def step(body, i, h):
        grown = h * (1.5 + gain * gain)
        return body.ReduceSum(grown * grown, keepdims=0) < 50, grown

    return loop(b, None, True, [x], step)


def growing(b, x, w):
    return loop(b, 3, None, [x], lambda body, i, h: (None, body.Concat(h, body.Sin(h * w), axis=0)))


def rotating(b, x, y, w):
    """A gradient reaches w, and a shape reaches the first value, only after several iterations."""
    return loop(b, 4, None, [x, x, y], lambda body, i, p, q, r: (None, body.Sin(q), body.Sin(r), r * w))[0]


def nested(b, x, w):
    def outer(body, i, h):
        def inner(inside, j, v):
            return None, branch(inside, j < 1, lambda t: [t.Sin(t.Mul(v, w))], lambda e: [e.Mul(v, h)])

        return None, loop(body, i + 1, None, [h], inner)

    return loop(b, 2, None, [x], outer)


def appending(b, x, w):
    def step(body, i, items):
        return None, body.SequenceInsert(items, body.Sin(body.Gather(x, i) * w))

    return b.ConcatFromSequence(loop(b, 3, None, [b.SequenceEmpty(dtype=x.dtype)], step), axis=0, new_axis=1)


def reading_back(b, x, w):
    captured = b.SequenceConstruct(w, w * w)

    def step(body, i, items):
        return None, body.SequenceInsert(items, body.Sin(body.SequenceAt(items, -1) * body.SequenceAt(captured, i)))

    return b.ConcatFromSequence(loop(b, 2, None, [b.SequenceConstruct(x)], step), axis=0)


def carrying_an_optional(b, x):
    def step(body, i, maybe):
        present = body.OptionalHasElement(maybe)
        y = branch(body, present, lambda t: [t.Sin(t.OptionalGetElement(maybe) * x)], lambda e: [e.Cos(x)])
        return None, body.Optional(y)

    return b.OptionalGetElement(loop(b, 3, None, [b.Optional(type=x.type)], step))


def scanning(**attributes):
    def function(b, h, xs, ys, w):
        body = b.subgraph()
        state, x, y = (body.input(name, h.dtype, [None]) for name in ("state", "x", "y"))
        state = body.Tanh(state * w + x) * y
        return b.Scan(h, xs, ys, body=body.build(state, state * x, y), num_scan_inputs=2, **attributes)

    return function


def scanning_with_a_sequence(b, h, xs, w):
    captured = b.SequenceConstruct(w, w * w)
    body = b.subgraph()
    state, x = body.input("state", h.type), body.input("x", h.type)
    state = body.Sin(state * body.SequenceAt(captured, 1) + x)
    walks = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
    return b.Scan(h, xs, body=body.build(state, state * x), num_scan_inputs=1, scan_output_directions=[1], **walks)


ODD_WALKS = {
    "scan_input_axes": [-1, 0],
    "scan_input_directions": [1, 0],
    "scan_output_axes": [1, 0],
    "scan_output_directions": [0, 1],
}

GRADIENT_CASES = {
    "If, then": (choose, normal(2, 3), normal(3), np.array(True)),
    "If, else": (choose, normal(2, 3), normal(3), np.array([False])),
    "If, known": (lambda b, x, y: choose(b, x, y, False), normal(2, 3), normal(3)),
    "Loop, counted": (counted, normal(2, 3), normal(3, 3), np.array(3)),
    "Loop, no trips": (counted, normal(2, 3), normal(3, 3), np.array(0), {"dynamic": [False]}),
    "Loop, early stop": (until_large, normal(3), normal()),
    "Loop, growing": (growing, normal(2, 3), normal(3)),
    "Loop, rotating": (rotating, normal(2), normal(3), normal()),
    "Loop, nested": (nested, normal(3), normal(3, seed=1)),
    "Loop, appending": (appending, normal(3, 2), normal(2)),
    "Loop, reading back": (reading_back, normal(2), normal(2, seed=1)),
    "Loop, carrying an optional": (carrying_an_optional, normal(2)),
    "Scan": (scanning(), normal(3), normal(4, 3), normal(4, 3, seed=1), normal()),
    "Scan, odd walks": (scanning(**ODD_WALKS), normal(3), normal(3, 4), normal(4, 3), normal(3, seed=1)),
    "Scan, captured sequence": (scanning_with_a_sequence, normal(2), normal(2, 3), normal(2, seed=1)),
}


def unpack(case):
    *arguments, last = GRADIENT_CASES[case]
    return (arguments, last) if isinstance(last, dict) else ([*arguments, last], {})


@pytest.mark.parametrize("case", [case for case in GRADIENT_CASES if case != "Loop, no trips"])
def test_forward(case):
    (function, *arrays), _ = unpack(case)
    assert_matches_onnxruntime(function, *(x.astype(np.float32) if x.dtype.kind == "f" else x for x in arrays))


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradient(case):
    arguments, options = unpack(case)
    assert_differentiates(*arguments, **options)


def test_a_long_loop_matches_a_naive_one():
    h, w, rows = normal(2, 3), normal(3, 3), []
    outputs = run(counted, h, w, np.array(40))
    for i in range(40):
        rows.append(h * h)
        h = np.tanh(h @ w) + i
    assert_close(outputs, [h, np.stack(rows)], 1e-12)


def test_a_body_stops_a_loop_that_has_no_condition_input():
    y = run(lambda b, x: loop(b, 2**63 - 1, None, [x], lambda body, i, v: (i < 2, v + 1)), np.array(0))
    assert y == 3


def test_no_iterations_give_well_shaped_outputs():
    x = normal(2, 3)
    assert_close(run(counted, x, normal(3, 3), np.array(-1), dynamic=True), [x, np.zeros((0, 2, 3))])
    arrays = normal(3), normal(3, 0), normal(0, 3), normal()
    assert [y.shape for y in run(scanning(**ODD_WALKS), *arrays, dynamic=True)] == [(3,), (3, 0), (0, 3)]
    assert_differentiates(scanning(**ODD_WALKS), *arrays, export=False)
    assert_differentiates(counted, x, normal(3, 3), np.array(0), export=False)


def shapes_of(function, *arrays):
    return [value.shape for value in make_graph(function, *arrays, dynamic=True)[0].outputs]


def test_a_carried_value_keeps_only_the_sizes_that_the_body_preserves():
    assert shapes_of(growing, normal(2, 3), normal(3)) == [(None, "n3")]
    assert shapes_of(rotating, normal(2), normal(3), normal()) == [(None,)]
    assert shapes_of(appending, normal(3, 2), normal(2)) == [(None, "n2")]
    assert shapes_of(lambda b, x: loop(b, 2, None, [x], lambda _, i, v: (None, v[None])), normal(2)) == [None]


def test_a_trip_count_is_known_only_if_nothing_stops_the_loop():
    assert shapes_of(lambda b, x: loop(b, b.Shape(x)[0], True, [], lambda _, i: (None, x)), normal(2)) == [("n2", "n2")]
    assert shapes_of(lambda b, x: loop(b, 5, True, [], lambda _, i: (i < 1, x)), normal(2)) == [(None, "n2")]


def test_sizes_born_in_a_body_stay_there():
    b = opruntime.Builder()
    x, flag = b.input("x", np.float32, ["n"]), b.input("flag", np.bool_, [])
    outputs = [
        branch(b, True, lambda t: [t.NonZero(x)], lambda e: [e.NonZero(x)]),
        branch(b, flag, lambda t: [t.NonZero(x)], lambda e: [e.NonZero(x)]),
        *loop(b, 2, None, [x], lambda body, i, v: (None, v[1:], body.NonZero(x))),
    ]
    for output in outputs:
        bodies = output.producer.subgraphs.values()
        inside = {size for body in bodies for value in body.values.values() for size in value.dims}
        assert output.shape[-1] is None
        assert output.dims[-1] not in inside


def squeeze_if_single(b, x, condition=None):
    condition = condition or b.Equal(b.Shape(x)[0], 1)
    return branch(b, condition, lambda t: [t.Squeeze(x, [0])], lambda e: [e.Identity(x)])


@pytest.mark.parametrize(("shape", "expected"), [((1, 3), (3,)), ((2, 3), (2, 3))])
def test_a_branch_that_is_not_taken_may_be_ill_typed(shape, expected):
    graph, _ = make_graph(squeeze_if_single, normal(2, 3), dynamic=True)
    assert graph.outputs[0].shape is None
    graph = rewriting.retype(graph, [opruntime.ir.TensorType(np.float64, shape)])
    assert graph.outputs[0].shape == expected
    _, gradient = opruntime.Session(opruntime.grad(graph, "y0", "x0")).run(None, {"x0": normal(*shape)})
    assert_close(gradient, np.ones(shape))
    assert_exports(graph, {"x0": normal(*shape)})


def test_an_ill_typed_branch_fails_when_it_is_taken():
    graph, feeds = make_graph(squeeze_if_single, normal(2, 3), np.array(True), dynamic=True)
    graph = rewriting.retype(graph, [opruntime.ir.TensorType(np.float64, (2, 3)), graph.inputs[1].type])
    session = opruntime.Session(graph)
    assert session.run(None, {**feeds, "x1": np.array(False)})[0].shape == (2, 3)
    with pytest.raises(opruntime.Error, match=r"then_branch.*Squeeze"):
        session.run(None, feeds)


def test_typing_nested_loops_is_not_exponential(monkeypatch):
    def nest(b, x, depth):
        def step(body, i, v):
            inner = nest(body, body.constant([1.0]), depth - 1) if depth else v
            return None, body.Concat(v, inner, axis=0)

        return loop(b, 1, None, [x], step)

    graph, _ = make_graph(lambda b, x: nest(b, x, 11), np.ones(1, np.float32))
    passes, retype = [], rewriting.retype
    monkeypatch.setattr(rewriting, "retype", lambda *arguments: passes.append(1) or retype(*arguments))
    rewriting.rewrite(graph)
    assert len(passes) < 2**11


def test_scan_outputs_respect_the_size_limit(monkeypatch):
    monkeypatch.setattr(opruntime.limits, "tensor_bytes", 10_000)
    with pytest.raises(opruntime.Error, match="limit is 10,000"):
        run(lambda b, x: loop(b, None, True, [], lambda _, i: (None, x)), normal(10))


def test_random_draws_in_a_body_are_not_differentiated():
    def noisy(b, x):
        return loop(b, 2, None, [x], lambda body, i, v: (None, v * body.RandomNormalLike(v)))

    with pytest.raises(opruntime.Error, match="draws random numbers"):
        opruntime.grad(make_graph(noisy, normal(2))[0], "y0", "x0")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, x: branch(b, x > 0, lambda t: [x], lambda e: [x]), "must have one element"),
        (lambda b, x: branch(b, True, lambda t: [x], lambda e: [x, x]), "as many values"),
        (lambda b, x: branch(b, True, lambda t: [x], lambda e: [e.Shape(x)]), "cannot be both"),
        (lambda b, x: loop(b, 2, None, [x], lambda _, i, v: (v, v)), "bool condition first"),
        (lambda b, x: loop(b, 2, None, [x], lambda _, i, v: (None,)), "at least 2 values"),
        (lambda b, x: loop(b, 2, None, [x], lambda _, i, v: (None, v[1:], v)), "must keep its shape"),
        (lambda b, x: scanning()(b, x, x[None], b.Concat(x[None], x[None], axis=0), x), "lengths of the scan inputs"),
        (lambda b, x: scanning(scan_input_axes=[0])(b, x, x[None], x[None], x), "an entry for each of 2"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(opruntime.Error, match=message):
        run(function, normal(3))
