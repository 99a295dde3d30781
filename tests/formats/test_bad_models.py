"""A bad file or model is an Error that names the cause."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opruntime
from tests.formats.models import parse


def refused(model, message):
    with pytest.raises(opruntime.Error, match=message):
        opruntime.load(model)


def with_tensor(**fields):
    model = parse("g () => (float[?] w) {}")
    model.graph.initializer.add(**{"name": "w", "data_type": onnx.TensorProto.FLOAT, "dims": [2], **fields})
    return model


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("m.onnx", b"", "is empty"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        ("m.onnx", b"<!DOCTYPE html>", "not an ONNX model"),
        ("m.onnx", b"\x08\x07", "holds no graph"),
        ("m.json", b"{", "not an ONNX model"),
        ("m.textproto", b"\xff\xfe", "not an ONNX model"),
        ("m.onnxtxt", b"g (", "not an ONNX model"),
    ],
)
def test_files_that_hold_no_model(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    refused(tmp_path / name, message)


def test_sources_that_are_no_file(tmp_path):
    refused(tmp_path, "is a directory")
    refused(tmp_path / "absent.onnx", "absent.onnx' does not exist")
    refused(None, "not NoneType")


@pytest.mark.parametrize("count", [8, 100_000])
def test_truncated_files(count):
    data = with_tensor(dims=[count], raw_data=bytes(4 * count)).SerializeToString()
    for length in (9, len(data) // 3, len(data) - 1):
        refused(data[:length], "truncated")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x, z) z = Neg(y)", "cycle"),
        ("y = Neg(y)", "cycle"),
        ("y = Neg(x) y = Abs(x)", "'y' is given to two values"),
        ("y = Neg(nowhere)", "Neg node of 'y'.*'nowhere'"),
        ("z = Neg(x)", "'y' is needed"),
        ("y = Add(x)", "input B is missing"),
        ("y, z = Neg(x)", "outputs"),
        ('y = Softmax <axis = "last"> (x)', "axis must be of type INT"),
        ("y = Softmax <axes = 0> (x)", "Did you mean 'axis'"),
        ('y = GlobalMaxPool <order = "NHWC"> (x)', "no attribute 'order'"),
        ("y = Constant()", "exactly one"),
        ("[first] y = Transpose <perm = [4]> (x)", r"^node 'first' \(Transpose\): (?!node)"),
        ("y = opruntime.StopGradient(x)", "not supported"),
    ],
)
def test_bad_graphs(nodes, message):
    refused(parse(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"), message)


def test_unknown_opset():
    refused(parse("g (float x) => (float y) { y = Neg(x) }", opset=99), "opset 99")


def test_one_error_lists_every_unsupported_operator():
    model = parse("""g (bool c) => (float y) {
        a = Wobble(c)
        y = If <then_branch = t () => (float b) { b = com.vendor.Fused(a) }, else_branch = e () => (float a) {}> (c)
    }""")
    refused(model, "'Wobble', 'com.vendor.Fused'.*opruntime.custom_operator")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"raw_data": bytes(7)}, "takes 8 bytes, but it has 7"),
        ({"raw_data": bytes(40_000)}, "takes 8 bytes, but it has 40,000"),
        ({"float_data": [1, 2, 3]}, "tensor 'w'"),
        ({"dims": [-1], "float_data": [1]}, "negative size"),
        ({"dims": [2**62, 2**62]}, "tensor_bytes"),
        ({"dims": [0, 2**62, 2**62]}, "tensor 'w'"),
        ({"data_type": 99}, "not an element type"),
        ({"data_type": onnx.TensorProto.STRING, "string_data": [b"\xff", b""]}, "utf-8"),
    ],
)
def test_bad_tensors(fields, message):
    refused(with_tensor(**fields).SerializeToString(), message)


@pytest.mark.parametrize(("indices", "shape"), [([9], [3]), ([-1], [3]), ([[0, 3]], [3, 3]), ([0], [2**40])])
def test_bad_sparse_tensors(indices, shape):
    model = parse("g () => (float[?] w) {}")
    parts = numpy_helper.from_array(np.ones(1, np.float32), "w"), numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, shape))
    refused(model, "sparse tensor 'w'")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../elsewhere"}, "outside the model's folder"),
        ({"location": "{root}/elsewhere"}, "outside the model's folder"),
        ({"location": "link"}, "outside the model's folder"),
        ({"location": "absent.bin"}, "'absent.bin' is missing"),
        ({"location": "data", "offset": "4"}, "8 bytes at offset 4"),
        ({"location": "data", "offset": "-8"}, "offset -8"),
        ({"location": "data", "length": "4"}, "takes 8 bytes"),
    ],
)
def test_bad_external_data(tmp_path, entries, message):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "data").write_bytes(bytes(8))
    (tmp_path / "elsewhere").write_bytes(bytes(8))
    (folder / "link").symlink_to(tmp_path / "elsewhere")
    listed = [{"key": key, "value": value.format(root=tmp_path)} for key, value in entries.items()]
    model = with_tensor(data_location=onnx.TensorProto.EXTERNAL, external_data=listed)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    refused(folder / "m.onnx", message)
    refused(model, "must be loaded from its path")


def _calls(levels, body, last="y = Neg(x)"):
    """A model in which each function runs `body`, where NEXT is the function after it."""
    bodies = [body.replace("NEXT", f"local.f{level + 1}") for level in range(levels)] + [last]
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    functions = " ".join(f"{header} f{level} (x) => (y) {{ {text} }}" for level, text in enumerate(bodies))
    return parse("g (float x) => (float y) { y = local.f0(x) }", functions=functions)


def test_function_limits(monkeypatch):
    refused(_calls(2, "y = NEXT(x)", last="y = local.f0(x)"), "calls itself")
    refused(_calls(25, "h = NEXT(x) y = NEXT(h)"), "expanded_nodes")
    refused(_calls(40, "y = NEXT(x)"), "nesting_depth")
    monkeypatch.setattr(opruntime.limits, "nesting_depth", 50)
    assert len(opruntime.load(_calls(40, "y = NEXT(x)")).nodes) == 1
