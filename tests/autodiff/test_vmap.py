"""What `vmap` promises beyond the operators' cases: names, control flow, draws, errors, export, true batching."""

import numpy as np
import pytest

import opruntime
from opruntime.ir import SequenceType, TensorType
from tests.support import assert_close, assert_exports, make_graph, normal, run_graph


def floats(*shape, seed=0):
    return normal(*shape, dtype=np.float32, seed=seed)


def fallbacks(graph):
    inner = [name for node in graph.nodes for body in node.subgraphs.values() for name in fallbacks(body)]
    return [node.name for node in graph.nodes if node.name.startswith("vmap fallback")] + inner


def mapped_like_a_loop(graph, feeds, names, export=True):
    """`feeds` has the examples' axis on `names`."""
    session = opruntime.Session(graph, kernels="numpy")
    count = len(feeds[names[0]])
    looped = [session.run(None, feeds | {name: feeds[name][i, ...] for name in names}) for i in range(count)]
    mapped = opruntime.vmap(graph, names)
    assert_close(run_graph(mapped, feeds), [np.stack(ys) for ys in zip(*looped)])
    if export:
        assert_exports(mapped, feeds)
    return mapped


def check(function, *arrays, mapped=None, wrt=(), export=True):
    """The arrays at the `mapped` positions, by default all, have the examples' axis."""
    mapped = range(len(arrays)) if mapped is None else mapped
    graph, _ = make_graph(function, *(x[0, ...] if i in mapped else x for i, x in enumerate(arrays)), dynamic=True)
    graph = opruntime.grad(graph, "y0", wrt) if wrt else graph
    feeds = {f"x{i}": x for i, x in enumerate(arrays)}
    return mapped_like_a_loop(graph, feeds, [f"x{i}" for i in mapped], export)


def test_names_shapes_and_weights():
    b = opruntime.Builder()
    x, scale = b.input("x", np.float32, ["examples", 3]), b.input("scale", np.float32, [], default=2)
    w = b.constant(floats(3, 4), "w")
    graph = b.build(y=b.MatMul(x, w, name="hidden") * scale, total=b.ReduceSum(w, keepdims=0))
    mapped = opruntime.vmap(graph, "x")
    assert [(v.name, v.shape) for v in mapped.outputs] == [
        ("y", ("examples_2", "examples", 4)),
        ("total", ("examples_2",)),
    ]
    assert mapped.weights.keys() == {"w", "scale"}
    assert mapped.value("hidden").rank == 3
    assert run_graph(mapped, {"x": floats(0, 2, 3)})[0].shape == (0, 2, 4)
    ensemble, weights = opruntime.vmap(graph, ["w"]), floats(5, 3, 4)
    assert_close(run_graph(ensemble, {"x": floats(2, 3), "w": weights})[0], floats(2, 3) @ weights * 2)


def test_it_composes_with_itself_and_with_grad():
    graph, _ = make_graph(lambda b, x, y: b.Tanh(x @ y), floats(3), floats(3))
    table, x, y = opruntime.vmap(opruntime.vmap(graph, "x1"), "x0"), floats(4, 3), floats(5, 3)
    values, dx = run_graph(opruntime.grad(table, "y0", "x0"), {"x0": x, "x1": y})
    assert_close([values, dx], [np.tanh(x @ y.T), (1 - np.tanh(x @ y.T) ** 2) @ y])


@pytest.mark.parametrize("kernels", ["numpy", "auto"])
@pytest.mark.parametrize("lengths", [(2, 3), (1, 3), (3, 1)])
def test_the_mapped_inputs_must_agree_on_the_number_of_examples(lengths, kernels):
    mapped = opruntime.vmap(make_graph(lambda b, x, y: x + y, floats(2), floats(2))[0], ["x0", "x1"])
    with pytest.raises(opruntime.Error, match="examples"):
        opruntime.Session(mapped, kernels=kernels).run(None, {"x0": floats(lengths[0], 2), "x1": floats(lengths[1], 2)})


@pytest.mark.parametrize(("names", "message"), [([], "needs the name"), ("z", "no value named"), ("y0", "is computed")])
def test_bad_names(names, message):
    with pytest.raises(opruntime.Error, match=message):
        opruntime.vmap(make_graph(lambda b, x: -x, floats(2))[0], names)


def small_cnn(b, x, label, w1, w2, w3):
    h = b.MaxPool(b.Relu(b.Conv(x, w1, pads=[1] * 4)), kernel_shape=[2, 2], strides=[2, 2])
    h = b.InstanceNormalization(b.Conv(h, w2, group=2, dilations=[2, 1]), floats(6), floats(6))
    return b.SoftmaxCrossEntropyLoss(b.Gemm(b.Flatten(b.GlobalAveragePool(b.Tanh(h))), w3, transB=1), label)


@pytest.mark.parametrize("mapped", [(0, 1), (0, 1, 2, 3, 4), (2, 3, 4)])
def test_per_example_gradients_need_no_fallback(mapped):
    arrays = [
        floats(3, 1, 3, 10, 8),
        np.int64([[0], [4], [2]]),
        floats(3, 4, 3, 3, 3),
        floats(3, 6, 2, 2, 2),
        floats(3, 5, 6),
    ]
    arrays = [x if i in mapped else x[0] for i, x in enumerate(arrays)]
    assert not fallbacks(check(small_cnn, *arrays, mapped=mapped, wrt=["x0", "x2", "x3", "x4"]))


@pytest.mark.parametrize("mapped", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize(
    "shapes",
    [((3,), (3,)), ((3,), (2, 3, 4)), ((5, 3), (3,)), ((2, 5, 3), (3,)), ((5, 3), (3, 4)), ((5, 3), (2, 3, 4))],
)
def test_products(shapes, mapped):
    arrays = [floats(*(6,) * (i in mapped), *shape, seed=i) for i, shape in enumerate(shapes)]
    assert not fallbacks(check(lambda b, x, y: x @ y, *arrays, mapped=mapped, export=False))


@pytest.mark.parametrize("mapped", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gathers(axis, mapped):
    arrays = floats(6, 3, 4, 5), np.random.default_rng(0).integers(-3, 3, (6, 2, 7), np.int32)
    arrays = [x if i in mapped else x[0] for i, x in enumerate(arrays)]
    assert not fallbacks(check(lambda b, x, i: b.Sin(b.Gather(x, i, axis=axis)), *arrays, mapped=mapped, wrt=["x0"]))


def test_an_index_cannot_reach_another_example():
    graph, _ = make_graph(lambda b, x, i: b.Gather(x, i), floats(3), np.array(0))
    with pytest.raises(opruntime.Error, match="3"):
        run_graph(opruntime.vmap(graph, ["x0", "x1"]), {"x0": floats(2, 3), "x1": np.int64([3, 0])})


def test_pooling_indices_count_within_each_example():
    def pool_and_unpool(b, x):
        y, indices = b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], outputs=2)
        return indices, b.MaxUnpool(y, indices, kernel_shape=[2, 2], strides=[2, 2])

    assert not fallbacks(check(pool_and_unpool, floats(3, 2, 2, 4, 6)))


@pytest.mark.parametrize(("mapped", "bias"), [((0, 1, 2), (3, 5)), ((0,), (2, 1, 3, 5)), ((1, 3), (6, 3, 5))])
def test_attention_stays_whole(mapped, bias):
    shapes = (2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8)
    arrays = [floats(*(6,) * (i in mapped), *shape, seed=i) for i, shape in enumerate(shapes)]
    graph = check(lambda b, *inputs: b.Attend(*inputs, None, [[3, 4, 5]]), *arrays, floats(*bias), mapped=mapped)
    assert "Attend" in [node.op.name for node in graph.nodes]


def test_rounding_stays_straight_through():
    def rounded(b, x, scale):
        return b.DequantizeLinear(b.QuantizeLinear(x, scale), scale)

    x, scale = abs(floats(3, 4)), np.array(0.1, np.float32)
    mapped = opruntime.vmap(make_graph(rounded, x[0], scale)[0], "x0")
    assert_close(run_graph(opruntime.grad(mapped, "y0", "x0"), {"x0": x, "x1": scale})[1], np.ones_like(x))


def guarded_root(b, x, other):
    root, negated = b.subgraph(), b.subgraph()
    return b.If(other > 0, then_branch=root.build(root.Sqrt(x)), else_branch=negated.build(negated.Neg(x)))


def test_a_mapped_condition_runs_only_the_branch_that_each_example_takes():
    x = np.float32([4, -1, 9])
    assert fallbacks(check(guarded_root, x, x, wrt=["x0"]))[0] == "vmap fallback for If y0"
    assert not fallbacks(check(guarded_root, abs(x), np.array(1, np.float32), mapped=[0], wrt=["x0"]))


def repeated_sine(b, x, trips):
    body = b.subgraph()
    _, go_on, state = body.input("i", np.int64, []), body.input("go_on", bool, []), body.input("state", np.float32)
    return b.Loop(trips, True, np.float32([1, 2]), body=body.build(body.Identity(go_on), body.Sin(state) * x))


def test_each_example_may_have_its_own_trip_count():
    assert fallbacks(check(repeated_sine, floats(3, 2), np.int64([3, 0, 5]), wrt=["x0"]))
    assert not fallbacks(check(repeated_sine, floats(3, 2), np.array(4), mapped=[0], wrt=["x0"]))


def test_a_shape_that_would_differ_names_its_node():
    graph, _ = make_graph(lambda b, x: b.NonZero(x, name="places"), floats(3))
    with pytest.raises(opruntime.Error, match=r"NonZero node of 'places'.*would differ between examples"):
        opruntime.vmap(graph, "x0")
    graph, _ = make_graph(lambda b, n: b.Range(0, n, 1, name="counted"), np.array(2))
    with pytest.raises(opruntime.Error, match=r"Range counted.*shape"):
        run_graph(opruntime.vmap(graph, "x0"), {"x0": np.int64([2, 3])})
    check(lambda b, x, start: x[start : start + 2], floats(3, 5), np.int64([0, 3, 1]))


def test_sequences_gain_the_axis_on_each_item():
    b = opruntime.Builder()
    items, x = b.input("items", SequenceType(TensorType(np.float32, [None]))), b.input("x", np.float32, [2])
    graph = b.build(longer=b.SequenceInsert(items, x * 2), last=b.SequenceAt(items, -1))
    feeds = {"items": [floats(3, 4), floats(3, 1)], "x": floats(3, 2)}
    mapped = opruntime.vmap(graph, ["items", "x"])
    assert_close(run_graph(mapped, feeds), [[*feeds["items"], feeds["x"] * 2], feeds["items"][1]])
    assert_exports(mapped, feeds)


def test_a_custom_operator_sees_one_example_at_a_time():
    @opruntime.custom_operator(gradient=lambda b, dy, x: b.Slice(dy, [-1], [-9], [0], [-1]))
    def Mirrored(x):
        return x[::-1]

    check(lambda b, x: b.Sin(b.Mirrored(x)) * x, floats(3, 4), wrt=["x0"], export=False)


def seeded_draws_in_a_branch(b, x):
    drawn, other = b.subgraph(), b.subgraph()
    branches = drawn.build(drawn.RandomUniformLike(x, seed=1.0)), other.build(other.Neg(x))
    return b.If(x[0] > 0, then_branch=branches[0], else_branch=branches[1])


@pytest.mark.parametrize(
    "draw",
    [
        lambda b, x: b.RandomNormal(shape=[64], seed=1.0),
        lambda b, x: b.RandomUniformLike(x, seed=1.0),
        lambda b, x: b.Bernoulli(x, seed=1.0),
        lambda b, x: b.Dropout(x, 0.5, True, seed=1),
        lambda b, x: b.Dropout(np.ones(64, np.float32), 0.5, True),
        lambda b, x: b.Multinomial(b.Unsqueeze(x, [0]), sample_size=64, seed=1.0)[0],
        seeded_draws_in_a_branch,
    ],
)
def test_each_example_draws_anew(draw):
    mapped = opruntime.vmap(make_graph(draw, floats(64))[0], "x0")
    (y,) = run_graph(mapped, {"x0": np.full((3, 64), 0.5, np.float32)})
    assert y.shape == (3, 64)
    assert len(np.unique(y, axis=0)) == 3
