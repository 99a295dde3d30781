"""The built-in losses, against their formulas and finite differences of those."""

import numpy as np
import pytest

import opruntime
from opruntime import CrossEntropy, Error, Trainer
from opruntime.lowering import optimisations
from tests.support import assert_close, normal
from tests.training.models import arena_bytes

WEIGHTS = np.array([0.5, 2, 0, 1])


def trainer_of(scores, loss, last=lambda b, y: y, shape=None, **settings):
    """The gradient of the weight is that of the scores."""
    b = opruntime.Builder()
    x = b.input("x", scores.dtype, shape or scores.shape)
    y = x + b.constant(scores, "w") if shape is None else x * b.constant(np.ones((), scores.dtype), "w")
    return Trainer(b.build(y=last(b, y)), loss, "w", **settings)


def assert_follows(formula, trainer, scores, target):
    loss, gradients = trainer.gradients({"x": np.zeros_like(scores), "target": target})
    steps = np.eye(scores.size).reshape(-1, *scores.shape) * 1e-6
    slopes = [(formula(scores + step) - formula(scores - step)) / 2e-6 for step in steps]
    assert loss == pytest.approx(formula(scores), rel=1e-5)
    assert_close(gradients["w"], np.reshape(slopes, scores.shape).astype(scores.dtype))


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(("smoothing", "weights"), [(0, None), (0.2, None), (0, WEIGHTS), (0.2, WEIGHTS)])
@pytest.mark.parametrize(("axis", "kernels"), [(1, "numpy"), (-1, "auto")])
def test_cross_entropy(soft, smoothing, weights, axis, kernels):
    scores, labels = np.moveaxis(normal(2, 3, 4), -1, axis), np.array([[0, -100, 3], [1, 2, -100]])
    shares = np.random.default_rng(0).dirichlet(np.ones(4), (2, 3))

    def formula(scores):
        total, divisor, w = 0, 0, np.ones(4) if weights is None else weights
        for row, label, own in zip(np.moveaxis(scores, axis, -1).reshape(-1, 4), labels.flat, shares.reshape(-1, 4)):
            if soft or label != -100:
                wanted = (own if soft else np.eye(4)[label]) * (1 - smoothing) + smoothing / 4
                total += np.sum(w * wanted * (np.log(np.exp(row).sum()) - row))
                divisor += 1 if soft else w[label]
        return total / divisor

    loss = CrossEntropy(axis=axis, smoothing=smoothing, class_weights=weights, soft_labels=soft)
    trainer = trainer_of(scores, loss, lambda b, y: b.Softmax(y, axis=axis) if smoothing else y, kernels=kernels)
    assert_follows(formula, trainer, scores, np.moveaxis(shares, -1, axis) if soft else labels)


@pytest.mark.parametrize("last", [lambda b, y: y, lambda b, y: b.Sigmoid(y)])
def test_binary_cross_entropy(last):
    scores, target = np.array([[0.5, -2], [900, -900]]), np.array([[1, 0.25], [0, 0]])

    def formula(scores):
        return np.mean(target * np.logaddexp(0, -scores) + (1 - target) * np.logaddexp(0, scores))

    trainer = trainer_of(scores, "binary_cross_entropy", last)
    assert_follows(formula, trainer, scores, target)
    with pytest.raises(Error, match="from 0 to 1"):
        trainer.step({"x": scores, "target": target * 2})


def test_masked_classes_confident_rows_and_ignored_batches():
    scores = np.float32([[30, 0, -np.inf]])
    trainer, x = trainer_of(scores, "cross_entropy"), np.zeros_like(scores)
    loss, gradients = trainer.gradients({"x": x, "target": [0]})
    assert loss == pytest.approx(np.exp(-30), rel=1e-5, abs=0)
    assert np.isfinite(gradients["w"]).all()
    loss, gradients = trainer.gradients({"x": x, "target": [-100]})
    assert (loss, gradients["w"].any()) == (0, False)


def test_a_label_past_an_open_number_of_classes():
    trainer = trainer_of(normal(2, 3), "cross_entropy", shape=["rows", "classes"])
    with pytest.raises(Error, match="a label is 3"):
        trainer.step({"x": normal(2, 3), "target": [0, 3]})


@pytest.mark.parametrize(
    ("loss", "tuned"), [("cross_entropy", "*"), (CrossEntropy(smoothing=0.1, class_weights=np.ones(9001)), "w")]
)
def test_there_is_one_copy_of_the_logits(loss, tuned, monkeypatch):
    b = opruntime.Builder()
    hidden = b.input("x", np.float32, ["batch", "tokens", 8]) @ b.constant(normal(8, 8, dtype=np.float32), "w")
    head, bias = (b.constant(normal(*shape, dtype=np.float32), str(shape)) for shape in ([8, 9001], [9001]))
    graph = b.build(logits=hidden @ head + bias)
    batch = {"x": normal(2, 32, 8, dtype=np.float32), "target": np.arange(64).reshape(2, 32)}
    generated, reference = (Trainer(graph, loss, tuned, kernels=kernels) for kernels in ("generated", "numpy"))
    actual, expected = generated.gradients(batch), reference.gradients(batch)
    assert actual[0] == pytest.approx(expected[0], rel=1e-5)
    assert_close(list(actual[1].values()), list(expected[1].values()), 1e-4)
    assert arena_bytes(generated.explain(batch)) < 1.4 * 64 * 9001 * 4
    monkeypatch.setattr(optimisations, "RECOMPUTATION", False)
    assert arena_bytes(Trainer(graph, loss, tuned, kernels="generated").explain(batch)) > 1.4 * 64 * 9001 * 4
