"""TopK, NonMaxSuppression and scans as generated code, against the NumPy tier."""

import numpy as np
import pytest

import opruntime
from tests.codegen.generated import agree, integers
from tests.support import assert_tiers_agree, make_graph, normal, run, run_graph

pytestmark = pytest.mark.usefixtures("generated")


@pytest.mark.parametrize(("count", "lengths"), [(1, [1, 33]), (5, [5, 31, 65]), (64, [64, 200]), (65, [65, 2000])])
def test_top_k_takes_the_earlier_of_equals_and_nan_as_largest(count, lengths):
    for length in lengths:
        x = integers(-40, 40, 5, length, dtype=np.float32)
        x[0], x[1, 1:], x[2, ::3], x[3, ::2] = np.arange(length), np.nan, -0.0, -np.inf
        agree(lambda b, x: (*b.TopK(x, [count]), *b.TopK(x, [count], largest=0)), x, dynamic=[True])


@pytest.mark.parametrize(("dtype", "count"), [(np.int64, 70), (np.float64, 3), (np.uint8, 3)])
def test_top_k_of_other_types_along_an_outer_axis(dtype, count):
    x = integers(-(2**62), 2**62, 2, 600, 3).astype(dtype)
    x[0, 2:, 0] = np.array(-(2**63)).astype(dtype)
    agree(lambda b, x: b.TopK(x, [count], axis=1), x, dynamic=[False])


@pytest.mark.parametrize(("limit", "least", "centred"), [(2**63 - 1, None, 0), (17, 0.3, 1), (0, 0.3, 1)])
@pytest.mark.parametrize("count", [1, 33, 300])
def test_suppression(count, limit, least, centred):
    boxes, scores = integers(0, 12, 2, count, 4, dtype=np.float32), integers(-3, 9, 2, 3, count, dtype=np.float32) / 8
    boxes[0, 0, 0] = scores[1, 1, 0] = np.nan

    def suppress(b, boxes, scores, overlap):
        floor = least and np.float32([least])
        return b.NonMaxSuppression(boxes, scores, np.array([limit]), overlap, floor, center_point_box=centred)

    assert_tiers_agree(suppress, boxes, scores, np.float32([0.5]), tolerance=0, all_generated=False)
    with pytest.raises(opruntime.Error, match="between 0 and 1"):
        run(suppress, boxes, scores, np.float32([1.5]), kernels="auto")


def test_suppression_with_room_pads_its_result_in_both_tiers_and_in_an_export():
    def suppress(b, boxes, scores):
        return b.NonMaxSuppression(boxes, scores, np.array([9]), np.float32([0.1]), np.float32([1]), room=7)

    arrays = integers(0, 12, 2, 30, 4, dtype=np.float32), normal(2, 3, 30, dtype=np.float32)
    agree(suppress, *arrays)
    graph, feeds = make_graph(suppress, *arrays)
    (rows,), (exported,) = (run_graph(each, feeds) for each in (graph, opruntime.load(opruntime.to_onnx(graph))))
    assert rows.shape == (42, 3)
    assert (rows[-1] == -1).all()
    np.testing.assert_array_equal(exported, rows)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((9,), 0), ((7, 33), 1), ((2, 5, 3), 1), ((2, 5, 17), 1), ((3, 4200), 0), ((1001, 99), 0), ((3, 1, 9), 1)],
)
def test_scans_have_the_bits_of_a_plain_loop(shape, axis):
    def scans(b, x):
        return b.CumSum(x, axis), b.CumProd(x, axis, exclusive=1, reverse=1), b.CumSum(b.Cast(x * 9, to=np.int64), axis)

    x = normal(*shape, dtype=np.float32)
    agree(scans, x)
    agree(lambda b, x: b.LinearRecurrence(x / 2, x, axis, reverse=1), x, tolerance=1e-5, dynamic=[False])
