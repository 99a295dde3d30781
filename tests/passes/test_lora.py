"""An adapted graph is checked against the original with W + scale * B @ A, worked out in NumPy, in place of W."""

import numpy as np
import pytest

import opruntime
from opruntime import Error
from tests.support import assert_close, assert_exports, normal, run_graph


def floats(*shape):
    return normal(*shape, dtype=np.float32)


def in_a_loop(b, x, w):
    body = b.subgraph()
    row = body.input("row", np.float32, [6])
    return b.Scan(x, body=body.build(body.MatMul(row, w())), num_scan_inputs=1)


def owned_by_a_branch(b, x, w):
    then, otherwise = b.subgraph(), b.subgraph()
    y = then.MatMul(x, w(then))
    return b.If(b.ReduceSum(x * x) > 0, then_branch=then.build(y), else_branch=otherwise.build(otherwise.Neg(x)))


def tied(b, x, w):
    table = w()
    rows = b.Gather(table, np.array([[4, 0], [1, 4]]))
    return b.ReduceSum(b.Tanh(x @ b.Transpose(table)) @ table) * rows + b.ReduceSum(table * table)


# The layer, the shapes of x and W, and whether W has its outputs first.
CASES = {
    "MatMul": (lambda b, x, w: x @ w(), (2, 3, 6), (6, 5), False),
    "MatMul, vector": (lambda b, x, w: x @ w(), (6,), (6, 6), False),
    "MatMul, on the left": (lambda b, x, w: w() @ x, (2, 6, 3), (5, 6), True),
    "Transpose and Cast": (
        lambda b, x, w: x @ b.Cast(b.Transpose(b.Cast(w(), to=np.float64)), to=x.dtype),
        (3, 6),
        (5, 6),
        True,
    ),
    "Gemm": (lambda b, x, w: b.Gemm(x, w(), floats(5), alpha=0.5, beta=2.0), (3, 6), (6, 5), False),
    "Gemm, both transposed": (lambda b, x, w: b.Gemm(x, w(), transA=1, transB=1), (6, 3), (5, 6), True),
    "Gemm, on the left": (lambda b, x, w: b.Gemm(w(), x, transA=1, transB=1), (3, 6), (6, 5), False),
    "Conv": (
        lambda b, x, w: b.Conv(x, w(), floats(5), strides=[2, 1], pads=[1, 0, 1, 2]),
        (2, 4, 5, 5),
        (5, 4, 3, 2),
        True,
    ),
    "Conv, NHWC": (lambda b, x, w: b.Conv(x, w(), order="NHWC", dilations=[2]), (2, 7, 4), (5, 4, 3), True),
    "Conv, groups": (lambda b, x, w: b.Conv(x, w(), group=2), (2, 4, 5), (6, 2, 3), True),
    "captured": (in_a_loop, (3, 6), (6, 5), False),
    "a subgraph's own": (owned_by_a_branch, (3, 6), (6, 6), False),
    "tied": (tied, (3, 6), (5, 6), True),
    "an input's default": (lambda b, x, w: x @ w(b, default=True), (3, 6), (6, 5), False),
}


def graph_of(layer, shape, array):
    b = opruntime.Builder()

    def weight(owner=b, default=False):
        return owner.input("w", array.dtype, array.shape, array) if default else owner.constant(array, "w")

    return b.build(y=layer(b, b.input("x", np.float32, shape), weight))


def trained(adapted):
    return adapted.with_weights({name: floats(*w.shape) for name, w in adapted.weights.items() if "lora_B" in name})


def reloaded(graph):
    return opruntime.load(opruntime.to_onnx(graph))


@pytest.mark.parametrize("case", CASES)
def test_adapting_and_merging(case, tmp_path):
    layer, shape, weight_shape, outputs_first = CASES[case]
    w, feeds = floats(*weight_shape), {"x": floats(*shape)}
    graph = graph_of(layer, shape, w)
    adapted = opruntime.lora(graph, "w", rank=2, alpha=3)
    np.testing.assert_array_equal(run_graph(adapted, feeds), run_graph(graph, feeds))
    assert adapted.weights.keys() - graph.weights.keys() == {"w.lora_A", "w.lora_B"}
    assert adapted.values.keys() >= graph.values.keys()

    adapted = trained(adapted)
    change = 1.5 * adapted.weights["w.lora_B"] @ adapted.weights["w.lora_A"]
    expected = run_graph(graph_of(layer, shape, w + (change if outputs_first else change.T).reshape(w.shape)), feeds)
    assert_close(run_graph(adapted, feeds), expected)
    assert_exports(adapted, feeds)
    for each in (adapted, reloaded(adapted)):
        merged = opruntime.merge_lora(each)
        assert_close(run_graph(merged, feeds), expected)
        assert "lora" not in "".join(merged.weights)
        opruntime.save_lora(each, tmp_path / "adapter.safetensors")
        for base in (graph, opruntime.lora(graph, "w", rank=1)):
            assert_close(run_graph(opruntime.load_lora(base, tmp_path / "adapter.safetensors"), feeds), expected)
    assert [node.op for node in opruntime.merge_lora(adapted).nodes] == [node.op for node in graph.nodes]

    trainer = opruntime.Trainer(adapted, "squared_error", "*lora*")
    _, gradients = trainer.gradients({**feeds, "target": np.zeros_like(expected[0])})
    assert [gradient.any() for gradient in gradients.values()] == [True, True]


def test_a_packed_base_stays_packed(tmp_path):
    rng, layout = np.random.default_rng(0), {"shape": (48, 64), "block_size": 32}
    data, scales = rng.integers(0, 256, (48, 32), np.uint8), np.abs(floats(48, 2)) / 20
    b = opruntime.Builder()
    matrix = b.constant(data, "w"), b.constant(scales, "scales")
    hidden = b.Tanh(b.BlockQuantizedGather(b.input("ids", np.int64, ["n"]), *matrix, **layout))
    graph, ids = b.build(logits=b.BlockQuantizedMatMul(hidden, *matrix, **layout)), np.arange(9) * 5
    adapted = trained(opruntime.lora(graph, "w", rank=4))

    values = np.stack([data & 15, data >> 4], -1).reshape(48, 64) - np.float32(8)
    w = values * scales.repeat(32, 1) + adapted.weights["w.lora_B"] @ adapted.weights["w.lora_A"]
    assert_close(run_graph(adapted, {"ids": ids})[0], np.tanh(w[ids]) @ w.T)

    trainer = opruntime.Trainer(
        reloaded(adapted), "cross_entropy", "*lora*", opruntime.AdamW(0.01), kernels="generated"
    )
    batch = {"ids": ids, "target": ids[::-1]}
    assert trainer.explain(batch).count("BlockProduct") == 2
    losses = trainer.fit(batch, epochs=5)
    assert losses[-1] < losses[0]
    sizes = [len(opruntime.to_onnx(each).SerializeToString()) for each in (graph, trainer.graph)]
    assert sizes[1] - sizes[0] < w.nbytes / 3
    assert_exports(trainer.graph, {"ids": ids})
    with pytest.raises(Error, match="quantised"):
        opruntime.merge_lora(trainer.graph)


def test_a_pattern_finds_an_unnamed_weight_by_its_node():
    b = opruntime.Builder()
    b.node_name = "/query/MatMul"
    graph = b.build(y=b.input("x", np.float16, [2, 3]) @ b.constant(np.ones((3, 4), np.float16), "onnx::MatMul_7"))
    assert opruntime.lora(graph, "*query*").weights["onnx::MatMul_7.lora_B"].dtype == np.float16


def test_mistakes_are_named(tmp_path):
    graph, other = (graph_of(CASES["MatMul"][0], (3, 6), floats(6, width)) for width in (5, 4))
    opruntime.save_lora(opruntime.lora(graph, "*"), path := tmp_path / "adapter.safetensors")
    (tmp_path / "short").write_bytes(path.read_bytes()[:-8])
    for attempt, message in [
        (lambda: opruntime.lora(graph, "v*"), "matches no weight"),
        (lambda: opruntime.lora(graph, "w", rank=0), "rank"),
        (lambda: opruntime.lora(opruntime.lora(graph, "*"), "*"), "has an adapter already"),
        (lambda: opruntime.merge_lora(graph), "no adapters"),
        (lambda: opruntime.save_lora(graph, path), "no adapters"),
        (lambda: opruntime.load_lora(other, path), r"\[4, rank\]"),
        (lambda: opruntime.load_lora(graph, tmp_path / "short"), "damaged"),
        (lambda: opruntime.load_lora(graph, tmp_path / "absent"), "does not exist"),
    ]:
        with pytest.raises(Error, match=message):
            attempt()
