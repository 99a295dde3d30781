import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opruntime
from opruntime.kernels import sliding
from tests.ops import naive
from tests.ops.strategies import ORDERS, arranged, image_shapes, sample, seeded, window_attributes
from tests.support import (
    assert_close,
    assert_differentiates,
    assert_exports,
    assert_matches_onnxruntime,
    make_graph,
    normal,
    run,
    run_onnxruntime,
)

ODD = {"kernel_shape": [3, 2], "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1], "ceil_mode": 1}
IMAGES = normal(2, 4, 6, 5)


def squared(name, **attributes):
    """Squaring gives a linear operator a second derivative to check."""
    return lambda b, x: getattr(b, name)(x * x, **attributes)


def unpooled(b, x):
    values, indices = b.MaxPool(x, kernel_shape=[3, 2], outputs=2)
    return b.MaxUnpool(values * values, indices, kernel_shape=[3, 2])


GRADIENT_CASES = {
    "AveragePool": (squared("AveragePool", count_include_pad=1, **ODD), IMAGES),
    "AveragePool SAME NHWC": (
        squared("AveragePool", kernel_shape=[2, 3], strides=[3, 2], auto_pad="SAME_LOWER", order="NHWC"),
        IMAGES,
    ),
    "MaxPool": (squared("MaxPool", **ODD), IMAGES),
    "MaxPool all ties, unbatched NHWC": (squared("MaxPool", ties="all", order="NHWC", **ODD), IMAGES[0]),
    "MaxUnpool": (unpooled, IMAGES),
    "LpPool": (lambda b, x: b.LpPool(x, p=3, **ODD), IMAGES),
    "GlobalAveragePool": (squared("GlobalAveragePool", order="NHWC"), IMAGES),
    "GlobalMaxPool": (squared("GlobalMaxPool", order="NHWC"), IMAGES),
    "GlobalLpPool": (lambda b, x: b.GlobalLpPool(x), IMAGES),
    "Unfold": (squared("Unfold", dim=-2, size=3, step=2), IMAGES),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradient(case):
    assert_differentiates(*GRADIENT_CASES[case])


def test_an_overhanging_window_does_not_count_the_overhang():
    attributes = {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1, "count_include_pad": 1}
    assert run(lambda b, x: b.AveragePool(x, **attributes), np.array([[1.0, 2, 3, 4]])).tolist() == [[1, 3, 2]]


def test_halves_accumulate_in_float32():
    x = np.full((1, 1, 4096), 100, np.float16)
    assert run(lambda b, x: b.AveragePool(x, kernel_shape=[4096]), x).item() == 100


def test_the_divisor_has_64_bits():
    x = np.array([[2**62, -(2**62) + 1]])
    assert run(lambda b, x: b.AveragePool(x, kernel_shape=[1], divisor_override=-(2**61)), x).tolist() == [[-2, 1]]


@seeded(40)
@given(image_shapes(empty=False), ORDERS, st.sampled_from([4, 30, 200]), st.data())
def test_results_do_not_depend_on_the_blocks(shape, order, block, data):
    attributes = data.draw(window_attributes(shape))
    unfolding = {
        "dim": 2,
        "size": data.draw(st.integers(1, arranged(np.empty(shape), order).shape[2])),
        "step": attributes["strides"][0],
    }

    def passes(b, x):
        pooled, unfolded = b.AveragePool(x, order=order, **attributes), b.Unfold(x, **unfolding)
        return (
            b.AveragePoolGradient(pooled, b.Shape(x), order=order, **attributes),
            b.MaxPool(x, order=order, **attributes),
            b.UnfoldBackward(unfolded, b.Shape(x), **unfolding),
        )

    x = arranged(normal(*shape), order)
    whole = run(passes, x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sliding, "_BLOCK", block)
        assert_close(run(passes, x), whole, 1e-12)


@seeded(50)
@given(image_shapes(empty=False), ORDERS, st.sampled_from(["first", "all"]), st.booleans(), st.data())
def test_max_pool_against_loops(kernels, shape, order, ties, with_nan, data):
    attributes = {**data.draw(window_attributes(shape)), "ties": ties}
    x = np.round(sample(shape, np.float32))
    dy = sample(naive.max_pool(x, **attributes)[0].shape, np.float32, seed=1)
    if with_nan:
        x.flat[x.size // 2], dy.flat[0] = np.nan, np.inf

    def pool(b, x, dy):
        keywords = {"order": order, **attributes}
        return b.MaxPool(x, **keywords), b.MaxPool(x, outputs=2, **keywords)[1], b.MaxPoolGradient(x, dy, **keywords)

    expected = [arranged(array, order) for array in naive.max_pool(x, dy, **attributes)]
    assert_close(run(pool, arranged(x, order), arranged(dy, order), kernels=kernels), expected)


@seeded(60)
@given(image_shapes(empty=False), ORDERS, st.sampled_from(["first", "all"]), st.booleans(), st.data())
def test_max_and_lp_pools_export(shape, order, ties, dynamic, data):
    attributes = {**data.draw(window_attributes(shape)), "order": order}
    storage_order, p = data.draw(st.integers(0, 1)), data.draw(st.integers(1, 3))

    def pools(b, x):
        y, indices = b.MaxPool(x, outputs=2, storage_order=storage_order, ties=ties, **attributes)
        y = b.Max(y, -9)  # an empty window is -inf here, and the lowest finite number in ONNX Runtime
        return (
            y,
            b.Where(y > -9, indices, -1),
            b.MaxPoolGradient(x, y, ties=ties, **attributes),
            b.LpPool(x, p=p, **attributes),
        )

    assert_exports(*make_graph(pools, arranged(np.round(sample(shape, np.float32)), order), dynamic=dynamic))


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("name", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(name, order):
    for shape in [(2, 3, 4), (2, 3, 4, 5, 2)]:
        assert_matches_onnxruntime(lambda b, x: getattr(b, name)(x, order=order), normal(*shape, dtype=np.float32))


@pytest.mark.parametrize(
    ("name", "attributes", "x", "expected"),
    [
        ("GlobalMaxPool", {}, [1, 3, 3], [0, 1, 0]),
        ("GlobalMaxPool", {"ties": "all"}, [1, 3, 3], [0, 1, 1]),
        ("GlobalLpPool", {}, [0, 0, 0], [0, 0, 0]),
        ("LpPool", {"kernel_shape": [2], "p": 3}, [0, 0, 2], [0, 0, 1]),
    ],
)
def test_gradients_at_ties_and_zeros(name, attributes, x, expected):
    graph, feeds = make_graph(lambda b, x: getattr(b, name)(x, **attributes), np.array([[x]], np.float64))
    assert_close(opruntime.Session(opruntime.grad(graph, "y0", "x0")).run(None, feeds)[1], np.array([[expected]]))


MISTAKES = {
    "must not be 0": lambda b, x: b.AveragePool(x, kernel_shape=[2, 2], divisor_override=0),
    "does not fit": lambda b, x: b.AveragePool(x, kernel_shape=[7, 2]),
    "has rank 3, not 4": lambda b, x: b.MaxPool(x, kernel_shape=[2]),
    "strides must be at least 1": lambda b, x: b.LpPool(x, kernel_shape=[2, 2], strides=[0, 1]),
    "dY and the output": lambda b, x: b.AveragePoolGradient(x, [1, 8, 6, 5], kernel_shape=[1, 1]),
    "shapes of dY": lambda b, x: b.MaxPoolGradient(x, x, kernel_shape=[2, 2]),
    "size must be between": lambda b, x: b.Unfold(x, dim=-1, size=6, step=1),
    "step must be at least 1": lambda b, x: b.Unfold(x, dim=-1, size=2, step=0),
    "Unfold's output": lambda b, x: b.UnfoldBackward(x, [4, 2, 10], dim=2, size=5, step=1),
    "indices must lie": lambda b, x: b.MaxUnpool(x, np.full(IMAGES.shape, -1), kernel_shape=[2, 2]),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message, dynamic):
    with pytest.raises(opruntime.Error, match=message):
        run(MISTAKES[message], IMAGES, dynamic=dynamic)


def test_gradients_export_when_the_rank_is_unknown():
    b = opruntime.Builder()
    padded = b.PadImage(b.input("x", np.float32), pads=[1, 2, 0, 1], mode="reflect")
    graph = b.build(y=b.AveragePool(padded, kernel_shape=[3, 2], strides=[2, 2]))
    model, feeds = opruntime.to_onnx(opruntime.grad(graph, "y", "x")), {"x": IMAGES.astype(np.float32)}
    assert_close(run_onnxruntime(model, feeds), opruntime.Session(opruntime.grad(graph, "y", "x")).run(None, feeds))
