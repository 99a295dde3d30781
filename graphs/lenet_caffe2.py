"""Train LeNet on scikit-learn's digits with Caffe2's helpers. Only the imports differ from a Caffe2 script.

Needs: pip install scikit-learn
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from opruntime.caffe2 import brew, core, model_helper, optimizer, workspace
from opruntime.caffe2.predictor import mobile_exporter

STEPS, BATCH_SIZE = 300, 32


def add_lenet(model: model_helper.ModelHelper) -> core.BlobReference:
    x = model.Cast("pixels", "data", to=core.DataType.FLOAT)
    x = model.Scale(x, x, scale=1 / 16)
    x = model.StopGradient(x, x)
    with brew.arg_scope([brew.conv], kernel=3, pad=1), brew.arg_scope([brew.max_pool], kernel=2, stride=2):
        x = brew.max_pool(model, brew.conv(model, x, "conv1", dim_in=1, dim_out=8), "pool1")
        x = brew.max_pool(model, brew.conv(model, x, "conv2", dim_in=8, dim_out=16), "pool2")
    x = brew.fc(model, x, "fc3", dim_in=16 * 2 * 2, dim_out=64)
    x = brew.relu(model, x, x)
    return brew.softmax(model, brew.fc(model, x, "pred", dim_in=64, dim_out=10), "softmax")


def train_model() -> model_helper.ModelHelper:
    model = model_helper.ModelHelper("lenet_train")
    model.param_init_net.Proto().device_option.random_seed = 1
    loss = model.AveragedLoss(model.LabelCrossEntropy([add_lenet(model), "label"], "cross_entropy"), "loss")
    model.AddGradientOperators([loss])
    optimizer.build_sgd(model, base_learning_rate=0.15, policy="step", stepsize=1, gamma=0.997)
    return model


def feed(pixels: np.ndarray, labels: np.ndarray) -> None:
    workspace.FeedBlob("pixels", pixels.astype(np.uint8))
    workspace.FeedBlob("label", labels.astype(np.int32))


def main() -> float:
    """Gives the exported model's accuracy on images that training did not see."""
    digits, rng = load_digits(), np.random.default_rng(0)
    pixels, test_pixels, labels, test_labels = train_test_split(digits.images[:, None], digits.target, random_state=0)

    train = train_model()
    workspace.RunNetOnce(train.param_init_net)
    feed(pixels[:BATCH_SIZE], labels[:BATCH_SIZE])
    workspace.CreateNet(train.net)
    for step in range(STEPS):
        batch = rng.choice(len(pixels), BATCH_SIZE)
        feed(pixels[batch], labels[batch])
        workspace.RunNet(train.net)
        if step % 50 == 0:
            print(f"step {step:3}: loss {workspace.FetchBlob('loss'):.3f}")

    deploy = model_helper.ModelHelper("lenet", init_params=False)
    add_lenet(deploy)
    init_net, predict_net = mobile_exporter.Export(workspace, deploy.net, deploy.params)
    (scores,) = workspace.Predictor(init_net, predict_net).run([test_pixels.astype(np.uint8)])
    accuracy = float(np.mean(scores.argmax(1) == test_labels))
    print(f"test accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
