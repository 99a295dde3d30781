"""Infinities and NaN go exactly where the definitions send them, on both tiers."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

import opruntime
from tests.support import make_graph, normal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run(function, *arrays, kernels):
    graph, feeds = make_graph(function, *arrays, dynamic=False)
    return opruntime.Session(graph, threads=2, kernels=kernels).run(None, feeds)[0]


def links(w_shape, y_shape, group, stride):
    """For each group and tap: its outputs, its inputs, the tap, and the cells that it reads in the padded image."""
    outputs, inputs = w_shape[0] // group, w_shape[1]
    for g, tap in itertools.product(range(group), np.ndindex(w_shape[2:])):
        cells = tuple(slice(t, t + (n - 1) * stride + 1, stride) for t, n in zip(tap, y_shape[2:]))
        yield slice(g * outputs, (g + 1) * outputs), slice(g * inputs, (g + 1) * inputs), tap, cells


def spoiled(array):
    array = array.copy()
    array[0, 0].flat[0], array[-1, -1].flat[-1] = np.inf, np.nan
    return array


def check(actual, expected):
    assert 0 < np.isfinite(expected).sum() < expected.size
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


LAYERS = {  # the weights' shape, the groups, the stride, and the size of the side that has `weights.shape[0]` channels
    "tile": ((17, 19, 3, 3), 1, 2, (5, 6)),
    "winograd": ((32, 32, 3, 3), 1, 1, (12, 12)),
    "few channels": ((3, 40, 3, 3), 1, 1, (5, 6)),
    "narrow tile": ((20, 2, 3), 1, 1, (21,)),
    "few channels in a line": ((2, 9, 5), 1, 2, (11,)),
    "groups": ((6, 5, 3, 3), 2, 1, (4, 5)),
    "stencil": ((19, 1, 3, 3), 19, 1, (5, 7)),
}


def layer(name):
    shape, group, stride, counts = LAYERS[name]
    lengths = [(count - 1) * stride + size - 2 for count, size in zip(counts, shape[2:])]
    x, w, y = (normal(*s, dtype=np.float32) for s in ((2, shape[1] * group, *lengths), shape, (2, shape[0], *counts)))
    attributes = {"group": group, "strides": [stride] * len(counts), "pads": [1, 1] * len(counts)}
    padded = np.pad(x.astype(np.float64), [(0, 0)] * 2 + [(1, 1)] * len(counts))
    return x, padded, w, y, attributes, list(links(shape, y.shape, group, stride))


@pytest.mark.parametrize("name", LAYERS)
def test_a_weight_of_an_adjoint_reaches_only_its_own_cells(name, kernels):
    _, padded, w, y, attributes, taps = layer(name)
    w, total = spoiled(w), np.zeros_like(padded)
    for outputs, inputs, tap, cells in taps:
        total[:, inputs, *cells] += np.einsum("no...,oi->ni...", y[:, outputs], w[outputs, :, *tap])
    expected = total[:, :, *[slice(1, -1)] * (y.ndim - 2)]
    check(run(lambda b, y: b.ConvTranspose(y, w, **attributes) * 2, y, kernels=kernels), expected * 2)
    check(run(lambda b, y, w: b.ConvTranspose(y, w, **attributes) * 2, y, w, kernels=kernels), expected * 2)


@pytest.mark.parametrize("name", ["tile", "winograd", "stencil"])
def test_the_padding_of_a_convolution_is_zeros_that_are_multiplied(name, kernels):
    x, padded, w, dy, attributes, taps = layer(name)
    w, dy = spoiled(w), spoiled(dy)
    y, dx, dw = np.zeros(dy.shape), np.zeros_like(padded), np.zeros(w.shape)
    for outputs, inputs, tap, cells in taps:
        y[:, outputs] += np.einsum("nihw,oi->nohw", padded[:, inputs, *cells], w[outputs, :, *tap])
        dx[:, inputs, *cells] += np.einsum("nohw,oi->nihw", dy[:, outputs], w[outputs, :, *tap])
        dw[outputs, :, *tap] = np.einsum("nihw,nohw->oi", padded[:, inputs, *cells], dy[:, outputs])
    check(run(lambda b, x, w: b.Conv(x, w, **attributes), x, w, kernels=kernels), y)
    graph, feeds = make_graph(lambda b, x, w, dy: b.Conv(x, w, **attributes) * dy, x, w, dy)
    gradients = opruntime.Session(opruntime.grad(graph, "y0", ["x0", "x1"]), kernels=kernels).run(None, feeds)
    check(gradients[-2], dx[:, :, 1:-1, 1:-1])
    check(gradients[-1], dw)


def c_power(x, exponent):
    try:
        return math.pow(x, exponent)
    except OverflowError:
        return math.copysign(math.inf, x) if exponent % 2 == 1 else math.inf
    except ValueError:  # a pole, or a root of a negative number
        return math.nan if x else math.copysign(math.inf, x) if exponent % 2 == 1 else math.inf


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_small_powers_of_special_values_are_those_of_c(dtype, kernels):
    limits, exponents = ml_dtypes.finfo(dtype), (-2, -1, -0.5, 0.5, 1, 2, 3, 4)
    magnitudes = [0, limits.smallest_subnormal, limits.tiny, 1, 2.5, 2 * math.sqrt(limits.max), limits.max, np.inf]
    x = np.array([np.nan, *magnitudes, *(-float(m) for m in magnitudes)], np.float64).astype(dtype)
    graph, feeds = make_graph(lambda b, x: [b.Pow(x, np.array(e, dtype)) for e in exponents], x)
    for exponent, y in zip(exponents, opruntime.Session(graph, kernels=kernels).run(None, feeds)):
        expected = np.array([c_power(float(each), exponent) for each in x]).astype(dtype).astype(np.float64)
        y, is_number = y.astype(np.float64), ~np.isnan(expected)
        np.testing.assert_allclose(y, expected, rtol=4 * float(limits.eps), err_msg=f"exponent {exponent}")
        assert (np.signbit(y) == np.signbit(expected))[is_number].all(), exponent
