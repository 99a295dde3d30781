import json
from pathlib import Path

import numpy as np
import pytest

import opruntime
from opruntime import SGD, Error, Trainer
from tests.training.models import assert_same_bits, classifier, examples

VERSION_1 = Path(__file__).parents[1] / "data" / "checkpoint-version-1.npz"


@pytest.mark.parametrize("stop", [2, 3, 4, 9])
def test_an_interrupted_fit_resumes_to_the_same_bits(stop, kernels, tmp_path):
    def new_trainer(seed):
        return Trainer(classifier(dropout=True, batch_norm=True), "cross_entropy", seed=seed, kernels=kernels)

    def interrupt(loss):
        if stopped.steps == stop:
            stopped.save_checkpoint(tmp_path / "state.npz")
            raise KeyboardInterrupt

    whole, stopped, resumed = new_trainer(5), new_trainer(5), new_trainer(6)
    whole.fit(examples(20), 3, 8)
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(examples(20), 3, 8, on_step=interrupt)
    resumed.load_checkpoint(tmp_path / "state.npz")
    for trainer in (stopped, resumed):
        trainer.fit(examples(20), 3, 8)
        assert trainer.steps == 9
        assert_same_bits(trainer.weights, whole.weights)


def test_dropout_draws_anew_at_each_step():
    trainer = Trainer(classifier(dropout=True), "cross_entropy", optimizer=SGD(0))
    assert len({trainer.step(examples(20)) for _ in range(3)}) == 3


def line_trainer(weights="w", size=2, offset=0.0, momentum=0.5):
    b = opruntime.Builder()
    w, bias = b.constant([1.0] * size, "w"), b.constant([offset] * size, "bias")
    graph = b.build(loss=b.ReduceSum(b.input("x", np.float32, [size]) * w + bias))
    return Trainer(graph, "loss", weights, SGD(0.25, momentum=momentum))


def test_a_version_1_checkpoint_opens():
    """It was written after one step on x = [1, 2], which is then the velocity."""
    trainer = line_trainer()
    trainer.load_checkpoint(VERSION_1)
    assert (trainer.steps, trainer.weights["w"].tolist()) == (1, [0.75, 0.5])
    trainer.step({"x": [0, 0]})
    assert trainer.weights["w"].tolist() == [0.625, 0.25]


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
    np.savez(tmp_path / "newer.npz", header=json.dumps(header | {"version": 2}))
    np.savez(tmp_path / "foreign.npz", x=np.zeros(2))
    np.savez(tmp_path / "pickled.npz", header=np.array([{}]))
    (tmp_path / "short.npz").write_bytes(VERSION_1.read_bytes()[:-40])
    messages = dict.fromkeys(["foreign", "pickled", "short"], "not a checkpoint")
    for name, message in (messages | {"newer": "version 2", "absent": "does not exist"}).items():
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
