"""Recorded corners of float16, of files that bend the rules, and of ONNX Runtime's own operators."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import opruntime
from tests.support import run_onnxruntime

CASES = sorted((Path(__file__).parents[1] / "data" / "field-cases").iterdir())
each_case = pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)


def arrays(folder, role):
    tensors = map(onnx.load_tensor, sorted(folder.glob(f"test_data_set_0/{role}_*.pb")))
    return [(tensor.name, onnx.numpy_helper.to_array(tensor)) for tensor in tensors]


def assert_as_recorded(outputs, folder):
    for actual, (_, expected) in zip(outputs, arrays(folder, "output"), strict=True):
        rtol, atol = (5e-3, 1e-3) if expected.dtype == np.float16 else (1e-4, 1e-5)
        np.testing.assert_allclose(actual, expected, rtol, atol, strict=True)


@each_case
def test_case_before_and_after_export(folder, kernels):
    graph = opruntime.load(folder / "model.onnx")
    for version in (graph, opruntime.load(opruntime.to_onnx(graph))):
        assert_as_recorded(opruntime.Session(version, kernels=kernels).run(None, dict(arrays(folder, "input"))), folder)


@each_case
def test_export_is_standard_and_runs_elsewhere(folder):
    model = opruntime.to_onnx(opruntime.load(folder / "model.onnx"))
    onnx.checker.check_model(model, full_check=True)
    assert {entry.domain for entry in model.opset_import} <= {"", "ai.onnx.ml"}
    assert_as_recorded(run_onnxruntime(model, dict(arrays(folder, "input"))), folder)
