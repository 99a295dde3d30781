import numpy as np
import pytest

import opruntime
from tests.support import assert_exports, run_graph


@pytest.fixture
def b():
    return opruntime.Builder()


@pytest.fixture
def x(b):
    return b.input("x", np.float32, ["batch", 3])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: b.Rellu(x), "no operator 'Rellu'. Did you mean 'Relu'"),
        (lambda b, x: b.Flatten(x, axes=1), "no attribute 'axes'. Did you mean 'axis'"),
        (lambda b, x: b.Flatten(x, axis="1"), "axis must be of kind int"),
        (lambda b, x: b.Concat(x), "axis is required"),
        (lambda b, x: b.Add(x), "input B is missing"),
        (lambda b, x: b.Relu(x, x), "at most 1 input"),
        (lambda b, x: b.Relu(x, outputs=2), "1 outputs, not 2"),
        (lambda b, x: b.Not(x), r"cannot be tensor\(float\)"),
        (lambda b, x: x + np.zeros(3), "same type"),
        (lambda b, x: b.Shape(x) + 0.5, "cannot hold 0.5"),
        (lambda b, x: b.DepthToSpace(x, blocksize=2), r"rank 4, not 2. It received 'x' float32\[batch, 3\]"),
        (lambda b, x: opruntime.Builder().Relu(x), "'x' belongs to another Builder"),
        (lambda b, x: b.input("x", np.float32), "'x' is given to two values"),
        (lambda b, x: b.Relu(x, name="x"), "'x' is given to two values"),
        (lambda b, x: b.input("y", "floaty"), "not a dtype"),
        (lambda b, x: b.input("y", np.float32, [-2]), "impossible shape"),
        (lambda b, x: b.input("y", np.float32, "batch"), "list of sizes"),
        (lambda b, x: b.constant([[1], [1, 2]]), "cannot be a constant"),
        (lambda b, x: b.constant({}), "cannot be a constant"),
        (lambda b, x: b.build(), "needs an output"),
        (lambda b, x: b.build(output=-x).value("outptu"), "Did you mean 'output'"),
    ],
)
def test_mistakes_name_their_cause(b, x, mistake, message):
    with pytest.raises(opruntime.Error, match=message):
        mistake(b, x)


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (lambda b, x: b.Add(x, 1), np.float16),
        (lambda b, x: b.Where(x > 0, x, 0), np.float16),
        (lambda b, x: b.Reshape(x, [-1]), np.int64),
        (lambda b, x: b.Reshape(x[0], []), np.int64),
        (lambda b, x: b.Gather(x, np.int32(0)), np.int32),
        (lambda b, x: b.Sqrt(2), np.float32),
        (lambda b, x: b.Identity(0.5), np.float32),
        (lambda b, x: b.Identity(np.zeros(2)), np.float64),
        (lambda b, x: b.Identity(["text"]), object),
    ],
)
def test_a_literal_takes_the_dtype_that_the_signature_implies(b, call, dtype):
    assert call(b, b.input("x", np.float16, [3])).producer.inputs[-1].dtype == dtype


def test_a_constant_is_a_copy(b):
    data = np.ones(2)
    constant = b.constant(data)
    data[0] = 5
    assert constant.const.tolist() == [1, 1]


def test_inputs_may_be_given_by_name(b, x):
    assert b.Slice(x, [0], [3], steps=[2], axes=[1]).shape == ("batch", 2)


def test_an_unknown_rank_passes_through(b):
    x = b.input("x", np.float32)
    assert b.Unsqueeze(x, [0]).shape is None
    assert b.Reshape(x, [2, -1]).shape == (2, None)
    assert [part.shape for part in b.Split(x, num_outputs=2)] == [None, None]


def test_build_keeps_only_what_is_needed_and_names_each_output(b, x):
    b.Exp(x)
    y = -x
    graph = b.build(first=y, second=y, same=x)
    assert [value.name for value in graph.outputs] == ["first", "second", "same"]
    assert "Exp" not in [node.op.name for node in graph.nodes]
    assert [y[0, 0] for y in run_graph(graph, {"x": np.ones((1, 3), np.float32)})] == [-1, -1, 1]


def test_a_graph_prints_as_text(b, x):
    scaled = b.Mul(x, b.constant(np.ones(3, np.float32), "scale"), name="scaled")
    graph = b.build(y=b.Concat(scaled, [[1, 2, 3]], axis=0))
    assert str(graph).splitlines() == [
        "graph graph(x: float32[batch, 3]):",
        "  constant scale: float32[3]",
        "  scaled: float32[batch, 3] = Mul(x, scale)",
        "  y: float32[batch + 1, 3] = Concat(scaled, [[1.0, 2.0, 3.0]], axis=0)",
        "  return y",
    ]


def test_printing_escapes_control_characters(b):
    assert "\x1b" not in str(b.build(y=-b.input("x\x1b[2J", np.float32, ["n\x1b"])))


def test_inputs_written_as_for_numpy_run_and_export():
    b = opruntime.Builder()
    x = b.Reshape(b.input("x", np.float32, [6]), np.int32([2, 3]))
    graph = b.build(sums=b.ReduceSum(b.Concat([x, x], axis=1), 1), best=b.TopK(b.Unsqueeze(x, 0), 1)[0])
    feeds = {"x": np.arange(6, dtype=np.float32)}
    assert [y.tolist() for y in run_graph(graph, feeds)] == [[[6], [24]], [[[2], [5]]]]
    assert_exports(graph, feeds)
