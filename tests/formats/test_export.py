"""Export: round trips, the choice of opset, and saving."""

import numpy as np
import onnx
import pytest

import opruntime
from opruntime.ir import Attribute, Parameter, Schema, registry
from tests.formats.models import case_feeds, floats, node_cases, one_node, parse, run
from tests.support import assert_close, make_graph, normal, run_graph, run_onnxruntime


def exported(graph, opset=None):
    model = opruntime.to_onnx(graph, opset)
    onnx.checker.check_model(model, full_check=True)
    return model


def opset_of(model, domain=""):
    return next(entry.version for entry in model.opset_import if entry.domain == domain)


@pytest.mark.parametrize("name", node_cases())
def test_node_case_survives_a_round_trip(name):
    case = node_cases()[name]
    graph, feeds = opruntime.load(case.model), case_feeds(case)
    again = opruntime.load(exported(graph))
    assert [value.name for value in (*again.inputs, *again.outputs)] == [
        info.name for info in (*case.model.graph.input, *case.model.graph.output)
    ]
    if not any(node.is_random for node in graph.nodes):
        for actual, expected in zip(run(again, **feeds), run(graph, **feeds)):
            narrow = isinstance(expected, np.ndarray) and expected.itemsize == 2
            assert_close(actual, expected, 1e-2 if narrow else 1e-5)


def _loop(b, x):
    body = b.subgraph()
    _, going, total = body.input("i", np.int64, []), body.input("go", bool, []), body.input("t", np.float32)
    return b.Loop(3, None, x, body=body.build(going, body.Softmax(total + x, axis=0)))


PORTABLE = {
    "reductions": lambda b, x: b.ReduceSum(x, [1]) + b.ReduceMax(x, [-1]) + b.ReduceSum(x, noop_with_empty_axes=1),
    "softmax": lambda b, x: b.Softmax(x, axis=1) + b.LogSoftmax(x) + b.Hardmax(x, axis=0),
    "split": lambda b, x: b.Split(x, axis=-1, num_outputs=2, outputs=2),
    "unit axes": lambda b, x: b.Squeeze(b.Unsqueeze(x, [0, 2]), [2]),
    "empty reshape": lambda b, x: b.Reshape(x[:0], b.Shape(x, start=1) * np.array([1, 0, 1]), allowzero=1),
    "pad": lambda b, x: b.Pad(x, [6, 1, 0, 2], None, [-1, 1], mode="wrap"),
    "image": lambda b, x: b.AveragePool(b.PadImage(x, pads=[1] * 4, mode="reflect"), kernel_shape=[2, 2]),
    "ceil_mode": lambda b, x: b.MaxPool(x, kernel_shape=[1, 2], strides=[2, 2], ceil_mode=1),
    "resize": lambda b, x: b.Resize(x, None, None, [2, 3, 7, 9], mode="linear"),
    "activations": lambda b, x: b.Gelu(x) + b.HardSwish(x) + b.Swish(x) + b.Mish(x),
    "small arguments": lambda b, x: (b.Log1p(b.Abs(x) * 1e-9) + b.Expm1(x * 1e-9)) * 1e9 + b.Expm1(x),
    "floored mod": lambda b, x: b.Mod(x, 0.7) + b.Mod(x, -0.4),
    "triangle": lambda b, x: b.Trilu(x, 1) - b.Trilu(x, upper=0),
    "comparison": lambda b, x: b.Where(x >= 0.5, x, 0.0) + b.Pow(x, np.int64(2)),
    "normalisation": lambda b, x: b.LayerNormalization(x, np.ones(5, np.float32)),
    "attention": lambda b, x: b.Attention(x, x, x, is_causal=1),
    "loop": _loop,
}


@pytest.mark.parametrize("opset", [None, 11, 13, 18])
@pytest.mark.parametrize("name", PORTABLE)
def test_onnxruntime_runs_every_opset(name, opset):
    for dynamic in (False, True):
        graph, feeds = make_graph(PORTABLE[name], normal(2, 3, 4, 5, dtype=np.float32), dynamic=dynamic)
        model = exported(graph, opset)
        assert opset_of(model) == (opset or 21)
        assert_close(run_onnxruntime(model, feeds), run_graph(graph, feeds), 1e-4)


def test_the_opset_rises_only_as_far_as_needed():
    graph, _ = make_graph(lambda b, x: b.BitCast(x, to=np.int32), floats(1, 2))
    model = exported(graph)
    assert (opset_of(model), model.ir_version) == (26, 13)
    with pytest.raises(opruntime.Error, match=r"BitCast.*opset 21 has no such operator; opset 26 would do"):
        opruntime.to_onnx(graph, 21)
    with pytest.raises(opruntime.Error, match="from 11 to"):
        opruntime.to_onnx(graph, 3)


def test_names_and_metadata_survive():
    model = parse("""mine (float[batch, ?] x, float[1] d = {1}) => (int64[2, found] y, float[batch, ?] x, float w)
        <float w = {2}> { [scale] h = Mul(x, w)  [shift] s = Add(h, d)  [find] y = NonZero(s) }""")
    model.producer_name, model.doc_string, model.model_version = "maker", "about", 7
    model.graph.input[0].doc_string = "pixels"
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    again = exported(opruntime.load(model))
    for field in ("producer_name", "doc_string", "model_version", "metadata_props"):
        assert getattr(again, field) == getattr(model, field)
    assert again.graph.name == "mine"
    assert again.graph.input == model.graph.input
    assert [info.type for info in again.graph.output] == [info.type for info in model.graph.output]
    assert [(node.name, node.output[0]) for node in again.graph.node] == [("scale", "h"), ("shift", "s"), ("find", "y")]
    assert opruntime.load(again).weights == {"w": 2, "d": [1]}


@pytest.fixture
def private_registry(monkeypatch):
    registry.built_ins()
    for table in ("_built_in", "_by_name"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))


def _register_scaler(**fields):
    schema = Schema("Scales.", (Parameter("X"),), (Parameter("Y"),), {"by": Attribute("float", 1.0)})
    registry.register("Stretch", schema, infer=lambda x, by: x.type, kernel=lambda x, by: x * by, **fields)


def test_a_custom_operator_is_written_back_in_its_domain(private_registry):
    _register_scaler(domain="local")
    model = exported(opruntime.load(parse("g (float[1] x) => (float[1] y) { y = local.Stretch <by = 3.0> (x) }")))
    assert opset_of(model, "local") == 1
    assert run(model, x=floats(2))[0] == 6


def test_a_custom_operator_without_a_domain_cannot_be_exported(private_registry):
    _register_scaler()
    with pytest.raises(opruntime.Error, match=r"Stretch.*expansion"):
        opruntime.to_onnx(make_graph(lambda b, x: b.Stretch(x), floats(1))[0])


def _weighted(value):
    b = opruntime.Builder()
    return b.build(y=b.Neg(b.constant(np.full(1000, value, np.float32), "w")))


def test_saving_over_the_mapped_model(tmp_path):
    path = tmp_path / "m.onnx"
    opruntime.save(_weighted(1), path, external_data=True)
    mapped = opruntime.load(path)
    opruntime.save(mapped, path, external_data=True)
    opruntime.save(_weighted(2), path, external_data=True)
    assert len(list(tmp_path.iterdir())) == 2
    assert (run(mapped)[0][0], run(path)[0][0], run_onnxruntime(onnx.load(path), {})[0][0]) == (-1, -2, -2)
    opruntime.save(mapped, path)
    assert list(tmp_path.iterdir()) == [path]


def test_saving_leaves_the_data_of_a_renamed_model(tmp_path):
    opruntime.save(_weighted(1), tmp_path / "m.onnx", external_data=True)
    (tmp_path / "m.onnx").rename(tmp_path / "old.onnx")
    opruntime.save(_weighted(2), tmp_path / "m.onnx", external_data=True)
    assert run(tmp_path / "old.onnx")[0][0] == -1


@pytest.mark.parametrize("finished_files", [0, 1])
def test_an_interrupted_save_leaves_the_old_model(tmp_path, monkeypatch, finished_files):
    path, allowed = tmp_path / "m.onnx", iter(range(finished_files))
    opruntime.save(_weighted(1), path, external_data=True)
    before = set(tmp_path.iterdir())

    def interrupt(descriptor):
        if next(allowed, None) is None:
            raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        opruntime.save(_weighted(2), path, external_data=True)
    assert set(tmp_path.iterdir()) == before
    assert run(path)[0][0] == -1


def test_saving_where_no_file_can_be(tmp_path):
    for path in (tmp_path / "absent" / "m.onnx", tmp_path):
        with pytest.raises(opruntime.Error, match="cannot be written"):
            opruntime.save(_weighted(1), path)


def test_deprecated_tree_ensembles_keep_their_last_opset():
    attributes = {f"{group}_{field}": [0] for group in ("nodes", "target") for field in ("treeids", "nodeids")}
    attributes |= {f"nodes_{field}": [0] for field in ("featureids", "truenodeids", "falsenodeids")}
    attributes |= {"nodes_modes": ["LEAF"], "nodes_values": [0.0], "target_ids": [0], "target_weights": [2.0]}
    model, feeds = one_node("ai.onnx.ml.TreeEnsembleRegressor", 1, [floats([1])], {**attributes, "n_targets": 1})
    again = exported(opruntime.load(model))
    assert opset_of(again, "ai.onnx.ml") == 3
    assert run_onnxruntime(again, feeds)[0] == 2
