"""Exact operators on every pair of a dtype's awkward values, which random graphs meet too seldom."""

import numpy as np
import pytest

import opruntime
from tests.support import make_graph

DTYPES = [np.float32, np.float64, np.float16, np.int8, np.uint8, np.int16, np.int32, np.int64]


def awkward(dtype):
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        return np.array([0, 1, -1, 7, limits.min, limits.max, limits.max // 2 + 1]).astype(dtype)
    limits = np.finfo(dtype)
    positive = np.array([0, 0.5, 1.5, 2.5, limits.smallest_subnormal, limits.max, np.inf], dtype)
    return np.array([*positive, *-positive, np.nan], dtype)


def operators(b, x, y):
    binary = ["Add", "Sub", "Mul", "Max", "Min", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
    unary = ["Abs"] + ["Neg", "Relu"] * (x.dtype.kind != "u")
    results = {f"Cast to {to}": b.Cast(x, to=np.dtype(to)) for to in ("bool", "float16", "float32", "float64")}
    if x.dtype.kind == "f":
        binary.append("Div")
        unary += ["Sqrt", "Floor", "Ceil", "Round", "Sign", "Reciprocal", "IsNaN"]
        pair = b.Concat(x[:, None], y[:, None], axis=1)
        results |= {name: getattr(b, name)(pair, [1]) for name in ("ReduceMax", "ReduceMin", "ReduceSum")}
        results["MaxPool"] = b.MaxPool(pair[None], kernel_shape=[2])
    else:
        results |= {f"Cast to {np.dtype(to)}": b.Cast(x, to=to) for to in DTYPES[3:]}
    results |= {name: getattr(b, name)(x, y) for name in binary} | {name: getattr(b, name)(x) for name in unary}
    return results | {"Clip": b.Clip(x, 1, 2), "Clip by a feed": b.Clip(x, y[-1], y[1])}


@pytest.mark.parametrize("dtype", DTYPES)
def test_awkward_pairs_give_what_numpy_does(generated, dtype):
    names = []

    def build(b, x, y):
        results = operators(b, x, y)
        names.extend(results)
        return list(results.values())

    graph, feeds = make_graph(build, *(grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype))))
    actual, expected = (opruntime.Session(graph, kernels=tier).run(None, feeds) for tier in ("auto", "numpy"))
    for name, got, wanted in zip(names, actual, expected):
        np.testing.assert_array_equal(got, wanted, name, strict=True)
