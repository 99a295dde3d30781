import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import opruntime
from opruntime import Error, custom_operator
from opruntime.ir import registry
from opruntime.ops import custom
from tests.support import assert_close, assert_differentiates, make_graph, normal, run, run_graph

X = normal(3, 4)


@custom_operator(domain="com.example", gradient=lambda b, dy, x, *, gain: dy * 3 * gain * x * x)
def ScaledCube(x, *, gain=1.0, note: str | None = None):
    return gain * x**3


@custom_operator(
    outputs=2,
    shape=lambda x: [(x.dtype, [2 * x.dims[0], x.dims[1]]), x],
    gradient=lambda b, dy, x: b.Add(*b.Split(dy[0], num_outputs=2, outputs=2)) + dy[1] * b.Cos(x),
)
def StackAndSine(x):
    return np.concatenate([x, x]), np.sin(x)


@custom_operator(expansion=lambda b, x, shift=None: b.Tanh(x if shift is None else x + shift))
def ShiftedTanh(x, shift=None):
    return np.tanh(x if shift is None else x + shift)


def test_it_runs_and_differentiates(kernels):
    assert_close(run(lambda b, x: b.ScaledCube(x + 1, gain=2) * 2, X, kernels=kernels), 4 * (X + 1) ** 3)
    assert_differentiates(lambda b, x: b.ScaledCube(x, gain=2), X, export=False)
    assert_differentiates(lambda b, x: b.StackAndSine(x), X, export=False)
    assert_differentiates(lambda b, x: b.StackAndSine(x)[1], X, export=False)


def test_an_expansion_gives_export_and_a_gradient():
    assert_differentiates(lambda b, x, shift: b.ShiftedTanh(b.ShiftedTanh(x), shift), X, normal(4))


def test_it_is_imported_and_exported_under_its_domain():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21, "com.example": 1]>'
        "g (double[3, 4] x) => (double[3, 4] y) { y = com.example.ScaledCube<gain = 0.5>(x) }"
    )
    exported = opruntime.to_onnx(opruntime.load(model))
    assert [node.domain for node in exported.graph.node] == ["com.example"]
    assert_close(run_graph(opruntime.load(exported), {"x": X}), [X**3 / 2])


def overwrite(x):
    x *= 0
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[:1], r"output 0 is float64\[1, 4\], but its shape rule says float64\[3, 4\]"),
        (lambda x: x.astype(np.float32), "output 0 is float32"),
        (lambda x: None, "must return NumPy arrays"),
        (lambda x: x.no_such_thing, "raised AttributeError"),
        (overwrite, "read-only"),
    ],
)
def test_a_faulty_function_names_its_node(function, message, kernels):
    custom_operator("Faulty")(function)
    x = X.copy()
    with pytest.raises(Error, match=f"Faulty node of 'y0'.*{message}"):
        run(lambda b, x: b.Faulty(x), x, kernels=kernels, dynamic=True)
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize(
    ("gradient", "message"), [(None, "neither a gradient"), (lambda b, dy, x: dy[:1], "its gradient for 'x0' is")]
)
def test_a_missing_or_misshapen_gradient_is_refused(gradient, message):
    custom_operator("Faulty", gradient=gradient)(lambda x: x)
    with pytest.raises(Error, match=message):
        opruntime.grad(make_graph(lambda b, x: b.Faulty(x), X)[0], "y0", "x0")


def test_registering_again_replaces_it_only_for_new_graphs():
    custom_operator("Shift")(lambda x: x + 1)
    old = make_graph(lambda b, x: b.Shift(x), X)
    custom_operator("Shift")(lambda x: x + 2)
    assert_close([run_graph(*old)[0], run(lambda b, x: b.Shift(x), X)], [X + 1, X + 2])


@pytest.mark.parametrize("arguments", [{}, {"domain": ""}, {"domain": "ai.onnx"}, {"domain": "opruntime"}])
def test_a_built_in_cannot_be_replaced(arguments):
    with pytest.raises(Error, match="built-in"):
        custom_operator("Relu", **arguments)(lambda x: x)


def test_a_vendor_may_reuse_a_standard_name():
    custom_operator("Celu", domain="com.example")(lambda x: x * 0)
    assert run(lambda b, x: b.Celu(x), np.ones(1, np.float32)) == 1


@pytest.mark.parametrize("name", ["Identity", "Relu", "If"])
def test_no_pass_takes_a_vendors_operator_for_the_standard_one(name, kernels):
    custom_operator(name, domain="com.example")(lambda x: x - 7)
    text = f"""<ir_version: 10, opset_import: ["" : 21, "com.example" : 1]>
        g (float[2] x) => (float[2] y) {{ y = com.example.{name}(x) }}"""
    graph = opruntime.load(onnx.parser.parse_model(text))
    assert opruntime.Session(graph, kernels=kernels).run(None, {"x": np.float32([1, 2])})[0].tolist() == [-6, -5]
    assert [(node.domain, node.op_type) for node in opruntime.to_onnx(graph).graph.node] == [("com.example", name)]


def test_the_package_calls_no_method_that_a_custom_operator_can_take():
    free = [op.op_type for op in registry.built_ins() if not custom._is_reserved(op.op_type)]
    call = re.compile(rf"\.({'|'.join(free)})\(")
    sources = Path(opruntime.__file__).parent.rglob("*.py")
    assert not [(path.name, name) for path in sources for name in call.findall(path.read_text("utf-8"))]


@pytest.mark.parametrize("name", ["call", "grad", "StraightThrough"])
def test_a_program_keeps_a_name_that_the_package_has_too(name, monkeypatch):
    for table in ("_custom", "_custom_methods"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))
    custom_operator(name, gradient=lambda b, dy, x: dy * 2)(lambda x: x * 2)
    graph, feeds = make_graph(lambda b, x: b.Log(b.Sigmoid(getattr(b, name)(x))), np.float32([-100]))
    assert_close(run_graph(opruntime.grad(graph, "y0", "x0"), feeds), [np.float32([-200]), np.float32([2])])
