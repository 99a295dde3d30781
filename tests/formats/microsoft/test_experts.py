"""MoE and QMoE against ONNX Runtime."""

import numpy as np
import pytest

import opruntime
from tests.formats.microsoft.nodes import Draws, assert_as_onnxruntime, vendor_node
from tests.support import assert_close, run_onnxruntime

EXPERTS, FEATURES, UNITS = 4, 16, 32


def common(d):
    """The input, the router's scores with some ties, the attributes, and each layer's columns and depth."""
    x = d.floats(*d.pick((1,), (5,), (2, 3)), FEATURES)
    attributes = {"k": d.pick(1, 2, 3), "normalize_routing_weights": d.pick(0, 1)}
    attributes["activation_type"] = d.pick("relu", "gelu", "silu", "identity", "swiglu", "swiglu")
    if gated := attributes["activation_type"] == "swiglu":
        attributes |= {"swiglu_fusion": 1, "swiglu_limit": d.maybe(0.5), "activation_alpha": d.maybe(1.7)}
        attributes["activation_beta"] = d.maybe(1.0)
    scores = d.floats(x.size // FEATURES, EXPERTS).round()
    return x, scores, attributes, [(UNITS * (1 + gated), FEATURES), (FEATURES, UNITS)]


def moe(d):
    x, scores, attributes, layers = common(d)
    weights = [(d.floats(EXPERTS, *shape) / 4, d.maybe(d.floats(EXPERTS, shape[0]))) for shape in layers]
    return vendor_node("MoE", [x, scores, *weights[0], *weights[1]], attributes, fed=2, dynamic=d.pick(0, 1))


def qmoe(d):
    x, scores, attributes, layers = common(d)
    bits, block, has_zeros = d.pick(2, 4, 8), d.pick(None, 16), d.pick(0, 1)
    block = None if bits == 8 else block  # there ONNX Runtime rounds the activations too
    inputs, zeros = [x, scores], []
    for columns, depth in layers:
        each = (columns, depth // block) if block else (columns,)
        scales = d.scale(EXPERTS, *each, about=0.5**bits)
        inputs += [
            d.integers(np.uint8, EXPERTS, columns, depth * bits // 8),
            scales,
            d.maybe(d.floats(EXPERTS, columns)),
        ]
        zeros.append(d.integers(np.uint8, EXPERTS, *each[:-1], -(-each[-1] * bits // 8)) if has_zeros else None)
    inputs += [None, None, None, *zeros, None, d.maybe(d.scale(*scores.shape, about=0.5))]
    return vendor_node("QMoE", inputs, attributes | {"expert_weight_bits": bits, "block_size": block}, fed=2)


@pytest.mark.parametrize("make", [moe, qmoe])
@pytest.mark.parametrize("seed", range(6))
def test_random_mixtures(make, seed):
    assert_as_onnxruntime(*make(Draws(seed)))


@pytest.mark.parametrize("make", [moe, qmoe])
def test_each_tier_serves_every_routing(make, kernels):
    model, feeds = make(Draws(1))
    session = opruntime.Session(opruntime.load(model), kernels=kernels)
    for seed in range(4):
        feeds["x1"] = Draws(seed).floats(*feeds["x1"].shape)
        assert_close(session.run(None, feeds), run_onnxruntime(model, feeds))


def test_gradients_reach_the_input_the_router_and_the_weights():
    model, feeds = moe(Draws(1))
    feeds["x1"] = Draws(0).floats(*feeds["x1"].shape)
    opruntime.check_gradients(opruntime.load(model), feeds, wrt=["x0", "x1", "x2"])


def test_an_expert_that_nothing_chose_is_not_computed():
    d = Draws(0)
    x, first, second = d.floats(3, 4), d.floats(2, 6, 4), d.floats(2, 4, 6)
    first[0] = np.nan
    model, feeds = vendor_node(
        "MoE", [x, np.float32([[0, 1]] * 3), first, None, second], {"activation_type": "identity"}
    )
    graph = opruntime.grad(opruntime.load(model), "y0", "x0")
    assert all(np.isfinite(y).all() for y in opruntime.Session(graph).run(None, feeds))


def test_a_third_layer_is_refused_by_name():
    w = np.ones((2, 4, 4), np.float32)
    with pytest.raises(opruntime.Error, match="its input fc3_experts_weights is not supported"):
        opruntime.load(vendor_node("MoE", [w[0], w[0, :, :2], w, None, w, None, w])[0])
