"""Block-quantised weights in files: ONNX Runtime's operators, and DequantizeLinear into a product or a Gather."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opruntime
from opruntime.kernels import mapped_files
from tests.formats.models import one_node, parse
from tests.ops.test_block_quantisation import LAYOUTS, quantised
from tests.support import assert_close, make_graph, normal, run_graph, run_onnxruntime

RNG = np.random.default_rng(0)


def floats(*shape, dtype=np.float32):
    return normal(*shape, dtype=dtype)


def integers(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(int(limits.min), int(limits.max) + 1, shape).astype(dtype)


def weight_bytes(graph):
    return sum(array.nbytes for array in graph.stored_weights.values())


def planned(graph, feeds):
    """The nodes of the reference plan, and the bytes of its constants."""
    plan = opruntime.Session(graph, kernels="numpy")._plans(feeds)[0].plan
    return [step.node for step in plan.numpy_steps], sum(constant.nbytes for constant in plan.constants)


def assert_as_onnxruntime(model, feeds, tolerance=1e-5, expected=None):
    """Before and after export. Gives the graph, and the one that its export loads as."""
    expected = expected or run_onnxruntime(model, feeds)
    graph = opruntime.load(model)
    exported = opruntime.to_onnx(graph)
    onnx.checker.check_model(exported, full_check=True)
    again = opruntime.load(exported)
    for outputs in (run_graph(graph, feeds), run_onnxruntime(exported, feeds), run_graph(again, feeds)):
        assert_close(outputs, expected, tolerance)
    return graph, again


@pytest.mark.parametrize("constants", [(1, 2, 3, 4, 5), ()], ids=["constant", "fed"])
@pytest.mark.parametrize(
    ("bits", "zeros", "dtype", "groups"),
    [
        (4, None, np.float32, None),
        (4, "packed", np.float16, None),
        (4, "float", np.float32, None),
        (2, "packed", np.float32, None),
        (8, None, np.float32, None),
        (8, "packed", np.float32, None),
        (4, None, np.float32, RNG.permutation(np.arange(96) // 32)),
        (4, "float", np.float32, RNG.integers(0, 3, 96)),
    ],
)
def test_matmul_n_bits(bits, zeros, dtype, groups, constants):
    length = 75 if groups is None else 96
    points = {None: None, "packed": integers(np.uint8, 5, -(-3 * bits // 8)), "float": floats(5, 3) + 8}[zeros]
    inputs = [floats(2, 3, length, dtype=dtype), integers(np.uint8, 5, 3, 4 * bits), floats(15, dtype=dtype), points]
    inputs += [None if groups is None else groups.astype(np.int32), floats(5, dtype=dtype)]
    attributes = {"K": length, "N": 5, "bits": bits, "block_size": 32}
    model, feeds = one_node("com.microsoft.MatMulNBits", 1, inputs, attributes, constants=constants)
    _, again = assert_as_onnxruntime(model, feeds, 2e-3 if dtype == np.float16 else 1e-5)
    assert any(node.op.name == "BlockQuantizedMatMul" for node in planned(again, feeds)[0]) == bool(constants)


@pytest.mark.parametrize(("kind", "length", "constants"), [(0, 32, (1, 2)), (1, 21, (1, 2)), (1, 24, ())])
def test_matmul_bnb4(kind, length, constants):
    def model(a, **attributes):
        inputs = [a, integers(np.uint8, -(-7 * length // 2)), floats(-(-7 * length // 16))]
        attributes.update(K=length, N=7, block_size=16, quant_type=kind)
        return one_node("com.microsoft.MatMulBnb4", 1, inputs, attributes, constants=constants)

    assert_as_onnxruntime(*model(floats(3, length)))
    # With transB=0, ONNX Runtime's own result is not the product that it documents.
    (matrix,) = run_onnxruntime(*model(np.eye(length, dtype=np.float32)))
    assert_as_onnxruntime(*model(floats(3, 7), transB=0), expected=[floats(3, 7) @ matrix.T])


@pytest.mark.parametrize(
    ("data", "scales", "zeros", "attributes"),
    [
        (integers(np.uint8, 6, 24), (6, 3), integers(np.uint8, 6, 2), {}),
        (integers(np.uint8, 6, 2, 8), (6, 2, 2), None, {"bits": 2, "quantize_axis": -1}),
        (integers(np.uint8, 6, 40), (6, 3), None, {"bits": 8}),
        (integers(ml_dtypes.int4, 6, 41), (6, 3), integers(ml_dtypes.int4, 6, 3), {}),
        (
            integers(ml_dtypes.uint4, 20, 6),
            (2, 6),
            integers(ml_dtypes.uint4, 2, 6),
            {"gather_axis": 1, "quantize_axis": 0},
        ),
        (floats(6, 9, dtype=ml_dtypes.float8_e4m3fn), (1, 1), None, {"block_size": 0}),
    ],
)
def test_gather_block_quantized(data, scales, zeros, attributes):
    inputs = [data, np.array([[5, -2], [0, 6]]), floats(*scales), zeros]
    attributes = {"block_size": 16, **attributes}
    assert_as_onnxruntime(*one_node("com.microsoft.GatherBlockQuantized", 1, inputs, attributes, constants=(0, 2, 3)))


def with_weights(text, **weights):
    model = parse(text)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


DEQUANTISED = {
    "by columns": ("d = DequantizeLinear<axis=0, block_size=32>(w, s, z) y = MatMul(x, d)", (160, 120), (5, 120)),
    "along the outputs": ("d = DequantizeLinear<block_size=32>(w, s, z) y = MatMul(x, d)", (160, 120), (160, 4)),
    "per axis": ("d = DequantizeLinear<axis=0>(w, s, z) y = Gemm<transB=1, alpha=2.0>(x, d, s)", (120, 160), (120,)),
    "per tensor": ("d = DequantizeLinear(w, s) t = Transpose(d) y = MatMul(x, t)", (120, 160), ()),
    "reshaped": (
        "d = DequantizeLinear<axis=2, block_size=32>(w, s, z) n = Constant<value_ints=[120, 160]>() r = Reshape(d, n) "
        "t = Transpose(r) y = MatMul(x, t)",
        (120, 5, 32),
        (120, 5, 1),
    ),
}


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8])
@pytest.mark.parametrize("case", DEQUANTISED.values(), ids=DEQUANTISED)
def test_dequantised_weights_stay_packed(case, dtype):
    nodes, shape, blocks = case
    weights = {"w": integers(dtype, *shape), "s": floats(*blocks), "z": integers(dtype, *blocks)}
    model = with_weights(f"g (float[3, 160] x) => (float[3, 120] y) {{ {nodes} }}", **weights)
    feeds, size = {"x": floats(3, 160)}, 120 * 160 * ml_dtypes.iinfo(dtype).bits // 8
    for graph in assert_as_onnxruntime(model, feeds):
        assert graph.stored_weights["w"].nbytes == size
        for each in (graph, opruntime.grad(graph, "y", "x"), opruntime.lora(graph, "w", rank=1)):
            assert planned(each, feeds)[1] < 1.7 * size


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8])
def test_every_name_of_a_quantised_file_works(dtype, kernels):
    w, s, z, x = integers(dtype, 160, 120), floats(5, 120), integers(dtype, 5, 120), floats(3, 160)
    model = with_weights(
        f"g (float[3, 160] x) => (float[3, 120] y) {{ {DEQUANTISED['by columns'][0]} }}", w=w, s=s, z=z
    )
    graph = pickle.loads(pickle.dumps(opruntime.load(model)))
    session = opruntime.Session(graph, kernels="numpy" if kernels == "numpy" else "auto")

    def real(w, s):
        return (w.astype(np.float32) - z.astype(np.float32).repeat(32, 0)) * s.repeat(32, 0)

    for weights in (graph.weights, dict(graph.weights), graph.weights.copy(), graph.weights | {}):
        for found in (weights["w"], weights.get("w"), next(iter(weights.values())), dict(weights.items())["w"]):
            np.testing.assert_array_equal(found, w, strict=True)
    np.testing.assert_array_equal(graph.weights["z"], z, strict=True)
    np.testing.assert_array_equal(session.run(["w"], {})[0], w, strict=True)
    assert_close(session.run(["d", "y"], {"x": x}), [real(w, s), x @ real(w, s)])
    other = floats(160, 120)
    for name, data, matrix in [("d", other, other), ("w", w[::-1], real(w[::-1], s)), ("s", -s, real(w, -s))]:
        assert_close(session.run(None, {"x": x, name: data}), [x @ matrix])
    assert_close(run_graph(graph.with_weights({"w": w[::-1]}), {"x": x}), [x @ real(w[::-1], s)])
    assert_close(run_graph(opruntime.cut(graph, inputs=["x", "d"], outputs=["y"]), {"x": x, "d": other}), [x @ other])
    _, d_matrix, d_scales = run_graph(opruntime.grad(graph, "y", ["d", "s"]), {"x": x})
    assert_close([d_matrix], [x.T @ np.ones((3, 120), np.float32)])
    assert_close([d_scales], [(d_matrix * real(w, s * 0 + 1)).reshape(5, 32, 120).sum(1)])


def test_branches_share_one_packed_weight():
    branch = "{0} () => (float[3, 8] {0}_y) {{ {0}_x = {1}(x) {0}_y = MatMul({0}_x, d) }}"
    text = f"""g (float[3, 32] x, bool c) => (float[3, 8] y) {{
        d = DequantizeLinear<axis=0, block_size=16>(w, s)
        y = If<then_branch={branch.format("a", "Neg")}, else_branch={branch.format("b", "Relu")}>(c) }}"""
    model = with_weights(text, w=integers(ml_dtypes.int4, 32, 8), s=floats(2, 8))
    feeds = {"x": floats(3, 32), "c": np.array(False)}
    for graph in assert_as_onnxruntime(model, feeds):
        nodes, size = planned(graph, feeds)
        assert ([node.op.name for node in nodes], size) == (["If"], 128 + 64)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_tied_weights_and_their_gradient_are_written_once(layout):
    operands, attributes, _ = quantised((600, 256), **layout)

    def function(b, indices, x):
        weights = [None if array is None else b.constant(array, name) for array, name in zip(operands, "wsz")]
        rows = b.BlockQuantizedGather(indices, *weights, **attributes)
        return b.Tanh(b.BlockQuantizedMatMul(rows * x, *weights, **attributes))

    graph, feeds = make_graph(function, np.array([1, 599]), floats(256))
    graph = opruntime.grad(graph, "y0", "x1")
    model = opruntime.to_onnx(graph)
    assert model.ByteSize() < 1.1 * weight_bytes(graph)
    assert_close(run_onnxruntime(model, feeds), run_graph(graph, feeds), 1e-4)


def test_the_accuracy_level_survives_export():
    inputs = [floats(3, 64), integers(np.uint8, 8, 2, 16), floats(8, 2)]
    attributes = {"K": 64, "N": 8, "block_size": 32, "accuracy_level": 4}
    model, feeds = one_node("com.microsoft.MatMulNBits", 1, inputs, attributes, constants=(1, 2))
    helper.set_metadata_props(model, {"author": "someone"})
    once = opruntime.to_onnx(opruntime.load(model))
    graph = opruntime.load(once)
    assert [node.attrs["accuracy_level"] for node in planned(graph, feeds)[0]] == [4]
    assert graph.metadata.fields["metadata_props"]["author"] == "someone"
    assert opruntime.to_onnx(graph).graph.initializer == once.graph.initializer


@pytest.mark.parametrize("columns", [120, 121])
def test_narrow_weights_stay_in_their_file(tmp_path, columns):
    text = f"""g (float[3, 1600] x) => (float[3, {columns}] y, float[1600, {columns}] z) {{
        d = DequantizeLinear<axis=0, block_size=32>(w, s) y = MatMul(x, d)
        e = DequantizeLinear<axis=0, block_size=32>(v, s) z = Relu(e) }}"""
    w = integers(ml_dtypes.int4, 1600, columns)
    model, feeds = with_weights(text, w=w, v=w[::-1], s=floats(50, columns)), {"x": floats(3, 1600)}
    onnx.save(model, tmp_path / "model.onnx")
    graph = opruntime.load(tmp_path / "model.onnx")
    assert_close(run_graph(graph, feeds, "auto"), run_onnxruntime(model, feeds))
    assert all(mapped_files.locate(graph.stored_weights[name].data) for name in "wv")
    np.testing.assert_array_equal(graph.weights["v"], w[::-1])


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2])
def test_a_packed_weight_works_wherever_an_initializer_may_be(dtype):
    """Of an odd size: as an input's default, read by a Cast, as an output, and inside a branch."""
    text = """g (float[3, 101] x, bool c) => (float[3, 99] y, float[101, 99] z) {
        d = DequantizeLinear(default, s) p = MatMul(x, d) z = Cast<to=1>(w)
        y = If<then_branch=a () => (float[3, 99] q) { e = DequantizeLinear(own, s) q = MatMul(x, e) },
               else_branch=b () => (float[3, 99] r) { r = Neg(p) }>(c) }"""
    w, x = integers(dtype, 101, 99), floats(3, 101)
    model = with_weights(text, w=w, default=w[::-1], s=np.float32(2))
    model.opset_import[0].version = 25
    model.graph.node[-1].attribute[0].g.initializer.append(numpy_helper.from_array(w, "own"))
    for ends, name in ((model.graph.input, "default"), (model.graph.output, "w")):
        ends.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(w.dtype), w.shape))
    graph, real = opruntime.load(model), w.astype(np.float32)
    for each in (graph, opruntime.load(opruntime.to_onnx(graph))):
        for flag, expected in ((True, x @ real * 2), (False, x @ real[::-1] * -2)):
            y, z, same = run_graph(each, {"x": x, "c": np.array(flag)})
            assert_close([y, z], [expected, real])
            np.testing.assert_array_equal(same, w, strict=True)


@pytest.mark.parametrize("case", DEQUANTISED.values(), ids=DEQUANTISED)
def test_an_adapter_on_a_dequantised_weight_trains(case):
    nodes, shape, blocks = case
    weights = {"w": integers(ml_dtypes.int4, *shape), "s": floats(*blocks) / 50, "z": integers(ml_dtypes.int4, *blocks)}
    graph = opruntime.load(with_weights(f"g (float[3, 160] x) => (float[3, 120] y) {{ {nodes} }}", **weights))
    trainer = opruntime.Trainer(opruntime.lora(graph, "w"), "squared_error", "*lora*", kernels="numpy")
    feeds = {"x": floats(3, 160), "target": floats(3, 120)}
    assert trainer.step(feeds) > trainer.step(feeds)
    assert trainer.graph.stored_weights["w"] is graph.stored_weights["w"]
