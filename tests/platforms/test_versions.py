"""The installed onnx package may be older or newer than the records, and the locale's encoding may not be UTF-8."""

import io
import sys

import numpy as np
import onnx
import pytest

import opruntime
from opruntime import cli
from opruntime.formats.onnx import opsets
from opruntime.ir import onnx_defs, registry


def one_node(text):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 22]> g (float[1] x) => (float[1] y) {{ {text} }}'
    )


def test_a_newer_onnx_changes_no_signature(monkeypatch):
    assert "allowzero" in onnx_defs.schema("Reshape", "").attributes
    monkeypatch.setitem(onnx_defs.DIALECT, "", 13)
    assert "allowzero" not in onnx_defs.schema("Reshape", "").attributes


def test_of_an_unknown_opset_only_what_it_defines_anew_is_refused(monkeypatch):
    monkeypatch.setitem(opsets.NEWEST, "", 21)
    monkeypatch.setattr(opsets, "version", opsets.version.__wrapped__)
    assert opruntime.Session(opruntime.load(one_node("y = Neg(x)"))).run(None, {"x": [1.0]})[0] == -1
    with pytest.raises(opruntime.Error, match="opset 22 defines it anew"):
        opruntime.load(one_node("y = Sin(x)"))


def test_an_operator_that_onnx_lacks_is_absent():
    registry.register("FromTheFuture", kernel=np.negative)
    assert registry.find("FromTheFuture") is None


def test_text_is_written_as_utf8_whatever_the_locale(tmp_path, monkeypatch):
    b = opruntime.Builder()
    opruntime.save(b.build(y=b.Relu(b.input("größe×画像", np.float32, [2]))), tmp_path / "model.onnx")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit):
        cli.main(["draw", str(tmp_path / "model.onnx")])
    assert "größe×画像" in sys.stdout.buffer.getvalue().decode()
