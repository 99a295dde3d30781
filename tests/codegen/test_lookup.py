"""Gather, its gradient, ScatterND and Range as generated code, against the NumPy tier."""

import numpy as np
import pytest

import opruntime
from tests.codegen.generated import agree
from tests.support import assert_tiers_agree, make_graph, normal, run

pytestmark = pytest.mark.usefixtures("generated")


def indices_into(length, *shape, dtype=np.int64):
    return np.random.default_rng(0).integers(-length, length, shape).astype(dtype)


@pytest.mark.parametrize("index_shape", [(), (1,), (33,), (3, 5)])
@pytest.mark.parametrize(
    ("shape", "axis"), [((11, 17), 0), ((4, 9, 15), 1), ((6, 7), -1), ((8,), 0), ((2, 7, 1), 1), ((3, 5000), 0)]
)
def test_gather_and_its_gradient(shape, axis, index_shape):
    def both(b, x, indices):
        y = b.Gather(x, indices, axis=axis)
        return y, b.GatherGradient(y * y, indices, b.Shape(x), axis=axis)

    assert_tiers_agree(both, normal(*shape, dtype=np.float32), indices_into(shape[axis], *index_shape))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.int64, np.float16, np.float64])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather_from_views_of_any_dtype(dtype, axis):
    def function(b, x, indices):
        return b.Gather(b.Transpose(x[:, :, ::2], perm=[2, 0, 1]), b.Transpose(indices), axis=axis)

    x = np.random.default_rng(0).integers(0, 3, (5, 6, 38)).astype(dtype)
    assert_tiers_agree(function, x, indices_into(5, 3, 7, dtype=np.int32))


def test_gather_from_a_stretched_tensor():
    x, indices = normal(7, 1, dtype=np.float32), indices_into(7, 20)
    for axis in (0, 1):
        assert_tiers_agree(lambda b, x, i, axis=axis: b.Gather(b.Expand(x, [1, 18]), i, axis=axis), x, indices)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
@pytest.mark.parametrize(
    ("shape", "components"), [((9,), 1), ((5, 17), 1), ((4, 6, 33), 2), ((4, 5, 6), 3), ((70, 900), 1)]
)
def test_scatter_nd_takes_repeated_indices_in_order(shape, components, reduction, dtype):
    x, indices = normal(*shape, dtype=dtype), indices_into(min(shape[:components]), 6, 11, components)
    updates = normal(6, 11, *shape[components:], dtype=dtype)
    updates.flat[3] = np.nan
    combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}.get(
        reduction, lambda _, new: new
    )
    expected = x.copy()
    for place in np.ndindex(6, 11):
        expected[tuple(indices[place])] = combine(expected[tuple(indices[place])], updates[place])
    graph, feeds = make_graph(lambda b, *given: b.ScatterND(*given, reduction=reduction), x, indices, updates)
    session = opruntime.Session(graph, threads=2)
    np.testing.assert_array_equal(session.run(None, feeds)[0], expected)
    assert [step.kernel for step in session._trace(None, feeds)] == ["Scatter"]


@pytest.mark.parametrize("bad", [9, -10, 2**40, -(2**63)])
@pytest.mark.parametrize(
    "function",
    [
        lambda b, x, indices: b.Gather(x, indices),
        lambda b, x, indices: b.Gather(x, indices, axis=1),
        lambda b, x, indices: b.GatherGradient(x, indices, [9, 9]),
        lambda b, x, indices: b.ScatterND(x, indices[:, None], x),
        lambda b, x, indices: b.ScatterND(x, b.Expand(indices[:, None], [9, 2]), x[0], reduction="add"),
    ],
)
def test_an_index_out_of_range_is_reported(function, bad):
    indices = np.array([*range(8), bad])
    with pytest.raises(opruntime.Error, match=f"index {bad} is out of range"):
        run(function, normal(9, 9, dtype=np.float32), indices, kernels="auto")


def test_embeddings_with_positions_run_without_numpy():
    words, positions = normal(50, 24, dtype=np.float32), normal(200, 24, dtype=np.float32)

    def embed(b, tokens):
        length = b.Squeeze(b.Shape(tokens, start=1), [0])
        return b.Gather(words, tokens) + b.Gather(positions, b.Range(np.int64(2), length + 2, 1))

    tokens = indices_into(50, 2, 99)
    assert_tiers_agree(embed, tokens)
    graph, feeds = make_graph(embed, tokens, dynamic=True)
    assert all(step.kernel for step in opruntime.Session(graph)._trace(None, feeds))


def test_ranges_of_symbolic_bounds():
    def function(b, x):
        length = b.Squeeze(b.Shape(x), [0])
        down = b.Cast(b.Range(length, 0, -1), to=np.float32)
        return x * down + b.Range(np.float32(0), b.Cast(length, to=np.float32), 1)

    assert_tiers_agree(function, normal(100, dtype=np.float32), tolerance=0)


def test_a_count_of_nonzeros_in_a_shape_is_not_bet_on():
    def function(b, x):
        y = b.Relu(x)
        picked = b.Gather(y, b.Transpose(b.NonZero(y)))
        return b.Reshape(picked, b.Shape(picked[:, 0]))

    graph, feeds = make_graph(function, normal(100, dtype=np.float32))
    steps = opruntime.Session(graph)._trace(None, feeds)
    assert [node.op.name for step in steps for node in step.nodes].count("NonZero") == 1


@pytest.mark.parametrize(
    ("shape", "picked", "axis"),
    [((5, 9), (4, 33), 1), ((6, 17), (9, 17), 0), ((4, 5, 9), (3, 1, 7), 1), ((9,), (1,), 0)],
)
def test_gather_elements(shape, picked, axis):
    x, indices = normal(*shape, dtype=np.float32), indices_into(shape[axis], *picked)
    for each in (indices, indices % shape[axis]):
        agree(lambda b, x, i: b.GatherElements(x, i, axis=axis), x, each)


@pytest.mark.parametrize(("picked", "batch"), [((17, 3), 0), ((3,), 0), ((2, 5, 1), 0), ((4, 9, 2), 1), ((4, 1), 1)])
def test_gather_nd(picked, batch):
    x, indices = normal(4, 5, 17, dtype=np.float32), indices_into(4, *picked)
    agree(lambda b, x, i: b.GatherND(x, i, batch_dims=batch), x, indices, dynamic=[False])


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize(
    ("shape", "axis", "count"), [((9000,), 0, 9001), ((3, 15), 1, 33), ((70, 81), 0, 400), ((2, 900, 17), 1, 90)]
)
def test_scatter_elements_takes_repeated_indices_in_order(shape, axis, count, reduction):
    picked = (*shape[:axis], count, *shape[axis + 1 :])
    x, updates, indices = (
        normal(*shape, dtype=np.float32),
        normal(*picked, dtype=np.float32),
        indices_into(shape[axis], *picked),
    )
    runs = np.abs(indices.take([0], -1) + 1).clip(0, shape[axis] - 1).repeat(picked[-1], -1)
    for each in (indices, np.sort(indices % shape[axis], axis), runs):
        agree(
            lambda b, *inputs: b.ScatterElements(*inputs, axis=axis, reduction=reduction),
            x,
            each,
            updates,
            dynamic=[True],
        )


def test_scatter_elements_at_broadcast_indices_into_zeros():
    def scatter(b, indices, updates):
        return b.ScatterElements(
            b.Expand(np.float32(0), b.Shape(updates)), b.Expand(indices, b.Shape(updates)), updates, reduction="max"
        )

    agree(scatter, indices_into(9, 9, 1), normal(9, 17, dtype=np.float32))


@pytest.mark.parametrize("bad", [-(2**62), 36, 2**40])
def test_a_bad_index_of_a_single_cell_is_an_error(bad):
    x, indices = normal(1, 1, 3, 6, dtype=np.float32), np.arange(18).reshape(1, 1, 3, 6)

    def unpool(b, x, indices):
        return b.MaxUnpool(x, indices, kernel_shape=[2, 1], strides=[2, 1])

    agree(unpool, x, indices * 2)
    indices = indices % 3
    indices.flat[5] = bad
    for function in (
        unpool,
        lambda b, x, i: b.GatherElements(x, i, axis=3),
        lambda b, x, i: b.ScatterElements(x, i, x, axis=2),
    ):
        with pytest.raises(opruntime.Error, match=r"out of range|must lie in"):
            run(function, x, indices, kernels="auto")


@pytest.mark.parametrize(
    ("image", "block", "attributes", "windows"),
    [
        ([5, 17], [3, 3], {"pads": [1] * 4}, 85),
        ([7, 9], [2, 3], {"strides": [2, 3], "dilations": [3, 1], "pads": [4, 0, 0, 2]}, 12),
        ([9], [2], {}, 8),
        ([41], [5], {"strides": [2]}, 19),
        ([17], [3], {"strides": [3], "pads": [1, 0]}, 6),
        ([4, 9], [2, 3], {"strides": [2, 3]}, 6),
    ],
)
def test_col2im(image, block, attributes, windows):
    x = normal(2, 3 * np.prod(block), windows, dtype=np.float32)
    agree(lambda b, x: b.Col2Im(x, image, block, **attributes), x, tolerance=1e-6, dynamic=[False])
