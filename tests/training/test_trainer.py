import io
import pickle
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
        (lambda: Trainer(classifier(), "cross_entropy", clip_norm=0), "clip_norm"),
        (lambda: Trainer(classifier(), "cross_entropy", accumulate=0), "accumulate"),
        (lambda: Trainer(classifier(), "cross_entropy", exclude="haed.*"), "matches no weight"),
        (lambda: Trainer(classifier(), "cross_entropy", exclude="*"), "leaves no weight"),
        (lambda: Trainer(classifier(), "cross_entropy", "temp*"), "'temperature' is left out: a single number"),
        (lambda: Trainer(classifier(), "cross_entropy", None, {"head.*": SGD()}), "matches 'body.weight'"),
        (lambda: Trainer(classifier(), "cross_entropy", None, {"*": SGD(), "head.*": SGD()}), "gets no tuned"),
        (lambda: Trainer(classifier(), "cross_entropy").fit(iter([examples(4)]), epochs=2), "used up"),
        (lambda: Trainer(classifier(), "cross_entropy").fit([]), "no batches"),
        (lambda: Trainer(classifier(), "cross_entropy").fit(3), "iterable of batches"),
        (lambda: Trainer(classifier(), "cross_entropy").update({"head.bias": [0, 0, 0]}), "has none for"),
        (lambda: Trainer(classifier(), "cross_entropy", "head.bias").update({"head.bias": [0]}), "shape"),
        (lambda: Trainer(classifier(), "cross_entropy", "head.bias").update({"head.bias": [np.nan] * 3}), "finite"),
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


@pytest.mark.parametrize(("clip_norm", "size"), [(None, 1), (0.5, 1), (1e9, 1), (0.5, 1e12)])
def test_every_nth_step_updates_by_the_clipped_mean(clip_norm, size, kernels):
    graph = regression(3, np.float32)
    trainer = Trainer(graph, "squared_error", None, SGD(falling), clip_norm=clip_norm, accumulate=3, kernels=kernels)
    w, bias = graph.weights["w"].astype(np.float64), np.zeros(3)
    for update in range(2):
        before, sums = trainer.weights, [0, 0]
        for rows in (5, 1, 2):
            assert_same_bits(trainer.weights, before)
            x, target = normal(rows, 4, dtype=np.float32) * np.float32(size), normal(rows, 3, dtype=np.float32)
            with pytest.raises(Error, match="left as they were"):
                trainer.step({"x": x * np.nan, "target": target})
            trainer.step({"x": x, "target": target})
            slope = 2 * (x @ w + bias - target) / target.size
            sums = [sums[0] + x.T @ slope / 3, sums[1] + slope.sum(0) / 3]
        norm = np.sqrt(sum(np.sum(each**2) for each in sums))
        w, bias = (old - falling(update) * min(1, (clip_norm or norm) / norm) * g for old, g in zip((w, bias), sums))
        assert_close(trainer.weights["w"], w.astype(np.float32))
        assert_close(trainer.weights["bias"], bias.astype(np.float32))
    assert trainer.steps == 6


def test_a_step_is_gradients_and_then_update():
    whole, halves = (Trainer(classifier(dropout=True), "cross_entropy", accumulate=2, clip_norm=0.1) for _ in range(2))
    for count in (4, 5, 6, 7):
        loss, gradients = halves.gradients(examples(count))
        given = {name: array.copy() for name, array in gradients.items()}
        halves.update(gradients)
        assert loss == whole.step(examples(count))
        assert_same_bits(gradients, given)
        assert_same_bits(halves.weights, whole.weights)


def test_an_optimizer_for_each_pattern():
    graph = classifier()
    optimizers = {"*.bias": SGD(0.5), "*": AdamW(0.1, weight_decay=2)}
    trainer = Trainer(graph, "cross_entropy", optimizer=optimizers, exclude="body.*")
    trainer.update({"head.weight": np.zeros((8, 3), np.float32), "head.bias": [2, 0, 0]})
    assert_close(trainer.weights["head.weight"], graph.weights["head.weight"] * 0.8)
    assert_close(trainer.weights["head.bias"], graph.weights["head.bias"] - np.float32([1, 0, 0]))


def test_the_summary_accounts_for_every_weight():
    b = opruntime.Builder()
    x = b.input("x", np.float32, ["batch", 5]) - b.constant(np.ones(5, np.float32), "mean")
    graph = b.build(logits=b.call(classifier(batch_norm=True), x))
    assert Trainer(graph, "cross_entropy", exclude="norm.*", weights="*").summary().splitlines() == [
        "Tuned: 4 weights, 72 numbers",
        "  'mean': float32[5], AdamW, read by Sub on an input: exclude it if it is a fixed normalisation",
        "  'body.weight': float32[5, 8], AdamW, read by MatMul",
        "  'head.weight': float32[8, 3], AdamW, read by MatMul",
        "  'head.bias': float32[3], AdamW, read by Add",
        "Left out (excluded): 2 weights, 16 numbers",
        "  'norm.scale': float32[8]",
        "  'norm.bias': float32[8]",
        "Left out (a running statistic, which follows the batches): 2 weights, 16 numbers",
        "  'norm.mean': float32[8]",
        "  'norm.variance': float32[8]",
        "Left out (a single number, which only its exact name tunes): 1 weight, 1 number",
        "  'temperature': float32[]",
    ]


def test_fit_takes_any_iterable_of_batches():
    data = examples(12)
    dicts = [{name: array[at : at + 5] for name, array in data.items()} for at in (0, 5, 10)]
    expected = Trainer(classifier(), "cross_entropy").fit(data, 2, 5, shuffle=False)
    assert Trainer(classifier(), "cross_entropy").fit(dicts, 2) == expected
    pairs = ([batch["x"], batch["target"]] for batch in dicts)
    assert Trainer(classifier(), "cross_entropy").fit(pairs) == expected[:1]


def test_running_on_the_current_weights_plans_once(kernels, monkeypatch):
    graph, data = classifier(hidden=2048, dropout=True, batch_norm=True), examples(7)
    trainer = Trainer(graph, "cross_entropy", kernels=kernels)
    trainer.run(None, {"x": data["x"]})
    trainer.evaluate(data)
    with monkeypatch.context() as patch:
        patch.setattr(Executable, "__init__", lambda *_: pytest.fail("it planned again"))
        trainer.fit(examples(16), 2, batch_size=4, validation=data)
        (logits,) = trainer.run(None, {"x": data["x"]})
    assert_close(logits, run_graph(trainer.graph, {"x": data["x"]})[0])
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(7), data["target"]]
    assert trainer.validation_losses[1:] == [pytest.approx(losses.mean(), rel=1e-4)]


def test_cached_plans_spare_building_the_graphs(monkeypatch, tmp_path):
    def train(**settings):
        trainer = Trainer(classifier(dropout=True), "cross_entropy", **settings)
        trainer.fit(examples(8), 2, 4)
        return trainer

    monkeypatch.setattr(opruntime.cache, "KEEPS_PLANS", True)
    expected = train().weights
    other = train(optimizer=AdamW(betas=(0.1, 0.1)), exclude="body.*").weights
    assert not np.array_equal(other["head.bias"], expected["head.bias"])
    with monkeypatch.context() as patch:
        patch.setattr(opruntime.training.engine, "gradient_graph", lambda *_: pytest.fail("it was built"))
        assert_same_bits(train().weights, expected)
    assert_same_bits(pickle.loads(pickle.dumps(train())).weights, expected)


def test_a_decoder_needs_no_past():
    b = opruntime.Builder()
    x, past = b.input("x", np.float32, ["batch", "new", 4]), b.input("past", np.float32, ["batch", "old", "width"])
    present = b.Concat(past, x @ b.constant(normal(4, 3, dtype=np.float32), "w"), axis=1)
    graph = b.build(logits=b.ReduceSum(present, [1], keepdims=0), present=present)
    trainer = Trainer(graph, "cross_entropy", output="logits", kernels="generated")
    batch = {"x": normal(2, 5, 4, dtype=np.float32), "target": [0, 2]}
    assert trainer.gradients(batch)[0] == pytest.approx(
        trainer.gradients(batch | {"past": np.zeros((2, 1, 3), np.float32)})[0]
    )
    assert trainer.run(["present"], {"x": batch["x"]})[0].shape == (2, 5, 3)
