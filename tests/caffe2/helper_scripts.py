"""Models written with Caffe2's helpers, to be run both here and in Caffe2.

Run as a program where Caffe2 is installed (torch 1.8.1), it records what the tests expect.
"""

import itertools
from pathlib import Path

import numpy as np

RECORDING = Path(__file__).parents[1] / "data" / "caffe2_helpers.npz"


def convolutional(brew, model):
    with brew.arg_scope([brew.conv, brew.group_conv], kernel=3, pad=1):
        x = brew.conv(model, "data", "conv", 2, 4, no_bias=True)
        x = brew.relu(model, brew.spatial_bn(model, x, "bn", 4, is_test=False), "bn")
        y = brew.tanh(model, brew.group_conv(model, x, "grouped", 4, 2, group=2), "tanh")
    x = brew.conv(model, brew.concat(model, [x, y], "joined"), "narrow", 6, 2, [1, 2])
    x = brew.conv_transpose(model, brew.max_pool(model, x, "pooled", kernel=2, stride=2), "up", 2, 3, 2, stride=2)
    x = brew.average_pool(model, brew.lrn(model, x, "lrn", size=3, alpha=0.1, beta=0.7), "mean", kernel=2)
    return brew.fc(model, x, "scores", 9, 3)


def dense(brew, model):
    x = brew.prelu(model, brew.fc(model, "data", "hidden", 32, 5), "prelu", 5)
    x = brew.dropout(model, brew.layer_norm(model, x, "normalised", [5])[0], "dropped", is_test=False, ratio=0.0)
    return brew.sum(model, [brew.fc(model, x, "left", 5, 3), brew.fc(model, x, "right", 5, 3)], "scores")


def with_decay(optimizer, model):
    optimizer.add_weight_decay(model, 0.3)
    optimizer.build_sgd(model, 0.5, max_gradient_norm=0.2, policy="step", stepsize=1, gamma=0.5)


UPDATES = {
    "decay": with_decay,
    "momentum": lambda optimizer, model: optimizer.build_sgd(model, 0.1, momentum=0.9),
    "adam": lambda optimizer, model: optimizer.build_adam(model, 0.05, epsilon=1e-3),
    "adagrad": lambda optimizer, model: optimizer.build_adagrad(model, 0.1, weight_decay=0.2, decay=0.9),
}
CASES = [(convolutional, "NCHW", "decay"), (convolutional, "NHWC", "momentum")]
CASES += itertools.product([dense], ["NCHW"], ["adam", "adagrad"])


def train(modules, layers, order, update):
    """Every parameter and the loss after three steps from fixed weights."""
    brew, model_helper, optimizer, workspace = modules
    workspace.ResetWorkspace()
    model, rng = model_helper.ModelHelper("recorded", arg_scope={"order": order}), np.random.RandomState(0)
    probabilities = brew.softmax(model, layers(brew, model), "softmax")
    model.AddGradientOperators([model.AveragedLoss(model.LabelCrossEntropy([probabilities, "label"], "xent"), "loss")])
    UPDATES[update](optimizer, model)
    workspace.RunNetOnce(model.param_init_net)
    for blob in sorted(map(str, model.params)):
        if blob.endswith("_w"):
            workspace.FeedBlob(blob, rng.normal(0, 0.4, workspace.FetchBlob(blob).shape).astype(np.float32))
    workspace.FeedBlob("data", rng.randn(*[5, 2, 4, 4] if order == "NCHW" else [5, 4, 4, 2]).astype(np.float32))
    workspace.FeedBlob("label", np.int32([0, 1, 2, 1, 0]))
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, 3)
    return {f"{update}/{blob}": workspace.FetchBlob(str(blob)) for blob in [*model.GetAllParams(), "loss"]}


if __name__ == "__main__":
    from caffe2.python import brew, model_helper, optimizer, workspace

    results = [train((brew, model_helper, optimizer, workspace), *case) for case in CASES]
    np.savez_compressed(RECORDING, **{name: array for result in results for name, array in result.items()})
