"""The operators and spellings that no recording covers, against NumPy and finite differences."""

import math

import numpy as np
import pytest

import opruntime
from opruntime.caffe2 import core, gradient_checker, workspace
from opruntime.formats.caffe2 import operators, table
from tests.caffe2.nets import floats, operator, run_operator
from tests.support import assert_close, normal, run_onnxruntime

IMAGE, LABELS = floats(2, 4, 5, 6), np.array([2, 0, 1], np.int32)


def pool_1d(x, kernel, stride, head, count, reduce):
    windows = [x[..., max(o * stride - head, 0) : o * stride - head + kernel] for o in range(count)]
    return np.stack([reduce(window) for window in windows], -1)


@pytest.mark.parametrize(("kernel", "stride"), [(1, 4), (2, 5), (3, 2), (2, 2), (4, 1)])
def test_legacy_padding_at_every_length(kernel, stride):
    def session(type_, **arguments):
        net = core.Net("pool")
        getattr(net, type_)("x", "y", kernels=[kernel], strides=[stride], **arguments)
        return opruntime.Session(opruntime.load(net.Proto()), kernels="numpy")

    head = kernel // 2
    same, caffe = session("MaxPool", legacy_pad=2), session("AveragePool", legacy_pad=3, pad=head, count_include_pad=1)
    for length in range(4, 12):
        x, count = floats(1, 2, length), math.ceil(length / stride)
        same_head = math.trunc(((count - 1) * stride + kernel - length) / 2)
        assert_close(same.run(None, {"x": x})[0], pool_1d(x, kernel, stride, same_head, count, lambda w: w.max(-1)))
        count = math.ceil((length + 2 * head - kernel) / stride) + 1
        count -= (count - 1) * stride >= length + head
        expected = pool_1d(x, kernel, stride, head, count, lambda w: w.sum(-1) / kernel)
        assert_close(caffe.run(None, {"x": x})[0], expected)


@pytest.mark.parametrize(
    "spelling",
    [
        {"kernel": 3, "stride": 2, "pad": 1},
        {"kernel_h": 3, "kernel_w": 3, "stride_h": 2, "stride_w": 2, "pad_t": 1, "pad_l": 1, "pad_b": 1, "pad_r": 1},
        {"kernel": 3, "kernel_h": 2, "kernel_w": 2, "stride": 1, "strides": [2, 2], "pad": 1, "order": "nchw"},
        {"kernel": 3, "stride": 2, "pad": 1, "engine": "NNPACK,MOBILE", "use_cudnn": True},
    ],
)
def test_window_spellings(spelling):
    padded = np.pad(IMAGE, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    expected = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2].max((-1, -2))
    assert_close(run_operator("MaxPool", IMAGE, **spelling), expected)


def softmax(rows):
    return np.exp(rows) / np.exp(rows).sum(-1, keepdims=True)


W, B, ROWS = floats(3, 6, seed=1), floats(3, seed=2), floats(3, 4, seed=3)
CHANNELS = IMAGE[0, :, 0, 0]
FORWARD = {
    "a lone pad_t": ("PadImage", [IMAGE], {"pad_t": 1}, np.pad(IMAGE, [(0, 0), (0, 0), (1, 0), (0, 0)])),
    "a volume": ("PadImage", [IMAGE[None]], {"pads": [1] * 6}, np.pad(IMAGE[None], [(0, 0)] * 2 + [(1, 1)] * 3)),
    "ceil_mode": ("MaxPool1D", [IMAGE[0]], {"kernel": 1, "stride": 2, "ceil_mode": 1}, IMAGE[0, ..., ::2]),
    "negative pool pads": ("AveragePool", [IMAGE], {"kernel": 1, "pads": [-1, 0, 0, -2]}, IMAGE[:, :, 1:, :-2]),
    "FC axes": ("FC", [IMAGE, W[None, None], B], {"axis": 3, "axis_w": 3}, IMAGE @ W.T + B),
    "Softmax": ("Softmax", [IMAGE], {"axis": 2}, softmax(IMAGE.reshape(2, 4, 30)).reshape(IMAGE.shape)),
    "LRN defaults": ("LRN", [IMAGE], {"size": 3}, IMAGE),
    "axis": ("Sub", [IMAGE, IMAGE[0, :, :, 0]], {"broadcast": 1, "axis": 1}, IMAGE - IMAGE[0, :, :, :1]),
    "axis_str": ("Mul", [IMAGE, CHANNELS], {"broadcast": 1, "axis_str": "C"}, IMAGE * CHANNELS[:, None, None]),
    "Clip": ("Clip", [IMAGE], {"max": 0.5}, np.minimum(IMAGE, 0.5)),
    "Concat NHWC": ("Concat", [IMAGE, IMAGE], {"order": "NHWC"}, np.concatenate([IMAGE, IMAGE], 3)),
    "add_axis": ("Concat", [ROWS, -ROWS], {"axis": 1, "add_axis": 1}, np.stack([ROWS, -ROWS], 1)),
    "Reshape": ("Reshape", [IMAGE], {"shape": [0, -1]}, IMAGE.reshape(2, -1)),
    "shuffle NHWC": ("ChannelShuffle", [IMAGE], {"group": 2, "order": "NHWC"}, IMAGE[..., [0, 3, 1, 4, 2, 5]]),
    "Cast": ("Cast", [IMAGE], {"to": core.DataType.INT32}, IMAGE.astype(np.int32)),
    "WeightedSum": ("WeightedSum", [ROWS, B[:1], ROWS * 2, B[1:2]], {}, ROWS * (B[0] + 2 * B[1])),
    "cross entropy": ("LabelCrossEntropy", [softmax(ROWS), LABELS], {}, -np.log(softmax(ROWS)[range(3), LABELS])),
    "its floor": ("LabelCrossEntropy", [ROWS * 0, LABELS], {}, np.full(3, -np.log(1e-20), np.float32)),
    "Accuracy": ("Accuracy", [np.eye(3, dtype=np.float32), np.int32([0, 1, 0])], {}, np.float32(2 / 3)),
    "top_k": ("Accuracy", [np.eye(3, dtype=np.float32), np.int32([0, 1, 0])], {"top_k": 2}, np.float32(1)),
    "step": (
        "LearningRate",
        [np.int64([7])],
        {"base_lr": -1.0, "policy": "step", "stepsize": 3, "gamma": 0.5},
        np.float32(-0.25),
    ),
    "integer fill": ("ConstantFill", [], {"shape": [2], "value": 3}, np.int64([3, 3])),
    "fill like": ("ConstantFill", [LABELS], {}, np.zeros(3, np.float32)),
    "given ints": ("GivenTensorIntFill", [], {"shape": [1, 2], "values": [4, 5]}, np.int32([[4, 5]])),
    "given bools": ("GivenTensorBoolFill", [], {"shape": [2], "values": [True, False]}, np.array([True, False])),
    "given bytes": (
        "GivenTensorByteStringToUInt8Fill",
        [],
        {"shape": [2], "values": [b"\x01\xff"]},
        np.uint8([1, 255]),
    ),
    "given strings": ("GivenTensorStringFill", [], {"shape": [1], "values": ["é"]}, np.array(["é"], object)),
    "preprocess": (
        "PackedInt8BGRANHWCToNCHWCStylizerPreprocess",
        [np.uint8([[[[1, 2, 3, 4]]]]), B],
        {"noise_std": 0.0},
        (np.float32([1, 2, 3]) - B).reshape(1, 3, 1, 1),
    ),
    "deprocess": (
        "BRGNCHWCToPackedInt8BGRAStylizerDeprocess",
        [np.float32([-9, 6.9, 300]).reshape(1, 3, 1, 1), np.ones(3, np.float32)],
        {},
        np.uint8([[[[0, 7, 255, 255]]]]),
    ),
}


@pytest.mark.parametrize("case", FORWARD)
def test_forward_and_export(case):
    type_, arrays, arguments, expected = FORWARD[case]
    result = run_operator(type_, *arrays, **arguments)
    assert result.dtype == expected.dtype
    assert_close(result, expected)

    net = core.Net("single").Proto()
    net.op.append(op := operator(type_, len(arrays), **arguments))
    net.external_output.append("y0")
    types = workspace.InferShapesAndTypes([])[1]
    graph = opruntime.load(net, shapes={blob: [types[blob], x.shape] for blob, x in zip(op.input, arrays)})
    assert_close(run_onnxruntime(opruntime.to_onnx(graph), dict(zip(op.input, arrays)))[0], expected)


def test_batch_norm_in_training():
    ones = np.ones(4, np.float32)
    results = run_operator("SpatialBN", IMAGE, ones, ones, ones, ones, outputs=5, is_test=0, momentum=0.75)
    mean, inverse = IMAGE.mean((0, 2, 3)), 1 / np.sqrt(IMAGE.var((0, 2, 3)) + 1e-5)
    y = (IMAGE - mean[:, None, None]) * inverse[:, None, None] + 1
    assert_close(results, [y, 0.75 + mean / 4, 0.75 + IMAGE.var((0, 2, 3), ddof=1) / 4, mean, inverse])


def test_dropout_in_training():
    y, mask = run_operator("Dropout", IMAGE, outputs=2, is_test=0, ratio=0.75)
    assert 0.05 < mask.mean() < 0.5
    assert_close(y, IMAGE * mask * 4)
    assert_close(run_operator("DropoutGrad", IMAGE, mask, is_test=0, ratio=0.75), y)


@pytest.mark.parametrize(("nesterov", "step"), [(0, 2.0), (1, 2.0 * 1.5 - 1.0)])
def test_momentum(nesterov, step):
    arrays = [np.float32([x]) for x in (4, 2, 0.25, 10)]
    results = run_operator("MomentumSGDUpdate", *arrays, outputs=3, momentum=0.5, nesterov=nesterov)
    assert_close(results, [[step], [2.0], [10 - step]])


@pytest.mark.parametrize(
    ("type_", "arguments", "mean", "deviation"),
    [
        ("XavierFill", {}, 0, math.sqrt(1 / 200)),
        ("MSRAFill", {}, 0, math.sqrt(2 / 400)),
        ("GaussianFill", {"mean": 1.0, "std": 2.0}, 1, 2),
        ("UniformFill", {"min": 1.0, "max": 3.0}, 2, math.sqrt(1 / 3)),
        ("UniformIntFill", {"min": 1, "max": 3}, 2, math.sqrt(2 / 3)),
    ],
)
def test_random_fillers(type_, arguments, mean, deviation):
    drawn = run_operator(type_, shape=[100, 50, 4], random_seed=1, **arguments)
    assert drawn.mean() == pytest.approx(mean, abs=deviation / 20)
    assert drawn.std() == pytest.approx(deviation, rel=0.05)


X, VECTOR, POSITIVE = normal(1, 2, 3, 2), normal(2, seed=1), normal(3, 3) ** 2 + 0.5
GRADIENTS = {
    **{name: (name, [X], 1, {}) for name in ("Tanh", "Sigmoid", "Exp", "LeakyRelu", "Abs", "Sqr", "Negative", "Copy")},
    **{name: (name, [X], 1, {}) for name in ("Flatten", "NHWC2NCHW", "NCHW2NHWC", "SumElements", "AveragedLoss")},
    **{name: (name, [POSITIVE], 1, {}) for name in ("Log", "Sqrt")},
    **{name: (name, [POSITIVE, POSITIVE[0]], 1, {}) for name in ("Sub", "Div")},
    "Clip": ("Clip", [X], 1, {"min": -0.5, "max": 0.5}),
    "Scale": ("Scale", [X], 1, {"scale": 3.0}),
    "Softmax": ("Softmax", [X], 1, {"axis": 2}),
    "Transpose": ("Transpose", [X], 1, {"axes": [1, 2, 0, 3]}),
    "Squeeze": ("Squeeze", [X], 1, {"dims": [0]}),
    "Reshape": ("Reshape", [X], 2, {"shape": [4, -1]}),
    "Split, one part unused": ("Split", [X], 2, {"axis": 2, "split": [2, 1]}),
    "stacking": ("Concat", [X, -X], 2, {"axis": 2, "add_axis": 1}),
    "MatMul": ("MatMul", [POSITIVE, POSITIVE.T], 1, {"trans_a": 1}),
    "distance": ("SquaredL2Distance", [POSITIVE, POSITIVE.T], 1, {}),
    "cross entropy": ("LabelCrossEntropy", [POSITIVE, LABELS], 1, {}),
    "training SpatialBN": ("SpatialBN", [X, VECTOR, VECTOR, VECTOR, VECTOR**2], 5, {"is_test": 0}),
    "InstanceNorm": ("InstanceNorm", [X, VECTOR, VECTOR], 3, {}),
    "FC": ("FC", [X, normal(2, 6), VECTOR], 1, {"axis": 2}),
    "Conv1D": ("Conv1D", [X[0], normal(2, 2, 2), VECTOR], 1, {"kernel": 2, "order": "NHWC", "legacy_pad": 2}),
    "grouped": ("ConvTranspose", [X, normal(2, 1, 2, 2)], 1, {"kernel": 2, "stride": 2, "adj": 2, "group": 2}),
}


@pytest.mark.parametrize("case", GRADIENTS)
def test_gradient_operators(case):
    type_, arrays, outputs, arguments = GRADIENTS[case]
    op, checker = operator(type_, len(arrays), outputs, **arguments), gradient_checker.GradientChecker(1e-5, 1e-5)
    for position in [position for position, x in enumerate(arrays[:3]) if x.dtype.kind == "f"]:
        agrees, gradient, estimate = checker.CheckSimple(op, arrays, position, [0])
        assert agrees, (gradient, estimate)


def test_softmax_with_loss():
    loss = -np.log(softmax(ROWS)[range(3), LABELS]).mean()
    assert_close(run_operator("SoftmaxWithLoss", ROWS, LABELS, outputs=2), [softmax(ROWS), loss])
    op = operator("SoftmaxWithLoss", 2, 2)
    assert gradient_checker.GradientChecker(1e-5, 1e-5).CheckSimple(op, [POSITIVE, LABELS], 0, [1])[0]


def test_every_gradient_names_an_operator():
    recipes = [record.gradient for record in operators.translations().values()]
    named = {recipe.type for recipe in recipes if isinstance(recipe, table.Gradient) and recipe.type}
    assert named <= set(operators.translations())


FILTER = floats(4, 4, 3, 3)
REFUSED = [
    ("MaxPool", [IMAGE], {"kernel": 2, "stride": 0}, "at least 1"),
    ("MaxPool", [IMAGE], {"kernel_h": 2}, "needs `kernel`"),
    ("MaxPool", [IMAGE], {"kernel": 2, "pad": 2}, "smaller than the kernel"),
    ("MaxPool", [IMAGE], {"kernel": 2, "dilation": 2}, "no dilation"),
    ("MaxPool", [IMAGE], {"kernel": 2.0}, "must be an integer"),
    ("MaxPool", [IMAGE], {"kernel": 2, "pad": 1, "legacy_pad": 1}, "decides the padding"),
    ("MaxPool", [IMAGE[0]], {"kernel": 2}, "rank 4"),
    ("AveragePool", [IMAGE], {"global_pooling": 1, "stride": 2}, "global_pooling"),
    ("PadImage", [IMAGE], {"pad": 5, "mode": "reflect"}, "reflect pads"),
    ("PadImage", [IMAGE], {"pad": 1, "mode": "wrap"}, "mode must be"),
    ("Conv", [IMAGE, FILTER], {"kernel": 2}, "kernel_shape"),
    ("ConvTranspose", [IMAGE, FILTER], {"kernel": 3, "dilation": 2}, "dilation"),
    ("Dropout", [IMAGE], {}, "is_test"),
    ("Sum", [IMAGE, IMAGE[:1]], {}, "must be equal"),
    ("ReluGradient", [IMAGE, IMAGE[:1]], {}, "must be equal"),
    ("Concat", [IMAGE, IMAGE], {"axis": 1, "order": "NCHW"}, "not both"),
    ("LabelCrossEntropy", [ROWS, -LABELS], {}, "range|bounds"),
    ("GivenTensorFill", [], {"shape": [3], "values": [1.0]}, "do not fill"),
    ("Relu", [IMAGE, IMAGE], {}, "number of its inputs"),
]


@pytest.mark.parametrize(("type_", "arrays", "arguments", "cause"), REFUSED)
def test_refusals(type_, arrays, arguments, cause):
    with pytest.raises(RuntimeError, match=cause) as caught:
        run_operator(type_, *arrays, **arguments)
    assert isinstance(caught.value, opruntime.Error)
