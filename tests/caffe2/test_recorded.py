"""Every net recorded from real Caffe2 gives its outputs and gradients, by each way in."""

import numpy as np
import onnx
import pytest

import opruntime
from opruntime.caffe2 import workspace
from opruntime.formats.caffe2.reading import read_net
from tests.caffe2.nets import CASES, RECORDED, recorded_net, recording, with_gradient_operators
from tests.support import run_onnxruntime

WITH_GRADIENT_NET = [case for case in CASES if (RECORDED / case / "gradient_net.pbtxt").exists()]


def load(case):
    return opruntime.load(RECORDED / case / "predict_net.pb", init=RECORDED / case / "init_net.pb")


def assert_recorded(case, results):
    """`results` are the output, then the gradients."""
    _, outputs, gradients = recording(case)
    expected = [*outputs.items(), *gradients.items()]
    assert len(results) == len(expected)
    for result, (blob, array), tolerance in zip(results, expected, [1e-4] + [1e-3] * len(gradients)):
        np.testing.assert_allclose(result, array, rtol=tolerance, atol=tolerance / 10, err_msg=blob, strict=True)


@pytest.mark.parametrize("case", CASES)
def test_load_and_grad(case, kernels):
    inputs, (y,), gradients = recording(case)
    backward = opruntime.grad(load(case), of={y: f"{y}_grad"}, wrt=list(gradients))
    assert_recorded(case, opruntime.Session(backward, kernels=kernels).run(None, inputs))


@pytest.mark.parametrize("case", CASES)
def test_onnx_conversion(case):
    inputs, outputs, gradients = recording(case)
    ((y, expected),), graph = outputs.items(), load(case)
    model = opruntime.to_onnx(graph)
    onnx.checker.check_model(model, full_check=True)
    (result,) = run_onnxruntime(model, {blob: x for blob, x in inputs.items() if blob != f"{y}_grad"})
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)
    backward = opruntime.grad(graph, of={y: f"{y}_grad"}, wrt=list(gradients))
    assert_recorded(case, run_onnxruntime(opruntime.to_onnx(backward), inputs))


@pytest.mark.parametrize("case", CASES)
def test_workspace(case):
    inputs, (y,), gradients = recording(case)
    net, gradient_blobs = with_gradient_operators(case)
    workspace.RunNetOnce(recorded_net(case, "init_net"))
    for blob, array in inputs.items():
        workspace.FeedBlob(blob, array)
    workspace.CreateNet(net)
    workspace.RunNet(net)
    assert_recorded(case, workspace.FetchBlobs([y, *(gradient_blobs[blob] for blob in gradients)]))


@pytest.mark.parametrize("case", CASES)
def test_a_net_with_gradient_operators_saves_and_loads(case):
    inputs, (y,), gradients = recording(case)
    net, gradient_blobs = with_gradient_operators(case)
    graph = opruntime.load(net.Proto().SerializeToString(), init=recorded_net(case, "init_net"))
    results = opruntime.Session(graph, kernels="numpy").run([y, *(gradient_blobs[blob] for blob in gradients)], inputs)
    assert_recorded(case, results)


@pytest.mark.parametrize("case", WITH_GRADIENT_NET)
def test_gradient_operators_are_the_ones_that_caffe2_writes(case):
    def summary(net):
        return [(op.type, op.input[:], op.output[:], op.arg[:], op.is_gradient_op) for op in net.op]

    theirs = read_net(RECORDED / case / "gradient_net.pbtxt")
    assert summary(with_gradient_operators(case)[0].Proto()) == summary(theirs)


@pytest.mark.parametrize("case", WITH_GRADIENT_NET)
def test_text_and_binary_nets_agree(case):
    assert read_net(RECORDED / case / "predict_net.pbtxt") == recorded_net(case)
