"""Products whose operands lie or are sized so that they take a kernel of their own."""

import numpy as np
import pytest

import opruntime
from tests.support import make_graph, normal


def kernels_and_result(function, *arrays, threads=2):
    graph, feeds = make_graph(function, *arrays)
    session = opruntime.Session(graph, threads=threads, kernels="generated")
    return [timing.kernel for timing in session._trace(None, feeds)], session.run(None, feeds)[0]


@pytest.mark.parametrize(("depth", "rows", "columns"), [(5, 3, 2), (700, 203, 50), (33, 7, 300)])
def test_a_left_operand_that_lies_by_columns(depth, rows, columns):
    a, b = normal(depth, rows, dtype=np.float32), normal(depth, columns, dtype=np.float32)
    kernels, result = kernels_and_result(lambda builder, a, b: builder.Transpose(a) @ b, a, b)
    assert "TransposedProduct" in kernels
    np.testing.assert_allclose(result, a.T.astype(np.float64) @ b, atol=1e-5 * depth**0.5)
