"""Older operator versions: against ONNX Runtime with seeded attributes, and against NumPy where it has no kernel."""

import numpy as np
import onnx
import pytest

import opruntime
from tests.formats.models import floats, one_node, parse, run
from tests.support import assert_close, normal, run_graph, run_onnxruntime

DRAWS = 6


class Draw:
    """Random parts of a node."""

    def __init__(self, opset, seed):
        self.opset, self.rng = opset, np.random.default_rng([opset, seed])

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def ints(self, low, high, count):
        return self.rng.integers(low, high + 1, count).tolist()

    def array(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def tensor(self, rank=None):
        return self.array(*self.ints(2, 5, rank or self.pick(2, 3, 4)))

    def axes(self, x):
        axes = self.rng.permutation(x.ndim)[: self.pick(1, 2)].tolist()
        return [axis - x.ndim * self.pick(0, self.opset >= 11) for axis in axes]


def _along_axis(d):
    x = d.tensor()
    return [x], d.pick({}, {"axis": d.axes(x)[0]})


def _reduction(d):
    x = np.abs(d.tensor())
    return [x], {"keepdims": d.pick(0, 1), **d.pick({}, {"axes": d.axes(x)})}


def _window(d, rank):
    kernel = d.ints(2, 3, rank)
    padding = d.pick({}, {"pads": d.ints(0, 1, 2 * rank)}, {"auto_pad": d.pick("SAME_UPPER", "SAME_LOWER", "VALID")})
    return {"kernel_shape": kernel, "strides": d.ints(1, 2, rank), **padding}


def _pool(**since):
    def make(d):
        rank = d.pick(1, 2, 3)
        attributes = _window(d, rank)
        if "auto_pad" not in attributes:
            attributes |= {name: d.pick(0, 1) for name, opset in since.items() if d.opset >= opset}
        return [d.array(2, 2, *d.ints(4, 7, rank))], attributes

    return make


def _convolution(d):
    rank = d.pick(1, 2)
    attributes = _window(d, rank)
    inputs = [d.array(2, 4, *d.ints(4, 7, rank)), d.array(4, 2, *attributes["kernel_shape"]), d.array(4)]
    return inputs, {**attributes, "group": 2}


def _pad(d):
    x = d.tensor(4)
    pads = np.array(d.ints(0, 1, 8)) * d.pick(1, [0, 0, 1, 1] * 2, [0, 1, 1, 0] * 2)
    mode = d.pick("constant", "reflect", "edge")
    if d.opset < 11:
        return [x], {"pads": pads.tolist(), "mode": mode, "value": 1.5}
    return [x, pads, np.float32(1.5)], {"mode": mode}


def _resize(d):
    scales = floats(1, 1, d.pick(0.4, 0.6, 1.5, 2), d.pick(0.7, 1.25, 3))
    x, mode = d.array(1, 2, 7, 6), d.pick("nearest", "linear")
    if d.opset == 10:
        return [x, scales], {"mode": mode}
    coordinates = d.pick("half_pixel", "asymmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn")
    if coordinates == "tf_half_pixel_for_nn":
        mode = "nearest"
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
    return d.pick([x, floats(), scales], [x, floats(), floats(), np.array([1, 2, 9, 5])]), attributes


def _upsample(d):
    scales, attributes = [1.0, 1.0, d.pick(1.5, 2.0), d.pick(1.0, 3.0)], {"mode": d.pick("nearest", "linear")}
    x = d.tensor(4)
    return ([x], {**attributes, "scales": scales}) if d.opset < 9 else ([x, floats(*scales)], attributes)


def _slice(d):
    x = d.tensor()
    axes = d.axes(x)
    return [x], {"axes": axes, "starts": d.ints(-4, 2, len(axes)), "ends": d.ints(-2, 9, len(axes))}


def _batch_normalization(d):
    x = d.tensor(4)
    attributes = {"spatial": d.pick(0, 1)} if d.opset < 9 else {}
    shape = x.shape[1:2] if attributes.get("spatial", 1) else x.shape[1:]
    return [x, *(np.abs(d.array(*shape)) for _ in range(4))], {**attributes, "epsilon": 0.01}


def _roi_align(d):
    attributes = {"mode": "avg", "output_height": 2, "output_width": 3, "sampling_ratio": d.pick(0, 2)}
    return [d.array(2, 2, 8, 8), floats([0, 1, 5, 6], [2.5, 2, 3, 7]), np.array([1, 0])], attributes


def _grid_sample(d):
    mode = d.pick({}, *({"mode": name} for name in ("bilinear", "nearest", "bicubic")))
    return [d.tensor(4)[:2], d.array(2, 3, 2, 2) / 2], {"align_corners": d.pick(0, 1), **mode}


def _recurrent(gates):
    def make(d):
        direction = d.pick("forward", "reverse", "bidirectional")
        sides = 2 if direction == "bidirectional" else 1
        inputs = [d.array(4, 2, 3), d.array(sides, gates * 2, 3), d.array(sides, gates * 2, 2)]
        return inputs, {"hidden_size": 2, "direction": direction}, 2

    return make


def _label_encoder(d):
    x = d.pick(np.array(["b", "z", "a"], object), np.array([1, 7, 0]))
    return [x], {"classes_strings": ["a", "b"], "default_int64": -3, "default_string": "none"}


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

# Each operator with the opsets to try, and the maker of its (inputs, attributes[, number of outputs]).
MAKERS = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin", "Flatten"), ((7, 11, 13), _along_axis)),
    **{f"Reduce{kind}": ((7, 11, 17), _reduction) for kind in _REDUCTIONS},
    "ReduceSum": ((7, 11), _reduction),
    "AveragePool": ((7, 10, 11, 19), _pool(count_include_pad=7, ceil_mode=10)),
    "MaxPool": ((7, 8, 10, 12), _pool(ceil_mode=10)),
    "LpPool": ((7, 11, 18), _pool()),
    "Conv": ((7, 11), _convolution),
    "ConvTranspose": ((7, 11), _convolution),
    "Pad": ((7, 11, 18), _pad),
    "Resize": ((10, 11), _resize),
    "Upsample": ((7, 9), _upsample),
    "Slice": ((7,), _slice),
    "BatchNormalization": ((7, 9, 14), _batch_normalization),
    "RoiAlign": ((10, 16), _roi_align),
    "GridSample": ((16,), _grid_sample),
    "RNN": ((7,), _recurrent(1)),
    "GRU": ((7,), _recurrent(3)),
    "LSTM": ((7,), _recurrent(4)),
    "Clip": ((7,), lambda d: ([floats(-np.inf, -1, 0.2, 2, np.inf)], d.pick({}, {"min": 0.0}, {"max": 0.5}))),
    "Squeeze": ((7, 11), lambda d: ([d.array(1, 3, 1, 2)], d.pick({}, {"axes": [2]}, {"axes": [0, 2]}))),
    "Unsqueeze": ((7, 11), lambda d: ([(x := d.tensor())], {"axes": d.axes(x[None])[:1]})),
    "Split": ((7, 11), lambda d: ([d.array(2, 6)], {"axis": 1, **d.pick({}, {"split": [1, 3, 2]})}, 3)),
    "TopK": ((7,), lambda d: ([d.tensor()], {"k": 2, "axis": d.pick(0, -1)}, 2)),
    "Scatter": ((9,), lambda d: ([d.array(3, 3), np.array([[2, 0]]), d.array(1, 2)], {"axis": d.pick(0, 1)})),
    "Dropout": ((7, 10), lambda d: ([d.tensor()], {"ratio": 0.3})),
    "Selu": ((7,), lambda d: ([d.tensor()], {})),
    "Gemm": ((7, 9), lambda d: ([d.array(3, 3), d.array(3, 3), d.array(3)], {"transA": d.pick(0, 1), "beta": 0.5})),
    "DFT": ((17,), lambda d: ([d.array(2, 4, 6, 1)], d.pick({}, {"axis": 2}, {"onesided": 1}))),
    "HammingWindow": ((17,), lambda d: ([np.int64(9)], {"periodic": d.pick(0, 1)})),
    "MeanVarianceNormalization": ((9, 13), lambda d: ([d.tensor(4)], {"axes": d.pick([0, 2, 3], [2, 3])})),
    "ImageScaler": ((7,), lambda d: ([d.array(1, 2, 3, 3)], {"scale": 0.5, "bias": [1.0, -1.0]})),
    "Crop": ((7,), lambda d: ([d.array(1, 2, 6, 7)], {"border": [1, 2, 0, 1], **d.pick({}, {"scale": [2, 3]})})),
    **dict.fromkeys(
        ("Affine", "ScaledTanh", "ParametricSoftplus"), ((7,), lambda d: ([d.tensor()], {"alpha": 2.0, "beta": 0.5}))
    ),
    "ai.onnx.ml.LabelEncoder": ((1,), _label_encoder),
}


@pytest.mark.parametrize(("operator", "opset"), [(name, n) for name, (opsets, _) in MAKERS.items() for n in opsets])
def test_agrees_with_onnxruntime(operator, opset):
    for seed in range(DRAWS):
        inputs, attributes, *outputs = MAKERS[operator][1](Draw(opset, seed))
        constants = range(1, len(inputs)) if seed % 3 else ()
        model, feeds = one_node(operator, opset, inputs, attributes, *outputs, constants=constants, dynamic=seed % 2)
        graph = opruntime.load(model)
        assert_close(run_graph(graph, feeds), run_onnxruntime(model, feeds), 1e-4)


X, CHANNELS = normal(2, 3, 3, dtype=np.float32), floats(1, 2, 3)
SELU_1 = 1.0507 * np.where(X > 0, X, 1.6732 * np.expm1(X))


def _group_normalised(x):
    groups = x.reshape(2, 2, -1)
    scaled = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + 1e-5)
    return (scaled * [[2], [3]] + [[0], [1]]).reshape(x.shape)


def _batch_statistics():
    mean, variance = X.mean((0, 2)), X.var((0, 2))
    y = (X - mean[:, None]) / np.sqrt(variance[:, None] + 1e-5) * CHANNELS[:, None] + CHANNELS[:, None]
    return [y, 0.9 * CHANNELS + 0.1 * mean, 0.9 * CHANNELS + 0.1 * variance, mean, variance]


IMAGE = normal(2, 4, 2, 3, dtype=np.float32)
BY_HAND = [
    ("Add", 6, [X, CHANNELS], {"broadcast": 1, "axis": 1}, [X + CHANNELS[:, None]]),
    ("Mul", 1, [X, CHANNELS], {"broadcast": 1, "consumed_inputs": [0, 0]}, [X * CHANNELS]),
    ("Less", 1, [X, X[:, 0, 0]], {"broadcast": 1, "axis": 0}, [np.less(X, X[:, :1, :1])]),
    ("Gemm", 6, [X[0], X[1], CHANNELS], {"broadcast": 1}, [X[0] @ X[1] + CHANNELS]),
    ("PRelu", 6, [X, CHANNELS], {}, [np.where(X < 0, X * CHANNELS[:, None], X)]),
    ("Selu", 1, [X], {}, [SELU_1]),
    ("Cast", 1, [X], {"to": "INT32"}, [X.astype(np.int32)]),
    ("Concat", 1, [X, X], {}, [np.concatenate([X, X], 1)]),
    ("Reshape", 1, [X], {"shape": [0, -1]}, [X.reshape(2, 9)]),
    ("Tile", 1, [X, np.float32(2), np.float32(1)], {}, [np.tile(X, (1, 2, 1))]),
    ("Split", 1, [CHANNELS, floats(1, 2)], {}, [CHANNELS[:1], CHANNELS[1:]]),
    ("GlobalLpPool", 1, [IMAGE], {"p": 1.0}, [np.abs(IMAGE).sum((2, 3), keepdims=True)]),
    ("Upsample", 1, [IMAGE], {"height_scale": 2.0, "width_scale": 1.0}, [IMAGE.repeat(2, 2)]),
    ("Dropout", 6, [X], {"is_test": 1}, [X, np.ones_like(X)]),
    ("Erf", 9, [np.array([0, 9, -9])], {}, [np.array([0, 1, -1])]),
    ("ReduceLogSum", 13, [np.array([10, 11], np.int32)], {}, [np.array([3], np.int32)]),
    ("OneHot", 9, [np.array([1, -1]), np.int64(2), floats(0, 1)], {}, [floats([0, 1], [0, 0])]),
    ("GroupNormalization", 18, [IMAGE, floats(2, 3), floats(0, 1)], {"num_groups": 2}, [_group_normalised(IMAGE)]),
    ("BatchNormalization", 9, [X, *[CHANNELS] * 4], {}, _batch_statistics()),
    ("BatchNormalization", 6, [X, *[CHANNELS] * 4], {"is_test": 0}, _batch_statistics()[:1]),
]


@pytest.mark.parametrize("case", BY_HAND, ids=lambda case: f"{case[0]}-{case[1]}")
def test_follows_the_specification(case):
    operator, opset, inputs, attributes, expected = case
    model, feeds = one_node(operator, opset, inputs, attributes, len(expected))
    assert_close(run_graph(opruntime.load(model), feeds), expected)


def test_first_scan_has_a_batch_and_lengths():
    model = parse(
        """g (int64[2] lengths, float[2, 1] start, float[2, 3, 1] x) => (float[2, 1] last, float[2, 3, 1] sums) {
            last, sums = Scan <num_scan_inputs = 1, directions = [1], body = body (float[1] s, float[1] item)
                => (float[1] next, float[1] out) { next = Add(s, item) out = Identity(next) }> (lengths, start, x)
        }""",
        opset=8,
    )
    x = floats([1, 2, 3], [4, 5, 6])[..., None]
    last, sums = run(model, lengths=np.array([3, 2]), start=floats([0], [10]), x=x)
    assert last.tolist() == [[6], [19]]
    assert sums[..., 0].tolist() == [[3, 5, 6], [15, 19, 0]]


def test_every_operator_that_onnx_ever_had_is_supported():
    graph = onnx.GraphProto(output=[onnx.ValueInfoProto(name="missing")])
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain.startswith("ai.onnx") or not schema.domain:
            graph.node.add(op_type=schema.name, domain=schema.domain)
    with pytest.raises(opruntime.Error, match=r"input \w+ is missing"):  # which is checked after the operators
        opruntime.load(onnx.ModelProto(ir_version=10, graph=graph))


def test_hints_among_the_attributes_are_ignored():
    hints = {"consumed_inputs": [0, 0, 0, 1, 1], "__tool": 1, "is_test": 1, "epsilon": 0.0}
    model, feeds = one_node("BatchNormalization", 1, [floats([[[5]]]), *map(floats, (3, 1, 1, 4))], hints)
    assert run(model, **feeds)[0].item() == 7


@pytest.mark.parametrize("attributes", [{}, {"across_channels": 1}, {"normalize_variance": 0}])
def test_the_experimental_normalisation(attributes):
    model, feeds = one_node("MeanVarianceNormalization", 7, [normal(2, 3, 4, 4, dtype=np.float32)], attributes)
    assert_close(run(model, **feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [([], {"shape": [2, 3]}), ([[2, 3]], {"input_as_shape": 1}), ([floats(0, 0)], {"extra_shape": [3]})],
)
def test_constant_fill(inputs, attributes):
    model, feeds = one_node("ConstantFill", 6, inputs, {"value": 1.5, **attributes})
    np.testing.assert_array_equal(run(model, **feeds)[0], np.full((2, 3), 1.5, np.float32), strict=True)
