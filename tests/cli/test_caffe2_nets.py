from pathlib import Path

import numpy as np
import onnxruntime
import pytest

NET = "predict_net.pbtxt --init init_net.pbtxt"


@pytest.fixture(autouse=True)
def _net(_in_empty_folder):
    Path("predict_net.pbtxt").write_text("""
        name: "net" external_input: "data" external_input: "w" external_input: "b" external_output: "y"
        op { type: "FC" input: "data" input: "w" input: "b" output: "y" }
        op { type: "Relu" input: "y" output: "y" }""")
    Path("init_net.pbtxt").write_text("""
        op { type: "GivenTensorFill" output: "w"
             arg { name: "shape" ints: [2, 2] } arg { name: "values" floats: [1, 2, -3, -4] } }
        op { type: "GivenTensorFill" output: "b"
             arg { name: "shape" ints: 2 } arg { name: "values" floats: [0.5, 0] } }""")


def test_converting_and_running(cli):
    data = np.float32([[1, 10]])
    np.save("data.npy", data)
    cli(f"run {NET} --input data.npy --output y.npy")
    cli(f"convert {NET} --shape data=batch,2 --output model.onnx")
    (converted,) = onnxruntime.InferenceSession("model.onnx").run(None, {"data": data})
    assert np.load("y.npy").tolist() == converted.tolist() == [[21.5, 0]]


@pytest.mark.parametrize("command", ["inspect", "draw", "profile", "grad --of y --wrt w -o backward.onnx"])
def test_the_other_commands(cli, command):
    assert "float32[7, 2]" in cli(f"{command} {NET} --shape data=7,2").out


def test_a_warning_is_one_plain_line(cli):
    warning, error = cli("run predict_net.pbtxt --input absent.npy", status=1).err.splitlines()
    assert warning.startswith("warning: no init net") and error.startswith("error: ")
