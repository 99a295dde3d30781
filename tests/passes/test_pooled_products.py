"""An average pool and a 1 x 1 convolution change places where that saves work and changes no result."""

import numpy as np
import pytest

import opruntime
from tests.support import assert_close, make_graph, normal, run_graph

HALVING = {"kernel_shape": [2, 2], "strides": [2, 2]}
SMOOTHING = {"kernel_shape": [3, 3], "pads": [1] * 4}


@pytest.mark.parametrize(
    ("written", "pool", "has_bias", "run"),
    [
        ("Conv AveragePool", HALVING | {"ceil_mode": 1, "count_include_pad": 1}, True, "AveragePool Conv"),
        ("AveragePool Conv", HALVING, True, "AveragePool Conv"),
        ("AveragePool Conv", SMOOTHING, True, "Conv AveragePool"),
        ("AveragePool Conv", SMOOTHING | {"count_include_pad": 1}, False, "Conv AveragePool"),
        ("AveragePool Conv", SMOOTHING | {"count_include_pad": 1}, True, "AveragePool Conv"),
        ("Conv AveragePool", HALVING | {"divisor_override": 1}, True, "Conv AveragePool"),
    ],
)
def test_the_order_in_which_they_run(written, pool, has_bias, run):
    w, bias = normal(8, 24, 1, 1, dtype=np.float32), normal(8, dtype=np.float32) if has_bias else None

    def model(b, x):
        for name in written.split():
            x = b.Conv(x, w, bias) if name == "Conv" else b.AveragePool(x, **pool)
        return x

    graph, feeds = make_graph(model, normal(2, 24, 7, 6, dtype=np.float32), dynamic=False)
    session = opruntime.Session(graph, kernels="generated")
    assert_close(session.run(None, feeds), run_graph(graph, feeds), 1e-5)
    launched = [(timing.kernel, timing.nodes[-1].operator) for timing in session._trace(None, feeds)]
    order = [name for kernel, name in launched if kernel.endswith(("Product", "Remap", "Stencil"))]
    assert list(dict.fromkeys(order)) == run.split()
