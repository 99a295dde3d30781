"""The core operators against naive loops, against their adjoints, and exported to ONNX Runtime."""

import ml_dtypes
import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.ops import naive
from tests.ops.strategies import (
    ORDERS,
    arranged,
    average_attributes,
    image_shapes,
    pads_for,
    sample,
    seeded,
    unfoldings,
)
from tests.support import assert_close, assert_exports, make_graph, run

MODES = st.sampled_from(["constant", "reflect", "edge", "wrap"])
POOLED = [np.float32, np.float64, np.float32, np.int64, np.float16, ml_dtypes.bfloat16]
INTEGERS = [np.int8, np.int16, np.int32, np.uint8, np.uint16, np.uint32, np.uint64]
NUMERIC = st.sampled_from(POOLED) | st.sampled_from([*INTEGERS, np.complex64, np.complex128, np.bool_])
EXPORTED = st.sampled_from([np.float32, np.float32, np.float64, np.int64, np.float16])


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    if "float" in actual.dtype.name:
        assert_close(
            actual,
            expected,
            4 * float(ml_dtypes.finfo(actual.dtype).eps) if actual.itemsize < 4 else 20 * np.finfo(actual.dtype).eps,
        )
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def assert_adjoint(x, y, dy, dx):
    """<Ax, dy> = <x, A^T dy>."""
    if x.dtype in (np.float32, np.float64):
        left, right = y.astype(np.float64) * dy, x.astype(np.float64) * dx
        assert abs(left.sum() - right.sum()) <= 100 * np.finfo(x.dtype).eps * (1 + np.abs(right).sum())


def layouts(data, shape):
    """An order, and what puts NCHW images in it. A batch of one may lose its batch axis."""
    order, batched = data.draw(ORDERS), shape[0] != 1 or data.draw(st.booleans())
    return order, lambda x: arranged(x, order, batched)


def on_every_axis(pads):
    half = len(pads) // 2
    return [0, 0, *pads[:half], 0, 0, *pads[half:]]


@seeded(60)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=4), MODES, NUMERIC | st.just(object), st.data())
def test_pad(kernels, shape, mode, dtype, data):
    pads, x, fill = data.draw(pads_for(shape, mode)), sample(shape, dtype), sample((), dtype, seed=1)
    y = run(lambda b, x: b.Pad(x, pads, fill, mode=mode), x, kernels=kernels, dynamic=data.draw(st.booleans()))
    assert_same(y, naive.pad(x, pads, mode, fill))


@seeded(80)
@given(image_shapes(), MODES, NUMERIC, st.data())
def test_pad_image_and_its_gradient(kernels, shape, mode, dtype, data):
    pads, (order, arrange) = data.draw(pads_for(shape[2:], mode)), layouts(data, shape)
    attributes = {"pads": pads, "mode": mode, "order": order}
    x = sample(shape, dtype)
    expected = naive.pad(x, on_every_axis(pads), mode, 1)
    dy = sample(expected.shape, dtype, seed=1)

    def both(b, x, dy):
        return b.PadImage(x, value=1, **attributes), b.PadImage(x, **attributes), b.PadImageGradient(dy, **attributes)

    y, linear, dx = run(both, arrange(x), arrange(dy), kernels=kernels, dynamic=data.draw(st.booleans()))
    assert_same(y, arrange(expected))
    assert_same(dx, arrange(naive.pad_gradient(dy, shape, on_every_axis(pads), mode)))
    assert_adjoint(arrange(x), linear, arrange(dy), dx)


def pool_and_gradient(**attributes):
    return lambda b, x, dy: (b.AveragePool(x, **attributes), b.AveragePoolGradient(dy, b.Shape(x), **attributes))


@seeded(120)
@given(image_shapes(), st.sampled_from(POOLED), st.data())
def test_average_pool_and_its_gradient(kernels, shape, dtype, data):
    attributes, (order, arrange) = data.draw(average_attributes(shape)), layouts(data, shape)
    x = sample(shape, dtype)
    expected = naive.average_pool(x, **attributes)
    dy = sample(expected.shape, dtype, seed=1)
    both = pool_and_gradient(order=order, **attributes)
    y, dx = run(both, arrange(x), arrange(dy), kernels=kernels, dynamic=data.draw(st.booleans()))
    assert_same(y, arrange(expected))
    assert_same(dx, arrange(naive.average_pool_gradient(dy, shape, **attributes)))
    assert_adjoint(arrange(x), y, arrange(dy), dx)


@seeded(25)
@given(image_shapes(empty=False), st.sampled_from([np.nan, np.inf]), st.data())
def test_nan_and_infinity_stay_in_their_windows(kernels, shape, special, data):
    attributes, (order, arrange) = data.draw(average_attributes(shape)), layouts(data, shape)
    x = sample(shape, np.float32)
    dy = sample(naive.average_pool(x, **attributes).shape, np.float32, seed=1)
    for array in (x, dy):
        array.flat[data.draw(st.integers(0, array.size - 1))] = special
    y, dx = run(pool_and_gradient(order=order, **attributes), arrange(x), arrange(dy), kernels=kernels)
    assert_same(y, arrange(naive.average_pool(x, **attributes)))
    assert_same(dx, arrange(naive.average_pool_gradient(dy, shape, **attributes)))


def unfold_and_backward(**attributes):
    return lambda b, x, dy: (b.Unfold(x, **attributes), b.UnfoldBackward(dy, b.Shape(x), **attributes))


@seeded(100)
@given(unfoldings(), NUMERIC, st.booleans())
def test_unfold_and_its_backward(kernels, problem, dtype, dynamic):
    shape, attributes = problem
    x = sample(shape, dtype)
    expected = naive.unfold(x, **attributes)
    dy = sample(expected.shape, dtype, seed=1)
    y, dx = run(unfold_and_backward(**attributes), x, dy, kernels=kernels, dynamic=dynamic)
    assert_same(y, expected)
    assert_same(dx, naive.unfold_backward(dy, shape, **attributes))
    assert_adjoint(x, y, dy, dx)


def assert_portable(function, arrays, dynamic):
    tolerance = 2e-3 if arrays[0].dtype == np.float16 else 1e-5
    assert_exports(*make_graph(function, *arrays, dynamic=dynamic), tolerance)


@seeded(60)
@given(image_shapes(), MODES, EXPORTED, st.booleans(), st.data())
def test_padding_exports(shape, mode, dtype, dynamic, data):
    assume(not (dynamic and mode == "wrap" and 0 in shape))  # ONNX Runtime cannot wrap an empty tensor
    pads, (order, arrange) = data.draw(pads_for(shape[2:], mode)), layouts(data, shape)
    attributes = {"pads": pads, "mode": mode, "order": order}
    x = sample(shape, dtype)
    dy = sample(naive.pad(x, on_every_axis(pads), mode, 0).shape, dtype, seed=1)

    def both(b, x, dy):
        return b.PadImage(x, value=3, **attributes), b.PadImageGradient(dy, **attributes)

    assert_portable(both, [arrange(x), arrange(dy)], dynamic)


@seeded(100)
@given(image_shapes(), EXPORTED, st.booleans(), st.data())
def test_average_pooling_exports(shape, dtype, dynamic, data):
    attributes, (order, arrange) = data.draw(average_attributes(shape)), layouts(data, shape)
    x = sample(shape, dtype)
    dy = sample(naive.average_pool(x, **attributes).shape, dtype, seed=1)
    assert_portable(pool_and_gradient(order=order, **attributes), [arrange(x), arrange(dy)], dynamic)


@seeded(40)
@given(unfoldings(), EXPORTED | st.sampled_from([np.bool_, np.uint8]), st.booleans())
def test_unfolding_exports(problem, dtype, dynamic):
    shape, attributes = problem
    x = sample(shape, dtype)
    dy = sample(naive.unfold(x, **attributes).shape, dtype, seed=1)
    assert_portable(unfold_and_backward(**attributes), [x, dy], dynamic)
