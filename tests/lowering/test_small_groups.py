"""Convolutions in small groups, against the NumPy tier."""

import numpy as np
import pytest

import opruntime
from opruntime.codegen import machine
from tests.support import assert_tiers_agree, make_graph, normal

GROUPS = [
    (5, 1, 2),
    (3, 2, 1),
    (7, 2, 2),
    (3, 4, 4),
    (8, 4, 4),
    (3, 8, 8),
    (2, 4, 8),
    (3, 8, 4),
    (2, 16, 16),
    (32, 1, 1),
]
WINDOWS = [
    ((3, 3), {"pads": [1, 0, 1, 2]}),
    ((2, 3), {"strides": [1, 2], "dilations": [2, 2]}),
    ((9,), {"pads": [4, 4]}),
]


@pytest.mark.parametrize(("groups", "inputs", "outputs"), GROUPS)
@pytest.mark.parametrize(("taps", "attributes"), WINDOWS)
def test_convolution(generated, groups, inputs, outputs, taps, attributes):
    w, bias = normal(groups * outputs, inputs, *taps, dtype=np.float32), normal(groups * outputs, dtype=np.float32)
    x = normal(2, groups * inputs, *(6, 11)[-len(taps) :], dtype=np.float32)
    assert_tiers_agree(lambda b, x: b.Relu(b.Conv(x, w, bias, group=groups, **attributes)), x, dynamic=[False])


@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(3, 2, 2), (5, 2, 1), (4, 4, 4)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_what_is_not_finite_stays_in_its_group_and_its_windows(generated, groups, inputs, outputs, dtype):
    x, w = normal(1, groups * inputs, 5, 6, dtype=dtype), normal(groups * inputs, outputs, 3, 3, dtype=dtype)
    x[0, 0, 2, 2], w[-1, 0, 0, 0] = np.nan, np.inf
    assert_tiers_agree(lambda b, x, w: b.ConvTranspose(x, w, group=groups), x, w, dynamic=[False])


def test_small_groups_take_the_stencil():
    w = normal(32, 4, 3, 3, dtype=np.float32)
    graph, feeds = make_graph(lambda b, x: b.Conv(x, w, group=8), normal(1, 32, 9, 9, dtype=np.float32))
    assert "Stencil" in opruntime.Session(graph, kernels="generated").explain(feeds)


def test_a_task_on_the_tile_takes_its_pixels_from_every_group(generated):
    w, x = normal(4 * 19, 21, 1, 1, dtype=np.float32), normal(1, 4 * 21, 23, 27, dtype=np.float32)
    assert_tiers_agree(lambda b, x: b.Conv(x, w, group=4), x, dynamic=[False])
    graph, feeds = make_graph(lambda b, x: b.Conv(x, w, group=4), x)
    launches = opruntime.Session(graph)._plans(feeds)[0].plan.launches
    (product,) = (launch for launch in launches if launch.kernel_name == "Product")
    cut = product.call.schedule.cut(machine.current(), 2)
    assert cut.batches == 4 and cut.tasks >= 4
