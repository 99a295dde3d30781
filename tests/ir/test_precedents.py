"""A node is typed like an earlier one only if its rule could tell no difference."""

import numpy as np

import opruntime
from opruntime.ir import inference


def test_a_repeated_layer_is_inferred_once(monkeypatch):
    inferred, infer = [], inference.output_types
    monkeypatch.setattr(inference, "output_types", lambda b, node, n: inferred.append(node) or infer(b, node, n))
    b = opruntime.Builder()
    y = b.input("x", np.float32, ["n", 32])
    for layer in range(20):
        y = b.Relu(y @ np.full((32, 32), layer, np.float32))
    assert y.shape == ("n", 32) and len(inferred) <= 4


def test_like_nodes_keep_their_own_sizes_and_contents():
    b = opruntime.Builder()
    x, open_size = b.input("x", np.float32, [24, 10]), b.input("size", np.int64, [1])
    assert [b.Reshape(x, [rows, -1]).shape for rows in (2, 2, 3)] == [(2, 120), (2, 120), (3, 80)]
    assert [b.Reshape(x, b.Concat([rows], open_size, axis=0)).shape[0] for rows in (2, 2, 3)] == [2, 2, 3]
    assert len({b.Reshape(x, b.input(f"shape{i}", np.int64, [2])).dims for i in range(3)}) == 3
    assert [b.LeakyRelu(np.float32([-4]), alpha=alpha).const[0] for alpha in (0.5, 0.5, 0.25)] == [-2, -2, -1]
