"""Generated products and gathers on block-quantised matrices."""

import numpy as np
import pytest

import opruntime
from opruntime.codegen import machine
from opruntime.codegen.kinds.integer_tile import dot_instruction
from tests.formats.models import one_node
from tests.ops.test_block_quantisation import LAYOUTS, quantised
from tests.support import assert_close, make_graph, normal, run_graph, run_onnxruntime


def floats(*shape):
    return normal(*shape, dtype=np.float32)


def product_session(operands, attributes, depth, **others):
    b = opruntime.Builder()
    a = b.input("a", np.float32, ["rows", depth])
    return opruntime.Session(b.build(y=b.BlockQuantizedMatMul(a, *operands, **attributes, **others)), threads=2)


@pytest.mark.parametrize(("layout", "shape"), [("4 bits", (37, 4500)), ("2 bits, packed zeros", (2200, 5))])
def test_one_plan_serves_any_count_of_rows(generated, layout, shape):
    operands, attributes, matrix = quantised(shape, **LAYOUTS[layout])
    for transposed, right in enumerate((matrix, matrix.T)):
        session = product_session(operands, attributes, len(right), transB=transposed)
        for a in (floats(rows, len(right)) for rows in (1, 3, 4, 131)):
            assert_close(session.run(None, {"a": a}), [a @ right])
        assert len(session._plans({"a": a})) == 1


def test_weights_are_packed_once_and_rows_are_rounded_once():
    (data, scales, _), attributes, _ = quantised((40, 64), block_size=32)
    (other, _, _), _, _ = quantised((40, 64), block_size=32, seed=1)

    def function(b, indices):
        tied = b.constant(data), b.constant(scales)
        x = b.BlockQuantizedGather(indices, *tied, **attributes)
        gate, up = (b.BlockQuantizedMatMul(x, w, tied[1], **attributes, accuracy_level=4) for w in (tied[0], other))
        return b.BlockQuantizedMatMul(gate * b.Sigmoid(gate) * up, *tied, **attributes, transB=0)

    graph, feeds = make_graph(function, np.array([3, 39]))
    session = opruntime.Session(graph, kernels="generated")
    assert_close(session.run(None, feeds), run_graph(graph, feeds), 3e-2)
    plan = session._plans(feeds)[0].plan
    rounding = ["QuantiseRows"] * (dot_instruction(machine.current()) != "portable")
    assert [launch.kernel_name for launch in plan.launches] == ["BlockLookup", *rounding, *["BlockProduct"] * 3]
    assert [launch.kernel_name for launch in plan.setup] == ["Pack"] * 3


@pytest.mark.parametrize("layout", ["4 bits", "2 bits, packed zeros", "8 bits, float zeros", "signed, one block"])
def test_whole_activations_lose_nothing_in_eight_bits(generated, layout):
    """With 127 in each group the scale is 1, and the extremes would saturate a careless sum."""
    (data, *others), attributes, _ = quantised((37, 150), **LAYOUTS[layout])
    data[:2] = np.uint8([[255], [0]]).view(data.dtype)
    a = np.random.default_rng(0).integers(-127, 128, (11, 150)).astype(np.float32)
    a[:, ::16], a[0], a[1], a[2] = 127, 127, -127, 0
    graph, feeds = make_graph(lambda b, a: b.BlockQuantizedMatMul(a, data, *others, **attributes), a)
    (exact,) = opruntime.Session(graph, kernels="numpy").run(None, feeds)
    session = product_session((data, *others), attributes, 150, accuracy_level=4)
    for rows in (1, 2, 3, 11):
        assert_close(session.run(None, {"a": a[:rows]}), [exact[:rows]])
    a[1, 149], a[2, 0] = np.nan, np.inf
    assert np.isfinite(session.run(None, {"a": a[:4]})[0]).any(axis=1).tolist() == [True, False, False, True]


@pytest.mark.parametrize(("bits", "block_size"), [(4, 32), (4, 128), (8, 32)])
def test_rounded_activations_are_as_near_as_onnx_runtimes(bits, block_size):
    (data, scales, _), _, matrix = quantised((64, 256), bits, block_size)
    a = floats(9, 256) ** 3
    attributes = {"K": 256, "N": 64, "bits": bits, "block_size": block_size, "accuracy_level": 4}
    inputs = [a, data.reshape(64, 256 // block_size, -1), scales]
    model, feeds = one_node("com.microsoft.MatMulNBits", 1, inputs, attributes, constants=(1, 2))
    ours, theirs = (
        opruntime.Session(opruntime.load(model), kernels="generated").run(None, feeds),
        run_onnxruntime(model, feeds),
    )
    ours, theirs = (np.linalg.norm(y - a @ matrix.T) for (y,) in (ours, theirs))
    assert ours <= 1.001 * theirs


@pytest.mark.parametrize(("rows", "level"), [(1, 0), (3, 0), (4, 0), (2, 4)])
def test_an_infinite_activation_gives_infinities(generated, rows, level):
    operands, attributes, matrix = quantised((37, 150), **LAYOUTS["4 bits"])
    a = floats(rows, 150)
    a[-1, 40] = np.inf
    (y,) = product_session(operands, attributes, 150, accuracy_level=level).run(None, {"a": a})
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, (a[:, None] * matrix).sum(-1), atol=1e-3)
