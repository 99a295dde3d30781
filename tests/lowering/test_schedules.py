"""At batch 1, the layers of ordinary models are cut into tasks enough for a laptop with many cores."""

import numpy as np
import pytest

from opruntime.codegen import machine
from opruntime.ir.assumptions import Assumptions
from opruntime.lowering.region import lower_region
from tests.support import make_graph

THREADS = 16


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def convolution(size, inputs, outputs, taps, **attributes):
    w = ones(outputs, inputs // attributes.get("group", 1), taps, taps)
    return lambda b, x: b.Conv(x, w, pads=[taps // 2] * 4, order="NHWC", **attributes), ones(1, size, size, inputs)


def product_and_norm(b, x):
    y = b.Cast(b.MatMulInteger(x, ones(384, 384, dtype=np.int8)), to=np.float32)
    return y - b.ReduceSum(y, [-1])


LAYERS = {
    "stem": convolution(224, 3, 64, 7, strides=[2, 2]),
    "winograd": convolution(14, 256, 256, 3),
    "few filters": convolution(56, 128, 32, 3),
    "few pixels": convolution(7, 2048, 512, 1),
    "depthwise on few rows": convolution(7, 2048, 2048, 3, group=2048),
    "one row": (lambda b, x: x @ ones(2048, 1000), ones(1, 2048)),
    "a sentence": (lambda b, x: x @ ones(384, 384), ones(128, 384)),
    "a chain of few rows": (product_and_norm, ones(128, 384, dtype=np.uint8)),
    "a norm": (lambda b, x: b.Tanh(x - b.ReduceSum(x, [-1])), ones(128, 384)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_no_launch_of_a_layer_leaves_many_of_16_cores_idle(name):
    graph, _ = make_graph(*LAYERS[name], dynamic=False)
    avx2 = machine.Machine("x86_64-unknown-linux-gnu", "x86-64-v3", frozenset({"avx2", "fma", "f16c"}))
    region = lower_region(graph.nodes, graph.outputs, graph.outputs, {}, avx2, Assumptions(), {})
    real = [launch for launch in region.launches if launch.flops or launch.writes[0].size > 8192]  # not a border
    assert real and not region.refused
    # Equal tasks may come to a few less than the threads, where one more would not end the launch any sooner.
    assert min(launch.schedule.cut(avx2, THREADS).tasks for launch in real) >= THREADS - 2
