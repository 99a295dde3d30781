"""NumPy's functions, methods and indexing give on Values what they give on arrays."""

import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.special

import opruntime
from opruntime.numpy_api import dispatch, ufuncs
from tests.support import assert_close, make_graph, normal, run, run_graph, run_onnxruntime

X, Y = normal(2, 3, 4), normal(3, 4)
ROWS, COLUMNS = np.array([[0], [-1]]), np.array([2, 0, 2])

FUNCTIONS = {
    "reductions": lambda x, y: [
        *(
            getattr(x, name)(axis, keepdims=keepdims)
            for name in ("sum", "mean", "max", "min", "prod", "var", "std")
            for axis, keepdims in ((None, False), (-1, False), ((0, -1), True))
        ),
        *(x.sum(()), np.amax(x, 1, None, True), x.std(0, ddof=1), np.var(x, ddof=2), np.add.reduce(x), x.cumsum()),
        *(x.cumprod(-2), np.maximum.reduce(x, axis=None), np.diff(x, 2), np.sort(x, 1), np.sort(y, None)),
        *(np.linalg.norm(x, order, -1, True) for order in (None, 0, 1, 2, 3, np.inf, -np.inf)),
        *(np.linalg.norm(x), np.linalg.norm(y, "fro")),
    ],
    "shapes": lambda x, y: [
        *(x.T, x.mT, x.transpose(1, -1, 0), x.transpose((2, 0, 1)), x.transpose(), x.swapaxes(0, -1), x.ravel()),
        *(x.reshape(-1), x.reshape(4, -1), x.reshape((6, 4)), np.reshape(x, [3, 8]), x[0, 0, :1].reshape(())),
        *(np.moveaxis(x, (0, 1), (-1, 0)), np.expand_dims(x, (0, -1)).squeeze(0), np.flip(x), np.flip(x, (0, -1))),
        *(np.broadcast_to(y, x.shape), np.zeros_like(x) + y, np.full_like(y, 3) * y, np.tril(x, 1), np.triu(y[0])),
    ],
    "joins": lambda x, y: [
        *(
            np.concatenate([x, y[None]]),
            np.concatenate((x, y), None),
            np.concatenate([y, np.ones((3, 1), y.dtype)], -1),
        ),
        *(np.stack([y, x[1]], -1), np.vstack([y, y[0]]), np.hstack([y, y]), np.hstack([y[0], 1.0, y[1, 1]])),
        *(np.column_stack([y, y[:, 0]]), *np.split(x, 2, -1), *np.split(x, [1, -1], 2), *np.array_split(x, 3, 2)),
        *(np.tile(y, 2), np.tile(y, (2, 1, 2)), np.repeat(x, 2, 1), np.repeat(y, 2), np.repeat(y, [1, 0, 2], 0)),
        *(np.roll(y, 5), np.roll(x, (1, -6), (0, -1))),
    ],
    "pads": lambda x, y: [
        *(
            np.pad(y, widths, mode)
            for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
            for widths in (1, ((0, 7), (9, 2)))
        ),
        *(np.pad(x, (1, 2), constant_values=5), np.pad(y, [[1], [2]], constant_values=((1, 2), (3, 4)))),
        np.pad(y[:1], 2, "reflect"),
    ],
    "products": lambda x, y: [
        *(np.einsum("bij,ij", x, y), np.einsum("kj,Aj", y, x[0]), np.einsum("...j,kj->k...", x, y, optimize=True)),
        *(np.einsum(x, [..., 27, 0], y, [27, 1]), np.einsum(y, [0, 1], [1]), np.einsum("ii", y @ y.T)),
        *(np.tensordot(x, y), np.tensordot(x, y, ([-2], [0])), np.dot(y, x.mT), x.dot(y[0]), np.dot(2, y)),
        *(np.inner(x, y), np.outer(y, y[0]), np.diagonal(x, 1, 2, 0), np.diagonal(y, -1), np.trace(y)),
        *(np.diag(y[0], -1), np.diag(y[0]), np.linalg.det(y[:, :3])),
    ],
    "cells": lambda x, y: [
        *(np.where(x > 0, x, y), np.where(Y > 0, 0, y), x * (y > 0), np.clip(x, -0.5, None), x.clip(y, y + 1)),
        *(
            np.hypot(x, y),
            np.logaddexp(x, y),
            np.arctan2(x, y),
            np.fmax(x, y),
            np.maximum(0, x),
            Y.astype(y.dtype) / y,
            np.exp2(y),
        ),
        x.round(1) * x,
    ],
    "indices": lambda x, y: [
        *(x[ROWS, COLUMNS], x[:, ROWS, COLUMNS], x[ROWS, :, COLUMNS], x[0, :, COLUMNS], x[..., [0, 1], [1, 2]]),
        *(x[:, COLUMNS, ..., COLUMNS], x[:, COLUMNS, None, COLUMNS], x[None, ::-1, COLUMNS, COLUMNS, None]),
        *(x[x > 0], x[:, Y > 0], x[1, y > 0], x[[True, False], 1:, [3]], y[np.where(y > 0)], y[[0, 1, 2], y.argmax(1)]),
        *(np.take(x, ROWS), np.take(x, COLUMNS, -1), np.take_along_axis(x, np.argsort(y)[None, :, :2], -1)),
    ],
    "sizes": lambda x, y: [
        *(x / np.sqrt(x.shape[1]), x.shape[1] ** -0.5 * x, x * (1 / x.size - 2), x * (0.5 * x.shape[0] + x.shape[1])),
        *(x / x.shape[0], x.shape[1] * x, x.shape[1] - x, x % x.shape[0], abs(x) ** x.shape[0], x / x.size),
        *(x.reshape(x.shape[0] * x.shape[1], -1), x.reshape(x.shape[2] // 2, -1, 2 * x.shape[1]), x[x.shape[0] - 1]),
        *(x.reshape(-1, math.prod(y.shape)), x[..., : x.shape[2] // 2], np.maximum(x * 9, y.shape[0])),
        *(x / (joined := np.concatenate([y, y, y[:1]])).shape[0], joined.T.reshape(joined.shape)),
        *(x * (x.shape[0] * x.shape[1] + 1), (y.size - 1) * x, y.size - x, np.pad(y, (0, y.shape[0]))),
    ],
}


def assert_same(function, *arrays, dynamic=False):
    with np.errstate(all="ignore"):
        expected = function(*arrays)
    actual = run(lambda b, *values: [*function(*values), values[0]], *arrays, dynamic=dynamic)
    for position, (got, wanted) in enumerate(zip(actual[:-1], expected, strict=True)):
        tolerance = 4 * np.finfo(got.dtype).resolution if got.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=f"result {position}", strict=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("family", FUNCTIONS)
def test_functions_match_numpy(family, dynamic):
    assert_same(FUNCTIONS[family], X, Y, dynamic=dynamic)


@pytest.mark.parametrize("family", FUNCTIONS)
def test_functions_differentiate_and_export(family):
    def total(x, y):
        return np.sin(np.concatenate([result.ravel() for result in FUNCTIONS[family](x, y)], dtype=x.dtype)).sum()

    graph, feeds = make_graph(lambda b, x, y: total(x, y), X.astype(np.float32), Y.astype(np.float32), dynamic=True)
    backward = opruntime.grad(graph, "y0", list(feeds))
    *_, dx, dy = results = run_graph(backward, feeds)
    assert_close(run_onnxruntime(opruntime.to_onnx(backward), feeds), results, 1e-4)
    u, v = normal(*X.shape, seed=1) * 1e-7, normal(*Y.shape, seed=1) * 1e-7
    slope = (total(X + u, Y + v) - total(X - u, Y - v)) / 2
    np.testing.assert_allclose((dx * u).sum() + (dy * v).sum(), slope, rtol=1e-4)


UFUNCS = [
    found
    for name in sorted({*dispatch.operators(), *ufuncs._COMPOSITES})
    if isinstance(found := getattr(np, name, None) or getattr(scipy.special, name), np.ufunc)
]


@pytest.mark.parametrize("dtypes", ["ff", "id", "bl", "BB", "??"])
def test_ufuncs_match_numpy_in_values_and_dtypes(dtypes):
    numbers = [0, -0.0, 0.5, -1.5, 3, 1e30, np.inf, -np.inf, np.nan]
    x, y = (np.array(numbers if code in "fd" else [1, 2, 3, 5, 1, 2, 4, 1, 3]).astype(code) for code in dtypes)
    x, y = np.broadcast_arrays(x[:, None], y)
    for ufunc in UFUNCS:
        if dtypes == "??" and ufunc in (np.sign, np.subtract, np.negative, np.positive):
            continue
        if ("shift" in ufunc.__name__ or "bitwise" in ufunc.__name__ or ufunc is np.invert) and {"f", "d"} & {*dtypes}:
            continue
        try:
            assert_same(lambda *operands, ufunc=ufunc: [ufunc(*operands[: ufunc.nin])], x, y)
        except (AssertionError, opruntime.Error) as error:
            pytest.fail(f"{ufunc.__name__}: {error}")


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.float32])
def test_functions_choose_dtypes_as_numpy_does(dtype):
    def results(x):
        return [
            *(
                x.sum(0),
                x.prod(),
                x.mean(),
                x.max(1),
                x.std(),
                x.cumsum(1),
                x.any(0),
                x.all(),
                x[:0].all(),
                x[:0].any(),
            ),
            *(x.argmax(), x.argmin(1, keepdims=True), x.argmax(keepdims=True), np.count_nonzero(x, 0), np.diff(x)),
            *(np.where(x, x, 0.5), np.where(x, x, x[::-1]), np.concatenate([x, np.ones((1, 3), np.int16)])),
            *(x.astype("f2"), x.sum(dtype=np.float32), np.add(x, 1, dtype=np.float64), np.equal(x, x[0])),
        ]

    assert_same(results, np.array([[0, 200, 100], [1, 100, 100]]).astype(dtype))


def test_data_on_the_left_means_what_the_operator_does():
    x = np.array([2, 4], np.int32)
    results = run(lambda b, x: [np.array([7, 7], np.int32) / x, np.int64(3) * x, np.float64(3) < x], x)
    for actual, expected in zip(results, [np.int32([3, 1]), 3 * x, x > 3]):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_sizes_serve_the_builder_and_its_subgraphs():
    def build(b, x):
        branch = b.subgraph()
        body = branch.build(branch.Mul(x[0], x.dims[0]))
        unnamed = x[x > 0]
        return [
            b.Reshape(x, [x.shape[1], "n2", -1]),
            b.Expand(1.0, x.dims),
            b.Range(0, x.dims[2], 1) == x.shape[1],
            b.If(True, then_branch=body, else_branch=body),
            unnamed.sum() / unnamed.dims[0],
        ]

    expected = [X.reshape(3, 2, -1), np.ones(X.shape), np.arange(4) == 3, X[0] * 2, X[X > 0].mean()]
    for actual, wanted in zip(run(build, X, dynamic=True), expected):
        np.testing.assert_allclose(actual, wanted)


def test_a_named_size_is_still_its_name():
    shape = opruntime.Builder().input("x", np.float32, ["batch", 3]).shape
    assert shape == ("batch", 3) == pickle.loads(pickle.dumps(shape))
    assert (repr(shape), shape[0] + "_size", "a " + shape[0]) == ("('batch', 3)", "batch_size", "a batch")


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (np.linalg.svd, "numpy.linalg.svd is not supported"),
        (np.cbrt, "cbrt is not supported"),
        (lambda x: np.add.at(x, 0, 1), "add.at is not supported"),
        (lambda x: np.exp(x, where=True), "`where` of exp"),
        (lambda x: np.sum(x, initial=1), "initial"),
        (lambda x: np.sum(x, out=np.zeros(())), "`out`"),
        (lambda x: np.ones(3).__iadd__(x), "into an array"),
        (lambda x: np.pad(x, 1, "median"), "median"),
        (lambda x: x.reshape(-1, order="F"), "order 'F'"),
    ],
)
def test_the_rest_is_a_type_error(use, message):
    with pytest.raises(TypeError, match=message):
        use(opruntime.Builder().input("x", np.float32, [3, 3]))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: x.sum(2), "axis 2 is out of range"),
        (lambda x: x.reshape(x.shape[0], -1), "take that size from `dims`"),
        (lambda x: x.reshape("batch", -1), "size named 'batch'"),
        (lambda x: np.split(x[0], 2), "Split"),
        (lambda x: x.astype(int) * (x.dims[0] / 2), "cannot hold a fraction"),
        (lambda x: np.pad(x, -1), "negative"),
        (lambda x: x[np.ones((2, 2), bool)], "mask"),
        (lambda x: x[[0, 1], [0, 1, 2]], "broadcast"),
    ],
)
def test_bad_arguments_are_errors(use, message):
    with pytest.raises(opruntime.Error, match=message):
        use(opruntime.Builder().input("x", np.float32, [None, 3]))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_one_number_serves_every_spatial_axis(rank):
    def layers(b, x, w, each):
        window = {"strides": each(2, 1), "pads": each(1, 2)}
        return [
            b.Conv(x, w, dilations=each(2, 1), **window),
            b.ConvTranspose(x, w, output_padding=each(1, 1), **window),
            b.MaxPool(x, kernel_shape=each(3, 1), **window),
            b.AveragePool(x, kernel_shape=[3] * rank, **window),
            b.PadImage(x, pads=each(1, 2)),
            b.Col2Im(np.ones((1, 2**rank, 2**rank)), [2] * rank, [2] * rank, **window),
        ]

    arrays = normal(1, 2, *[5] * rank), normal(2, 2, *[2] * rank)
    short = run(lambda b, x, w: layers(b, x, w, lambda number, sides: number), *arrays)
    full = run(lambda b, x, w: layers(b, x, w, lambda number, sides: [number] * sides * rank), *arrays)
    np.testing.assert_equal(short, full)


def test_it_is_imported_only_when_used():
    code = "import opruntime as o, numpy, sys; x = o.Builder().input('x', 'f', [2]); numpy.ones(2, 'f') * x[::-1] != 0"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'opruntime.numpy_api' not in sys.modules"], check=True)
