"""Reading nets from files, finding their inputs, and naming what is wrong with bad ones."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import opruntime
from opruntime.caffe2 import core
from opruntime.formats.caffe2 import messages, operators
from tests.caffe2.nets import RECORDED, floats, recorded_net, recording
from tests.support import assert_close

ROOT, CASE = Path(__file__).parents[2], "net_lenet_nchw"
PREDICT, INIT = RECORDED / CASE / "predict_net.pb", RECORDED / CASE / "init_net.pb"
TEXT = PREDICT.with_suffix(".pbtxt").read_text()


def assert_is_lenet(graph):
    inputs, outputs, _ = recording(CASE)
    session = opruntime.Session(graph, kernels="numpy")
    assert [info.name for info in session.get_inputs()] == ["data"]
    assert_close(session.run(None, {"data": inputs["data"]}), [outputs["softmax"]])


def test_the_proto_file_is_current():
    advice = "run: python -m opruntime.formats.caffe2.messages > schemas/caffe2.proto"
    assert (ROOT / "schemas" / "caffe2.proto").read_text() == messages.proto_source(), advice


def test_the_docs_list_every_operator():
    listed = set(re.findall(r"\w+", (ROOT / "docs" / "caffe2.md").read_text()))
    assert {re.sub(r"([123]D)?(Gradient)?$", "", name) for name in operators.translations().keys() - listed} <= listed


@pytest.mark.parametrize("path", [PREDICT, INIT])
def test_nets_are_written_as_caffe2_wrote_them(path):
    assert messages.NetDef.FromString(path.read_bytes()).SerializeToString() == path.read_bytes()


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", " ").encode(),
        f"{TEXT}device_option {{ device_type: 1 cuda_gpu_id: 0 }} # it's old".encode(),
    ],
    ids=["crlf", "bom", "utf-16", "one line", "old field"],
)
def test_text_as_editors_save_it(tmp_path, data):
    (path := tmp_path / "net.pbtxt").write_bytes(data)
    assert_is_lenet(opruntime.load(path, init=INIT))
    with pytest.warns(UserWarning, match="no init net.*conv1_w"):
        assert len(opruntime.load(path).inputs) == 9


@pytest.mark.parametrize(
    "dummy",
    [
        core.CreateOperator("ConstantFill", [], "data", shape=[1]),
        core.CreateOperator("GivenTensorFill", [], "data", shape=[1, 1], values=[0.0]),
    ],
)
def test_data_listed_last_and_filled_with_a_dummy(dummy):
    net, init = recorded_net(CASE), recorded_net(CASE, "init_net")
    net.external_input[:] = [*net.external_input[1:], "unused_queue", "data"]
    init.op.append(dummy)
    assert_is_lenet(opruntime.load(net, init=init))


def test_a_constant_of_one_element_is_no_dummy():
    net, init = core.Net("net"), core.Net("init")
    init.ConstantFill([], "two", shape=[1], value=2.0)
    net.Mul(["two", "x"], "y")
    graph = opruntime.load(net.Proto(), init=init.Proto())
    assert ([value.name for value in graph.inputs], list(graph.weights)) == (["x"], ["two"])


def test_shapes(tmp_path):
    assert opruntime.load(PREDICT, init=INIT).inputs[0].shape == (None,) * 4
    assert opruntime.load(PREDICT, init=INIT, shapes={"data": ["n", 1, 28, 28]}).outputs[0].shape == ("n", 10)
    (info := tmp_path / "value_info.json").write_text(json.dumps({"data": [1, [3, 1, 28, 28]]}), "utf-8-sig")
    assert opruntime.load(PREDICT, init=INIT, shapes=info).outputs[0].shape == (3, 10)
    assert opruntime.load(shutil.copy(PREDICT, tmp_path), init=INIT).outputs[0].shape == (3, 10)


def test_reused_blobs():
    net, x = core.Net("net"), floats(5)
    net.Negative("b0", "b1").Relu([], "b1").Scale([], "b0", scale=2.0)
    session = opruntime.Session(opruntime.load(net.Proto()), kernels="numpy")
    assert [info.name for info in session.get_outputs()] == ["b0_v1"]
    assert_close(session.run(["b1_v1", "b1", "b0_v1"], {"b0": x}), [-x, np.maximum(-x, 0), np.maximum(-2 * x, 0)])


def changed(change, name="predict_net"):
    change(net := recorded_net(CASE, name))
    return net


@pytest.mark.parametrize(
    ("net", "options", "cause"),
    [
        (INIT, {"init": PREDICT}, "swapped"),
        (INIT, {}, "is an init net"),
        (PREDICT, {"init": PREDICT}, "is it a predict net"),
        (PREDICT, {"init": changed(lambda net: net.op.pop(0), "init_net")}, "does not fill the weight 'conv1_w'"),
        (changed(lambda net: setattr(net.op[1], "type", "MaxPol")), {"init": INIT}, "'MaxPol'.*'MaxPool'"),
        (changed(lambda net: net.external_output.append("lost")), {"init": INIT}, "'lost', which no operator writes"),
        (changed(lambda net: net.op.pop(1)), {"init": INIT}, "'pool1', which is no external input"),
        (changed(lambda net: net.op[0].arg.add(name="kernel", i=9)), {"init": INIT}, "'kernel' is given twice"),
        (PREDICT, {"init": INIT.read_bytes()[:-9]}, "truncated"),
        (PREDICT.read_bytes()[:99], {}, "Caffe2 net, it is truncated"),
        (b"\x08\x0a", {"init": INIT}, "if it is an ONNX model"),
        (PREDICT, {"init": INIT, "shapes": {"date": [1]}}, "Did you mean 'data'"),
        (PREDICT, {"init": INIT, "shapes": {"data": [1, 3, 28, 28]}}, "conv1.*channels"),
    ],
)
def test_messages_name_the_cause(net, options, cause):
    with pytest.raises(opruntime.Error, match=cause):
        opruntime.load(net, **options)
