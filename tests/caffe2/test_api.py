"""`core` and `workspace`, as scripts use them."""

import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import opruntime
from opruntime.caffe2 import _running, core, gradient_checker, workspace
from tests.caffe2.nets import floats, operator, recorded_net, recording
from tests.support import assert_close

X = floats(2, 3)


def raises(kind, cause):
    return pytest.raises(kind, match=cause, check=lambda error: isinstance(error, opruntime.Error))


def test_names():
    net = core.Net("named")
    assert core.Net("named").Name() == "named_1"
    assert [net.Relu("x"), net.Relu("x")] == ["named/Relu", "named/Relu_2"]
    assert net.Concat(["x", "x"], 2) == ("named/Concat:0", "named/Concat:1")
    with core.NameScope("a"), core.NameScope("b"):
        assert core.BlobReference("x", net).Add("w", "y") == "a/b/y"
    assert net.Proto().op[-1].input == net.Proto().external_input == ["x", "a/b/w"]
    with raises(AttributeError, "Did you mean 'Relu'"):
        net.Rellu("x")


def test_blobs_are_copies_in_their_own_workspace():
    array = np.arange(3, dtype=np.int16)
    workspace.FeedBlob("x", array)
    array[0] = workspace.FetchBlob("x")[1] = 9
    workspace.SwitchWorkspace("other", True)
    with raises(RuntimeError, "no blob 'x'"):
        workspace.FetchBlob("x")
    workspace.SwitchWorkspace("default")
    assert workspace.Blobs() == ["x"]
    np.testing.assert_array_equal(workspace.FetchBlob("x"), np.int16([0, 1, 2]), strict=True)


def test_creating_nets():
    net = core.Net("counter")
    net.Iter("count", "count")
    with raises(RuntimeError, "no blob 'count'"):
        workspace.CreateNet(net)
    with raises(RuntimeError, "CreateNet first"):
        workspace.RunNet(net)
    workspace.FeedBlob("count", np.int64([0]))
    workspace.CreateNet(net)
    with raises(RuntimeError, "overwrite=True"):
        workspace.CreateNet(net)
    assert workspace.CreateNet(net, overwrite=True) and workspace.RunNet(net.Name(), 3)
    assert workspace.FetchBlob("count") == [3]


def test_run_net_keeps_its_plan_and_sees_new_weights():
    net = core.Net("layer")
    net.FC(["x", "w", "b"], "hidden").Relu([], "y")
    for blob, array in {"x": X, "w": X, "b": X[:, 0]}.items():
        workspace.FeedBlob(blob, array)
    workspace.CreateNet(net)
    with mock.patch.object(_running, "Session", wraps=opruntime.Session) as planned:
        for batch, weights, plans in [(1, None, 1), (4, None, 1), (2, -X, 2), (3, X * 2, 2)]:
            workspace.FeedBlob("x", x := floats(batch, 3))
            if weights is not None:
                workspace.FeedBlob("w", weights)
            workspace.RunNet(net)
            workspace.FeedBlob("x", x * 0)  # too late to matter
            hidden = x @ workspace.FetchBlob("w").T + X[:, 0]
            assert_close(workspace.FetchBlobs(["hidden", "y"]), [hidden, np.maximum(hidden, 0)])
            assert planned.call_count == plans


def test_fillers_draw_afresh_and_their_blobs_agree():
    net, draws = core.Net("noise"), []
    net.GaussianFill([], "noise", shape=[8]).Negative([], "y")
    workspace.CreateNet(net)
    for _ in range(2):
        workspace.RunNet(net)
        draws.append(workspace.FetchBlob("noise"))
        assert_close(workspace.FetchBlob("y"), -draws[-1])
    assert not np.array_equal(*draws)


def test_predictor_binds_a_list_to_data_that_is_listed_last():
    net, (inputs, outputs, _) = recorded_net("net_lenet_nchw"), recording("net_lenet_nchw")
    net.external_input.reverse()
    init = recorded_net("net_lenet_nchw", "init_net")
    predictor = workspace.Predictor(init.SerializeToString(), net.SerializeToString())
    for given in ([inputs["data"]], {"data": inputs["data"]}):
        assert_close(predictor.run(given), [outputs["softmax"]])
    assert workspace.Blobs() == []
    with raises(RuntimeError, "swapped"):
        workspace.Predictor(net, init)


def test_inference_leaves_out_what_it_cannot_tell():
    net = core.Net(recorded_net("net_lenet_nchw"))
    net.Relu("unknown", "pool1")
    shapes, types = workspace.InferShapesAndTypes(
        [recorded_net("net_lenet_nchw", "init_net"), net], {"data": [5, 1, 28, 28]}
    )
    assert (shapes["conv1"], shapes["softmax"], types["softmax"]) == ([5, 4, 24, 24], [5, 10], core.DataType.FLOAT)
    assert "pool1" not in shapes


def gradient_of_x(net, ys):
    gradients = net.AddGradientOperators(ys)
    workspace.FeedBlob("x", X)
    workspace.RunNetOnce(net)
    return workspace.FetchBlob(gradients["x"])


def test_a_shared_gradient_blob_is_not_overwritten():
    net = core.Net("residual")
    net.Scale("x", "h", scale=2.0).Tanh([], "h").Copy([], "y").Scale([], "y", scale=3.0).Sum(["x", "x"], "y")
    assert_close(gradient_of_x(net, ["y"]), 6 * (1 - np.tanh(2 * X) ** 2) + 2)


def test_a_seed_may_have_a_short_name_and_its_blob_other_readers():
    net = core.Net("seeded")
    net.Mul(["x", "x"], "y").Negative([], "z")
    workspace.FeedBlob("dy", X)
    assert_close(gradient_of_x(net, {"y": "dy", "z": None}), 2 * X * (X - 1))


def test_stop_gradient():
    net = core.Net("stopped")
    net.Scale("x", "h", scale=2.0).StopGradient([], "h").Mul("x", "y")
    assert_close(gradient_of_x(net, ["y"]), 2 * X)
    net = core.Net("unread")
    net.StopGradient("x", "unread")
    with raises(ValueError, "nothing reads"):
        net.AddGradientOperators([net.Relu("x", "y")])


def test_a_gradient_that_needs_an_overwritten_blob():
    net = core.Net("overwritten")
    net.Relu("x", "x").Dropout([], ["x", "mask"], is_test=0)
    with raises(RuntimeError, "Relu.*'x', which is overwritten"):
        net.AddGradientOperators(["x"])
    assert len(net.Proto().op) == 2


def test_the_checker_sees_a_kink():
    checker = gradient_checker.GradientChecker(0.5, 1e-3)
    agrees, gradient, estimate = checker.CheckSimple(operator("Relu", 1), [np.float32([0, 2])], 0, [0])
    assert not agrees
    assert_close([gradient, estimate], [[0.0, 2.0], [0.125, 2.0]])


def test_lenet_learns():
    script = runpy.run_path(str(Path(__file__).parents[2] / "graphs" / "lenet_caffe2.py"))
    assert script["main"]() > 0.9


def test_a_net_lists_its_external_blobs():
    net = core.Net("listed")
    y = net.Relu(net.AddExternalInput("x"), "y")
    net.AddExternalOutput(y, y)
    assert (net.external_inputs, net.external_outputs) == (["x"], ["y"])
    with pytest.raises(opruntime.Error, match="no blob 'z'"):
        net.AddExternalOutput("z")
