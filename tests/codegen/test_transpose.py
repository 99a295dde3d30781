"""Generated transposes against NumPy's."""

import numpy as np
import pytest

import opruntime
from tests.support import make_graph


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int16, np.float16, np.float32, np.int64])
@pytest.mark.parametrize(
    "shape", [(2, 3, 37), (2, 37, 3), (1, 32, 4), (3, 2, 16), (2, 17, 35), (2, 483, 19), (1, 500, 3)]
)
def test_blocks_and_short_rows(generated, shape, dtype):
    x = np.random.default_rng(0).integers(0, 2 if dtype == np.bool_ else 100, shape).astype(dtype)
    graph, feeds = make_graph(lambda b, x: b.Transpose(x, perm=[0, 2, 1]), x)
    np.testing.assert_array_equal(opruntime.Session(graph).run(None, feeds)[0], x.transpose(0, 2, 1), strict=True)


def test_a_transposed_output_is_copied_by_generated_code():
    graph, feeds = make_graph(lambda b, x: b.Transpose(x, perm=[2, 0, 1]), np.zeros((90, 80, 3), np.uint8))
    assert [step.kernel for step in opruntime.Session(graph)._trace(None, feeds)] == ["Transpose"]
