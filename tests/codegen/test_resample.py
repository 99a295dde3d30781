"""Resize and its adjoint as generated code, against the NumPy tier."""

import numpy as np
import pytest

import opruntime
from opruntime.ir import dims
from opruntime.ir.assumptions import Assumptions
from opruntime.kernels.resampling import scaled_length
from tests.support import assert_tiers_agree, make_graph, normal, run

pytestmark = pytest.mark.usefixtures("generated")

METHODS = [
    {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    {"mode": "linear"},
    {"mode": "linear", "antialias": 1, "coordinate_transformation_mode": "align_corners"},
    {"mode": "cubic", "exclude_outside": 1},
]


def with_special_values(*shape):
    x = normal(*shape, dtype=np.float32)
    x.flat[5], x.flat[-7] = np.nan, np.inf
    return x


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("scales", [[1, 1, 2, 2], [1, 1, 0.375, 0.625], [1, 2.5, 0.5, 1]])
def test_scales(method, scales):
    x = with_special_values(2, 9, 12, 17)
    assert_tiers_agree(lambda b, x: b.Resize(x, None, np.float32(scales), **method), x)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("sizes", [[7, 33], [1, 1], [12, 4]])
def test_sizes_and_the_adjoint(method, sizes):
    def both(b, x, dy):
        given = (None, None, np.int64(sizes))
        dx = b.ResizeGradient(dy, b.Shape(x), *given, axes=[1, 2], **method)
        return b.Resize(x, *given, axes=[1, 2], **method), dx

    x, dy = with_special_values(3, 12, 10, 17), with_special_values(3, *sizes, 17)
    assert_tiers_agree(both, x, dy)


@pytest.mark.parametrize("dtype", [np.uint8, np.bool_, np.int64, np.float16, np.float64])
def test_nearest_takes_any_dtype_and_strides(dtype):
    x = np.random.default_rng(0).integers(0, 3, (5, 38)).astype(dtype)
    assert_tiers_agree(lambda b, x: b.Resize(x[:, ::2], None, np.float32([1.5, 300])), x)


def test_upsampling_writes_straight_into_a_concat():
    def neck(b, coarse, fine):
        return b.Concat(b.Resize(coarse, None, np.float32([1, 2, 2, 1])), fine, axis=3)

    arrays = normal(1, 5, 6, 20, dtype=np.float32), normal(1, 10, 12, 7, dtype=np.float32)
    assert_tiers_agree(neck, *arrays)
    graph, feeds = make_graph(neck, *arrays)
    assert len(opruntime.Session(graph)._trace(None, feeds)) == 2


def test_a_symbolic_length_follows_a_fraction_only_where_float32_agrees():
    length, followed = dims.named("length"), 0
    for numerator, denominator in [(1, 300), *((p, q) for q in range(3, 50) for p in (1, 2, 7))]:
        scale = np.float32(numerator / denominator)
        with Assumptions().active():
            formula = scaled_length(length, float(scale))
        if formula is not None:
            followed += 1
            longest = 2**22 // numerator
            lengths = np.r_[1:3000, longest - 3000 : longest + 1]
            expected = np.floor(np.float32(lengths) * scale)
            np.testing.assert_array_equal(dims.evaluate(formula, {dims.as_symbol(length): lengths}), expected)
    assert followed > 50


def test_a_fractional_scale_of_a_symbolic_length_is_generated():
    x = normal(2, 900, dtype=np.float32)
    assert_tiers_agree(lambda b, x: b.Resize(x, None, np.float32([1, 1 / 300]), mode="linear"), x)
    assert run(lambda b, x: b.Resize(x, None, np.float32([1, 1 / 300])), x).shape == (2, 3)
