"""GridSample and RoiAlign as generated code, against the NumPy tier."""

import numpy as np
import pytest

import opruntime
from tests.codegen.generated import agree, integers
from tests.support import normal, run

pytestmark = pytest.mark.usefixtures("generated")


def floats(*shape):
    return normal(*shape, dtype=np.float32)


@pytest.mark.parametrize("channels", [3, 17])
@pytest.mark.parametrize(
    ("mode", "padding", "corners", "lengths"),
    [("linear", "zeros", 0, (5, 7)), ("nearest", "border", 1, (4, 1, 3)), ("cubic", "reflection", 0, (6,))],
)
def test_grid_sample(mode, padding, corners, lengths, channels):
    x, grid = floats(2, channels, *lengths), floats(2, *(2, 3, 17)[-len(lengths) :], len(lengths))
    grid.flat[:5] = 1, -1, np.inf, -1e30, 0 if mode == "nearest" else np.nan
    x.flat[0] = np.inf if padding == "zeros" else 1
    agree(
        lambda b, x, grid: b.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=corners),
        x,
        grid,
        tolerance=1e-5,
    )


@pytest.mark.parametrize(
    ("mode", "samples", "transform", "channels"),
    [("avg", 2, "half_pixel", 17), ("avg", 0, "output_half_pixel", 64), ("max", 0, "half_pixel", 3)],
)
def test_roi_align(mode, samples, transform, channels):
    def align(b, x, regions, images):
        sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": samples}
        return b.RoiAlign(x, regions, images, mode=mode, coordinate_transformation_mode=transform, **sizes)

    x, regions, images = floats(2, channels, 9, 7), floats(40, 4) * 9 + 8, integers(0, 2, 40)
    agree(align, x, regions, images, tolerance=1e-5)
    for bad, message in (((regions, images - 1), "index of one"), ((regions * np.nan, images), "must be numbers")):
        with pytest.raises(opruntime.Error, match=message):
            run(align, x, *bad, kernels="auto")


def test_deformable_convolution_with_groups():
    def convolve(b, x, offset, mask):
        return b.DeformConv(x, floats(6, 18, 2, 3), offset, None, mask, group=2, offset_group=3)

    agree(convolve, floats(2, 36, 5, 6), floats(2, 36, 4, 4), floats(2, 18, 4, 4), tolerance=1e-5, dynamic=[False])


@pytest.mark.parametrize(("count", "side"), [(40, 9), (2, 70)], ids=["most cells", "few cells"])
def test_pools_of_regions(count, side):
    def pool(b, x, regions, images):
        numbered = b.Concat(b.Cast(images[:, None], to=np.float32), regions, axis=1)
        return b.MaxRoiPool(x, numbered, pooled_shape=[2, 3], spatial_scale=0.5), b.RoiAlign(x, regions, images)

    x, regions, images = floats(2, 17, side, side), np.sort(floats(count, 4) * 9 + 8), integers(0, 2, count)
    agree(pool, x, regions, images, tolerance=1e-5, dynamic=[False])
