import io
import sys

import numpy as np
import pytest

import opruntime
from opruntime import SGD, AdamW, Error, Trainer
from opruntime.runtime.executor.executable import Executable
from tests.support import assert_close, normal, run_graph, run_onnxruntime
from tests.training.models import assert_same_bits, classifier, examples


def regression(width=1, dtype=np.float64):
    b = opruntime.Builder()
    x = b.input("x", dtype, ["batch", 4])
    return b.build(y=x @ b.constant(normal(4, width, dtype=dtype), "w") + b.constant(np.zeros(width, dtype), "bias"))


def sgd_by_hand(optimizer, w, g, state, rate, step):
    g = g + optimizer.weight_decay * w
    state["velocity"] = optimizer.momentum * state.get("velocity", 0) + g
    return w - rate * (g + optimizer.momentum * state["velocity"] if optimizer.nesterov else state["velocity"])


def adamw_by_hand(optimizer, w, g, state, rate, step):
    first, second = optimizer.betas
    state["m"] = first * state.get("m", 0) + (1 - first) * g
    state["v"] = second * state.get("v", 0) + (1 - second) * g**2
    m, v = state["m"] / (1 - first**step), state["v"] / (1 - second**step)
    return w - rate * optimizer.weight_decay * w - rate * m / (np.sqrt(v) + optimizer.epsilon)


def falling(step):
    return 0.1 / (1 + step)


@pytest.mark.parametrize(
    ("optimizer", "by_hand"),
    [
        (SGD(falling), sgd_by_hand),
        (SGD(falling, momentum=0.9, weight_decay=0.1), sgd_by_hand),
        (SGD(falling, momentum=0.5, nesterov=True), sgd_by_hand),
        (AdamW(falling, betas=(0.8, 0.9), epsilon=1e-3, weight_decay=0.2), adamw_by_hand),
    ],
)
def test_updates_follow_the_formulas(optimizer, by_hand, kernels):
    trainer = Trainer(regression(3), "squared_error", "w", optimizer, kernels=kernels)
    w, state = normal(4, 3), {}
    for step, batch in enumerate([5, 1, 7, 5]):
        x, target = normal(batch, 4, seed=step), normal(batch, 3, seed=step)
        error = x @ w - target
        assert trainer.step({"x": x, "target": target}) == pytest.approx(np.mean(error**2))
        w = by_hand(optimizer, w, 2 * x.T @ error / error.size, state, falling(step), step + 1)
        assert_close(trainer.weights["w"], w, 1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_fit_learns_and_saves_an_ordinary_model(dtype, tmp_path, capsys):
    data = examples(200, dtype)
    trainer = Trainer(classifier(dtype, dropout=True, batch_norm=True), "cross_entropy", optimizer=AdamW(0.03))
    losses = trainer.fit(data, epochs=8)
    assert losses[-1] < losses[0] / 2
    assert capsys.readouterr() == ("", "")
    trainer.save(tmp_path / "tuned.onnx")
    (logits,) = run_onnxruntime(opruntime.to_onnx(opruntime.load(tmp_path / "tuned.onnx")), {"x": data["x"]})
    assert_close(run_graph(trainer.graph, {"x": data["x"]})[0], logits, 1e-2)
    assert np.mean(logits.argmax(1) == data["target"]) > 0.9


def test_fit_shows_progress_on_a_terminal(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    Trainer(classifier(), "cross_entropy").fit(examples(8), epochs=2)
    assert "epoch 2/2" in terminal.getvalue()


def test_steps_do_not_plan_again(kernels, monkeypatch):
    trainer = Trainer(classifier(hidden=2048, dropout=True), "cross_entropy", kernels=kernels)
    monkeypatch.setattr(Executable, "__init__", lambda *_: pytest.fail("it planned again"))
    for batch in (8, 3, 1, 40):
        trainer.step(examples(batch), learning_rate=0.01 / batch)
    assert trainer.steps == 4


def test_which_weights_are_tuned():
    graph = classifier(batch_norm=True)
    statistics = {"norm.mean", "norm.variance"}
    frozen = Trainer(graph, "cross_entropy").graph  # which has BatchNormalization in inference mode
    assert set(Trainer(frozen, "cross_entropy").weights) == set(graph.weights) - statistics - {"temperature"}
    assert set(Trainer(frozen, "cross_entropy", ["norm.*", "temperature"]).weights) == {
        "norm.scale",
        "norm.bias",
        "temperature",
    }
    assert set(Trainer(regression(width=1), "squared_error").weights) == {"w", "bias"}
    with pytest.raises(Error, match=r"'haed.\*' matches no"):
        Trainer(graph, "cross_entropy", ["head.*", "haed.*"])


def test_running_statistics_follow_the_batches():
    graph, data = classifier(batch_norm=True), examples(16)
    trainer = Trainer(graph, "cross_entropy", "head.*")
    trainer.step(data)
    assert_close(trainer.weights["norm.mean"], 0.1 * np.tanh(data["x"] @ graph.weights["body.weight"]).mean(0))


def test_every_way_to_give_a_loss_agrees():
    def own(b, logits):
        return b.SoftmaxCrossEntropyLoss(logits, b.input("target", np.int64, ["batch"]))

    b = opruntime.Builder.from_graph(classifier())
    probabilities = b.build(p=b.Softmax(b.value("logits")))
    with_loss = b.build(loss=own(b, b.value("logits")))
    ways = [(classifier(), "cross_entropy"), (classifier(), own), (with_loss, "loss"), (probabilities, "cross_entropy")]
    losses = [Trainer(graph, loss).fit(examples(20), epochs=3) for graph, loss in ways]
    assert_close(losses[1:], losses[:1] * 3)


def test_cross_entropy_over_sequences_with_a_weight_that_is_an_input():
    b, w, x = opruntime.Builder(), normal(4, 3), normal(2, 5, 4)
    graph = b.build(y=b.input("x", np.float64, ["n", "t", 4])[:, 1:] @ b.input("w", np.float64, [4, 3], default=w))
    trainer, target = Trainer(graph, "cross_entropy"), np.arange(8, dtype=np.int32).reshape(2, 4) % 3
    logits = x[:, 1:] @ w
    expected = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, target[..., None], -1)[..., 0]
    assert trainer.step({"x": x, "target": target}) == pytest.approx(expected.mean())
    assert not np.array_equal(trainer.graph.weights["w"], w)
    with pytest.raises(Error, match="shape"):
        trainer.step({"x": x, "target": target[:, :1]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.full((4, 5), np.nan, np.float32)}, "loss is nan"),
        ({"x": np.full((4, 5), [np.inf, 0, 0, 0, 0], np.float32)}, "gradient is not finite"),
        ({"target": [0, 1, 2, 3]}, "out of"),
        ({"target": [0, 1, 2, -1]}, "class numbers"),
        ({"target": [0]}, "same size"),
        ({"label": [0]}, "no input named 'label'"),
        (examples(0), "empty"),
    ],
)
def test_a_failed_step_loses_nothing(change, message):
    trainer, undisturbed = (Trainer(classifier(), "cross_entropy") for _ in range(2))
    for _ in range(2):
        with pytest.raises(Error, match=message):
            trainer.step(examples(4) | change)
        assert trainer.step(examples(4)) == undisturbed.step(examples(4))
    assert_same_bits(trainer.weights, undisturbed.weights)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Trainer(classifier(), "crossentropy"), "Did you mean 'cross_entropy'"),
        (lambda: Trainer(classifier(), "logits"), "one number"),
        (lambda: Trainer(classifier(), "cross_entropy", optimizer="sgd"), "opruntime.SGD"),
        (lambda: Trainer(classifier(), "cross_entropy").fit(examples(4) | {"target": [0]}), "same number"),
        (lambda: Trainer(classifier(), "cross_entropy").fit(examples(4), batch_size=0), "batch_size"),
        (lambda: AdamW(betas=(0.9, 1)), "betas"),
        (lambda: SGD(-1), "learning rate"),
    ],
)
def test_bad_arguments(attempt, message):
    with pytest.raises(Error, match=message):
        attempt()


def test_the_update_overwrites_the_state_and_nothing_of_the_users():
    b = opruntime.Builder()
    initial = np.full((128, 128), 0.01, np.float32)
    graph = b.build(y=b.input("x", np.float32, ["n", 128]) @ b.constant(initial, "w"))
    batch = {"x": np.ones((4, 128), np.float32), "target": np.zeros((4, 128), np.float32)}
    tuned, plain = (opruntime.Trainer(graph, "squared_error", kernels=kernels) for kernels in ("auto", "numpy"))
    tuned.step(batch)
    state, snapshot = list(tuned._state.arrays), tuned.weights["w"]
    tuned.step(batch)
    assert all(new is old for new, old in zip(tuned._state.arrays, state))
    plain.step(batch)
    np.testing.assert_allclose(snapshot, plain.weights["w"], rtol=1e-5)
    plain.step(batch)
    np.testing.assert_allclose(tuned.weights["w"], plain.weights["w"], rtol=1e-5)
    np.testing.assert_array_equal(graph.weights["w"], initial)
