import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import opruntime
from opruntime.ir.rewriting import expand_node, rewrite
from opruntime.kernels.packed_blocks import FORMATS
from tests.ops.shorthand import call
from tests.support import assert_close, assert_exports, make_graph, normal, run, run_graph, run_onnxruntime

SCALE, ZERO = np.float32(0.05), np.int8(3)


def floats(*shape, seed=0):
    return normal(*shape, dtype=np.float32, seed=seed)


def codes(dtype, *shape, seed=0):
    return np.asarray(np.random.default_rng(seed).integers(0, 256, shape)).astype(dtype)


def scales(*shape):
    return np.asarray(np.abs(floats(*shape)) * 0.01 + 0.01, np.float32)


def expand_what_can_be(b, node, inputs):
    return expand_node(b, node, inputs) if node.op.quantised and node.op.expand else None


HALVES = np.arange(-40000, 40000, dtype=np.float32).reshape(-1, 4, 5) / 8 * SCALE
FORWARD_CASES = {
    "ties": (call("QuantizeLinear"), HALVES, np.array(SCALE), np.array(ZERO)),
    "scalar": (call("QuantizeLinear"), np.array(1.3, np.float32), np.array(SCALE)),
    "per axis": (call("QuantizeLinear", axis=-2), floats(3, 4, 5), scales(4), codes(np.uint8, 4)),
    "blocks": (call("QuantizeLinear", block_size=2), floats(3, 5), scales(3, 3), codes(np.int16, 3, 3)),
    "dequantise": (call("DequantizeLinear", axis=0), codes(np.int8, 3, 4), scales(3), codes(np.int8, 3, seed=1)),
    "dequantise blocks": (call("DequantizeLinear", block_size=3), codes(np.uint8, 3, 7), scales(3, 3)),
    "dynamic": (call("DynamicQuantizeLinear"), floats(70, 900)),
    "dynamic positive": (call("DynamicQuantizeLinear"), np.abs(floats(7, 9))),
    "dynamic zeros": (call("DynamicQuantizeLinear"), np.zeros(4, np.float32)),
    "matmul": (
        call("MatMulInteger"),
        *(codes(np.uint8, 2, 3, 700), codes(np.uint8, 700, 5), codes(np.uint8), codes(np.uint8, 5, seed=1)),
    ),
    "conv": (
        call("ConvInteger", group=2, pads=[1, 0, 2, 1], strides=[2, 1]),
        *(codes(np.uint8, 2, 4, 7, 5), codes(np.uint8, 6, 2, 3, 3), codes(np.uint8), codes(np.uint8, seed=1)),
    ),
    "scaled matmul": (
        call("QLinearMatMul"),
        *(codes(np.uint8, 30, 40), scales(), np.array(120, np.uint8), codes(np.uint8, 40, 50), scales(50)),
        *(codes(np.uint8, 50, seed=1), np.array(0.3, np.float32), np.array(99, np.uint8)),
    ),
    "scaled conv": (
        call("QLinearConv", auto_pad="SAME_UPPER"),
        *(codes(np.uint8, 2, 4, 9, 7), scales(), np.array(120, np.uint8), codes(np.uint8, 6, 4, 3, 3), scales(6)),
        *(np.full(6, 128, np.uint8), np.array(0.1, np.float32), np.array(99, np.uint8), codes(np.int32, 6) * 50),
    ),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", FORWARD_CASES)
def test_kernels_and_expansions_give_the_bits_of_onnxruntime(case, dynamic):
    graph, feeds = make_graph(*FORWARD_CASES[case], dynamic=dynamic)
    assert_exports(graph, feeds, tolerance=0)
    assert_close(run_graph(rewrite(graph, expand_what_can_be), feeds), run_graph(graph, feeds), 0)


def test_deep_products_of_extreme_codes_are_exact():
    a, b = 255 - codes(np.uint8, 3, 5000) % 3, 255 - codes(np.uint8, 5000, 4) % 5
    expected = a.astype(np.int64) @ b.astype(np.int64)
    assert_close(run(call("MatMulInteger"), a, b), expected)
    assert_close(run(call("ConvInteger"), a[..., None], b.T[..., None])[..., 0], expected)


def test_zero_points_per_row_and_per_column():
    a, b, rows, columns = codes(np.int8, 4, 4), codes(np.uint8, 4, 4), codes(np.int8, 4), codes(np.uint8, 4, seed=1)
    expected = (a.astype(int) - rows[:, None]) @ (b.astype(int) - columns)
    assert_close(run(call("MatMulInteger"), a, b, rows, columns), expected)


# Straight-through gradients. Rounding defeats finite differences, so each case has a float twin to agree with.


def quantised(b, x, zero=ZERO):
    return b.QuantizeLinear(x, SCALE, zero)


def real(b, x, zero=ZERO):
    return b.DequantizeLinear(x, SCALE, zero)


def moved(b, x):
    pooled = b.MaxPool(b.Reshape(x, [1, 2, 4, 6]), kernel_shape=[2, 2])
    return b.Concat(b.Transpose(pooled)[1:], b.Transpose(pooled), axis=0)


WEIGHTS, FILTERS = codes(np.int8, 6, 5) // 4, codes(np.int8, 3, 2, 2, 2) // 4
ON_GRID = (codes(np.int8, 2, 4, 6) // 2 * SCALE).astype(np.float32)
COARSE, NO_OFFSET, FLOAT8_ZERO = np.float32(0.5), np.int8(0), np.zeros((), ml_dtypes.float8_e4m3fn)


def dynamic_matmul(b, x):
    y, scale, zero = b.DynamicQuantizeLinear(x)
    return b.Cast(b.MatMulInteger(y, WEIGHTS, zero), to=np.float32) * (scale * SCALE)


def scaled(name, weights):
    def function(b, x):
        x = quantised(b, x[None])
        return b.DequantizeLinear(
            getattr(b, name)(x, SCALE, ZERO, weights, SCALE, NO_OFFSET, COARSE, ZERO), COARSE, ZERO
        )

    return function


STRAIGHT_THROUGH_CASES = {
    "pair": (lambda b, x: real(b, quantised(b, x)), lambda b, x: x),
    "float8": (lambda b, x: real(b, b.Transpose(quantised(b, x, FLOAT8_ZERO)), FLOAT8_ZERO), call("Transpose")),
    "movers": (lambda b, x: real(b, moved(b, quantised(b, x))), moved),
    "casts": (lambda b, x: b.Cast(b.Cast(quantised(b, x), to=np.int32) - 3, to=np.float32) * SCALE, lambda b, x: x),
    "dynamic": (lambda b, x: b.DequantizeLinear(*b.DynamicQuantizeLinear(x)), lambda b, x: x),
    "dynamic scale": (
        lambda b, x: b.DynamicQuantizeLinear(x)[1],
        lambda b, x: (b.ReduceMax(x, keepdims=0) - b.ReduceMin(x, keepdims=0)) / 255,
    ),
    "dynamic matmul": (dynamic_matmul, lambda b, x: x @ (WEIGHTS * SCALE)),
    "integer conv": (
        lambda b, x: b.DequantizeLinear(b.ConvInteger(quantised(b, x[None]), FILTERS, ZERO), SCALE * SCALE),
        lambda b, x: b.Conv(x[None], FILTERS * SCALE),
    ),
    "scaled matmul": (scaled("QLinearMatMul", WEIGHTS), lambda b, x: x[None] @ (WEIGHTS * SCALE)),
    "scaled conv": (scaled("QLinearConv", FILTERS), lambda b, x: b.Conv(x[None], FILTERS * SCALE)),
}
GRADIENT_CASES = {name: (function, ON_GRID) for name, (function, _) in STRAIGHT_THROUGH_CASES.items()}


def backward(function, *arrays, dynamic=False):
    graph, feeds = make_graph(function, *arrays, dynamic=dynamic)
    seed = floats(*run_graph(graph, feeds)[0].shape)
    return opruntime.grad(graph, of={"y0": "seed"}, wrt=list(feeds)), {**feeds, "seed": seed}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", STRAIGHT_THROUGH_CASES)
def test_gradients_pass_straight_through(case, dynamic):
    graph, feeds = backward(*GRADIENT_CASES[case], dynamic=dynamic)
    expected = run_graph(*backward(STRAIGHT_THROUGH_CASES[case][1], ON_GRID))[1]
    assert_close(run_graph(graph, feeds)[1], expected)
    assert_exports(graph, feeds)


def test_second_derivatives_pass_straight_through():
    graph, feeds = make_graph(lambda b, x: real(b, quantised(b, x)) ** 2.0, ON_GRID)
    second = opruntime.grad(opruntime.grad(graph, of="y0", wrt="x0"), of="x0_grad", wrt="x0")
    assert_close(run_graph(second, feeds)[1], np.full(ON_GRID.shape, 2.0))


@pytest.mark.parametrize(("shape", "block_size"), [((), 0), ((6,), 0), ((4, 2), 3)])
def test_saturation_and_the_gradient_of_the_scale(shape, block_size):
    def fake_quantise(b, x, scale):
        y = b.QuantizeLinear(x, scale, block_size=block_size, output_dtype=np.int8)
        return b.DequantizeLinear(y, scale, block_size=block_size)

    x, scale = floats(4, 6) * 2, scales(*shape)
    graph, feeds = backward(fake_quantise, x, scale)
    quotient = x / (scale.repeat(3, axis=1) if block_size else scale)
    code = np.rint(quotient).clip(-128, 127)
    inside = code == np.rint(quotient)
    assert 0 < inside.sum() < inside.size
    shares = feeds["seed"] * (code - quotient * inside)
    d_scale = shares.reshape(4, 2, 3).sum(2) if block_size else shares.sum(0 if shape else None)
    assert_close(run_graph(graph, feeds)[1:], [feeds["seed"] * inside, d_scale], 1e-4)


def branch(b, make):
    bodies = [b.subgraph(), b.subgraph()]
    then, otherwise = (body.build(make(body)) for body in bodies)
    return b.If(b.input("switch", bool, []), then_branch=then, else_branch=otherwise)


def into_a_branch(b, x):
    y = quantised(b, x)
    return branch(b, lambda body: real(body, y))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda b, x: real(b, quantised(b, x) & 15), "BitwiseAnd"),
        (lambda b, x: real(b, b.SequenceAt(b.SequenceConstruct(quantised(b, x)), 0)), "SequenceAt"),
        (lambda b, x: real(b, branch(b, lambda body: quantised(body, x))), "If"),
        (into_a_branch, "If"),
    ],
)
def test_codes_that_cannot_be_followed_are_refused(function, name):
    graph, _ = make_graph(lambda b, x: function(b, x) + x, ON_GRID)
    with pytest.raises(opruntime.Error, match=f"{name}.*cannot be differentiated.*quantised"):
        opruntime.grad(graph, of="y0", wrt="x0")


def test_a_plain_cast_to_integer_has_a_zero_gradient():
    assert not run_graph(*backward(lambda b, x: real(b, b.Cast(x, to=np.int8)), ON_GRID))[1].any()


# Whole models


def cnn(b, x):
    def weight(name, *shape):
        return b.constant(floats(*shape) * 0.3, name)

    x = b.Relu(b.Conv(x, weight("w1", 8, 3, 3, 3), weight("b1", 8), pads=[1] * 4))
    x = b.Conv(b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), weight("w2", 4, 4, 3, 3), group=2)
    return b.Relu(b.Reshape(x, [-1, 16]) @ weight("w3", 16, 12)) @ weight("w4", 12, 5)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.batches = iter([feeds])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_models_quantised_by_onnxruntime(form, per_channel, tmp_path):
    graph, feeds = make_graph(cnn, floats(16, 3, 8, 8))
    source, target = tmp_path / "float.onnx", tmp_path / "quantised.onnx"
    opruntime.save(graph, source)
    # Seven-bit weights keep ONNX Runtime's own sums from saturating on processors without VNNI.
    options = {"per_channel": per_channel, "reduce_range": True}
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8, **options)
    else:
        options |= {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(source, target, Calibration(feeds), **options)
    loaded = opruntime.load(target)
    # In the QDQ form, float sums in another order can move a value across a rounding boundary.
    tolerance = 2e-2 if form == "QDQ" else 0
    assert_close(run_graph(loaded, feeds), run_onnxruntime(onnx.load(target), feeds), tolerance)

    exact, through = (run_graph(opruntime.grad(g, of="y0", wrt="x0"), feeds)[1].ravel() for g in (graph, loaded))
    assert np.corrcoef(exact, through)[0, 1] > 0.9


@pytest.mark.parametrize(
    ("function", "arrays", "message"),
    [
        (call("QuantizeLinear"), [floats(2, 3), scales(4)], "each of the 3 entries"),
        (call("QuantizeLinear", block_size=2), [floats(2, 5), scales(2, 2)], "that of the blocks"),
        (call("QuantizeLinear", output_dtype=np.int64), [floats(2), scales()], "cannot quantise to int64"),
        (call("MatMulInteger"), [codes(np.uint8, 2, 3), codes(np.uint8, 4, 2)], "inner sizes"),
        (call("DequantizePacked", format="gguf:q4_0", shape=[64]), [codes(np.uint8, 18)], "payload"),
        (call("DequantizePacked", format="gguf:q9", shape=[32]), [codes(np.uint8, 18)], "not supported"),
    ],
)
def test_mistakes_are_reported_at_the_call(function, arrays, message):
    with pytest.raises(opruntime.Error, match=message):
        make_graph(function, *arrays)


@pytest.mark.parametrize("name", FORMATS)
def test_packed_blocks_against_the_reference(name):
    elements, size, _ = FORMATS[name]
    payload = codes(np.uint8, 40 * size)
    graph, feeds = make_graph(call("DequantizePacked", format=name, shape=[20, 2 * elements]), payload)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(opruntime.to_onnx(graph)).run(None, feeds)
    np.testing.assert_array_equal(run_graph(graph, feeds)[0], expected)
