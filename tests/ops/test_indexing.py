"""Gathers, scatters and selections."""

import math

import numpy as np
import pytest

import opruntime
from tests.support import assert_close, assert_differentiates, assert_matches_onnxruntime, normal, run

REDUCERS = {
    "none": lambda group: group[-1],
    "add": sum,
    "mul": math.prod,
    "max": max,
    "min": min,
    "mean": lambda group: sum(group) // len(group) if isinstance(group[0], int) else sum(group) / len(group),
}
REPEATED = np.array([[0, -1, 0, 0], [2, 2, -3, 1]])
TUPLES = np.array([[[0, 1], [-1, 0]], [[0, -2], [0, 1]]])


def scatter_elements(reduction):
    return lambda b, *inputs: b.ScatterElements(*inputs, axis=-1, reduction=reduction)


def scatter_nd(reduction):
    return lambda b, *inputs: b.ScatterND(*inputs, reduction=reduction)


GRADIENT_CASES = {
    **{
        f"Gather {axis}": (lambda b, x, i, a=axis: b.Gather(x, i, axis=a), normal(3, 4, 3), REPEATED)
        for axis in (0, -2, -1)
    },
    "Gather one": (lambda b, x: b.Gather(x, np.int32(-2), axis=1), normal(2, 3)),
    "GatherElements": (lambda b, x, i: b.GatherElements(x, i, axis=1), normal(5, 3), REPEATED),
    "GatherND": (lambda b, x, i: b.GatherND(x, i), normal(2, 3, 4), TUPLES, {"dynamic": [False]}),
    "GatherND in batches": (lambda b, x: b.GatherND(x, TUPLES[..., None], batch_dims=2), normal(2, 2, 3, 4)),
    **{f"ScatterElements {r}": (scatter_elements(r), normal(5, 3), REPEATED, normal(2, 4)) for r in REDUCERS},
    **{
        f"ScatterND {r}": (lambda b, x, u, r=r: scatter_nd(r)(b, x, TUPLES, u), normal(2, 3, 4), normal(2, 2, 4))
        for r in REDUCERS
    },
    "ScatterElements mul by zeros": (
        scatter_elements("mul"),
        normal(2, 3),
        REPEATED,
        np.array([[0, 0, 2, 3], [0, 0, 1, 2.0]]),
        {"order": 1},
    ),
    "TensorScatter": (lambda b, x, u: b.TensorScatter(x, u, axis=1), normal(2, 5), normal(2, 3)),
    "TensorScatter circular": (
        lambda b, *inputs: b.TensorScatter(*inputs, mode="circular"),
        normal(2, 2, 5, 4),
        normal(2, 2, 3, 4),
        np.array([4, 1]),
    ),
    "Compress": (
        lambda b, x, c: (b.Compress(x, c, axis=-1), b.Compress(x, c)),
        normal(2, 4),
        np.array([1, 0, 1], bool),
    ),
    "Unique": (lambda b, x: (b.Unique(x), b.Unique(x, axis=1, sorted=0)), normal(2, 3)),
    "TopK": (lambda b, x: (b.TopK(x, [2])[0], b.TopK(x, [2], axis=0, largest=0)[0]), normal(3, 7)),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradient(case):
    *arguments, last = GRADIENT_CASES[case]
    assert_differentiates(*arguments, **last) if isinstance(last, dict) else assert_differentiates(*arguments, last)


TIED = np.random.default_rng(0).integers(4, size=(5, 40)).astype(np.float32)

FORWARD_CASES = {
    "Gather": (lambda b, x, i: b.Gather(x, i, axis=-2), normal(2, 3, 4), REPEATED),
    "Gather nothing": (lambda b, x, i: b.Gather(x, i), normal(3, 2), np.zeros((0, 4), np.int32)),
    "Gather many rows": (lambda b, x, i: b.Gather(x, i), normal(50, 300), np.arange(-50, 50).repeat(6)),
    "Gather many columns": (lambda b, x, i: b.Gather(x, i, axis=1), normal(300, 50), np.arange(-50, 50).repeat(6)),
    "GatherElements": (lambda b, x, i: b.GatherElements(x, i, axis=1), normal(5, 3), REPEATED),
    "GatherND": (lambda b, x: b.GatherND(x, TUPLES, batch_dims=1), normal(2, 2, 3, 4)),
    "NonZero": (lambda b, x: b.NonZero(x), TIED),
    "Compress": (lambda b, x, c: b.Compress(x, c, axis=1), TIED, TIED[0, :30] > 1),
    "Unique": (lambda b, x: b.Unique(x, outputs=4) + b.Unique(x, outputs=4, sorted=0), TIED),
    "Unique slices": (lambda b, x: b.Unique(x, outputs=4, axis=-1, sorted=0), TIED[:2]),
    "Unique strings": (lambda b, x: b.Unique(x, outputs=4, axis=0), np.array([["b", "a"], ["a", "c"]] * 2, object)),
    "TopK with ties": (lambda b, x: b.TopK(x, [13]) + b.TopK(x, [7], largest=0) + b.TopK(x, [4], axis=0), TIED),
}


@pytest.mark.parametrize("case", FORWARD_CASES)
def test_forward(case):
    assert_matches_onnxruntime(*FORWARD_CASES[case])


def naive_scatter(x, updates, target, reduction):
    groups = {cell: [x[cell].item()] for cell in np.ndindex(x.shape)}
    for source in np.ndindex(updates.shape):
        groups[tuple(i % n for i, n in zip(target(source), x.shape))].append(updates[source].item())
    return np.reshape([REDUCERS[reduction](group) for group in groups.values()], x.shape).astype(x.dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8, np.int64])
@pytest.mark.parametrize("reduction", REDUCERS)
def test_scatters_with_repeated_indices(reduction, dtype):
    def data(*shape):
        return (normal(*shape) * (3 if reduction == "mul" else 40)).astype(dtype)

    x, updates = data(3, 5).T, data(2, 4)
    expected = naive_scatter(x, updates, lambda at: (at[0], REPEATED[at]), reduction)
    assert_close(run(scatter_elements(reduction), x, REPEATED, updates), expected, 1e-3)
    x, updates = data(2, 3, 4), data(2, 2, 4)
    expected = naive_scatter(x, updates, lambda at: (*TUPLES[at[:2]], at[2]), reduction)
    assert_close(run(scatter_nd(reduction), x, TUPLES, updates), expected, 1e-3)


def test_tied_maxima_share_the_gradient():
    b = opruntime.Builder()
    x, updates = b.input("x", np.float32, [2]), b.input("updates", np.float32, [3])
    backward = opruntime.grad(b.build(y=scatter_elements("max")(b, x, [0, 1, 1], updates)), "y", ["x", "updates"])
    _, dx, du = opruntime.Session(backward).run(None, {"x": np.float32([1, 0]), "updates": np.float32([1, 2, 2])})
    assert (dx.tolist(), du.tolist()) == ([0.5, 0], [0.5, 0.5, 0.5])


def test_top_k_ranks_nan_highest():
    x = np.float32([1, np.nan, 3, 0, -np.inf, 2, 2])
    assert run(lambda b, x: b.TopK(x, [2])[1], x).tolist() == [1, 2]
    assert run(lambda b, x: b.TopK(x, [2], largest=0)[1], x).tolist() == [4, 3]


@pytest.mark.parametrize("index", [3, -4])
@pytest.mark.parametrize(
    "function",
    [
        lambda b, x, i: b.Gather(x, i),
        lambda b, x, i: b.Gather(x, i[0, 0]),
        lambda b, x, i: b.GatherElements(x, i, axis=1),
        lambda b, x, i: b.GatherND(x, i, batch_dims=0),
        lambda b, x, i: b.GatherGradient(x[None, :1], i, [3, 3]),
        lambda b, x, i: b.ScatterElements(x, i, [[1.0]], axis=1),
        lambda b, x, i: b.ScatterND(x, i, x[:1], reduction="add"),
        lambda b, x, i: b.TensorScatter(x[None], x[None, :1], i[0]),
    ],
)
def test_an_index_out_of_range_is_an_error(function, index):
    with pytest.raises(opruntime.Error, match=r"out of range|outside"):
        run(function, normal(3, 3), np.array([[index]]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, x: b.Gather(x, [2]), "index 2 is out of range"),
        (lambda b, x: b.Gather(x, [0], axis=2), "axis 2 is out of range"),
        (lambda b, x: b.GatherElements(x, [0]), "rank"),
        (lambda b, x: b.GatherElements(x, [[0] * 4]), "no larger"),
        (lambda b, x: b.GatherND(x, [[0, 0, 0]]), "cannot address"),
        (lambda b, x: b.ScatterElements(x, [[0]], x), "must be equal"),
        (lambda b, x: b.ScatterND(x, [[0]], x), "must be equal"),
        (lambda b, x: b.ScatterND(x, [[0], [1]], x, reduction="sum"), "must be one of"),
        (lambda b, x: b.TensorScatter(x, x), "batch axis"),
        (lambda b, x: b.TopK(x, [4]), "K must be between"),
    ],
)
def test_mistakes_are_reported_at_the_call(call, message):
    b = opruntime.Builder()
    with pytest.raises(opruntime.Error, match=message):
        call(b, b.input("x", np.float32, [2, 3]))


@pytest.mark.parametrize(("reduction", "ufunc"), [("add", np.add), ("max", np.maximum), ("mul", np.multiply)])
def test_many_wide_rows_are_folded_in_the_order_given(reduction, ufunc):
    rows = np.minimum(np.random.default_rng(0).integers(0, 1100, 4000), 999)
    x, updates = normal(1000, 64), normal(4000, 64)
    expected = x.copy()
    ufunc.at(expected, rows, updates)
    y = run(lambda b, *inputs: b.ScatterND(*inputs, reduction=reduction), x, rows[:, None], updates)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(("largest", "expected"), [(1, [[0], [1]]), (0, [[1], [2]])])
def test_the_single_best_is_the_first_among_equals_and_nan_is_largest(largest, expected):
    x = np.array([[2, 1, 1, 2], [3, np.nan, 0, np.nan]])
    assert run(lambda b, x: b.TopK(x, [1], largest=largest), x)[1].tolist() == expected


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gathering_many_elements(axis):
    x, indices = normal(9, 160, 130), np.random.default_rng(0).integers(-9, 9, (8, 150, 120))
    assert_matches_onnxruntime(lambda b, x, indices: b.GatherElements(x, indices, axis=axis), x, indices)
