"""float16 and bfloat16 intermediates stay in float32, and are rounded only where the graph says so."""

import ml_dtypes
import numpy as np
import pytest

import opruntime
from opruntime.ir.graph import needed_nodes
from opruntime.ir.rewriting import copy_nodes, start_copy
from opruntime.passes.half_precision import compute_in_float32
from opruntime.passes.simplify import Simplifier
from tests.support import assert_close, make_graph, normal, run, run_graph

LARGE = np.float16([60000, -50000, 2048, 0.1])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_nothing_overflows_or_rounds_between_nodes(kernels, dtype):
    x = np.array([60000, -50000, 2048, 1], dtype)
    y = run(lambda b, x: ((x + 1) * 4 - x * 4) * x / 4, x, kernels=kernels)
    np.testing.assert_array_equal(y, x)


def test_a_cast_rounds_and_so_does_an_output_but_only_for_the_caller(kernels):
    def function(b, x):
        wide = b.Cast(x + x, to=np.float32)
        return wide, b.Cast(wide, to=np.float16) / 2, b.CastLike(wide, x) / 2, (doubled := x * 2), doubled / 2

    wide, cast, cast_like, doubled, halved = run(function, LARGE, kernels=kernels)
    np.testing.assert_array_equal(wide, LARGE.astype(np.float32) * 2)
    np.testing.assert_array_equal([cast, cast_like], [np.float16([np.inf, -np.inf, 2048, 0.1])] * 2)
    np.testing.assert_array_equal(doubled, np.float16([np.inf, -np.inf, 4096, 0.2]))
    np.testing.assert_array_equal(halved, LARGE)


@pytest.mark.parametrize("count", [1, 100, 10000])
def test_constants_do_not_overflow(kernels, count):
    def function(b, x):
        large = b.constant(np.full(count, 60000, np.float16))
        return x + b.ReduceMean((large + large) / 60000)

    assert run(function, np.float16([1]), kernels=kernels).tolist() == [3]


def test_sizes_do_not_come_from_overflowed_constants(kernels):
    def function(b, x):
        large = b.constant(np.float16([60000]))
        return b.Expand(x, b.Cast((large + large) / 40000, to=np.int64))

    assert run(function, np.float16([7]), kernels=kernels).tolist() == [7] * 3


def test_subgraphs_carry_and_capture_float32(kernels):
    def function(b, x, flag):
        doubled = x * 2
        body = b.subgraph()
        _, going, total = body.input("i", np.int64, []), body.input("c", bool, []), body.input("t", np.float16, [4])
        kept = body.input("kept", b.SequenceEmpty(dtype=np.float16).type)
        following = total + doubled
        outputs = going, following, body.SequenceInsert(kept, following), following
        total, kept, rows = b.Loop(3, None, x, b.SequenceEmpty(dtype=np.float16), body=body.build(*outputs))
        then, otherwise = b.subgraph(), b.subgraph()
        chosen = b.If(flag, then_branch=then.build(then.Neg(total)), else_branch=otherwise.build(otherwise.adopt(x)))
        return chosen / -7, rows[0] / 3, b.SequenceAt(kept, 0)

    total, row, kept = run(function, LARGE, np.array(True), kernels=kernels)
    np.testing.assert_array_equal([total, row], [LARGE, LARGE])
    np.testing.assert_array_equal(kept, np.float16([np.inf, -np.inf, 6144, LARGE[3] * 3]))


def test_gradients_neither_overflow_nor_vanish(kernels):
    def function(b, x):
        return b.ReduceSum(b.Cast(x * 2.0**-10 * 2.0**-10, to=np.float32) * 2.0**20)

    graph, feeds = make_graph(function, LARGE)
    assert run_graph(opruntime.grad(graph, "y0", "x0"), feeds, kernels)[1].tolist() == [1] * 4


def test_operators_of_bits_and_types_keep_them(kernels):
    def function(b, x):
        y = x / 3
        return b.BitCast(y, to=np.uint16), b.Cast(y, to=object), b.RandomUniformLike(y)

    bits, text, drawn = run(function, LARGE, kernels=kernels)
    np.testing.assert_array_equal(bits, (LARGE / 3).view(np.uint16))
    assert (text[3], drawn.dtype) == ("0.03333", np.float16)


def test_a_large_weight_is_not_folded_to_float32(kernels):
    table = normal(300, 40, dtype=np.float16)
    graph, feeds = make_graph(lambda b, i: b.Gather(table, i) @ table.T, np.array([3, 299]))
    converted = compute_in_float32(graph)
    b, copies = start_copy(converted)
    copy_nodes(b, converted.nodes, copies, Simplifier(lambda *_: False))
    nodes = needed_nodes(b.nodes, [copies[converted.outputs[0]]])
    assert {x.dtype.name for node in nodes for x in node.operands if x.is_constant} == {"float16"}
    assert [node.output.dtype for node in nodes if node.op.name == "Gather"] == [np.float16]
    wide = table.astype(np.float64)
    assert_close(run_graph(graph, feeds, kernels)[0], wide[[3, 299]] @ wide.T, 1e-3)


@pytest.mark.parametrize("kind", ["If", "Loop", "Scan"])
def test_a_backward_pass_rounds_where_the_body_that_it_recomputes_does(kernels, kind):
    def function(b, x, flag):
        def squared(body, x):
            rounded = body.Cast(body.Cast(x, to=np.float16), to=np.float32)
            return rounded * rounded

        body, other = b.subgraph(), b.subgraph()
        if kind == "If":
            return b.If(flag, then_branch=body.build(squared(body, x)), else_branch=other.build(other.Neg(x)))
        if kind == "Scan":
            return b.Scan(x, body=body.build(squared(body, body.input("item", np.float32, []))), num_scan_inputs=1)
        _, going = body.input("i", np.int64, []), body.input("c", bool, [])
        return b.Loop(1, None, x, body=body.build(going, squared(body, body.input("t", np.float32, [2]))))

    graph, feeds = make_graph(function, np.float32([2049, 4097]), np.array(True))
    backward = opruntime.grad(graph, "y0", "x0")
    for each in (backward, opruntime.load(opruntime.to_onnx(backward))):
        assert run_graph(each, feeds, kernels)[1].tolist() == [4096, 8192]
