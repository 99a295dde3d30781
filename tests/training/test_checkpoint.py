import json
from pathlib import Path

import numpy as np
import pytest

import opruntime
from opruntime import SGD, Error, Trainer
from tests.training.models import assert_same_bits, classifier, examples

VERSION_1 = Path(__file__).parents[1] / "data" / "checkpoint-version-1.npz"


@pytest.mark.parametrize(
    ("stop", "accumulate", "in_batches"),
    [(2, 1, False), (3, 1, False), (4, 1, False), (9, 1, False), (5, 4, False), (3, 2, True), (5, 3, True)],
)
def test_an_interrupted_fit_resumes_to_the_same_bits(stop, accumulate, in_batches, kernels, tmp_path):
    data = examples(20)
    data = [(data["x"][at : at + 8], data["target"][at : at + 8]) for at in (0, 8, 16)] if in_batches else data

    def new_trainer(seed):
        graph, optimizer = (
            classifier(dropout=True, batch_norm=True),
            opruntime.AdamW(lambda updates: 0.1 / (1 + updates)),
        )
        return Trainer(graph, "cross_entropy", None, optimizer, accumulate=accumulate, seed=seed, kernels=kernels)

    def interrupt(loss):
        if stopped.steps == stop:
            stopped.save_checkpoint(tmp_path / "state.npz")
            raise KeyboardInterrupt

    whole, stopped, resumed = new_trainer(5), new_trainer(5), new_trainer(6)
    whole.fit(data, 3, 8)
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(data, 3, 8, on_step=interrupt)
    resumed.load_checkpoint(tmp_path / "state.npz")
    for trainer in (stopped, resumed):
        trainer.fit(data, 3, 8)
        assert trainer.steps == 9
        assert_same_bits(trainer.weights, whole.weights)


def test_dropout_draws_anew_at_each_step():
    trainer = Trainer(classifier(dropout=True), "cross_entropy", optimizer=SGD(0))
    assert len({trainer.step(examples(20)) for _ in range(3)}) == 3


def dropout_inside(kind):
    """Three rows of ones, each times w and dropped out in a subgraph. The gradient counts the cells that were kept."""
    b = opruntime.Builder()
    x, w = b.input("x", np.float32, [3, 64]), b.constant(np.ones(64, np.float32), "w")
    body = b.subgraph()

    def dropped(row):
        return body.Dropout(body.Mul(row, w), 0.5, True)

    if kind == "If":
        other = b.subgraph()
        y = b.If(b.ReduceSum(x) > 0, then_branch=body.build(dropped(x)), else_branch=other.build(other.Neg(x)))
    elif kind == "Loop":
        number, going = body.input("i", np.int64, []), body.input("going", bool, [])
        y = b.Loop(3, True, body=body.build(going, dropped(body.Gather(x, number))))
    elif kind == "Scan":
        y = b.Scan(x, body=body.build(dropped(body.input("row", np.float32, [64]))), num_scan_inputs=1)
    else:
        rows = b.SequenceMap(b.SplitToSequence(x), body=body.build(dropped(body.input("row", np.float32, [1, 64]))))
        y = b.ConcatFromSequence(rows, axis=0)
    return b.build(loss=b.ReduceSum(y))


@pytest.mark.parametrize("kind", ["If", "Loop", "Scan", "SequenceMap"])
def test_dropout_inside_a_subgraph(kind, tmp_path):
    first, second = (Trainer(dropout_inside(kind), "loss", optimizer=SGD(0.01), seed=seed) for seed in range(2))
    batch = {"x": np.ones((3, 64), np.float32)}
    loss, gradients = first.gradients(batch)
    assert gradients["w"].sum() == loss, "the backward pass saw the forward pass's masks"
    assert set(gradients["w"]) == {0, 2, 4, 6}, "each row has a mask of its own"
    assert first.evaluate([batch]) == opruntime.Session(first.graph).run(None, batch)[0] == 192
    first.step(batch)
    assert not np.array_equal(first.gradients(batch)[1]["w"], gradients["w"])
    first.save_checkpoint(tmp_path / "state.npz")
    second.load_checkpoint(tmp_path / "state.npz")
    assert first.step(batch) == second.step(batch)
    assert_same_bits(first.weights, second.weights)


def line_trainer(weights="w", size=2, offset=0.0, momentum=0.5, accumulate=1):
    b = opruntime.Builder()
    w, bias = b.constant([1.0] * size, "w"), b.constant([offset] * size, "bias")
    graph = b.build(loss=b.ReduceSum(b.input("x", np.float32, [size]) * w + bias))
    return Trainer(graph, "loss", weights, SGD(0.25, momentum=momentum), accumulate=accumulate)


def test_a_version_1_checkpoint_opens():
    """It was written after one step on x = [1, 2], which is then the velocity."""
    trainer = line_trainer()
    trainer.load_checkpoint(VERSION_1)
    assert (trainer.steps, trainer.weights["w"].tolist()) == (1, [0.75, 0.5])
    trainer.step({"x": [0, 0]})
    assert trainer.weights["w"].tolist() == [0.625, 0.25]


def test_a_version_2_checkpoint_opens():
    """It was written after one step on x = [1, 2], of the two that make an update."""
    trainer, path = line_trainer(accumulate=2), VERSION_1.with_name("checkpoint-version-2.npz")
    trainer.load_checkpoint(path)
    assert (trainer.steps, trainer.weights["w"].tolist()) == (1, [1, 1])
    trainer.step({"x": [3, 0]})
    assert trainer.weights["w"].tolist() == [0.5, 0.75]
    with pytest.raises(Error, match="accumulate is 1"):
        line_trainer().load_checkpoint(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": None}, "lacks the weight of 'bias'"),
        ({"momentum": 0}, "another optimizer"),
        ({"size": 3}, r"float32\[2\], not float32\[3\]"),
        ({"offset": 1.0}, "another model"),
    ],
)
def test_a_mismatched_checkpoint_is_refused(arguments, message):
    trainer = line_trainer(**arguments)
    with pytest.raises(Error, match=message):
        trainer.load_checkpoint(VERSION_1)
    assert trainer.steps == 0


def test_newer_damaged_and_foreign_files_are_refused(tmp_path):
    with np.load(VERSION_1) as archive:
        header = json.loads(archive["header"].item())
    np.savez(tmp_path / "newer.npz", header=json.dumps(header | {"version": 3}))
    np.savez(tmp_path / "foreign.npz", x=np.zeros(2))
    np.savez(tmp_path / "pickled.npz", header=np.array([{}]))
    (tmp_path / "short.npz").write_bytes(VERSION_1.read_bytes()[:-40])
    messages = dict.fromkeys(["foreign", "pickled", "short"], "not a checkpoint")
    for name, message in (messages | {"newer": "version 3", "absent": "does not exist"}).items():
        with pytest.raises(Error, match=message):
            line_trainer().load_checkpoint(tmp_path / f"{name}.npz")


def test_an_interrupted_save_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    def fill_disk(stream, **arrays):
        stream.write(b"half")
        raise OSError(28, "No space left on device")

    path = tmp_path / "state.npz"
    path.write_bytes(VERSION_1.read_bytes())
    monkeypatch.setattr(np, "savez", fill_disk)
    with pytest.raises(Error, match="No space"):
        line_trainer().save_checkpoint(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == VERSION_1.read_bytes()
