"""Creating, reshaping, joining, slicing and rearranging."""

import numpy as np
import pytest

import opruntime
from opruntime.ir.rewriting import expand_node, rewrite
from tests.support import (
    assert_close,
    assert_differentiates,
    assert_matches_onnxruntime,
    make_graph,
    normal,
    run,
    run_graph,
)

END = np.iinfo(np.int64).max


def ints(*items):
    return np.array(items, np.int64)


GRADIENT_CASES = {
    "Identity": (lambda b, x: b.Identity(x), normal(3)),
    "Reshape": (lambda b, x: b.Reshape(x, [0, -1, 2]), normal(3, 4, 5)),
    "Reshape at run time": (lambda b, x, shape: b.Reshape(x, b.Reshape(shape, [2])), normal(3, 4), ints(-1, 6)),
    "Flatten": (lambda b, x: (b.Flatten(x, axis=-1), b.Flatten(x, axis=0)), normal(2, 3, 4)),
    "Squeeze": (lambda b, x: (b.Squeeze(x, [-2]), b.Reshape(b.Squeeze(x), [-1])), normal(1, 3, 1, 2)),
    "Unsqueeze": (lambda b, x: b.Unsqueeze(x, [-1, 0, 2]), normal(2, 3)),
    "Transpose": (lambda b, x: (b.Transpose(x, perm=[1, 2, 0]), b.Transpose(x)), normal(2, 3, 4)),
    "Expand": (lambda b, x: b.Expand(x, [2, 1, 4]), normal(3, 1)),
    "Expand at run time": (lambda b, x, shape: b.Expand(x, b.Reshape(shape, [3])), normal(3, 1), ints(2, 1, 4)),
    "Tile": (lambda b, x: b.Tile(x, [2, 1, 3]), normal(2, 3, 4)),
    "Tile at run time": (lambda b, x, repeats: b.Tile(x, repeats), normal(2, 3), ints(3, 2)),
    "Concat": (lambda b, x, y: b.Concat(x, y, x, axis=-1), normal(2, 3), normal(2, 4)),
    "Concat of one": (lambda b, x: b.Concat(x, axis=0), normal(2, 3)),
    "Split, one part unused": (lambda b, x: b.Split(x, [1, 0, 2, 2], axis=1)[::2], normal(2, 5)),
    "Split unevenly": (lambda b, x: b.Split(x, num_outputs=3), normal(7, 2)),
    "Split by outputs": (lambda b, x: b.Split(x, outputs=2), normal(4, 2)),
    "Slice": (lambda b, x: b.Slice(x, [1, -3], [END, -1], [0, -1]), normal(3, 2, 5)),
    "Slice up to a size": (lambda b, x, y: x[: b.Shape(y)[0], :-1] * y, normal(5, 4), normal(2, 3)),
    "Slice with steps": (lambda b, x: b.Slice(x, [-1, 0], [-9, 5], None, [-2, 3]), normal(4, 5)),
    "Slice at run time": (lambda b, *inputs: b.Slice(*inputs), normal(4, 5), ints(3), ints(0), ints(1), ints(-2)),
    "CenterCropPad": (lambda b, x: b.CenterCropPad(x, [2, 6], axes=[-1, 0]), normal(3, 2, 5)),
    "DepthToSpace": (lambda b, x: b.DepthToSpace(x, blocksize=2), normal(2, 12, 3, 4)),
    "DepthToSpace CRD": (lambda b, x: b.DepthToSpace(x, blocksize=2, mode="CRD"), normal(2, 12, 3, 4)),
    "SpaceToDepth": (lambda b, x: b.SpaceToDepth(x, blocksize=3), normal(2, 2, 3, 6)),
    "SpaceToDepth CRD": (lambda b, x: b.SpaceToDepth(x, blocksize=2, mode="CRD"), normal(2, 3, 4, 6)),
    "Trilu": (lambda b, x: (b.Trilu(x), b.Trilu(x, -1, upper=0), b.Trilu(x, 9)), normal(2, 3, 4)),
    "ReverseSequence": (lambda b, x, n: b.ReverseSequence(x, n), normal(4, 3, 2), ints(4, 1, 2)),
    "ReverseSequence, batch first": (
        lambda b, x, n: b.ReverseSequence(x, n, batch_axis=0, time_axis=1),
        normal(3, 4),
        ints(3, 0, 4),
    ),
    "OneHot": (lambda b, i, values: b.OneHot(i, 4, values, axis=1), ints([0, -1, 7], [3, -5, 1]), normal(2)),
    "Range": (lambda b, *inputs: b.Range(*inputs), np.array(3.0), np.array(-1.0), np.array(-0.7)),
}

FORWARD_CASES = {
    **GRADIENT_CASES,
    "Constant": (lambda b, x: (x + b.Constant(value_floats=[1, 2]), b.Constant(value_int=3)), normal(2)),
    "ConstantOfShape": (lambda b, x: b.ConstantOfShape(b.Shape(x), value=np.int32(7)), normal(2, 0, 3)),
    "Shape and Size": (lambda b, x: (b.Shape(x, start=-9, end=-1), b.Shape(x, start=5), b.Size(x)), normal(2, 3, 4)),
    "EyeLike": (lambda b, x: (b.EyeLike(x, k=-1), b.EyeLike(x, k=2, dtype=np.int64)), normal(5, 3)),
    "Range of integers": (lambda b, x: b.Range(b.Shape(x)[0], -3, -2), normal(6)),
    "Reshape to nothing": (lambda b, x: b.Reshape(x, [3, 0], allowzero=1), normal(0, 4)),
    "Slice from before the front": (lambda b, x: b.Slice(x, [-9], [-END], [0], [-1]), normal(4)),
}


@pytest.mark.parametrize("case", FORWARD_CASES)
def test_forward(case):
    function, *arrays = FORWARD_CASES[case]
    assert_matches_onnxruntime(function, *(x.astype(np.float32) if x.dtype == np.float64 else x for x in arrays))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", ["Flatten", "Tile", "Tile at run time", "ConstantOfShape"])
def test_an_expansion_has_its_kernels_values_and_sizes(case, dynamic):
    graph, feeds = make_graph(*FORWARD_CASES[case], dynamic=dynamic)
    expanded = rewrite(graph, lambda b, node, inputs: node.op.expand and expand_node(b, node, inputs))
    assert [y.shape for y in expanded.outputs] == [y.shape for y in graph.outputs]
    assert_close(run_graph(expanded, feeds), run_graph(graph, feeds), 0)


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradient(case):
    assert_differentiates(*GRADIENT_CASES[case])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, x: b.Reshape(x, [5, -1]), "cannot be reshaped"),
        (lambda b, x: b.Reshape(x, [-1, -1]), "at most one -1"),
        (lambda b, x: b.Reshape(x, [1, 1, 24, 0]), "copies an axis"),
        (lambda b, x: b.Reshape(x, [0, -1], allowzero=1), "could be any size"),
        (lambda b, x: b.Flatten(x, axis=4), "out of range"),
        (lambda b, x: b.Squeeze(x, [1]), "size 3"),
        (lambda b, x: b.Unsqueeze(x, [0, -5]), "twice"),
        (lambda b, x: b.Transpose(x, perm=[0, 1]), "each of the 3 axes"),
        (lambda b, x: b.Expand(x, [2, 4]), "do not broadcast"),
        (lambda b, x: b.Tile(x, [2]), "each of 3 axes"),
        (lambda b, x: b.Concat(x, x[:1], axis=1), "beside axis 1"),
        (lambda b, x: b.Concat(x, x[0], axis=0), "one rank"),
        (lambda b, x: b.Split(x, [1, 2], axis=2), "cannot be split"),
        (lambda b, x: b.Split(x), "number of parts"),
        (lambda b, x: b.Slice(x, [0], [1], [0], [0]), "must not be 0"),
        (lambda b, x: b.Slice(x, [0, 0], [1]), "same length"),
        (lambda b, x: b.DepthToSpace(x[None], blocksize=2), "multiple of 4"),
        (lambda b, x: b.SpaceToDepth(x, blocksize=1), "rank 4"),
        (lambda b, x: b.EyeLike(x), "rank 2"),
        (lambda b, x: b.Range(0, 5, 0), "must not be 0"),
        (lambda b, x: b.ConstantOfShape([2, -1]), "impossible shape"),
        (lambda b, x: b.Constant(value_int=1, value_float=1.0), "exactly one"),
    ],
)
def test_mistakes_are_reported_at_the_call(call, message):
    b = opruntime.Builder()
    with pytest.raises(opruntime.Error, match=message):
        call(b, b.input("x", np.float32, [2, 3, 4]))


@pytest.mark.parametrize(
    "function",
    [
        lambda b, n: b.ConstantOfShape(n),
        lambda b, n: b.Expand(1.0, n),
        lambda b, n: b.Tile([[1.0]], n),
        lambda b, n: b.Range(0, n[0] * n[1], 1),
        lambda b, n: b.OneHot([0], n[0] * n[1], [0.0, 1.0]),
    ],
)
def test_a_huge_output_is_refused_before_it_is_allocated(function):
    with pytest.raises(opruntime.Error, match="limit"):
        run(function, ints(2**20, 2**20))


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_empty_batch_flattens(dynamic):
    assert run(lambda b, x: b.Reshape(x, [0, -1]), normal(0, 3, 4), dynamic=dynamic).shape == (0, 12)


def test_a_large_concat_of_strided_parts():
    x, y = normal(300, 400).T, normal(400, 200)
    assert_close(run(lambda b, x, y: b.Concat(x, y, x, axis=1), x, y), np.concatenate([x, y, x], 1), 0)


def test_strings_move_too():
    words = np.array([["a", "b"], ["c", "d"]], object)
    moved = run(lambda b, x: b.Trilu(b.Concat(x[::-1], b.Tile(x[:, :1], [1, 1]), axis=1)), words)
    assert moved.tolist() == [["c", "d", "a"], ["", "b", "c"]]


@pytest.mark.parametrize("shape", [(2, 200, 150), (3, 0), (0, 3), (1, 4)])
def test_a_triangle_clears_what_is_not_finite(shape):
    x = np.where(normal(*shape) > 0, np.inf, np.nan).astype(np.float32)
    for k in (-300, -1, 0, 2, 300):
        np.testing.assert_array_equal(run(lambda b, x, k=k: b.Trilu(x, k), x), np.triu(x, k))
        np.testing.assert_array_equal(run(lambda b, x, k=k: b.Trilu(x, k, upper=0), x), np.tril(x, k))
