import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import opruntime
from opruntime.kernels import convolution
from tests.ops import naive
from tests.ops.strategies import ORDERS, arranged, image_shapes, seeded, window_attributes
from tests.support import (
    assert_close,
    assert_differentiates,
    assert_exports,
    assert_matches_onnxruntime,
    make_graph,
    normal,
    run,
)


def call(name, **attributes):
    return lambda b, *inputs: getattr(b, name)(*inputs, **attributes)


def col2im(b, x, *shapes):
    return b.Col2Im(x * x, *(shapes or ([5, 4], [2, 3])), strides=[2, 1], pads=[1, 0, 1, 1], dilations=[2, 1])


DEFORMED = normal(2, 4, 5, 4), normal(6, 2, 2, 3), normal(2, 24, 3, 3), normal(6), normal(2, 12, 3, 3)
DEFORM = call("DeformConv", group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 0, 1])

GRADIENT_CASES = {
    "Conv": (
        call("Conv", group=2, strides=[2, 3], dilations=[2, 1], pads=[1, 0, 2, 1]),
        *(normal(2, 4, 7, 8), normal(6, 2, 2, 3), normal(6)),
    ),
    "Conv SAME NHWC": (
        call("Conv", strides=[3], auto_pad="SAME_LOWER", order="NHWC"),
        normal(2, 8, 3),
        normal(4, 3, 5),
    ),
    "ConvTranspose": (
        call("ConvTranspose", group=2, strides=[2, 3], pads=[1, 0, 2, 0], output_padding=[1, 2]),
        *(normal(2, 4, 3, 4), normal(4, 3, 3, 2), normal(6)),
    ),
    "ConvTranspose output_shape NHWC": (
        call("ConvTranspose", strides=[2, 2], output_shape=[6, 12], order="NHWC"),
        *(normal(2, 3, 4, 2), normal(2, 3, 3, 2), normal(3)),
    ),
    "Col2Im": (col2im, normal(2, 12, 9)),
    "Col2Im with fed shapes": (col2im, normal(2, 12, 9), np.array([5, 4]), np.array([2, 3])),
    "DeformConv": (DEFORM, *DEFORMED),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradient(case):
    assert_differentiates(*GRADIENT_CASES[case])


@st.composite
def layers(draw):
    """NCHW images, weights, and Conv's attributes."""
    batch, _, *lengths = draw(image_shapes(empty=False))
    group, channels, filters = (draw(st.integers(1, 3)) for _ in range(3))
    x = normal(batch, group * channels, *lengths)
    attributes = draw(window_attributes(x.shape, ceil_mode=False))
    return x, normal(group * filters, channels, *attributes.pop("kernel_shape")), {**attributes, "group": group}


def conv_and_gradients(**attributes):
    return lambda b, x, w, dy: (
        b.Conv(x, w, **attributes),
        b.ConvInputGradient(dy, w, b.Shape(x), **attributes),
        b.ConvWeightGradient(x, dy, b.Shape(w), **attributes),
    )


@seeded(60)
@given(layers(), ORDERS, st.sampled_from([1, 50, 10**6]))
def test_conv_against_loops_and_its_adjoints(layer, order, block):
    x, w, attributes = layer
    expected = arranged(naive.conv(x, w, **attributes), order)
    x, dy = arranged(x, order), normal(*expected.shape, seed=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_BLOCK", block)
        patch.setattr(convolution, "_FEWEST_POSITIONS", 1)
        y, dx, dw = run(conv_and_gradients(order=order, **attributes), x, w, dy)
    assert_close(y, expected, 1e-12)
    assert_close([np.vdot(x, dx), np.vdot(w, dw)], [np.vdot(y, dy)] * 2, 1e-9)


@seeded(50)
@given(layers(), ORDERS, st.booleans())
def test_conv_and_its_gradients_export(layer, order, dynamic):
    x, w, attributes = layer
    dy = normal(len(x), len(w), *naive.windows(x.shape, w.shape[2:], **attributes)[0])
    arrays = [array.astype(np.float32) for array in (arranged(x, order), w, arranged(dy, order))]
    assert_exports(*make_graph(conv_and_gradients(order=order, **attributes), *arrays, dynamic=dynamic))


@seeded(50)
@given(layers(), ORDERS, st.booleans(), st.data())
def test_conv_transpose_exports(layer, order, dynamic, data):
    x, w, attributes = layer
    x = normal(len(x), len(w), *x.shape[2:])
    per_axis = st.lists(st.integers(0, 3), min_size=x.ndim - 2, max_size=x.ndim - 2)
    attributes["output_padding"] = data.draw(per_axis)
    if data.draw(st.booleans()):
        attributes["output_shape"] = [
            n * s + more for n, s, more in zip(x.shape[2:], attributes["strides"], data.draw(per_axis))
        ]
    assume(min(x.shape[2:]) > 2 * max(attributes.get("pads", [0])))
    arrays = [array.astype(np.float32) for array in (arranged(x, order), w, normal(w.shape[1] * attributes["group"]))]
    assert_exports(*make_graph(call("ConvTranspose", order=order, **attributes), *arrays, dynamic=dynamic))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"auto_pad": "SAME_UPPER"}, [1, 10, 102, 20, 203, 30]),
        ({"auto_pad": "SAME_LOWER"}, [10, 102, 20, 203, 30, 300]),
        ({"auto_pad": "SAME_UPPER", "output_padding": [1]}, [10, 102, 20, 203, 30, 300]),
        ({"output_shape": [4]}, [102, 20, 203, 30]),
        ({"output_shape": [1, 1, 9]}, [1, 10, 102, 20, 203, 30, 300, 0, 0]),
    ],
)
def test_where_conv_transpose_crops(attributes, expected):
    x, w = np.array([[[1.0, 2, 3]]]), np.array([[[1.0, 10, 100]]])
    assert run(call("ConvTranspose", strides=[2], **attributes), x, w).ravel().tolist() == expected


def test_an_empty_batch():
    x, w, dy = np.zeros((0, 2, 5)), normal(3, 2, 2), np.zeros((0, 3, 2))
    assert_close(run(conv_and_gradients(strides=[2]), x, w, dy), [dy, x, np.zeros_like(w)])


def test_col2im_and_deform_conv_match_onnxruntime():
    assert_matches_onnxruntime(col2im, normal(2, 12, 9, dtype=np.float32))
    assert_matches_onnxruntime(DEFORM, *(array.astype(np.float32) for array in DEFORMED))


@pytest.mark.parametrize("rank", [1, 3])
def test_deform_conv_without_offsets_is_conv(rank):
    x, w = normal(2, 2, *[4] * rank), normal(3, 2, *[2] * rank)
    assert_close(run(call("DeformConv"), x, w, np.zeros((2, rank * 2**rank, *[3] * rank))), naive.conv(x, w))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (call("Conv"), [(1, 4, 5), (2, 3, 2)], "channels"),
        (call("Conv"), [(1, 4, 5), (2, 4, 2, 2)], "same rank"),
        (call("Conv", group=2), [(1, 4, 5), (3, 2, 2)], "divisor"),
        (call("Conv", kernel_shape=[3]), [(1, 4, 5), (3, 4, 2)], "kernel_shape"),
        (call("Conv"), [(1, 4, 5), (3, 4, 2), (1,)], "bias"),
        (call("ConvTranspose", pads=[3, 3]), [(1, 4, 5), (4, 4, 2)], "at least 1"),
        (col2im, [(2, 12, 8)], "columns"),
    ],
)
def test_mistakes_are_named(function, shapes, message, dynamic):
    with pytest.raises(opruntime.Error, match=message):
        run(function, *(normal(*shape) for shape in shapes), dynamic=dynamic)
