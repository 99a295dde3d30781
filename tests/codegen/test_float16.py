"""Float16 models run on the float32 kernels, between casts that fuse with them."""

import ml_dtypes
import numpy as np
import pytest

import opruntime
from opruntime.lowering import optimisations
from tests.support import assert_close, assert_tiers_agree, make_graph, normal, run, run_graph


def half(*shape):
    return normal(*shape, dtype=np.float16)


def test_a_transformer_block(generated):
    def block(b, x):
        y = b.LayerNormalization(x, half(24), half(24))
        heads = b.Transpose(b.Reshape(y @ half(24, 24) + half(24), [0, 0, 2, 12]), perm=[0, 2, 1, 3])
        scores = heads @ b.Transpose(heads, perm=[0, 1, 3, 2]) / 256
        return b.Gelu(b.Softmax(b.Where(scores > -9, scores, -9)) @ heads)

    assert_tiers_agree(block, half(2, 9, 24), tolerance=4e-3, dynamic=[False])


def test_a_convolutional_block(generated):
    def block(b, x):
        y = b.MaxPool(b.Relu(b.Conv(x, half(9, 3, 3, 3), half(9), pads=[1, 1, 1, 1])), kernel_shape=[2, 2])
        return b.Concat(y, b.Sigmoid(y), axis=1)

    assert_tiers_agree(block, half(2, 3, 7, 10), tolerance=2e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.bool_])
def test_every_float16_is_read_exactly(generated, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(run(lambda b, x: b.Cast(x, to=dtype), x, kernels="auto"), x.astype(dtype))


def test_operators_that_llvm_narrows_to_float16(generated):
    def many(b, x):
        whole = b.Cast(b.Cast(x, to=np.int64), to=np.float16)
        return b.Floor(x), b.Ceil(x), b.Round(x), b.Sqrt(b.Abs(x)), b.Max(-x, whole), b.Sign(x), b.Clip(x, -1, 1)

    assert_tiers_agree(many, half(37) * 9, tolerance=0, dynamic=[False])


def test_float64_is_rounded_once(generated):
    x = np.full(20, 1 + 2**-11 + 2**-40)
    assert run(lambda b, x: b.Cast(x, to=np.float16), x, kernels="auto").tolist() == [1 + 2**-10] * 20


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_products_read_their_weights_in_16_bits(dtype):
    """Few rows convert the weights as they go, and many convert a chunk at a time."""
    w, filters = normal(70, 2100, dtype=dtype), normal(21, 50, 3, 3, dtype=dtype)
    b = opruntime.Builder()
    x, image = b.input("x", dtype, ["rows", 2100]), b.input("image", dtype, [1, 50, "height", 9])
    outputs = b.Gemm(x, w, transB=1), b.Conv(image, filters, pads=[1] * 4, strides=[2, 2])
    graph = b.build(*(b.Cast(y, to=np.float32) for y in outputs))
    session = opruntime.Session(graph, kernels="generated", threads=1)
    for rows in (1, 61):
        feeds = {"x": normal(rows, 2100, dtype=dtype), "image": normal(1, 50, rows, 9, dtype=dtype)}
        assert_close(session.run(None, feeds), run_graph(graph, feeds))
    assert {launch.kernel_name for launch in session._plans(feeds)[0].plan.setup} == {"Pack"}


def test_bfloat16_is_rounded_to_the_nearest_even(generated):
    halves = np.arange(2**16, dtype=np.uint32) << 16
    x = np.concatenate([halves + low for low in (0, 1, 0x7FFF, 0x8000, 0x8001)]).view(np.float32)
    y = run(lambda b, x: b.Cast(b.Cast(x, to=ml_dtypes.bfloat16), to=np.float32), x, kernels="generated")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(y, x.astype(ml_dtypes.bfloat16).astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_float32_weight_is_packed_in_16_bits_only_if_that_changes_nothing(monkeypatch, dtype):
    exact, x = normal(100, 1400, dtype=dtype).astype(np.float32), normal(3, 1400, dtype=np.float32)
    nearly = exact.copy()
    nearly[-1, -1] = 1 + 2**-23

    def product(w):
        graph, feeds = make_graph(lambda b, x: b.Gemm(x, w, transB=1), x)
        session = opruntime.Session(graph, kernels="generated")
        (y,), (launch,) = session.run(None, feeds), (plan := session._plans(feeds)[0].plan).launches
        return y, sum(plan.constants[n].nbytes for space, n in launch.operands if space == "constant")

    y, size = product(exact)
    assert size < 0.7 * exact.nbytes and product(nearly)[1] >= exact.nbytes
    monkeypatch.setattr(optimisations, "NARROWING", False)
    np.testing.assert_array_equal(y, product(exact)[0])
