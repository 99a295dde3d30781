import numpy as np
import pytest

import opruntime
from tests.ops.shorthand import call
from tests.support import (
    assert_close,
    assert_differentiates,
    assert_matches_onnxruntime,
    make_graph,
    normal,
    run,
    run_graph,
)

IMAGE, VECTORS = normal(2, 6, 3, 5), [normal(6, seed=seed) for seed in range(3)]
CHANNELS_LAST = IMAGE.transpose(0, 2, 3, 1).copy()
VARIANCE = np.abs(normal(6, seed=4)) + 0.5


def dropped(b, x):
    return b.Dropout(x * x, 0.3, True, seed=5)


GRADIENT_CASES = {
    "batch": (call("BatchNormalization", epsilon=0.1), IMAGE, *VECTORS, VARIANCE),
    "batch NHWC": (call("BatchNormalization", order="NHWC"), CHANNELS_LAST, *VECTORS, VARIANCE),
    "batch of rows": (call("BatchNormalization"), normal(4, 6), *VECTORS, VARIANCE),
    "batch training": (call("BatchNormalization", training_mode=1, momentum=0.7, outputs=3), IMAGE, *VECTORS, VARIANCE),
    "instance": (call("InstanceNormalization", epsilon=0.01), IMAGE, *VECTORS[:2]),
    "instance NHWC": (call("InstanceNormalization", order="NHWC"), CHANNELS_LAST, *VECTORS[:2]),
    "group": (call("GroupNormalization", num_groups=2), IMAGE, *VECTORS[:2]),
    "group NHWC": (call("GroupNormalization", num_groups=3, order="NHWC"), CHANNELS_LAST, *VECTORS[:2]),
    "layer": (call("LayerNormalization"), normal(2, 3, 5), normal(5), normal(5, seed=1)),
    "layer broadcast": (call("LayerNormalization", axis=1, epsilon=0.1), normal(2, 3, 5), normal(1, 5)),
    "rms": (call("RMSNormalization", axis=-2), normal(2, 3, 5), normal(3, 5)),
    "l1": (call("LpNormalization", p=1, axis=0), normal(3, 5)),
    "l2": (call("LpNormalization"), normal(3, 5)),
    "mean variance": (call("MeanVarianceNormalization", axes=[0, 2]), normal(2, 3, 5)),
    "lrn": (call("LRN", size=3, alpha=0.5), IMAGE),
    "lrn NHWC": (call("LRN", size=5, alpha=0.5, beta=0.6, bias=2.0, order="NHWC"), CHANNELS_LAST),
    "dropout at inference": (lambda b, x: b.Dropout(x * x, 0.3), normal(3, 5)),
    "dropout": (dropped, normal(4, 5), {"export": False}),
    "dropout by a switch": (
        lambda b, x, on: b.Dropout(x * x, None, on, seed=1),
        normal(4, 5),
        np.array(True),
        {"export": False},
    ),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradients_and_exports(case):
    function, *arrays = GRADIENT_CASES[case]
    options = arrays.pop() if isinstance(arrays[-1], dict) else {}
    assert_differentiates(function, *arrays, **options)


def test_layer_statistics_and_their_gradients():
    def spelled_out(b, x, scale):
        mean = b.ReduceMean(x, [1, 2])
        inverse = 1 / b.Sqrt(b.ReduceMean((x - mean) * (x - mean), [1, 2]) + 1e-5)
        return (x - mean) * inverse * scale, mean, inverse

    def gradients(function, of):
        graph, feeds = make_graph(function, normal(2, 3, 5, dtype=np.float32), normal(3, 5, dtype=np.float32))
        return run_graph(opruntime.grad(graph, of=of, wrt=["x0", "x1"]), feeds)

    for of in (["y0", "y1", "y2"], ["y1"], ["y2"]):
        assert_close(gradients(call("LayerNormalization", axis=1, outputs=3), of), gradients(spelled_out, of), 1e-4)


@pytest.mark.parametrize("size", [1, 2, 4, 19, 1000])
def test_lrn_against_a_loop(size):
    x = normal(2, 21, 3)
    sums = [(x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] ** 2).sum(1) for c in range(21)]
    expected = x / (1 + 0.5 / size * np.stack(sums, 1)) ** 0.75
    for dynamic in (False, True):
        assert_close(run(call("LRN", size=size, alpha=0.5), x, dynamic=dynamic), expected)


def test_a_large_mean_does_not_swamp_the_variance():
    x = (normal(4, 64) + 1e4).astype(np.float32)
    exact = x.astype(np.float64)
    expected = (exact - exact.mean(1, keepdims=True)) / exact.std(1, keepdims=True)
    assert_close(run(call("LayerNormalization"), x, np.ones(64, np.float32)), expected, 2e-3)


def test_float16_squares_do_not_overflow():
    x = (normal(2, 64) * 1000).astype(np.float16)
    assert_matches_onnxruntime(call("LayerNormalization"), x, np.ones(64, np.float16), tolerance=2e-3)


@pytest.mark.parametrize("function", [call("LpNormalization"), call("MeanVarianceNormalization", axes=[1])])
def test_a_row_of_zeros_has_finite_gradients(function):
    graph, feeds = make_graph(function, np.zeros((2, 3)))
    y, gradient = run_graph(opruntime.grad(graph, of="y0", wrt="x0"), feeds)
    assert not y.any()
    assert np.isfinite(gradient).all()


def test_dropout_gradient_follows_the_mask_even_where_the_input_is_zero():
    graph, feeds = make_graph(lambda b, x: b.Dropout(x, 0.25, True), np.arange(4000.0) % 2)
    y, gradient = run_graph(opruntime.grad(graph, of="y0", wrt="x0"), feeds)
    assert_close(gradient[1::2], y[1::2])
    assert_close(np.unique(gradient[::2]), [0, 4 / 3])
    assert 0.2 < np.mean(gradient == 0) < 0.3


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (call("BatchNormalization"), [(2, 3, 4), (3,), (3,), (4,), (3,)], "number of channels"),
        (call("BatchNormalization", outputs=3), [(2, 3), (3,), (3,), (3,), (3,)], "1 outputs, not 3"),
        (call("InstanceNormalization"), [(2, 3), (3,), (3,)], "spatial axis"),
        (call("GroupNormalization", num_groups=4), [(2, 6, 3), (6,), (6,)], "divide the 6 channels"),
        (call("LayerNormalization"), [(2, 3), (4,)], "does not broadcast"),
        (call("RMSNormalization", axis=2), [(2, 3), (3,)], "out of range"),
        (call("LpNormalization", p=3), [(2, 3)], "one of 1, 2"),
        (call("LRN", size=0), [(2, 3, 4)], "positive"),
        (call("Dropout"), [(2, 3), (2,)], "one number"),
    ],
)
def test_mistakes_are_reported_at_the_call(function, shapes, message):
    with pytest.raises(opruntime.Error, match=message):
        make_graph(function, *map(np.zeros, shapes))
