"""Holding a graph that is wholly generated code to the NumPy tier."""

import numpy as np

import opruntime
from tests.support import assert_close, make_graph, run_graph


def integers(low, high, *shape, dtype=np.int64):
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


def agree(function, *arrays, tolerance=0, dynamic=(False, True)):
    """The session refuses to compute in NumPy, and a fault would show as steps without a kernel."""
    for symbolic in dynamic:
        graph, feeds = make_graph(function, *arrays, dynamic=symbolic)
        session = opruntime.Session(graph, threads=3, kernels="generated")
        assert_close(session.run(None, feeds), run_graph(graph, feeds), tolerance)
        assert any(step.kernel for step in session._trace(None, feeds))
