"""Tensors whose contiguous axis is much shorter than a vector, and integer padding, against the NumPy tier."""

import numpy as np
import pytest

import opruntime
from tests.support import assert_tiers_agree, kernels_and_result, make_graph, normal


@pytest.mark.parametrize("length", [2, 3, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_short_rows(generated, length, dtype):
    def function(b, x, scale):
        waves = b.Where(x > scale, b.Sin(x), b.Cast(b.Cast(x * 9, to=np.int8), to=dtype))
        return b.Concat(b.Softmax(waves), b.Tanh(x * scale) - b.ReduceMax(x, [0]), axis=1)

    assert_tiers_agree(function, normal(37, length, dtype=dtype), normal(length, dtype=dtype), dynamic=[False])


def test_a_short_row_is_a_whole_vector():
    (kernel,), _ = kernels_and_result(
        lambda b, x, y: x + y, normal(50, 3, dtype=np.float32), normal(3, dtype=np.float32)
    )
    assert kernel.lanes == 3


def test_space_to_depth_is_one_copy(generated):
    x = normal(2, 3, 8, 38, dtype=np.float32)
    assert_tiers_agree(lambda b, x: b.SpaceToDepth(x, blocksize=2), x, dynamic=[False])
    assert len(kernels_and_result(lambda b, x: b.SpaceToDepth(x, blocksize=2), x)[0]) == 1


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int32, np.int64])
def test_integers_get_their_borders_in_generated_code(generated, dtype):
    x, fill = (normal(2, 5, 19) * 50).astype(np.int64).astype(dtype), np.array(2**62 + 1).astype(dtype)
    graph, feeds = make_graph(lambda b, x: b.Pad(x, [0, 2, 1, 1, 0, 3], fill), x, dynamic=True)
    (y,) = opruntime.Session(graph, kernels="generated").run(None, feeds)
    expected = np.full((3, 7, 23), fill)
    expected[:2, 2:, 1:20] = x
    np.testing.assert_array_equal(y, expected, strict=True)
