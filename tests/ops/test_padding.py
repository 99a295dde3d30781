import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import opruntime
from tests.support import assert_close, assert_differentiates, assert_matches_onnxruntime, make_graph, normal, run

MODES = ["constant", "reflect", "edge", "wrap"]


@pytest.mark.parametrize(
    ("mode", "pads", "expected"),
    [
        ("reflect", [-3, 3], [4, 5, 4, 3, 2]),
        ("wrap", [-1, 2], [2, 3, 4, 5, 2, 3]),
        ("wrap", [7, 0], [4, 5, 1, 2, 3, 4, 5, 1, 2, 3, 4, 5]),
        ("edge", [-6, 3], [5, 5]),
        ("constant", [-7, 4], [0, 0]),
    ],
)
def test_pads_that_crop_or_repeat(mode, pads, expected):
    x = np.arange(1, 6, dtype=np.float32)[None]
    assert run(lambda b, x: b.PadImage(x, pads=pads, mode=mode), x).tolist() == [expected]
    assert_matches_onnxruntime(lambda b, x: b.PadImage(x, pads=pads, mode=mode), x)


def test_the_fill_keeps_the_dtype():
    y = run(lambda b, x: b.PadImage(x, pads=[1, 0], value=2**60 + 1), np.zeros((1, 1), np.int64))
    assert y.tolist() == [[2**60 + 1, 0]]


@pytest.mark.parametrize(
    ("shape", "pads", "mode", "message"),
    [
        ([1, 1, 3], [3, 0], "reflect", "smaller than their axis"),
        ([1, 1, 0], [1, 0], "edge", "at least one cell"),
        ([1, 1, 3], [-2, -2], "constant", "crop more"),
        ([1, 1, 3], [1, 1], "mirror", "must be one of"),
        ([3], [1, 1], "constant", "has rank 3, not 1"),
    ],
)
def test_impossible_pads_are_reported_at_the_call(shape, pads, mode, message):
    b = opruntime.Builder()
    with pytest.raises(opruntime.Error, match=message):
        b.PadImage(b.input("x", np.float32, shape), pads=pads, mode=mode)


def squared_pad_image(mode, order):
    def function(b, x):
        padded = b.PadImage(x, pads=[2, -1, 1, 2], mode=mode, order=order)
        return padded * padded

    return function, normal(2, 3, 4, 5)


def pad_known_only_at_run_time(mode):
    pads, axes = np.array([1, 0, 2, 1]), np.array([-1, 0])
    return lambda b, *inputs: b.Pad(*inputs, mode=mode), normal(3, 2, 4), pads, normal(), axes


GRADIENT_CASES = {
    **{f"PadImage {mode} {order}": squared_pad_image(mode, order) for mode in MODES for order in ("NCHW", "NHWC")},
    **{f"Pad {mode}": pad_known_only_at_run_time(mode) for mode in MODES},
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradient(case):
    assert_differentiates(*GRADIENT_CASES[case])


def test_wrapping_a_short_axis_many_times():
    x, attributes = np.array([[[1.0, 2.0]]]), {"pads": [200, 200, 0, 198], "mode": "wrap"}
    y = run(lambda b, x: b.PadImage(x, **attributes), x)
    np.testing.assert_array_equal(y, np.tile(x, (1, 201, 200)))
    np.testing.assert_array_equal(run(lambda b, y: b.PadImageGradient(y, **attributes), y), x * 201 * 200)


def test_an_exported_pad_survives_the_optimiser_of_onnxruntime():
    def padded(b, x, pads):
        return b.Pad(b.Transpose(x, perm=[0, 2, 1]), pads, None, [-1])

    arrays = normal(2, 3, 4), np.array([1, 2])
    graph, feeds = make_graph(padded, *arrays)
    session = onnxruntime.InferenceSession(opruntime.to_onnx(graph).SerializeToString())
    assert_close(session.run(None, feeds), [run(padded, *arrays)])


def test_cropping_a_type_that_slice_lacks_exports():
    b = opruntime.Builder()
    graph = b.build(y=b.Pad(np.arange(4).astype(ml_dtypes.int4), [-1, 2], mode="edge"))
    (y,) = opruntime.Session(opruntime.load(opruntime.to_onnx(graph))).run(None, {})
    assert y.tolist() == [1, 2, 3, 3, 3]
