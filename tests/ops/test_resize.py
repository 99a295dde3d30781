import itertools

import numpy as np
import pytest

import opruntime
from tests.support import assert_differentiates, assert_matches_onnxruntime, make_graph, normal, run

TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
METHODS = [
    *({"nearest_mode": rounding} for rounding in ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    {"mode": "linear"},
    {"mode": "linear", "antialias": 1},
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
]
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
ROI = np.array([0, 0, 0.2, -0.3, 1, 1, 0.9, 1.2], np.float32)


def resize(**keywords):
    return lambda b, x: b.Resize(x, **keywords)


@pytest.mark.parametrize(("transformation", "method"), list(itertools.product(TRANSFORMATIONS, METHODS)))
def test_every_mode_matches_onnxruntime(transformation, method):
    targets = [{"scales": [1, 1, 0.6, 2.5]}, {"scales": [1, 1, 2, 3]}, {"sizes": [11, 4], "axes": [2, 3]}]

    def resized(b, x):
        return [b.Resize(x, coordinate_transformation_mode=transformation, **method, **each) for each in targets]

    assert_matches_onnxruntime(resized, normal(2, 3, 7, 9, dtype=np.float32))


@pytest.mark.parametrize(
    "keywords",
    [
        {"sizes": [5, 5], "axes": [3, 2], "keep_aspect_ratio_policy": "not_larger", "mode": "linear"},
        {"sizes": [5, 5], "axes": [2, 3], "keep_aspect_ratio_policy": "not_smaller"},
        {"roi": ROI, "sizes": [2, 3, 5, 6], "mode": "linear", **CROP},
        {"roi": ROI, "sizes": [2, 3, 1, 6], **CROP},
        {"scales": [1, 1, 0.7, 1.3]},
        {"scales": [1, 1, 1.5, 0.5], "coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"},
        {"roi": np.zeros(0, np.float32), "scales": np.zeros(0, np.float32), "sizes": [2, 3, 4, 4]},
    ],
)
def test_odd_attributes_match_onnxruntime(keywords):
    assert_matches_onnxruntime(resize(**keywords), normal(2, 3, 10, 9, dtype=np.float32))


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
def test_ties_survive_rounding_errors(rounding):
    def resized(b, x):
        return [b.Resize(x, sizes=[size], nearest_mode=rounding) for size in range(2, 40)]

    assert_matches_onnxruntime(resized, np.arange(30, dtype=np.float32))


@pytest.mark.parametrize("sizes", [[1, 2, 230, 100], [1, 2, 512, 640]])
def test_large_planes_are_resized_in_bands(sizes):
    assert_matches_onnxruntime(resize(sizes=sizes, mode="linear"), normal(1, 2, 256, 320, dtype=np.float32))


def test_binary_fractions_keep_sizes_symbolic():
    b = opruntime.Builder()
    y = b.Resize(b.input("x", np.float32, ["n", "c", "h", "w"]), scales=[1, 2, 0.5, 0.7])
    assert y.shape == ("n", "2*c", "(h//2)", None)


def test_integers_round_and_saturate():
    y = run(resize(scales=[2.0], mode="cubic"), np.array([0, 0, 255, 255], np.uint8))
    assert y.tolist() == [0, 0, 0, 58, 197, 255, 255, 255]


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.float64])
def test_whole_factors_repeat_cells_of_any_strides(dtype):
    x = np.arange(24).astype(dtype).reshape(4, 3, 2).T
    np.testing.assert_array_equal(run(resize(scales=[1, 3, 2]), x), x.repeat(3, axis=1).repeat(2, axis=2))


def test_an_empty_batch_stays_empty():
    assert run(resize(scales=[1, 2], mode="linear"), np.zeros((0, 3), np.float32)).shape == (0, 6)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "exactly one"),
        ({"scales": [1, 2], "sizes": [2, 2]}, "exactly one"),
        ({"scales": [2.0]}, "each of 2 axes"),
        ({"scales": [1, 0]}, "positive"),
        ({"sizes": [2, -1]}, "impossible shape"),
        ({"sizes": [2, 2], **CROP}, "needs a roi"),
    ],
)
def test_mistakes_are_reported_at_the_call(keywords, message):
    b = opruntime.Builder()
    with pytest.raises(opruntime.Error, match=message):
        b.Resize(b.input("x", np.float32, [2, 3]), **keywords)


IMAGE = normal(2, 3, 5, 7)
GRADIENT_CASES = {
    "nearest": (resize(scales=[1, 1, 2, 0.6]), IMAGE),
    "linear": (resize(sizes=[2, 3, 8, 4], mode="linear", coordinate_transformation_mode="align_corners"), IMAGE),
    "cubic": (resize(scales=[1.7, 0.5], axes=[2, 3], mode="cubic", exclude_outside=1), IMAGE),
    "antialias": (resize(scales=[1, 1, 0.5, 0.3], mode="linear", antialias=1), IMAGE),
    "crop": (resize(roi=ROI, sizes=[2, 3, 4, 6], mode="linear", **CROP), IMAGE),
    "aspect ratio": (resize(sizes=[4, 4], axes=[2, 3], mode="linear", keep_aspect_ratio_policy="not_larger"), IMAGE),
    "sizes at run time": (
        lambda b, x, n: b.Resize(x, sizes=b.Reshape(n, [4]), mode="linear"),
        IMAGE,
        np.array([2, 3, 6, 4]),
    ),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradients(case):
    assert_differentiates(*GRADIENT_CASES[case])


@pytest.mark.parametrize("method", METHODS[3:7])
@pytest.mark.parametrize("new_length", [5, 13, 36])
def test_an_infinity_reaches_only_the_cells_that_weigh_it(method, new_length, kernels):
    forward = resize(sizes=[new_length], axes=[0], coordinate_transformation_mode="asymmetric", **method)
    matrix = run(forward, np.eye(12, dtype=np.float32))

    def adjoint(b, dy):
        x = b.constant(np.zeros((12, new_length), np.float32), "x")
        return b.grad(forward(b, x), x, dy)

    for function, linear_map in [(forward, matrix), (adjoint, matrix.T)]:
        x = np.where(np.eye(linear_map.shape[1]), np.inf, 0).astype(np.float32)
        expected = np.where(linear_map == 0, 0, np.copysign(np.inf, linear_map))
        inside = (
            slice(2, -2) if method.get("mode") == "cubic" else slice(None)
        )  # an edge cell is weighed with both signs
        np.testing.assert_array_equal(run(function, x, kernels=kernels)[inside, inside], expected[inside, inside])


@pytest.mark.parametrize("antialias", [0, 1])
def test_a_long_float16_axis_is_not_copied_to_float32(antialias, kernels, monkeypatch):
    x = np.full(2**21, 60000, np.float16)
    graph, feeds = make_graph(
        lambda b, x: b.Resize(x, sizes=[4], mode="linear", antialias=antialias) / 3, x, dynamic=True
    )
    monkeypatch.setattr(opruntime.limits, "tensor_bytes", 3 * x.nbytes // 2)
    (y,) = opruntime.Session(graph, kernels=kernels).run(None, feeds)
    assert y.tolist() == [20000] * 4
