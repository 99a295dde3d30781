"""The nets recorded from real Caffe2, and shorthand for making others."""

from pathlib import Path

import numpy as np

from opruntime.caffe2 import caffe2_pb2, core, workspace
from tests.support import normal

RECORDED = Path(__file__).parent.parent / "data" / "caffe2"
CASES = sorted(path.name for path in RECORDED.iterdir() if path.is_dir())


def recording(case):
    """The inputs with the output's gradient, the output, and the gradients by blob."""
    return [dict(np.load(RECORDED / case / f"{name}.npz")) for name in ("inputs", "outputs", "grads")]


def recorded_net(case, name="predict_net"):
    return caffe2_pb2.NetDef.FromString((RECORDED / case / f"{name}.pb").read_bytes())


def with_gradient_operators(case):
    (y,) = recording(case)[1]
    net = core.Net(recorded_net(case))
    return net, net.AddGradientOperators({y: net.AddExternalInput(f"{y}_grad")})


def floats(*shape, seed=0):
    return normal(*shape, dtype=np.float32, seed=seed)


def operator(type_, input_count, output_count=1, /, **arguments):
    inputs, outputs = [f"x{i}" for i in range(input_count)], [f"y{i}" for i in range(output_count)]
    return core.CreateOperator(type_, inputs, outputs, **arguments)


def run_operator(type_, *arrays, outputs=1, **arguments):
    op = operator(type_, len(arrays), outputs, **arguments)
    for blob, array in zip(op.input, arrays):
        workspace.FeedBlob(blob, array)
    workspace.RunOperatorOnce(op)
    return workspace.FetchBlob("y0") if outputs == 1 else workspace.FetchBlobs(op.output)
