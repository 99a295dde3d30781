"""Python's operators and indexing mean on values what they mean on arrays."""

import copy
import operator
import pickle

import numpy as np
import pytest

import opruntime
from tests.support import assert_exports, make_graph, normal, run

NUMERIC = ["add", "sub", "mul", "floordiv", "mod", "lt", "le", "gt", "ge"]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("name", NUMERIC)
def test_binary_operators(name, dtype):
    apply = getattr(operator, name)
    scale = 0.1 if np.dtype(dtype).kind == "f" else 1
    left = (np.arange(-128, 128)[:, None] * scale).astype(dtype)
    right = (np.array([-128, -7, -2, 1, 3, 127]) * scale).astype(dtype)

    def forms(x, y):
        return [apply(x, y), apply(x, 3), apply(5, y), apply(left, y)]

    for actual, expected in zip(run(lambda b, x, y: forms(x, y), left, right), forms(left, right)):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: 2**x, normal(5)),
        (lambda x: abs(x) ** 0.1, normal(5)),
        (lambda x: x**3 + 2**x, np.arange(5, dtype=np.int32)),
        (lambda x: (-x / 3) @ (1 / +x), normal(3, 3)),
        (lambda x: x // 0.0, np.array([-1.0, 2.0])),
        (lambda x: x % np.inf + x // np.inf, np.array([-1.0, 2.0])),
        (lambda x: (~x & 6) | (3 ^ x), np.arange(9, dtype=np.uint8)),
        (lambda x: (~x & True) | (x ^ x), np.array([True, False])),
    ],
)
def test_other_operators(function, x):
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(lambda b, x: function(x), x), function(x), rtol=1e-13, strict=True)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_floor_division_exports(dtype):
    assert_exports(*make_graph(lambda b, x: (x // -3, x % -3), np.arange(-5, 5).astype(dtype)))


def random_key(random, shape):
    def bound():
        return None if random.random() < 0.3 else int(random.integers(-7, 8))

    keys = [
        int(random.integers(-n, n)) if random.random() < 0.3 else slice(bound(), bound(), bound() or None)
        for n in shape
    ]
    if all(isinstance(key, slice) for key in keys):
        axis = random.integers(len(shape))
        mask, indices = random.random(shape[axis]) < 0.5, random.integers(-shape[axis], shape[axis], (2, 2))
        keys[axis] = [keys[axis], mask, indices.astype(np.int16), indices[0].tolist(), []][random.integers(5)]
    start, stop = sorted(random.integers(len(shape) + 1, size=2))
    keys[start:stop] = [...]
    keys[start:start] = [None] * random.integers(2)
    return tuple(keys)


@pytest.mark.parametrize("dynamic", [False, True])
def test_indexing(dynamic):
    random, x = np.random.default_rng(0), normal(3, 4, 5)
    keys = [random_key(random, x.shape) for _ in range(300)] + [np.s_[1, [0, 2]], np.s_[: 10**30], np.s_[-1, -1, -1]]
    results = run(lambda b, x: [x[key] for key in keys], x, dynamic=dynamic)
    for key, actual in zip(keys, results):
        np.testing.assert_array_equal(actual, x[key], err_msg=str(key), strict=True)


@pytest.mark.parametrize("i", [-9, -2, 0, 3, 9])
def test_slice_bounds_may_be_values(i):
    def slices(x, i):
        return [x[i:], x[:i:2], x[i::-1], x[3:i:-1]]

    for actual, expected in zip(run(lambda b, x, i: slices(x, i), normal(5), np.int32(i)), slices(normal(5), i)):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: x[0, 0, 0], "too many indices"),
        (lambda x, i: x[1.0], "integers or bools"),
        (lambda x, i: x[1.5:], "takes integers"),
        (lambda x, i: x[::i], "step must be a constant"),
        (lambda x, i: x[[True]], "mask"),
        (lambda x, i: x[2], "out of range"),
        (lambda x, i: i**0.5, "only integers"),
    ],
)
def test_mistakes(function, message):
    b = opruntime.Builder()
    with pytest.raises(opruntime.Error, match=message):
        function(b.input("x", np.float32, [2, 3]), b.input("i", np.int64, []))


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int32, np.int64, np.float32])
@pytest.mark.parametrize("other", [1, -100, 156.0, 0.5, True, np.int64(2), [0, 1, 300, 2], np.array([0, 1.5, 156, 2])])
def test_equality_with_data_builds_the_comparison(dtype, other):
    x = np.array([0, 1, 156, 2]).astype(dtype)

    def forms(x):
        return [x == other, x != other, other == x, other != x]

    for actual, expected in zip(run(lambda b, x: forms(x), x), forms(x)):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_equality_with_anything_else_is_identity():
    b = opruntime.Builder()
    x, y, words = b.input("x", np.float32, [2]), b.input("y", np.float32, [2]), b.input("words", object, [2])
    for other in (y, None, "x", [y], (x, None), object(), {}):
        assert (x == other, x != other) == (False, True)
    assert x in [None, y, x]
    assert {x: 1, y: 2}[y] == 2
    assert not b.nodes
    assert (words != "pad").dtype == bool


def test_to_python_a_value_is_true_and_equals_no_data():
    b = opruntime.Builder()
    x = b.input("x", np.float32, [2])
    assert (x == 0, np.zeros(2) == x, np.array(["a"]) == x) == (False, False, False)
    assert (x != 0, np.int64(0) != x) == (True, True)
    assert x not in (0, None)
    assert not b.nodes
    is_zero, stop = x == 0, x > 0
    assert (stop or None) is stop
    assert (stop & is_zero) and b.input("mask", bool, [2])
    graph = b.build(zero=is_zero, other=b.Not(is_zero))
    assert not is_zero
    assert [node.op.name for node in graph.nodes] == ["Equal", "Not"]
    opruntime.Builder.from_graph(opruntime.grad(b.build(y=b.Where(x != 0, x, 1)), "y", "x"))


def test_a_comparison_serves_wherever_a_value_does():
    def function(b, x):
        data, inner = [0, 5], opruntime.Builder()
        listed, data[1] = x == data, 3
        then, otherwise = b.subgraph(), b.subgraph()
        return [
            listed,
            b.call(inner.build(~inner.input("flags", bool, [2])), x != 0),
            b.If(x[0] == 0, then_branch=then.build(x == 0), else_branch=otherwise.build(x != 0)),
            np.squeeze(x == 0),
            np.where(x == 0, True, x == 1),
            (x == 0).astype(bool),
            (x != 3) == True,  # noqa: E712
            b.Concat([x[x == 0] == 0, x[1:] == 0], axis=0),
        ]

    assert [y.tolist() for y in run(function, np.float32([0, 3]))] == [[True, False]] * 8


def test_weights_refuse_changes_and_copy_as_dicts():
    b = opruntime.Builder()
    weights = b.build(y=-b.constant(np.float32(2), "w")).weights
    changes = [("__setitem__", "w", 1), ("__delitem__", "w"), ("update", {}), ("pop", "w"), ("__ior__", {}), ("clear",)]
    for method, *arguments in changes:
        with pytest.raises(opruntime.Error, match="with_weights"):
            getattr(weights, method)(*arguments)
    assert isinstance(weights, dict)
    for twin in (weights.copy(), copy.copy(weights), weights | {}, {} | weights, pickle.loads(pickle.dumps(weights))):
        assert twin == weights == {"w": 2}
        twin["w"] = 3
