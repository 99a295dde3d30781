"""Winograd's form of convolutions and their gradients, against sums in float64."""

import numpy as np
import pytest

import opruntime
from tests.support import make_graph, normal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LAYERS = {  # the image's shape, the weights' shape, the dilations, the pads
    "3 x 3": ((2, 67, 22, 19), (70, 67, 3, 3), (1, 1), (1, 0, 1, 2)),
    "dilated": ((1, 64, 31, 30), (72, 64, 3, 3), (2, 4), (2, 4, 2, 4)),
    "5 x 3": ((1, 64, 23, 21), (64, 64, 5, 3), (1, 1), (2, 1, 2, 1)),
    "signal": ((2, 99, 203), (130, 99, 5), (3,), (6, 6)),
}


def direct_sums(x, w, dy, dilations, pads):
    """The result, and the gradients of x and w."""
    x, w, dy = (array.astype(np.float64) for array in (x, w, dy))
    rank = len(dilations)
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:])])
    y, dx, dw = np.zeros(dy.shape), np.zeros(padded.shape), np.zeros(w.shape)
    others = [0, *range(2, 2 + rank)]
    for tap in np.ndindex(w.shape[2:]):
        cells = (..., *(slice(t * d, t * d + n) for t, d, n in zip(tap, dilations, dy.shape[2:])))
        y += np.einsum("ni...,oi->no...", padded[cells], w[..., *tap])
        dx[cells] += np.einsum("no...,oi->ni...", dy, w[..., *tap])
        dw[..., *tap] = np.tensordot(dy, padded[cells], (others, others))
    return y, dx[..., *(slice(begin, begin + n) for begin, n in zip(pads, x.shape[2:]))], dw


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradients_are_right_for_any_numbers_without_numpy(name):
    x_shape, w_shape, dilations, pads = LAYERS[name]
    along = zip(x_shape[2:], w_shape[2:], dilations, pads, pads[len(dilations) :])
    y_shape = x_shape[0], w_shape[0], *(n + begin + end - (size - 1) * d for n, size, d, begin, end in along)
    finite = [normal(*shape, dtype=np.float32) for shape in (x_shape, w_shape, y_shape)]
    graph, _ = make_graph(lambda b, x, w: b.Conv(x, w, dilations=dilations, pads=pads), *finite[:2], dynamic=False)
    graph = opruntime.grad(graph, {"y0": "dy"}, ["x0", "x1"])
    sessions = [opruntime.Session(graph, threads=threads, kernels="generated") for threads in (1, 2)]
    for spoiled in (None, 0, 1, 2):
        arrays = [array.copy() for array in finite]
        if spoiled is not None:
            arrays[spoiled].flat[[0, 1000, -1]] = np.inf, -np.inf, np.nan
        feeds = dict(zip(("x0", "x1", "dy"), arrays))
        results, with_two_threads = (session.run(None, feeds) for session in sessions)
        for actual, other, expected in zip(results, with_two_threads, direct_sums(*arrays, dilations, pads)):
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * abs(expected[np.isfinite(expected)]).max())
            np.testing.assert_array_equal(actual, other)
        assert {timing.kernel is None for timing in sessions[0]._trace(None, feeds)} == {False}
    calls = [launch.call for launch in sessions[0]._plans(feeds)[0].plan.launches]
    assert sum(type(each.kernel).__name__ == "ToImage" for call in calls for each in (call, *call.members)) == 3
