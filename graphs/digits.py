"""Train a small CNN on scikit-learn's digits, once with channels first and once with channels last.

Needs: pip install scikit-learn
"""

import math

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import opruntime

EPOCHS, BATCH_SIZE = 15, 32


def network(order: str) -> opruntime.Graph:
    b, rng = opruntime.Builder("digits"), np.random.default_rng(0)

    def layer(name: str, *shape: int) -> tuple[opruntime.Value, opruntime.Value]:
        weight = rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)
        return b.constant(weight, f"{name}.weight", np.float32), b.constant([0.0] * shape[0], f"{name}.bias")

    x = b.input("image", np.float32, ["batch", 1, 8, 8])
    for name, channels, filters in [("conv1", 1, 16), ("conv2", 16, 32)]:
        x = b.PadImage(x, pads=[1, 1, 1, 1], mode="reflect")
        x = b.Relu(b.Conv(x, *layer(name, filters, channels, 3, 3)))
    x = b.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2])
    logits = b.Gemm(b.Flatten(x), *layer("head", 10, 32 * 4 * 4), transB=1)
    return opruntime.to_order(b.build(logits=logits), order)


def train(order: str) -> float:
    """The accuracy on a quarter of the images, which training never sees."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape((-1, 1, 8, 8) if order == "NCHW" else (-1, 8, 8, 1))
    seen, unseen, seen_labels, unseen_labels = train_test_split(images, labels, random_state=0, stratify=labels)

    steps = EPOCHS * math.ceil(len(seen) / BATCH_SIZE)
    optimizer = opruntime.AdamW(lambda step: 0.01 * (1 - step / steps))
    trainer = opruntime.Trainer(network(order), "cross_entropy", optimizer=optimizer)
    trainer.fit({"image": seen, "target": seen_labels}, EPOCHS, BATCH_SIZE)

    (logits,) = opruntime.Session(trainer.graph).run(None, {"image": unseen})
    return float(np.mean(logits.argmax(1) == unseen_labels))


if __name__ == "__main__":
    for order in ("NCHW", "NHWC"):
        print(f"{order}: {train(order):.1%} held-out accuracy")
