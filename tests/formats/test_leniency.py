"""Files that bend ONNX's rules load if their meaning is plain, and give what ONNX Runtime gives."""

import numpy as np
import onnx
import pytest

import opruntime
from tests.formats.models import floats, one_node, parse, run
from tests.support import run_onnxruntime

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def assert_as_in_onnxruntime(model, *feed_sets, wrt=None):
    """On both tiers, exported, and in the gradient, whose product with x is y's with dy for all of these operators."""
    graph = opruntime.load(model)
    sessions = [opruntime.Session(graph, kernels=kernels) for kernels in ("numpy", "auto")]
    for feeds in feed_sets:
        expected = run_onnxruntime(model, feeds)[0]
        exported = opruntime.to_onnx(graph)
        results = [session.run(None, feeds) for session in sessions]
        for found, *_ in (*results, run_onnxruntime(exported, feeds), run(exported, **feeds)):
            assert found.shape == expected.shape
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
        if wrt:
            backward = opruntime.grad(graph, graph.outputs[0].name, wrt)
            _, *slopes = run(backward, **feeds)
            assert [slope.shape for slope in slopes] == [feeds[name].shape for name in wrt]
            total = sum(np.vdot(slope, feeds[name]) for slope, name in zip(slopes, wrt))
            np.testing.assert_allclose(total, expected.sum(), rtol=1e-3, atol=1e-2)
            for other in (
                opruntime.Session(backward).run(None, feeds),
                run_onnxruntime(opruntime.to_onnx(backward), feeds),
            ):
                for found, slope in zip(other[1:], slopes):
                    np.testing.assert_allclose(found, slope, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("sizes", ["h, w", "2, 40"])
@pytest.mark.parametrize(
    ("pool", "opset"),
    [
        ("MaxPool <", 17),
        ("MaxPool <dilations = [1, 2], pads = [1, 0, 0, 0],", 17),
        ("LpPool <", 18),
        ('AveragePool <auto_pad = "VALID",', 12),
        ("AveragePool <count_include_pad = 1, pads = [1, 0, 0, 0],", 17),
        ("AveragePool <count_include_pad = 1, pads = [1, 0, 0, 0],", 19),
    ],
)
def test_a_pool_may_overhang_by_less_than_a_stride(pool, opset, sizes):
    nodes = f"y = {pool} kernel_shape = [4, 2], strides = [3, 2]> (x)"
    model = parse(f"g (float[40, 3, {sizes}] x) => (float[] y) {{ {nodes} }}", opset)
    heights = (7, 2) if "h" in sizes else (2,)
    assert_as_in_onnxruntime(model, *({"x": normal(40, 3, height, 40)} for height in heights), wrt=["x"])


def test_a_greater_overhang_is_an_error_and_the_builder_takes_none(kernels):
    model = parse("g (float[n, 3, h] x) => (float[] y) { y = MaxPool <kernel_shape = [5], strides = [3]> (x) }")
    session = opruntime.Session(opruntime.load(model), kernels=kernels)
    for length in (2, 3, 2, 8, 1):
        if length > 2:
            assert session.run(None, {"x": normal(3000, 3, length)})[0].shape == (3000, 3, 1 + (length == 8))
            continue
        with pytest.raises(opruntime.Error, match="does not fit"):
            session.run(None, {"x": normal(3000, 3, length)})
    b = opruntime.Builder()
    with pytest.raises(opruntime.Error, match="does not fit"):
        b.MaxPool(b.input("x", np.float32, [1, 1, 3]), kernel_shape=[5], strides=[3])


@pytest.mark.parametrize(("a", "e"), [("a, b, c", "p, q, r"), ("n, 3, 4", "p, q, r"), ("a, b, c", "0, 0, 7")])
def test_concat_skips_an_empty_input_of_other_sizes(a, e):
    model = parse(f"g (float[{a}] a, float[{e}] e) => (float[] y) {{ y = Concat <axis = 0> (e, a, e) }}")
    empties = [(0, 0, 7)] if "7" in e else [(2, 3, 4), (0, 0, 7), (0, 5, 4)]
    assert_as_in_onnxruntime(model, *({"a": normal(900, 3, 4), "e": normal(*s)} for s in empties), wrt=["a", "e"])
    if "7" not in e:
        with pytest.raises(opruntime.Error, match="Concat"):
            run(model, a=normal(2, 3, 4), e=normal(1, 0, 4))


@pytest.mark.parametrize(
    ("operator", "opset", "inputs", "attributes", "constants"),
    [
        ("ReduceMean", 13, [normal(2, 3, 4)], {"axes": [2, -1, 0]}, ()),
        ("ReduceSum", 13, [normal(2, 3, 4), np.array([1, 1])], {"keepdims": 0}, (1,)),
        ("ReduceMax", 18, [normal(2, 3, 4), np.array([1, -2])], {}, ()),
        ("Squeeze", 13, [normal(1, 3), np.array([0, -2])], {}, (1,)),
        ("PRelu", 16, [normal(3, 4), normal(1, 3, 1)], {}, (1,)),
        ("PRelu", 16, [normal(1, 4), normal(3, 1)], {}, ()),
        ("LayerNormalization", 17, [normal(3, 4), normal(4)], {"stash_type": 0}, (1,)),
    ],
)
def test_one_node(operator, opset, inputs, attributes, constants):
    assert_as_in_onnxruntime(*one_node(operator, opset, inputs, attributes, constants=constants))


def test_a_name_may_be_given_twice_to_the_same_data():
    nodes = "w = Constant <value_float = %s> () y = Mul(x, w)"
    text = "g (float[1] x) => (float[] y) <float w = {2}, float w = {%s}> {" + nodes + "}"
    assert run(parse(text % (2, 2.0)), x=floats(3))[0] == 6
    for other, message in (((3, 2.0), "two initializers that differ"), ((2, 3.0), "two values")):
        with pytest.raises(opruntime.Error, match=message):
            opruntime.load(parse(text % other))


def _without_imports(nodes):
    model = parse(f"g (float[1, 1, 2] x) => (float[] y) {{ {nodes} }}")
    del model.opset_import[:]
    return model


def test_a_domain_that_is_not_imported():
    nodes = "s = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (x) m = ReduceMax <axes = [2]> (s) y = Neg(m)"
    assert run(_without_imports(nodes), x=floats([[1, 4]]))[0] == -6
    assert run(_without_imports("y = Softmax <axis = 2> (x)"), x=floats([[1, 1]]))[0].tolist() == [[[0.5, 0.5]]]
    with pytest.raises(opruntime.Error, match=r"imports no opset.*changed its meaning in opset 13"):
        opruntime.load(_without_imports("y = Softmax(x)"))


@pytest.mark.parametrize("cuts", [[5000], [3], [9999], [5000, 5001]])
def test_packed_floats_in_chunks(tmp_path, cuts):
    def field(number, payload):
        size = len(payload)  # a varint may be longer than it needs to be
        return bytes([number << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + payload

    weight = normal(10_000)
    tensor = onnx.TensorProto(name="w", data_type=1, dims=weight.shape).SerializeToString()
    tensor += b"".join(field(4, chunk.tobytes()) for chunk in np.split(weight, cuts))
    (tmp_path / "m.onnx").write_bytes(parse("g () => (float[?] w) {}").SerializeToString() + field(7, field(5, tensor)))
    np.testing.assert_array_equal(opruntime.load(tmp_path / "m.onnx").weights["w"], weight)
