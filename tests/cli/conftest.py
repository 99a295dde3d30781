import shlex
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import opruntime
from opruntime.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process, and holds it to the expected exit status."""

    def run(line, status=0, warns=False):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        outcome = Outcome(stop.value.code or 0, *capsys.readouterr())
        assert outcome.status == status, outcome
        assert status or warns or not outcome.err
        return outcome

    return run


@pytest.fixture
def write_model():
    """Saves a graph in ONNX's text syntax as m.onnx."""

    def write(text, opset=21):
        header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3, "vendor": 1]>'
        onnx.save(onnx.parser.parse_model(header + text), "m.onnx")

    return write


@pytest.fixture
def layer():
    """Saves y = tanh(x @ w) as m.onnx and an input as x.npy, and gives x and w."""
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 3), np.float32), rng.standard_normal((3, 4), np.float32)
    b = opruntime.Builder()
    h = b.MatMul(b.input("x", np.float32, ["batch", 3]), b.constant(w, "w"), name="h")
    opruntime.save(b.build(y=b.Tanh(h)), "m.onnx")
    np.save("x.npy", x)
    return x, w
