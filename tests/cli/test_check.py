import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import opruntime
from opruntime.tools import checking
from opruntime.tools.comparison import distance

CASE = Path(__file__).parents[1] / "data" / "onnx-cases" / "if_in_loop_reads_outer_scope"
CHAIN = "g (float[4] x) => (float[4] y) { a = Sin(x)  b = Cos(a)  c = Exp(b)  y = Neg(c) }"


def test_a_sound_model_passes_with_its_gradients(cli, layer):
    out = cli("check m.onnx --gradients").out
    assert "matches the NumPy plan" in out and "gradients of 2 values match" in out


def test_saved_data_passes_until_it_is_changed(cli):
    shutil.copytree(CASE, "case")
    assert "matches the saved data" in cli("check case").out
    path = "case/test_data_set_0/output_0.pb"
    tensor = onnx.load_tensor(path)
    onnx.save_tensor(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) + 1, tensor.name), path)
    assert "does not match the saved data" in cli("check case/model.onnx --data case/test_data_set_0", status=1).out


@pytest.mark.parametrize("only_when_fused", [False, True])
def test_the_first_node_that_differs_is_named(cli, write_model, monkeypatch, only_when_fused):
    class FaultySession(opruntime.Session):
        """Its optimised plan gets Cos wrong, or does so unless the value before it is fetched."""

        def run(self, names, feeds):
            if self._settings.kernels == "auto" and not (only_when_fused and "a" in names):
                feeds = {**feeds, "b": np.zeros(4, np.float32)}
            return super().run(names, feeds)

    write_model(CHAIN)
    monkeypatch.setattr(checking, "Session", FaultySession)
    assert "first node that differs is the Cos node of 'b'" in cli("check m.onnx", status=1).out


def test_the_nan_that_reaches_the_output_is_traced(cli, write_model):
    write_model("""g (float[2] x) => (float[2] y) {
        masked = Log(x)  bad = IsNaN(masked)  safe = Where(bad, x, masked)  root = Sqrt(safe)  y = Neg(root) }""")
    for x, status, message in [
        ([-1, 2], 1, "first node that makes one is the Sqrt node of 'root'"),
        ([np.nan, 2], 1, "comes from the feed 'x'"),
        ([3, 2], 0, "no node makes a NaN"),
    ]:
        np.save("x.npy", np.float32(x))
        assert message in cli("check m.onnx -i x.npy", status).out


def test_random_operators_do_not_count_as_differences(cli, write_model):
    write_model("g (float[9] x) => (float[9] y) { noise = RandomNormalLike(x)  y = Add(x, noise) }")
    assert "FAILED" not in cli("check m.onnx").out


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1.0, 9.0], [1.0, 10.0], 0.1),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], 0),
        ([np.nan], [1.0], np.inf),
        ([np.inf], [-np.inf], np.inf),
        ([1.0], [[1.0]], np.inf),
        ([2**60], [2**60 + 1], np.inf),
        (["a"], ["a"], 0),
        ([], [], 0),
        (1.0, 2.0, 0.5),
    ],
)
def test_distance(actual, expected, error):
    assert distance(np.array(actual), np.array(expected)) == pytest.approx(error)
