import numpy as np
import pytest

import opruntime
from opruntime import to_order
from tests.support import assert_close, assert_exports, make_graph, normal, run_graph

X = normal(2, 4, 6, 8, dtype=np.float32)


def weight(b, name, *shape):
    return b.constant(normal(*shape, dtype=np.float32, seed=len(name)), name=name)


def residual(b, x):
    padded = b.PadImage(x, pads=[1, 0, 1, 2], mode="reflect")
    y = b.Relu(b.Conv(padded, weight(b, "w", 4, 2, 3, 3), weight(b, "bias", 4), group=2))
    y = b.PRelu(y, weight(b, "slope", 4, 1, 1)) * weight(b, "gain", 1, 4, 1, 1) + x
    return b.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2]), b.MaxPool(y, kernel_shape=[3, 2])


def classifier(b, x):
    y = b.InstanceNormalization(x, weight(b, "scale", 4), weight(b, "shift", 4))
    return b.Flatten(b.GlobalAveragePool(b.Relu(y))) @ weight(b, "w", 4, 3), b.ReduceMean(y * y, [2, 3], keepdims=0)


def squeeze_and_excite(b, x):
    gate = b.Sigmoid(b.Reshape(b.GlobalMaxPool(x), [-1, 4]) @ weight(b, "w", 4, 4))
    return x * b.Reshape(gate, [-1, 4, 1, 1])


def u_net(b, x):
    low = b.Conv(x, weight(b, "down", 4, 4, 2, 2), strides=[2, 2])
    up = b.ConvTranspose(low, weight(b, "up", 4, 3, 2, 2), strides=[2, 2])
    joined = b.Concat(up, b.Resize(low, None, [1.0, 1, 2, 2], mode="linear"), axis=1)
    return b.Softmax(b.Pad(joined, [0, 1, 0, 0, 0, 0, 2, 0])[:, 1:, ::2], axis=1)


def shuffled(b, x):
    return b.DepthToSpace(b.Conv(x, weight(b, "w", 8, 4, 1, 1)), blocksize=2)


def reshaped(b, x):
    return b.Reshape(b.MaxPool(x, kernel_shape=[2, 2]), [0, -1])


WITHOUT_TRANSPOSES = {
    "residual": residual,
    "classifier": classifier,
    "squeeze and excite": squeeze_and_excite,
    "u-net": u_net,
    "only elementwise": lambda b, x: b.Tanh(x) * np.arange(8, dtype=np.float32),
    "only padding": lambda b, x: b.PadImage(x, pads=[1, 0, 2, 0], mode="edge"),
    "only resizing": lambda b, x: b.Resize(x, None, [1.0, 1, 2, 3]),
}
NETS = {**WITHOUT_TRANSPOSES, "shuffled": shuffled, "reshaped": reshaped}


def transposes(graph):
    return sum(node.op.name == "Transpose" for node in graph.nodes)


def names(graph):
    return [value.name for value in graph.inputs], [value.name for value in graph.outputs], sorted(graph.weights)


def last(arrays, keep=()):
    """The arrays of rank 4 with their channels last, but for those named."""
    return {name: np.moveaxis(x, 1, -1) if x.ndim == 4 and name not in keep else x for name, x in arrays.items()}


def results(graph, feeds):
    return dict(zip(names(graph)[1], run_graph(graph, feeds)))


def assert_converts(graph, feeds, keep=()):
    expected = results(graph, feeds)
    nhwc = to_order(graph, "NHWC")
    back = to_order(nhwc, "NCHW")
    assert names(nhwc) == names(back) == names(graph)
    assert_close(run_graph(nhwc, last(feeds, keep)), list(last(expected, keep).values()))
    assert_close(run_graph(back, feeds), list(expected.values()))
    assert to_order(graph, "NCHW") is graph
    assert to_order(nhwc, "NHWC") is nhwc
    assert transposes(back) == transposes(graph)
    return nhwc


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("net", NETS)
def test_there_and_back(net, dynamic):
    nhwc = assert_converts(*make_graph(NETS[net], X, dynamic=dynamic))
    assert transposes(nhwc) == {"shuffled": 2, "reshaped": 1}.get(net, 0)
    assert all(node.attrs.get("order", "NHWC") == "NHWC" for node in nhwc.nodes)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("net", NETS)
def test_gradient_graphs(net, dynamic):
    graph, feeds = make_graph(NETS[net], X, dynamic=dynamic)
    seeds = {f"d{name}": normal(*y.shape, dtype=y.dtype) for name, y in results(graph, feeds).items()}
    backward = opruntime.grad(graph, of={name[1:]: name for name in seeds}, wrt=["x0", *graph.weights])
    nhwc = assert_converts(backward, feeds | seeds, keep=[f"{name}_grad" for name in graph.weights])
    if net in ("residual", "u-net"):
        assert transposes(nhwc) == transposes(backward)


@pytest.mark.parametrize("net", NETS)
def test_a_saved_conversion_keeps_its_order(net):
    graph, feeds = make_graph(NETS[net], X)
    nhwc = to_order(graph, "NHWC")
    assert_exports(nhwc, last(feeds))
    reloaded = opruntime.load(opruntime.to_onnx(nhwc))
    assert to_order(reloaded, "NHWC") is reloaded
    back = to_order(reloaded, "NCHW")
    assert transposes(back) == 0
    assert_close(run_graph(back, feeds), run_graph(graph, feeds))


def test_a_channel_shuffle_keeps_its_one_transpose():
    def shuffle(b, x):
        halves = b.Reshape(b.Conv(x, weight(b, "w", 6, 4, 1, 1)), [2, 2, 3, 6, 8])
        return b.MaxPool(b.Reshape(b.Transpose(halves, perm=[0, 2, 1, 3, 4]), [2, 6, 6, 8]), kernel_shape=[2, 2])

    assert transposes(assert_converts(*make_graph(shuffle, X))) == 1


def test_transposes_at_the_edges_show_the_order():
    def wrapped(b, x):
        return b.Transpose(b.MaxPool(b.Transpose(x, perm=[0, 3, 1, 2]), kernel_shape=[2, 2]), perm=[0, 2, 3, 1])

    graph, _ = make_graph(wrapped, X)
    assert to_order(graph, "NHWC") is graph
    assert [node.op.name for node in to_order(graph, "NCHW").nodes] == ["MaxPool"]


@pytest.mark.parametrize(
    ("shape", "kernel_shape", "expected"),
    [((2, 3, 5), [2], (2, 5, 3)), ((2, 3, 5, 6, 7), [2, 2, 2], (2, 5, 6, 7, 3)), ((3, 5, 6), [2, 2], (5, 6, 3))],
)
def test_other_ranks_and_unbatched_images(shape, kernel_shape, expected):
    graph, _ = make_graph(lambda b, x: b.AveragePool(-x, kernel_shape=kernel_shape), normal(*shape))
    nhwc = to_order(graph, "NHWC")
    assert (nhwc.inputs[0].shape, transposes(nhwc)) == (expected, 0)
    assert to_order(nhwc, "NCHW").inputs[0].shape == shape


def test_fed_weights_and_defaults_are_not_images():
    b = opruntime.Builder()
    x, w = b.input("x", np.float32, X.shape), b.input("w", np.float32, [4, 4, 1, 1])
    graph = b.build(y=b.Conv(x + b.input("mean", np.float32, X.shape, default=X / 2), w))
    nhwc = to_order(graph, "NHWC")
    assert [value.shape for value in nhwc.inputs] == [(2, 6, 8, 4), (4, 4, 1, 1), X.shape]
    feeds = {"x": X, "w": normal(4, 4, 1, 1, dtype=np.float32)}
    assert_close(run_graph(nhwc, last(feeds, keep=["w"])), list(last(results(graph, feeds)).values()))


def test_mistakes_are_named():
    b = opruntime.Builder()
    graph = b.build(y=b.MaxPool(b.input("x", np.float32), kernel_shape=[2, 2]))
    with pytest.raises(opruntime.Error, match="'NCHW' or 'NHWC'"):
        to_order(graph, "HWC")
    with pytest.raises(opruntime.Error, match="declare the shapes"):
        to_order(graph, "NHWC")
