import itertools

import numpy as np
import pytest

import opruntime
from tests.support import assert_differentiates, assert_matches_onnxruntime, normal, run

IMAGE = normal(2, 3, 9, 11)
BOXES = np.array([[1.3, 0.7, 15.1, 12.2], [-5.2, -4.1, 6.3, 30.3], [4.1, 4.3, 4.9, 5.1], [14.2, 9.1, 29.3, 13.4]])
IMAGES = np.array([1, 0, 0, 1])
ROIS = np.column_stack([IMAGES, BOXES])


def align(**attributes):
    return lambda b, *inputs: b.RoiAlign(*inputs, output_height=2, output_width=3, spatial_scale=0.5, **attributes)


def max_pool(b, x, rois=ROIS):
    rois = rois.astype(x.dtype) if isinstance(rois, np.ndarray) else rois
    return b.MaxRoiPool(x, rois, pooled_shape=[2, 3], spatial_scale=0.5)


@pytest.mark.parametrize(
    ("mode", "ratio", "transformation"),
    list(itertools.product(["avg", "max"], [0, 2], ["half_pixel", "output_half_pixel"])),
)
def test_roi_align_matches_onnxruntime(mode, ratio, transformation):
    function = align(mode=mode, sampling_ratio=ratio, coordinate_transformation_mode=transformation)
    assert_matches_onnxruntime(function, IMAGE.astype(np.float32), BOXES.astype(np.float32), IMAGES)


def test_max_roi_pool_matches_onnxruntime():
    assert_matches_onnxruntime(max_pool, IMAGE.astype(np.float32), ROIS.astype(np.float32))


def test_no_regions_give_an_empty_output():
    assert run(align(), IMAGE, BOXES[:0], IMAGES[:0]).shape == (0, 3, 2, 3)


@pytest.mark.parametrize(
    ("boxes", "images", "message"), [(BOXES, IMAGES + 1, "one of the 2 images"), (BOXES * np.nan, IMAGES, "corners")]
)
def test_bad_regions_are_refused(boxes, images, message):
    with pytest.raises(opruntime.Error, match=message):
        run(align(), IMAGE, boxes, images)


@pytest.mark.parametrize(
    ("limit", "overlap", "least", "centred"),
    [(5, 0.3, None, 0), (1000, 0.1, -0.5, 0), (150, 0.5, 0.0, 1), (9, 0.0, 9.0, 0), (0, 0.5, None, 0)],
)
def test_suppression_matches_onnxruntime(limit, overlap, least, centred):
    boxes = np.abs(normal(2, 300, 4, dtype=np.float32))
    scores = normal(2, 11, 300, dtype=np.float32).round(1)  # with many ties

    def suppress(b, boxes, scores):
        threshold = None if least is None else [least]
        return b.NonMaxSuppression(boxes, scores, [limit], [overlap], threshold, center_point_box=centred)

    assert_matches_onnxruntime(suppress, boxes, scores)


GRADIENT_CASES = {
    "adaptive average": (align(), IMAGE, BOXES, IMAGES),
    "maximum": (
        align(mode="max", sampling_ratio=2, coordinate_transformation_mode="output_half_pixel"),
        IMAGE,
        BOXES,
        IMAGES,
    ),
    "max pool": (max_pool, IMAGE),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradients(case):
    assert_differentiates(*GRADIENT_CASES[case])
