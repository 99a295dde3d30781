"""Wrote this folder, when run with the first release. To record another release, run it into a folder of its own."""

import pickle
import sys
from pathlib import Path

import numpy as np
import onnx

import opruntime
from opruntime.ir import registry

folder, rng = Path(sys.argv[1]), np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def images():
    b = opruntime.Builder()
    x = b.input("x", np.float32, ["batch", 4, "height", None])
    hidden = b.Relu(b.Conv(x, b.constant(normal(8, 4, 3, 3), "w"), b.constant(normal(8), "bias"), pads=[1] * 4))
    hidden = b.MaxPool(b.PadImage(hidden, pads=[1] * 4, mode="reflect"), kernel_shape=[2, 2], strides=[2, 2])
    hidden = b.AveragePool(b.Resize(hidden, scales=np.float32([1, 1, 2, 2]), mode="linear"), kernel_shape=[2, 2])
    scale = b.input("scale", np.float32, [], default=np.float32(0.5))
    model = opruntime.to_onnx(b.build(y=b.Softmax(b.Flatten(hidden[:, ::2]) * scale) * b.ReduceSum(hidden)))
    model.doc_string = "A small network."
    onnx.helper.set_model_props(model, {"licence": "none"})
    return opruntime.load(model), {"x": normal(2, 4, 5, 6)}


def control():
    b = opruntime.Builder()
    x = b.input("x", np.float32, ["n", 3])
    then, otherwise, body, step = (b.subgraph() for _ in range(4))
    chosen = b.If(
        b.ReduceSum(x) > 0, then_branch=then.build(then.Mul(x, x)), else_branch=otherwise.build(otherwise.Neg(x))
    )
    body.input("i", np.int64, [])
    going, carried = body.input("going", np.bool_, []), body.input("carried", np.float32, [None, 3])
    looped = b.Loop(3, None, chosen, body=body.build(body.Identity(going), body.Tanh(carried + x)))
    total = step.input("total", np.float32, [3]) * 0.5 + step.input("row", np.float32, [3])
    _, totals = b.Scan(np.zeros(3, np.float32), looped, body=step.build(total, step.Sin(total)), num_scan_inputs=1)
    return b.build(y=b.ConcatFromSequence(b.SequenceConstruct(totals, x), axis=0)), {"x": normal(4, 3)}


def recurrent():
    b = opruntime.Builder()
    table = b.constant(normal(6, 3), "x")
    rows = b.LayerNormalization(b.Gather(table, b.input("ids", np.int64, ["time", "batch"])), normal(3))
    y = b.LSTM(rows, b.constant(normal(1, 8, 3), "w"), b.constant(normal(1, 8, 2), "r"), hidden_size=2, outputs=1)
    return b.build(y=y), {"ids": rng.integers(0, 6, (4, 2))}


def containers():
    b = opruntime.Builder()
    items = b.input("items", opruntime.ir.SequenceType(opruntime.ir.TensorType(np.dtype(np.float32), None)))
    words = b.StringConcat(b.constant(np.array(["a", "b"], object), "stems"), np.array("!", object))
    graph = b.build(last=b.SequenceAt(items, -1), has=b.OptionalHasElement(b.Optional(items)), words=words)
    return graph, {"items": [normal(2), normal(1, 3)]}


cases = {make.__name__: make() for make in (images, control, recurrent, containers)}
for name in ("images", "control", "recurrent"):
    cases[f"{name}-gradient"] = opruntime.grad(cases[name][0], "y", "x"), cases[name][1]
cases["images-nhwc"] = opruntime.to_order(cases["images"][0], "NHWC"), {"x": normal(2, 5, 6, 4)}

recorded = {}
for name, (graph, feeds) in cases.items():
    (folder / f"{name}.pickle").write_bytes(pickle.dumps(graph))
    recorded[name] = feeds, opruntime.Session(graph).run(None, feeds)
(folder / "session.pickle").write_bytes(pickle.dumps(opruntime.Session(cases["images"][0], threads=1)))
opruntime.save(cases["images"][0], folder / "images.onnx", external_data=True)
opruntime.save(cases["control-gradient"][0], folder / "control-gradient.onnx")

own = [op for op in registry.operators() if op.domain == registry.OWN_DOMAIN]
(folder / "own-operators.pickle").write_bytes(pickle.dumps(own))

trainer = opruntime.Trainer(cases["recurrent"][0], "squared_error", ["w", "r"], opruntime.AdamW(0.1), seed=1)
batch = {**cases["recurrent"][1], "target": normal(4, 1, 2, 2)}
trainer.step(batch)
trainer.save_checkpoint(folder / "checkpoint.npz")
recorded["checkpoint"] = batch, [trainer.step(batch), trainer.step(batch)]
(folder / "recorded.pickle").write_bytes(pickle.dumps(recorded))
