"""Small models and data that the training tests share."""

import re

import numpy as np

import opruntime
from tests.support import normal


def classifier(dtype=np.float32, seed=0, dropout=False, batch_norm=False, hidden=8):
    b = opruntime.Builder()

    def weight(name, *shape):
        return b.constant(normal(*shape, dtype=dtype, seed=seed) / 2, name)

    x = b.Tanh(b.input("x", dtype, ["batch", 5]) @ weight("body.weight", 5, hidden))
    if batch_norm:
        names = {"norm.scale": 1, "norm.bias": 0, "norm.mean": 0, "norm.variance": 1}
        settings = [b.constant(np.full(hidden, fill, dtype), name) for name, fill in names.items()]
        x = b.BatchNormalization(x, *settings, training_mode=1)
    if dropout:
        x = b.Dropout(x, 0.25, True)
    x = x * b.constant(np.array(0.5, dtype), "temperature")
    return b.build(logits=x @ weight("head.weight", hidden, 3) + weight("head.bias", 3))


def examples(count, dtype=np.float32):
    x = normal(count, 5, dtype=dtype)
    return {"x": x, "target": x[:, :3].argmax(1)}


def arena_bytes(plan):
    number, unit = re.search(r"arena (\S+) (.)B", plan).groups()
    return float(number) * {"k": 1e3, "M": 1e6}[unit]


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name])
