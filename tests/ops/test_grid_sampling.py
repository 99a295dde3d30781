import itertools

import numpy as np
import pytest

import opruntime
from tests.support import (
    assert_close,
    assert_differentiates,
    assert_matches_onnxruntime,
    make_graph,
    normal,
    run,
    run_graph,
)

PADDINGS = ["zeros", "border", "reflection"]


def sample(**attributes):
    return lambda b, x, grid: b.GridSample(x, grid, **attributes)


@pytest.mark.parametrize(
    ("mode", "padding", "corners"), list(itertools.product(["linear", "nearest", "cubic"], PADDINGS, [0, 1]))
)
def test_grid_sample_matches_onnxruntime(mode, padding, corners):
    function = sample(mode=mode, padding_mode=padding, align_corners=corners)
    assert_matches_onnxruntime(function, normal(2, 3, 5, 6, dtype=np.float32), normal(2, 4, 7, 2, dtype=np.float32))
    if mode != "cubic":
        volume, grid = normal(2, 3, 4, 5, 6, dtype=np.float32), normal(2, 4, 2, 7, 3, dtype=np.float32)
        assert_matches_onnxruntime(function, volume, grid)


def test_large_grids_are_sampled_in_blocks():
    image, grid = normal(2, 40, 9, 8, dtype=np.float32), normal(2, 70, 60, 2, dtype=np.float32)
    assert_matches_onnxruntime(sample(), image, grid)


def test_points_outside_read_zero_whatever_the_image_holds():
    grid = np.array([[[[5, 0], [np.inf, 0], [-1e30, 1e30]]]], np.float32)
    assert run(sample(), np.full((1, 1, 2, 2), np.inf, np.float32), grid).tolist() == [[[[0, 0, 0]]]]


def test_a_point_on_the_border_has_no_gradient():
    function = sample(padding_mode="border", align_corners=1)
    graph, feeds = make_graph(function, np.array([[[1.0, 2.0, 5.0]]]), np.array([[[-1.0], [0.5], [1.0]]]))
    assert_close(run_graph(opruntime.grad(graph, "y0", ["x1"]), feeds)[1].ravel(), [0.0, 3.0, 0.0])


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("size", [[2, 1, 4, 5], [2, 1, 3, 6, 5]])
def test_affine_grid_matches_onnxruntime(size, corners):
    theta = normal(2, len(size) - 2, len(size) - 1, dtype=np.float32)
    assert_matches_onnxruntime(lambda b, theta: b.AffineGrid(theta, size, align_corners=corners), theta)


def test_wrong_shapes_are_reported_at_the_call():
    b = opruntime.Builder()
    x = b.input("x", np.float32, [2, 3, 4, 5])
    with pytest.raises(opruntime.Error, match="the grid must be"):
        b.GridSample(x, b.input("deep", np.float32, [2, 4, 4, 3]))
    with pytest.raises(opruntime.Error, match="theta must be"):
        b.AffineGrid(b.input("theta", np.float32, [2, 3, 4]), [2, 3, 4, 5])


IMAGE, GRID = normal(2, 3, 4, 5), normal(2, 3, 4, 2)
GRADIENT_CASES = {
    "linear": (sample(), IMAGE, GRID),
    "nearest": (sample(mode="nearest", padding_mode="reflection"), IMAGE, GRID),
    "cubic": (sample(mode="cubic", padding_mode="reflection", align_corners=1), IMAGE, GRID),
    "volume": (sample(padding_mode="border"), normal(2, 2, 3, 4, 5), normal(2, 2, 3, 4, 3)),
    "affine grid": (lambda b, theta: b.AffineGrid(theta, [2, 1, 4, 5]), normal(2, 2, 3)),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradients(case):
    assert_differentiates(*GRADIENT_CASES[case])
