"""Each translation against ONNX Runtime, on seeded random shapes and attributes."""

import numpy as np
import onnxruntime
import pytest

import opruntime
from opruntime.ir import registry
from tests.formats.microsoft.nodes import Draws, assert_as_onnxruntime, assert_near, vendor_node
from tests.formats.models import run
from tests.support import assert_close, run_onnxruntime

# Each maker gives the arguments of `vendor_node` after the operator. Without VNNI, ONNX Runtime's sums of uint8 × int8
# products saturate, so int8 weights keep to half their range.


def weights(d, *shape, dtype=None):
    w = d.integers(dtype or d.pick(np.uint8, np.int8), *shape)
    return w // 2 if w.dtype == np.int8 else w


def window(d, rank, dilated=True):
    attributes = {"kernel_shape": d.sizes(rank, 2, 3), "strides": d.maybe(d.sizes(rank, 1, 2))}
    if d.pick(True, True, False):
        attributes["pads"] = d.sizes(2 * rank, 0, 1)
        return attributes | ({"dilations": d.maybe(d.sizes(rank, 1, 2))} if dilated else {})
    return attributes | {"auto_pad": d.pick("VALID", "SAME_UPPER", "SAME_LOWER")}


def fused_conv(d):
    rank, group = d.pick(1, 2, 3), d.pick(1, 2)
    attributes = window(d, rank) | {"group": group}
    inputs = [d.floats(2, 4, *d.sizes(rank, 5, 7)), d.floats(6, 4 // group, *attributes["kernel_shape"])]
    inputs.append(d.maybe(d.floats(6)))
    (y,) = run_onnxruntime(*vendor_node("FusedConv", inputs, attributes))
    choices = {"Relu": None, "Tanh": None, "Sigmoid": None, "LeakyRelu": [0.3], "Clip": [-1.0, 2.0]}
    activation, parameters = d.pick(*choices.items(), ("HardSigmoid", [0.1, 0.4]))
    return [*inputs, d.maybe(d.floats(*y.shape))], attributes | {
        "activation": activation,
        "activation_params": parameters,
    }


def fused_gemm(d):
    (m, k, n), flip_a, flip_b = d.sizes(3), d.pick(0, 1), d.pick(0, 1)
    inputs = [d.floats(*(m, k)[:: 1 - 2 * flip_a]), d.floats(*(k, n)[:: 1 - 2 * flip_b]), d.maybe(d.floats(n))]
    activation, parameters = d.pick(
        *((name, "") for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")),
        *((name, "alpha") for name in ("LeakyRelu", "Elu", "ThresholdedRelu")),
        *((name, "alpha beta") for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")),
        ("Selu", "alpha gamma"),
    )
    attributes = {"transA": flip_a, "transB": flip_b, "alpha": d.maybe(0.7), "beta": d.maybe(-2.0)}
    attributes |= {f"activation_{name}": d.pick(0.3, 1.2) for name in parameters.split()}
    return inputs, attributes | {"activation": activation}


def fused_matmul(d):
    m, k, n = d.sizes(3)
    batch, inputs, attributes = d.sizes(d.pick(0, 1, 2)), [], {"alpha": d.maybe(0.3)}
    for side, matrix in (("A", [m, k]), ("B", [k, n])):
        flip, flip_batch = d.pick(0, 1), d.pick(0, 1) if batch else 0
        rows, columns = matrix[:: 1 - 2 * flip]
        inputs.append(d.floats(rows, *batch, columns) if flip_batch else d.floats(*batch, rows, columns))
        attributes |= {f"trans{side}": flip, f"transBatch{side}": flip_batch}
    if not attributes["transBatchA"] and not attributes["transBatchB"] and d.pick(0, 0, 1):
        inputs[d.pick(0, 1)] = d.floats(k)
    return inputs, attributes, 1, 2


def quantised_columns(d, k, n, dtype=None):
    w, each = weights(d, k, n, dtype=dtype), d.pick((), (1,), (n,))
    return w, d.scale(*each), d.integers(w.dtype, *each)


def dynamic_quantize_matmul(d):
    k, n = d.sizes(2, 2, 9)
    w, scale, zero = quantised_columns(d, k, n)
    return [d.floats(*d.sizes(d.pick(1, 2)), k), w, scale, d.maybe(zero), d.maybe(d.floats(n))], {}


def matmul_integer_to_float(d):
    k, n = d.sizes(2, 2, 9)
    x, x_scale, x_zero = d.quantised(np.uint8, *d.sizes(d.pick(1, 2)), k, needs_zero=False)
    w, scale, zero = quantised_columns(d, k, n)
    return [x, w, *d.pick((x_scale, scale), (scale, x_scale)), x_zero, d.maybe(zero), d.maybe(d.floats(n))], {}


def qgemm(d):
    (m, k, n), flip_a, flip_b, dtype = d.sizes(3, 2, 9), d.pick(0, 1), d.pick(0, 1), d.pick(np.uint8, np.int8)
    w, *parameters = quantised_columns(d, k, n, np.int8 if dtype == np.int8 else None)
    bias = d.maybe(d.integers(np.int32, *d.pick((n,), (m, 1), (m, n)), limit=9000))
    inputs = [*d.quantised(dtype, *(m, k)[:: 1 - 2 * flip_a]), w.T if flip_b else w, *parameters, bias]
    output = d.pick([], [d.scale(about=0.2), d.integers(dtype)])
    return inputs + output, {"transA": flip_a, "transB": flip_b, "alpha": d.maybe(0.6)}


def skip_layer_norm(d, parameters=2):
    batch, length, hidden = d.sizes(3, 4, 7)
    skip = d.floats(*d.pick((batch,), (1,), ()), length, hidden)
    inputs = [d.floats(batch, length, hidden), skip, d.floats(hidden)]
    return inputs + [d.maybe(d.floats(hidden)) for _ in range(parameters)], {"epsilon": d.maybe(0.1)}, d.pick(1, 4), 2


def simplified_layer_norm(d):
    shape, axis = d.sizes(3, 2), d.pick(-1, -2, 1, 2)
    return [d.floats(*shape), d.floats(*shape[axis:])], {"axis": axis, "epsilon": d.maybe(0.1)}, d.pick(1, 2)


def token_inputs(d, table):
    batch, length = d.sizes(2, 2)
    segments = d.maybe(d.integers(np.int32, batch, length, limit=2))
    mask = (np.arange(length) < d.integers(np.int32, batch, 1, limit=length) + 1).astype(np.int32)
    tables = [table(11, 8), table(9, 8), None if segments is None else table(2, 8), table(8), table(8)]
    return [d.integers(np.int32, batch, length, limit=11), segments, *tables, d.maybe(mask)]


def embed_layer_norm(d):
    inputs = token_inputs(d, d.floats)
    batch, length = inputs[0].shape
    positions = d.maybe(d.integers(np.int32, d.pick(1, batch), length, limit=9))
    return [*inputs, positions], {"epsilon": d.maybe(0.1)}, d.pick(2, 3), 2


def quantised_embed_layer_norm(d):
    dtype = d.pick(np.uint8, np.int8)
    inputs = token_inputs(d, lambda *shape: d.integers(dtype, *shape))
    scales = [None if x is None else d.scale() for x in inputs[2:7]]
    return [*inputs, *scales, *(None if x is None else d.integers(dtype) for x in scales)], {}, 2, 2


def qlinear(d, *shapes, needs_zero=False):
    dtype = d.pick(np.uint8, np.int8)
    inputs = [x for shape in shapes for x in d.quantised(dtype, *shape, needs_zero=needs_zero)]
    return inputs + d.quantised(dtype, needs_zero=needs_zero)[1:]


def qlinear_binary(d):
    return qlinear(d, (3, 4, 5), d.pick((3, 4, 5), (4, 1), ()), needs_zero=True), {}


def qlinear_softmax(d):
    x, scale, zero, _, y_zero = qlinear(d, (3, 4, 5), needs_zero=True)
    output = [np.float32(1 / 256), np.array(np.iinfo(y_zero.dtype).min, y_zero.dtype)]
    return [x, scale, zero, *output], {"opset": d.pick(11, 13), "axis": d.pick(0, 1, -1)}


def qlinear_concat(d):
    *inputs, scale, zero = qlinear(d, (3, 2, 5), (3, 4, 5), (3, 1, 5), needs_zero=True)
    return [*d.pick((scale, zero), inputs[1:3]), *inputs], {"axis": d.pick(1, -2)}, 1, 3


def qlinear_average_pool(d):
    rank = d.pick(1, 2, 3)
    attributes = {"channels_last": d.pick(0, 1), "count_include_pad": d.pick(0, 1)}
    return qlinear(d, [2, *d.sizes(rank + 1, 4, 7)], needs_zero=True), window(d, rank, dilated=False) | attributes


def qlinear_conv(d):
    attributes, last = window(d, 2), d.pick(0, 1)
    x = d.quantised(np.uint8, *((2, 6, 7, 3) if last else (2, 3, 6, 7)))
    w = [weights(d, 4, 3, *attributes["kernel_shape"], dtype=np.int8), d.scale(*d.pick((), (4,))), np.int8(0)]
    output = [d.scale(about=0.3), d.integers(np.uint8), d.maybe(d.integers(np.int32, 4, limit=9000))]
    return [*x, *w, *output], attributes | {"channels_last": last}


def quantize(d, real=True):
    dtype, axis = d.pick(np.uint8, np.int8, np.int16, np.uint16), d.pick(None, 0, -1)
    each = d.pick((), ((3, 4, 5)[1 if axis is None else axis],))
    x = d.floats(3, 4, 5) if real else d.integers(dtype, 3, 4, 5)
    return [x, d.scale(*each), d.integers(dtype, *each)], {"axis": axis}


def grid_sample(d):
    attributes = {"mode": d.pick(None, "nearest", "bicubic"), "padding_mode": d.pick(None, "border", "reflection")}
    return [d.floats(2, 3, 4, 5), d.floats(2, 3, 3, 2) / 2], attributes | {"align_corners": d.pick(0, 1)}


MAKERS = {
    "Gelu": lambda d: ([d.floats(3, 5)], {}),
    "BiasGelu": lambda d: ([d.floats(2, 3, 5), d.floats(5)], {}),
    "FastGelu": lambda d: ([d.floats(2, 3, 5), d.maybe(d.floats(5))], {}),
    "QuickGelu": lambda d: ([d.floats(3, 5)], {"alpha": d.pick(None, 1.0, -0.5)}),
    "FusedConv": fused_conv,
    "FusedGemm": fused_gemm,
    "FusedMatMul": fused_matmul,
    "TransposeMatMul": lambda d: ([d.floats(2, 4, 4), d.floats(4, 4)], {"transA": d.pick(0, 1), "alpha": 2.0}),
    "CDist": lambda d: ([d.floats(3, 5), d.floats(4, 5)], {"metric": d.pick("euclidean", "sqeuclidean")}),
    "MatMulInteger16": lambda d: ([d.integers(np.int16, 3, 2), d.integers(np.int16, 2, 4)], {}),
    "DynamicQuantizeMatMul": dynamic_quantize_matmul,
    "MatMulIntegerToFloat": matmul_integer_to_float,
    "QGemm": qgemm,
    "SkipLayerNormalization": skip_layer_norm,
    "SkipSimplifiedLayerNormalization": lambda d: skip_layer_norm(d, parameters=1),
    "SimplifiedLayerNormalization": simplified_layer_norm,
    "EmbedLayerNormalization": embed_layer_norm,
    "QEmbedLayerNormalization": quantised_embed_layer_norm,
    "QuantizeLinear": quantize,
    "DequantizeLinear": lambda d: quantize(d, real=False),
    "QLinearAdd": qlinear_binary,
    "QLinearMul": qlinear_binary,
    "QLinearSigmoid": lambda d: (qlinear(d, (4, 9)), {}),
    "QLinearLeakyRelu": lambda d: (qlinear(d, (4, 9)), {"alpha": d.maybe(0.3)}),
    "QLinearSoftmax": qlinear_softmax,
    "QLinearWhere": lambda d: ([d.floats(4, 1) > 0, *qlinear(d, (3, 4, 5), (5,), needs_zero=True)], {}),
    "QLinearConcat": qlinear_concat,
    "QLinearAveragePool": qlinear_average_pool,
    "QLinearGlobalAveragePool": lambda d: (qlinear(d, d.sizes(4), needs_zero=True), {"channels_last": d.pick(0, 1)}),
    "QLinearConv": qlinear_conv,
    "NhwcMaxPool": lambda d: ([d.integers(np.uint8, 2, 6, 7, 3)], window(d, 2) | {"ceil_mode": d.pick(0, 1)}),
    "GridSample": grid_sample,
    "Trilu": lambda d: ([d.floats(2, 4, 5), d.maybe(np.int64(1))], {"upper": d.pick(0, 1)}),
    "GatherND": lambda d: ([d.floats(3, 4, 5), d.integers(d.pick(np.int32, np.int64), 6, 2, limit=3)], {}),
}
SEEDS = 5


@pytest.mark.parametrize("operator", MAKERS)
def test_random_nodes_match_onnxruntime(operator):
    for seed in range(SEEDS):
        assert_as_onnxruntime(*vendor_node(operator, *MAKERS[operator](Draws(seed)), dynamic=seed % 2))


@pytest.mark.parametrize("operator", [name for name in MAKERS if "Gelu" in name or name.startswith(("Fused", "S"))])
def test_float_operators_differentiate(operator):
    inputs, *others = MAKERS[operator](Draws(0))
    model, feeds = vendor_node(operator, inputs, others[0])
    opruntime.check_gradients(opruntime.load(model), feeds, wrt=["x0"])


@pytest.mark.parametrize("seed", range(6))
def test_quantised_lstm_is_an_lstm_on_the_real_weights(seed):
    d = Draws(seed)
    direction = d.pick("forward", "reverse", "bidirectional")
    ways, each = 1 + (direction == "bidirectional"), d.pick((), (16,))
    w, r = (d.integers(np.int8, ways, size, 16) // 2 for size in (5, 4))
    scales, zero = [d.scale(ways, *each, about=0.01) for _ in "wr"], np.zeros((ways, *each), np.int8) + 3 * (not each)
    state = [d.maybe(d.floats(ways, 3, 4) / 2) for _ in "hc"]
    others = [d.maybe(d.floats(ways, 32)), d.maybe(np.int32([6, 2, 4])), *state, d.maybe(d.floats(ways, 12))]
    attributes = {"direction": direction, "hidden_size": 4, "clip": d.maybe(2.0)}
    inputs = [d.floats(6, 3, 5), w, r, *others, scales[0], zero, scales[1], zero]
    model, feeds = vendor_node("DynamicQuantizeLSTM", inputs, attributes, 3)
    assert_close(run(model, **feeds), run_onnxruntime(model, feeds), 3e-2)  # it also rounds activations to 8 bits

    real = [(x - zero.reshape(ways, 1, -1)) * scale.reshape(ways, 1, -1) for x, scale in zip((w, r), scales)]
    plain, _ = vendor_node("LSTM", [inputs[0], *(x.swapaxes(1, 2) for x in real), *others], attributes, 3)
    plain.graph.node[0].domain = ""
    assert_close(run(model, **feeds), run_onnxruntime(plain, feeds))


def test_quantised_mean():
    x = np.uint8([[10, 20, 60], [200, 100, 3]])
    inputs = [x, np.float32(0.5), np.uint8(4), np.float32(0.25), np.uint8(1)]
    model, feeds = vendor_node("QLinearReduceMean", inputs, {"axes": [1], "keepdims": 0})
    assert run(model, **feeds)[0].tolist() == [53, 195]


def test_an_exported_int8_embedding_survives_onnxruntimes_optimiser():
    b, table, ids = opruntime.Builder(), Draws(0).integers(np.int8, 5, 4), np.array([4, 0, 2])
    rows = b.DequantizeLinear(b.Gather(table, b.input("ids", np.int64, [3])), np.float32(0.5), np.int8(3))
    model = opruntime.to_onnx(b.build(y=b.Neg(b.Transpose(rows))))
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"ids": ids})
    assert_close(y, (3.0 - table[ids].T) / 2)


@pytest.mark.parametrize("operator", ["FusedConv", "QGemm", "QLinearAdd", "QLinearConv", "EmbedLayerNormalization"])
def test_translations_run_wholly_in_generated_code(operator):
    model, feeds = vendor_node(operator, *MAKERS[operator](Draws(1)))
    outputs = opruntime.Session(opruntime.load(model), kernels="generated").run(None, feeds)
    assert_near(outputs, run_onnxruntime(model, feeds), 1e-5)


X = np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "outputs", "message"),
    [
        ("Gelu", [X], {"approximate": "tanh"}, 1, "no attribute 'approximate'"),
        ("Gelu", [X, X], {}, 1, "at most 1 inputs"),
        ("Gelu", [X], {}, 2, "1 outputs, not 2"),
        ("BiasGelu", [X], {}, 1, "input bias is missing"),
        ("QuickGelu", [X], {"alpha": "one"}, 1, "attribute alpha must be of kind float"),
        ("CDist", [X, X], {"metric": "cosine"}, 1, "attribute metric must be one of"),
        ("FusedGemm", [X, X], {"activation": "Exp"}, 1, "attribute activation must be one of"),
        ("FusedGemm", [X, X], {"activation": "Relu", "activation_alpha": 1.0}, 1, "activation_alpha means nothing"),
        ("FusedConv", [X[None], X[None]], {"activation": "Clip"}, 1, "activation_params must have 2 entries"),
        ("QLinearSoftmax", qlinear_softmax(Draws(0))[0], {}, 1, "attribute opset is required"),
        ("QLinearSigmoid", [np.uint8([[1, 2]]), X[0], None, X[0, 0]], {}, 1, "must be one number"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(operator, inputs, attributes, outputs, message):
    with pytest.raises(opruntime.Error, match=f"{operator}.*{message}"):
        opruntime.load(vendor_node(operator, inputs, attributes, outputs)[0])


def test_a_programs_own_operator_wins(monkeypatch):
    model, feeds = vendor_node("BiasGelu", [X, X[0]])
    translated = run(model, **feeds)
    monkeypatch.setattr(registry, "_custom", {})
    opruntime.custom_operator("BiasGelu", domain="com.microsoft")(lambda x, bias: x - bias)
    assert translated[0].all() and not run(model, **feeds)[0].any()


def test_outputs_that_are_not_asked_for_leave_no_nodes():
    model, _ = vendor_node("SkipSimplifiedLayerNormalization", [X, X, X[0]], outputs=4)
    model.graph.node[0].output[1:3] = ["", ""]
    del model.graph.output[1:3]
    assert [node.op.name for node in opruntime.load(model).nodes] == ["Add", "RMSNormalization"]


def test_files_for_one_machine_say_how_to_get_the_original(tmp_path):
    model, _ = vendor_node("nchwc.ReorderInput", [X])
    with pytest.raises(opruntime.Error, match=r"ORT_ENABLE_ALL.*original"):
        opruntime.load(model)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(vendor_node("Gelu", [X])[0].SerializeToString(), options)
    for source in (tmp_path / "model.ort", (tmp_path / "model.ort").read_bytes()):
        with pytest.raises(opruntime.Error, match=r"\.ort format.*original"):
            opruntime.load(source)
