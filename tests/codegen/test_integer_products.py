"""Generated 8-bit products give the NumPy tier's results, bit for bit."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

import opruntime
from opruntime.codegen import compiler, machine
from opruntime.codegen.kinds import integer_tile
from opruntime.codegen.machine import Machine
from opruntime.lowering import optimisations
from opruntime.lowering.rules import integer_products
from tests.support import assert_close, make_graph, normal, run_graph

U8, I8 = np.uint8, np.int8


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.asarray(np.random.default_rng([7, *shape]).integers(limits.min, limits.max + 1, shape), dtype)


def steps_of(function, *arrays, tolerance=0, dynamic=False):
    """The steps of a run, all of them generated, whose results are the NumPy tier's."""
    graph, feeds = make_graph(function, *arrays, dynamic=dynamic)
    session = opruntime.Session(graph, threads=2)
    assert_close(session.run(None, feeds), run_graph(graph, feeds), tolerance)
    steps = session._trace(None, feeds)
    assert steps
    assert not [step.nodes for step in steps if step.kernel is None]
    return steps


def check(operator, x, *others, **attributes):
    """With the other inputs constant and sizes known, then with all of them fed and sizes symbolic."""
    steps_of(lambda b, x: getattr(b, operator)(x, *others, **attributes), x)
    steps_of(lambda b, *inputs: getattr(b, operator)(*inputs, **attributes), x, *others, dynamic=True)


@pytest.mark.parametrize(("left", "right", "depth"), [(U8, I8, 8), (U8, U8, 37), (I8, I8, 3), (I8, U8, 1), (I8, U8, 6)])
def test_matmul_of_every_signedness(generated, left, right, depth):
    a, b = codes(left, 9, depth), codes(right, depth, 17)
    steps_of(lambda builder, a: builder.MatMulInteger(a, b), a)
    check("MatMulInteger", a, b, codes(left, 9), codes(right, 17))


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 5, 12), (2, 1, 12, 7), (2, 3, 5, 1), (2, 1, 1, 7)],
        [(5, 6), (3, 6, 7), (5,), (7,)],
        [(3, 5, 6), (6, 7), (3, 5, 1), (1,)],
        [(6,), (3, 6, 7), (), (3, 1, 7)],
        [(3, 5, 6), (6,), (5,), (1,)],
        [(9,), (9,), (1,), ()],
    ],
)
def test_matmul_of_batches_and_vectors(generated, shapes):
    steps_of(lambda b, *inputs: b.MatMulInteger(*inputs), *(codes(U8, *shape) for shape in shapes))


@pytest.mark.parametrize("shapes", [[(3, 5), (6, 7), (3,), (7,)], [(3, 5), (5, 7), (2,), (7,)]])
def test_sizes_that_do_not_fit_are_refused(generated, shapes):
    """Depths of 5 and 6 fill equally many words."""
    arrays = [codes(U8, *shape) for shape in shapes]
    graph, feeds = make_graph(lambda b, *inputs: b.MatMulInteger(*inputs), *arrays, dynamic=True)
    with pytest.raises(opruntime.Error, match="MatMulInteger"):
        opruntime.Session(graph).run(None, feeds)


def test_matmul_of_transposed_and_sliced_operands(generated):
    def product(b, left, right):
        return b.MatMulInteger(b.Transpose(left), b.Transpose(right)), b.MatMulInteger(
            b.Slice(right, [1], [9], [1]), b.Slice(left, [2], [10], [0])
        )

    steps_of(product, codes(U8, 12, 5), codes(I8, 7, 12))


@pytest.mark.parametrize("instruction", [None, "portable", "vpmaddwd"])
def test_extreme_codes_never_saturate(generated, monkeypatch, instruction):
    if instruction == "vpmaddwd" and not machine.current().is_x86:
        pytest.skip("an x86 instruction")
    if instruction:
        monkeypatch.setattr(integer_tile, "dot_instruction", lambda _: instruction)
    integer_tile.choose_integer_tile.cache_clear()
    depth, right = 9000, np.array([-128, 127], I8)
    graph, feeds = make_graph(lambda b, x: b.MatMulInteger(x, np.tile(right, (depth, 1))), np.full((3, depth), 255, U8))
    (sums,) = opruntime.Session(graph).run(None, feeds)
    integer_tile.choose_integer_tile.cache_clear()
    assert sums.tolist() == [[-128 * 255 * depth, 127 * 255 * depth]] * 3


@pytest.mark.parametrize(
    ("left", "right", "low", "high"),
    [(U8, I8, -64, 64), (I8, U8, 0, 127), (U8, U8, 64, 192), (U8, I8, -128, 0), (U8, I8, -64, 65), (U8, U8, 0, 129)],
)
def test_weights_of_a_reduced_range_go_four_to_a_word(generated, monkeypatch, left, right, low, high):
    if not machine.current().is_x86:
        pytest.skip("an x86 instruction")
    monkeypatch.setattr(integer_tile, "dot_instruction", lambda _: "vpmaddwd")
    monkeypatch.setattr(integer_products, "choose_integer_tile", integer_tile.choose_integer_tile.__wrapped__)
    monkeypatch.setattr(integer_products, "pack", pack := mock.Mock(wraps=integer_products.pack))
    x = np.where(normal(2, 7, 5, 7) > -1, np.iinfo(left).max, codes(left, 2, 7, 5, 7))
    w = np.where(normal(9, 1, 1, 1) > 0, high, low).astype(right) + np.zeros((9, 7, 3, 3), right)
    w[0] = np.clip(codes(right, 7, 3, 3), low, high)

    def products(b, x):
        zeros = codes(left), codes(right, 9)
        return b.ConvInteger(x, w, *zeros, pads=[1] * 4), b.MatMulInteger(x, w[..., 0, 0].T, *zeros)

    steps_of(products, x)
    assert {call.args[3].products_per_element for call in pack.call_args_list} == {4 if high - low <= 128 else 2}


def test_short_sums_are_exact_at_the_edge_of_their_range(generated, monkeypatch):
    if not machine.current().is_x86:
        pytest.skip("an x86 instruction")
    monkeypatch.setattr(integer_tile, "dot_instruction", lambda _: "vpmaddwd")
    monkeypatch.setattr(integer_products, "choose_integer_tile", integer_tile.choose_integer_tile.__wrapped__)
    # Eight weights share a 16-bit sum. In the first runs their sizes add up to 255, then to 256, then to much more.
    w = np.where(normal(107, 50) > 0, 32, -32).astype(I8)
    w[:, 0], w[:, 1] = 32, -32
    for first in (0, 2):
        w[first:48:16] -= np.sign(w[first:48:16])
    w[80:] *= 2
    x = np.vstack([codes(U8, 9, 107), np.where(w.T[:8] > 0, 255, 0), np.where(w.T[:8] > 0, 0, 255)]).astype(U8)
    for switch, kernel in ((True, "ShortSumProduct"), (False, "Product")):
        monkeypatch.setattr(optimisations, "SHORT_SUMS", switch)
        assert steps_of(lambda b, x: b.MatMulInteger(x, w, codes(U8)), x)[-1].kernel == kernel


@pytest.mark.parametrize(
    ("triple", "features", "mnemonic"),
    [
        ("x86_64-unknown-linux-gnu", "avx2 fma avxvnni", "vpdpbusd"),
        ("x86_64-unknown-linux-gnu", "avx2 fma", "vpmaddwd"),
        ("aarch64-unknown-linux-gnu", "neon dotprod", "sdot"),
        ("aarch64-unknown-linux-gnu", "neon", "mla"),
    ],
)
def test_the_tile_compiles_for_other_processors(triple, features, mnemonic):
    other = Machine(triple, "x86-64-v3" if triple.startswith("x86") else "cortex-a53", frozenset(features.split()))
    tile = dataclasses.replace(integer_tile.choose_integer_tile(other, 64), rows=2)
    assert mnemonic in compiler.compile_object(tile.function(other).source("tile"), other, assembly=True)


@pytest.mark.parametrize(
    ("dtypes", "x", "w", "attributes"),
    [
        ((U8, I8), (2, 3, 11, 9), (10, 3, 3, 3), {"pads": [1, 2, 1, 0], "strides": [2, 2]}),
        ((U8, U8), (1, 68, 5, 6), (17, 68, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((I8, I8), (1, 10, 7, 6), (6, 5, 2, 3), {"pads": [2, 1, 0, 1], "group": 2, "dilations": [2, 1]}),
        ((U8, I8), (1, 8, 7, 6), (2, 4, 3, 3), {"pads": [1, 1, 1, 1], "group": 2}),
        ((I8, U8), (2, 19, 7, 6), (19, 1, 3, 3), {"pads": [1, 1, 1, 1], "group": 19}),
        ((U8, U8), (1, 4, 20), (8, 1, 3), {"pads": [1, 1], "group": 4}),
        ((U8, I8), (1, 16, 5, 6), (9, 16, 1, 1), {}),
    ],
)
def test_convolution_pads_with_the_zero_point(generated, dtypes, x, w, attributes):
    x, w = codes(dtypes[0], *x), codes(dtypes[1], *w)
    steps_of(lambda b, x: b.ConvInteger(x, w, **attributes), x)
    check("ConvInteger", x, w, codes(dtypes[0]), codes(dtypes[1], len(w)), **attributes)


def test_a_quantised_network(generated):
    def network(b, x):
        scale, zero = np.float32(0.02), U8(121)
        for w, group in ((codes(I8, 24, 3, 3, 3), 1), (codes(I8, 24, 1, 3, 3), 24), (codes(I8, 8, 24, 3, 3), 1)):
            weights = w, np.linspace(1e-3, 2e-3, len(w), dtype=np.float32), np.zeros(len(w), I8)
            bias = codes(I8, len(w)).astype(np.int32)
            x = b.QLinearConv(x, scale, zero, *weights, scale, zero, bias, pads=[1, 1, 1, 1], group=group)
        x = b.Flatten(b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]))
        return b.QLinearMatMul(x, scale, zero, codes(I8, 128, 5), np.float32(1e-3), I8(3), scale, zero)

    steps_of(network, codes(U8, 2, 3, 9, 8))


@pytest.mark.parametrize("dynamic", [False, True])
def test_dynamic_quantisation_fuses(generated, dynamic):
    def layer(b, x):
        quantised, scale, zero = b.DynamicQuantizeLinear(x)
        sums = b.MatMulInteger(quantised, codes(I8, 260, 20), zero)
        return b.Relu(b.Cast(sums, to=np.float32) * (scale * normal(20, dtype=np.float32)) + 1), quantised, zero

    steps = steps_of(layer, normal(70, 260, dtype=np.float32), dynamic=dynamic)
    operators = [{node.op.name for node in step.nodes} for step in steps]
    assert any(names >= {"ReduceMin", "ReduceMax"} for names in operators)
    assert any(names >= {"MatMulInteger", "Cast", "Mul", "Relu"} for names in operators)


def dequantised(b, x, axis=None):
    length = () if axis is None else x.shape[axis]
    scale = np.random.default_rng(1).uniform(0.01, 0.02, length).astype(np.float32)
    return b.DequantizeLinear(x, scale, np.full(length, 5, x.dtype), axis=axis or 0)


@pytest.mark.parametrize(
    ("operator", "x", "w", "axis", "attributes", "integer"),
    [
        ("Conv", (1, 8, 6, 5), (7, 8, 3, 3), 0, {"pads": [1, 1, 1, 1]}, True),
        ("Conv", (1, 7, 6, 5), (7, 7, 1, 1), 1, {}, False),
        ("Gemm", (5, 12), (7, 12), 0, {"transB": 1, "alpha": 0.5}, True),
        ("Gemm", (5, 7), (7, 7), 0, {}, False),
        ("MatMul", (2, 5, 12), (12, 7), None, {}, True),
    ],
)
def test_products_of_dequantised_tensors(generated, operator, x, w, axis, attributes, integer):
    """Scales that vary along the depth cannot be taken out of the sum."""

    def product(b, x):
        bias = [] if operator == "MatMul" else [normal(7, dtype=np.float32)]
        return getattr(b, operator)(dequantised(b, x), dequantised(b, codes(I8, *w), axis), *bias, **attributes)

    steps = steps_of(product, codes(U8, *x), tolerance=1e-6)
    assert any(node.op.name.endswith("Integer") for step in steps for node in step.nodes) == integer
