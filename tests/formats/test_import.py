"""What a model can hold, and the forms that it comes in."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opruntime
from opruntime.kernels import mapped_files
from tests.formats.models import floats, one_node, parse, run
from tests.support import normal

SCALED = "g (float[N] x) => (float[N] y) <float w = {2}> { h = Mul(x, w) y = Neg(h) }"


@pytest.mark.parametrize("extension", ["onnx", "textproto", "json", "onnxtxt"])
def test_every_file_format_loads_and_saves(tmp_path, extension):
    path = tmp_path / f"model.{extension}"
    opruntime.save(opruntime.load(parse(SCALED)), path)
    if extension != "onnx":
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert run(str(path), x=floats(1, 2))[0].tolist() == [-2, -4]


def test_intermediates_and_weights_keep_their_names():
    model = parse("g (float[1] x) => (float[1] y) <float w = {2}> { c = Constant<value_float = 3.0>() "
                  "unused = Add(x, c) y = Mul(x, w) }")  # fmt: skip
    graph = opruntime.load(model.SerializeToString())
    assert list(graph.weights) == ["w"]
    assert opruntime.Session(graph).run(["unused"], {"x": floats(1)})[0] == 4


@pytest.mark.parametrize(("ir_version", "defaults"), [(3, ["w"]), (4, ["w", "shape"])])
def test_initializers_that_are_inputs(ir_version, defaults):
    text = "g (float[4] w = {1, 2, 3, 4}, int64[2] shape = {2, 2}) => (float[?, ?] y) { y = Reshape(w, shape) }"
    graph = opruntime.load(parse(text, opset=8, ir_version=ir_version))
    assert list(graph.defaults) == defaults
    assert graph.outputs[0].shape == ((2, 2) if ir_version == 3 else (None, None))


def test_unsorted_nodes_count_what_subgraphs_read():
    model = parse("""g (bool c, float[1] x) => (float[1] y) {
        y = If <then_branch = a () => (float[1] late) {}, else_branch = b () => (float[1] e) { e = Abs(x) }> (c)
        late = Neg(x)
    }""")
    assert run(model, c=np.array(True), x=floats(3))[0] == -3


def test_a_long_chain_in_reverse_order():
    model = parse("g (float[1] v0) => (float[1] v3000) {}")
    model.graph.node.extend(helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(3000)))
    assert [node.output.name for node in opruntime.load(model).nodes] == [f"v{i + 1}" for i in range(3000)]


def test_a_branch_for_other_shapes_fails_only_when_chosen():
    graph = opruntime.load(
        parse("""g (bool c, float[3] x) => (float[?] y) <int64[1] axes = {0}> {
            y = If <then_branch = a () => (float s) { s = Squeeze(x, axes) }, else_branch = b () => (float[3] x) {}> (c)
        }""")
    )
    assert run(graph, c=np.array(False), x=floats(1, 2, 3))[0].tolist() == [1, 2, 3]
    with pytest.raises(opruntime.Error, match="Squeeze"):
        run(graph, c=np.array(True), x=floats(1, 2, 3))


def test_a_loop_body_may_declare_wrong_sizes_and_a_vector_for_the_iteration():
    model = parse("""g (int64 n, int64[1] start) => (int64[?] y) {
        y = Loop <body = body (int64[1] i, bool c, int64[1] seen) => (bool c, int64[1] more) {
            more = Concat <axis = 0> (seen, i)
        }> (n, "", start)
    }""")
    assert run(model, n=np.array(3), start=np.array([9]))[0].tolist() == [9, 0, 1, 2]


def test_functions_bind_attributes_defaults_and_overloads():
    functions = """
        <domain: "local", opset_import: ["": 21]> leak <slope: float = 0.5> (x) => (y) {
            y = LeakyRelu <alpha: float = @slope> (x) }
        <domain: "local", overload: "old", opset_import: ["": 6]> leak (x) => (y) { y = Clip <min = -1.0> (x) }
        <domain: "local", opset_import: ["local": 1]> outer <s> (x) => (y) { y = local.leak <slope: float = @s> (x) }
    """
    text = """g (float[1] x) => (float[1] a, float[1] b, float[1] c) {
        a = local.outer <s = 0.25> (x)  b = local.outer (x)  c = local.leak:old (x) }"""
    assert [y.item() for y in run(parse(text, functions=functions), x=floats(-4))] == [-1, -2, -1]


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    model = parse("g () => (float[2, 3] w) {}")
    parts = numpy_helper.from_array(floats(7, 8), "w"), numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert run(model)[0].tolist() == [[0, 7, 0], [0, 0, 8]]


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("code", sorted(helper.get_all_tensor_dtypes()), ids=onnx.TensorProto.DataType.Name)
def test_every_dtype_survives_a_file(tmp_path, code, external):
    pattern = np.array(["é", "a\0", ""], object) if code == onnx.TensorProto.STRING else floats(1, 0, 1)
    array = np.tile(pattern, 22_223).astype(helper.tensor_dtype_to_np_dtype(code))  # large, and of odd length
    b = opruntime.Builder()
    opruntime.save(b.build(b.constant(array, "w")), tmp_path / "m.onnx", external_data=external)
    loaded = opruntime.load(tmp_path / "m.onnx").weights["w"]
    assert loaded.dtype == array.dtype and not loaded.flags.writeable
    assert loaded.tolist() == array.tolist() if array.dtype == object else loaded.tobytes() == array.tobytes()


@pytest.mark.parametrize("raw", [True, False])
def test_weights_are_read_once_and_outlive_the_file(tmp_path, raw):
    weight, model = normal(1 << 18, dtype=np.float32), parse("g () => (float[?] w) {}")
    model.graph.initializer.append(helper.make_tensor("w", onnx.TensorProto.FLOAT, weight.shape, weight, raw=raw))
    onnx.save(model, tmp_path / "m.onnx")
    opruntime.load(model)  # so that no import is traced
    tracemalloc.start()
    graph = opruntime.load(tmp_path / "m.onnx")
    _, copies = tracemalloc.get_traced_memory()  # the weight's own pages are not traced
    tracemalloc.stop()
    (tmp_path / "m.onnx").write_bytes(b"overwritten")
    assert copies < weight.nbytes / 2
    np.testing.assert_array_equal(graph.weights["w"], weight)


def test_external_data_is_mapped_from_past_four_gigabytes(tmp_path):
    model, offset = parse("g () => (float[2] w) {}"), 2**32
    tensor = model.graph.initializer.add(name="w", data_type=1, dims=[2], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="data")
    tensor.external_data.add(key="offset", value=str(offset))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "data").open("wb") as file:  # a hole, which takes no room
        file.seek(offset)
        file.write(floats(1, 2).tobytes())
    weight = opruntime.load(tmp_path / "m.onnx").weights["w"]
    file, place = mapped_files.locate(weight)
    assert weight.tolist() == [1, 2] and file.is_mapped and place == offset


def test_a_download_cache_of_links_works(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    b = opruntime.Builder()
    opruntime.save(b.build(b.constant(np.arange(999), "w")), snapshot / "m.onnx", external_data=True)
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../../blobs/{number}")
    assert opruntime.load(snapshot / "m.onnx").weights["w"][-1] == 998


@pytest.mark.parametrize(
    ("pads", "operator", "order"),
    [([0, 0, 1, 2] * 2, "PadImage", "NCHW"), ([0, 1, 2, 0] * 2, "PadImage", "NHWC"), ([0, 1, 1, 1] * 2, "Pad", None)],
)
def test_spatial_pads_import_as_pad_image(pads, operator, order):
    model, _ = one_node("Pad", 13, [normal(1, 3, 3, 3), np.array(pads), np.float64(1)], constants=(1, 2))
    (node,) = opruntime.load(model).nodes
    assert (node.op.name, node.attrs.get("order")) == (operator, order)


def test_a_fill_that_is_also_a_weight_keeps_its_gradient():
    model = parse("""g (float[1, 1, 1] x) => (float[1, 1, 3] y) <float w = {2}, int64[6] pads = {0, 0, 1, 0, 0, 1}> {
        h = Mul(x, w)  y = Pad(h, pads, w) }""")
    assert run(opruntime.grad(opruntime.load(model), of="y", wrt="w"), x=floats([[5]]))[1] == 7


def test_gradient_operator_evaluates_at_its_own_inputs():
    model = parse("""g (float a, float b, float other) => (float slope) {
        slope = ai.onnx.preview.training.Gradient <xs = ["a"], zs = ["b"], y = "y"> (other, b)
        square = Mul(a, a)  y = Mul(square, b) }""")
    assert run(model, a=floats(1)[0], b=floats(3)[0], other=floats(5)[0])[0] == 30
