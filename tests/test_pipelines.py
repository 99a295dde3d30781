"""scikit-learn pipelines as skl2onnx exports them."""

import pytest

import opruntime
from benchmarks.sources.pipelines import PIPELINES
from tests.support import assert_close, run_onnxruntime


def as_arrays(outputs):
    """ZipMap's output as its keys and its values."""
    arrays = []
    for y in outputs:
        arrays += [[list(row) for row in y], [list(row.values()) for row in y]] if isinstance(y, list) else [y]
    return arrays


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_and_its_export_match_onnxruntime(name):
    model, feeds = PIPELINES[name](150, 40)
    graph, expected = opruntime.load(model), as_arrays(run_onnxruntime(model, feeds))
    assert_close(as_arrays(opruntime.Session(graph).run(None, feeds)), expected, 1e-4)
    assert_close(as_arrays(run_onnxruntime(opruntime.to_onnx(graph), feeds)), expected, 1e-4)
