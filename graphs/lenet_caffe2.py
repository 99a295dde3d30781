"""Train LeNet on scikit-learn's digits with Caffe2's API. Only the import line differs from a Caffe2 script.

Needs: pip install scikit-learn
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from opruntime.caffe2 import core, workspace

STEPS, BATCH_SIZE = 300, 32
LAYERS = {"conv1": [8, 1, 3, 3], "conv2": [16, 8, 3, 3], "fc3": [64, 16 * 2 * 2], "pred": [10, 64]}


def init_net() -> core.Net:
    net = core.Net("lenet_init")
    net.Proto().device_option.random_seed = 1
    for layer, shape in LAYERS.items():
        net.XavierFill([], f"{layer}_w", shape=shape)
        net.ConstantFill([], f"{layer}_b", shape=shape[:1])
    net.ConstantFill([], "one", shape=[1], value=1.0)
    net.ConstantFill([], "iteration", shape=[1], value=0, dtype=core.DataType.INT64)
    return net


def add_lenet(net: core.Net) -> core.BlobReference:
    x = net.Cast("pixels", "data", to=core.DataType.FLOAT)
    x = net.Scale(x, x, scale=1 / 16)
    x = net.StopGradient(x, x)
    for layer in ("conv1", "conv2"):
        x = net.PadImage(x, f"{layer}_padded", pad=1, mode="reflect")
        x = net.Conv([x, f"{layer}_w", f"{layer}_b"], layer, kernel=3)
        x = net.MaxPool(x, f"{layer}_pooled", kernel=2, stride=2)
    x = net.FC([x, "fc3_w", "fc3_b"], "fc3")
    x = net.Relu(x, x)
    return x.FC(["pred_w", "pred_b"], "pred").Softmax([], "softmax")


def train_net() -> core.Net:
    net = core.Net("lenet_train")
    loss = net.LabelCrossEntropy([add_lenet(net), "label"], "cross_entropy").AveragedLoss([], "loss")
    gradients = net.AddGradientOperators([loss])
    iteration = net.Iter("iteration", "iteration")
    rate = net.LearningRate(iteration, "rate", base_lr=-0.15, policy="step", stepsize=1, gamma=0.997)
    for parameter in (f"{layer}_{kind}" for layer in LAYERS for kind in "wb"):
        net.WeightedSum([parameter, "one", gradients[parameter], rate], parameter)
    return net


def feed(pixels: np.ndarray, labels: np.ndarray) -> None:
    workspace.FeedBlob("pixels", pixels.astype(np.uint8))
    workspace.FeedBlob("label", labels.astype(np.int32))


def main() -> float:
    """Gives the accuracy on images that training did not see."""
    digits, rng = load_digits(), np.random.default_rng(0)
    pixels, test_pixels, labels, test_labels = train_test_split(digits.images[:, None], digits.target, random_state=0)

    workspace.RunNetOnce(init_net())
    feed(pixels[:BATCH_SIZE], labels[:BATCH_SIZE])
    train = train_net()
    workspace.CreateNet(train)
    for step in range(STEPS):
        batch = rng.choice(len(pixels), BATCH_SIZE)
        feed(pixels[batch], labels[batch])
        workspace.RunNet(train)
        if step % 50 == 0:
            print(f"step {step:3}: loss {workspace.FetchBlob('loss'):.3f}")

    test = core.Net("lenet_test")
    test.Accuracy([add_lenet(test), "label"], "accuracy")
    feed(test_pixels, test_labels)
    workspace.RunNetOnce(test)
    accuracy = float(workspace.FetchBlob("accuracy"))
    print(f"test accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
