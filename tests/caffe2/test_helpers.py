"""ModelHelper, brew, optimizer, net.Python, utils, net_drawer and mobile_exporter."""

import shutil

import numpy as np
import pytest

import opruntime
from opruntime.caffe2 import brew, caffe2_pb2, core, model_helper, net_drawer, optimizer, utils, workspace
from opruntime.caffe2.model_helper import ModelHelper
from opruntime.caffe2.predictor import mobile_exporter
from tests.caffe2 import helper_scripts
from tests.caffe2.nets import floats
from tests.support import assert_close, run_onnxruntime


@pytest.mark.parametrize(("layers", "order", "update"), helper_scripts.CASES)
def test_training_matches_caffe2(layers, order, update):
    actual = helper_scripts.train((brew, model_helper, optimizer, workspace), layers, order, update)
    with np.load(helper_scripts.RECORDING) as recorded:
        assert actual.keys() == {name for name in recorded if name.startswith(f"{update}/")}
        for name, array in actual.items():
            np.testing.assert_allclose(array, recorded[name], rtol=1e-4, atol=1e-5, err_msg=name, strict=True)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_a_script_builds_trains_and_exports_a_cnn(order):
    def add_layers(model, is_test):
        x = brew.conv(model, "data", "conv", dim_in=1, dim_out=4, kernel=3, pad=1)
        x = brew.relu(model, brew.spatial_bn(model, x, "bn", 4, is_test=is_test, momentum=0.5), "relu")
        x = brew.dropout(model, brew.max_pool(model, x, "pool", kernel=2, stride=2), "drop", ratio=0.1, is_test=is_test)
        return brew.softmax(model, brew.fc(model, x, "fc", dim_in=16, dim_out=2), "softmax")

    labels = np.arange(16, dtype=np.int32) % 2
    images = floats(16, 4, 4) * 0.3 + 5
    images[labels == 1, :2] += 2
    images = images[:, None] if order == "NCHW" else images[..., None]

    train = ModelHelper(name="train", arg_scope={"order": order})
    train.param_init_net.Proto().device_option.random_seed = 1
    loss = train.AveragedLoss(train.LabelCrossEntropy([add_layers(train, False), "label"], "xent"), "loss")
    train.AddGradientOperators([loss])
    optimizer.build_adam(train, base_learning_rate=0.05)
    workspace.RunNetOnce(train.param_init_net)
    workspace.blobs.update(data=images, label=labels)
    workspace.CreateNet(train.net)
    workspace.RunNet(train.net, 40)

    deploy = ModelHelper(name="deploy", arg_scope={"order": order}, init_params=False)
    add_layers(deploy, True)
    workspace.RunNetOnce(deploy.param_init_net)
    workspace.RunNetOnce(deploy.net)
    expected = workspace.FetchBlob("softmax")
    np.testing.assert_array_equal(expected.argmax(1), labels)

    init_net, predict_net = (
        net.SerializeToString() for net in mobile_exporter.Export(workspace, deploy.net, deploy.params)
    )
    workspace.ResetWorkspace()
    assert_close(workspace.Predictor(init_net, predict_net).run([images]), [expected])
    model = opruntime.to_onnx(opruntime.load(predict_net, init=init_net))
    assert_close(run_onnxruntime(model, {"data": images}), [expected])


def test_keywords_come_from_the_call_then_the_scopes_then_the_model():
    model = ModelHelper(arg_scope={"order": "NHWC", "use_cudnn": True})
    with brew.arg_scope([brew.conv], kernel=3, weight_init=("ConstantFill", {"value": 2.0})) as saved:
        brew.conv(model, "x", "a", 1, 2)
        with brew.arg_scope(brew.conv, order="NCHW"), core.NameScope("inner"):
            brew.conv(model, "x", "b", 1, 2)
            brew.conv(model, "x", "c", 1, 2, 5, order="NHWC")
    with brew.arg_scope(saved):
        assert brew.conv(model, "y", "a", 1, 2) == "a"  # shares its parameters
    brew.conv(model, "x", "d", 1, 2, 1)
    workspace.RunNetOnce(model.param_init_net)
    shapes = {str(blob): workspace.FetchBlob(blob).shape for blob in model.weights}
    assert shapes == {"a_w": (2, 3, 3, 1), "inner/b_w": (2, 1, 3, 3), "inner/c_w": (2, 5, 5, 1), "d_w": (2, 1, 1, 1)}
    assert (workspace.FetchBlob("inner/b_w") == 2).all() and (workspace.FetchBlob("d_w") != 2).all()
    assert model.GetParams("inner") == ["inner/b_w", "inner/b_b", "inner/c_w", "inner/c_b"]


def test_python_operators_run_between_graphs_and_have_gradients():
    def product(inputs, outputs):
        outputs[0].feed(inputs[0].data * inputs[1].data)

    def gradient(inputs, outputs):
        x, factor, _y, dy = inputs
        outputs[0].reshape(x.shape)
        outputs[0].data[...] = dy.data * factor.data

    net, x = core.Net("python"), floats(2, 3)
    y = net.Python(product, gradient, grad_input_indices=[0])([net.Sqr("x", "square"), "factor"], "y")
    net.Python(lambda _, out, ws: out[0].feed(ws.blobs["y"].fetch().sum()), pass_workspace=True)([], "total")
    gradients = net.AddGradientOperators([y.Scale([], "z", scale=3.0)])
    workspace.blobs.update(x=x, factor=x)
    workspace.CreateNet(net)
    for factor in (2, 5):
        workspace.FeedBlob("factor", np.float32(factor))
        workspace.RunNet(net)
        assert_close(workspace.FetchBlobs(["total", gradients["x"]]), [(x * x).sum() * factor, 6 * x * factor])
    with pytest.raises(opruntime.Error, match="only in a workspace"):
        opruntime.load(net.Proto())


@pytest.mark.parametrize(
    ("function", "message"), [(lambda *_: None, "did not fill the output 'y'"), (lambda *_: 1 / 0, "ZeroDivisionError")]
)
def test_a_python_operator_that_fails_is_named(function, message):
    net = core.Net("failing")
    net.Python(function)(net.ConstantFill([], "x", shape=[1]), "y")
    with pytest.raises(RuntimeError, match=rf"operator 1 \(Python 'y'\).*{message}"):
        workspace.RunNetOnce(net)
    with pytest.raises(RuntimeError, match="second function"):
        net.AddGradientOperators(["y"])


def test_print_and_summarize(tmp_path, capsys):
    workspace.ResetWorkspace(tmp_path / "logs")
    net = core.Net("logging")
    x = net.GivenTensorFill([], "a/x", shape=[3], values=[1.0, 2.0, 3.0])
    net.Print(x, [], limit=2)
    net.Summarize(x, [], to_file=1)
    workspace.RunNetOnce(net)
    workspace.ResetWorkspace(".")
    assert capsys.readouterr().err == "Print a/x: 1.0 2.0\n"
    assert (tmp_path / "logs" / "blobs.log").read_text() == "Summarize a/x: 1.0 3.0 2.0 1.0\n"


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "i2", "u2", "i4", "i8", "?", "O"])
@pytest.mark.parametrize("shape", [(), (2, 3), (0, 2)])
def test_tensors_convert_both_ways(dtype, shape):
    array = np.full(shape, "é", object) if dtype == "O" else np.asarray(abs(floats(*shape)) * 9).astype(dtype)
    tensor = caffe2_pb2.TensorProto.FromString(utils.NumpyArrayToCaffe2Tensor(array, "x").SerializeToString())
    assert tensor.name == "x"
    np.testing.assert_array_equal(utils.Caffe2TensorToNumpyArray(tensor), array, strict=True)


def test_drawing():
    net = core.Net("drawn")
    net.Add([net.Relu('"x"', "a"), net.Relu(net.Relu("a", "b"), "b")], "c")
    full = net_drawer.GetPydotGraph(net.Proto().op, "drawn", rankdir="LR")
    assert (full.to_string().count("octagon"), full.to_string().count("->")) == (5, 9)
    assert r'"\"x\""' in full.to_string()
    assert "op0 -> op3" in net_drawer.GetPydotGraphMinimal(net).to_string()
    assert "op0 -> op3" not in net_drawer.GetPydotGraphMinimal(net, minimal_dependency=True).to_string()
    if shutil.which("dot"):
        assert full.create_png().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: model.TensorProtosDBInput([], ["x"], batch_size=1, db="d", db_type="lmdb"), "FeedBlob"),
        (lambda model: brew.db_input(model, ["x"], 1, "d", "lmdb"), "FeedBlob"),
        (lambda model: model.net.CreateDB([], "reader"), "FeedBlob"),
        (lambda model: optimizer.build_sgd(model, 0.1), "AddGradientOperators first"),
        (lambda model: optimizer.build_sgd(model, 0.1, lars=0.5), "no option 'lars'"),
        (lambda model: brew.fc(model, "x", "y", 3, 3), r"has the shape \[3, 2\]"),
        (lambda model: brew.fc(model.net, "x", "z", 3, 3), "ModelHelper first"),
        (lambda model: mobile_exporter.Export(workspace, model.net, []), "param_init_net first"),
    ],
)
def test_mistakes(use, message):
    model = ModelHelper()
    brew.fc(model, "x", "y", 2, 3)
    with pytest.raises(opruntime.Error, match=message):
        use(model)
