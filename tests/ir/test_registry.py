"""An operator is its domain and name, whatever was imported first and whatever a program has registered."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import opruntime
from opruntime.ir import Attribute, Parameter, Schema, registry, types
from opruntime.ir.builder import own_operator
from opruntime.tools import operator_index, operator_stub

UNARY = Schema("", (Parameter("X"),), (Parameter("Y"),))


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    registry.built_ins()
    for table in ("_built_in", "_by_name", "_custom", "_custom_methods"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))


def run(graph):
    return opruntime.Session(graph, kernels="numpy").run(None, {"x": np.float32([1])})[0].item()


def applying(build):
    b = opruntime.Builder()
    return b.build(y=build(b, b.input("x", np.float32, [1])))


def test_a_fresh_process_imports_only_what_it_uses_and_in_any_order():
    script = """
import sys
from opruntime.ir import Builder, Parameter, Schema, register
assert "onnx" not in sys.modules
vendors = register("Gelu", Schema("", (Parameter("X"),), (Parameter("Y"),)), domain="com.x")
b = Builder()
op = b.Gelu(b.input("x", "float32", [1]), approximate="tanh").producer.op
assert (op.name, op.domain, vendors.name) == ("Gelu", "", "com.x.Gelu")
assert not [name for name in sys.modules if name.startswith(("opruntime.ops.ml", "opruntime.ops.windows"))]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_index_matches_the_registry():
    assert operator_index.PATH.read_text("utf-8") == operator_index.text(), "run `make catalogue`"


def test_the_stub_matches_the_registry():
    text = operator_stub.PATH.read_text("utf-8")
    assert text == operator_stub.text(), "run `make catalogue`"
    compile(text, "stub", "exec")
    assert "def Conv(self, X: Any, W: Any, B: Any = None, *, auto_pad: str | None = 'NOTSET'" in text


def test_the_element_types_are_those_of_onnx():
    for code in onnx.helper.get_all_tensor_dtypes():
        assert types.as_dtype(code) == onnx.helper.tensor_dtype_to_np_dtype(code)
        assert types.onnx_name(types.as_dtype(code)) == onnx.TensorProto.DataType.Name(code).lower()


def test_a_second_registration_names_both_modules():
    with pytest.raises(opruntime.Error, match=r"twice: by opruntime\.ops\.elementwise\.unary and by"):
        registry.register("Relu")


@pytest.mark.parametrize(("ours", "theirs"), [("opruntime", "custom"), ("opruntime", "com.x"), ("com.x", "com.x")])
def test_a_program_keeps_a_name_that_a_built_in_took_later(ours, theirs):
    built_in = registry.register("Newer", UNARY, domain=ours, infer=lambda x: x.type, kernel=lambda x: x + 1)
    opruntime.custom_operator("Newer", domain=theirs)(lambda x: x + 10)
    graph = applying(lambda b, x: b.Newer(x))
    assert graph.nodes[0].op.name != built_in.name
    assert run(graph) == run(opruntime.load(opruntime.to_onnx(graph))) == run(pickle.loads(pickle.dumps(graph))) == 11
    inside = applying(lambda b, x: b.apply(built_in, [x], {})[0])
    assert run(inside) == run(pickle.loads(pickle.dumps(inside))) == 2
    if ours == "opruntime":
        assert run(applying(lambda b, x: own_operator(b, "Newer")(x))) == 2


def test_a_pickled_node_gains_the_attributes_that_its_record_has_gained():
    registry.register("Growing", UNARY, infer=lambda x: x.type, kernel=lambda x: x)
    stored = pickle.dumps(applying(lambda b, x: b.Growing(x)))
    del registry._by_name["Growing"]
    schema = Schema("", UNARY.inputs, UNARY.outputs, {"by": Attribute("float", 3.0)})
    registry.register("Growing", schema, infer=lambda x, by: x.type, kernel=lambda x, *, by: x * by)
    assert run(pickle.loads(stored)) == 3
