"""The training domain's optimizers. ONNX's node tests check their first step."""

import numpy as np
import pytest

import opruntime
from tests.support import assert_close, assert_differentiates, normal, run

RATE, X, GRADIENT, MEAN = np.array(0.1), normal(3), normal(3, seed=1), normal(3, seed=2)
SQUARES = normal(3, seed=3) ** 2 + 0.5

GRADIENT_CASES = {
    "Adagrad": (lambda b, rate, *rest: b.Adagrad(rate, 2, *rest, decay_factor=0.1), RATE, X, GRADIENT, SQUARES),
    "Adam": (lambda b, rate, *rest: b.Adam(rate, 2, *rest, norm_coefficient=0.1), RATE, X, GRADIENT, MEAN, SQUARES),
    "Momentum": (
        lambda b, rate, *rest: b.Momentum(rate, 2, *rest, alpha=0.9, beta=0.5, norm_coefficient=0.1, mode="nesterov"),
        RATE,
        X,
        GRADIENT,
        MEAN,
    ),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradient(case):
    assert_differentiates(*GRADIENT_CASES[case])


def test_adam_corrects_its_bias_after_the_first_step():
    def step(b, rate, *tensors):
        return b.Adam(rate, 3, *tensors, alpha=0.5, beta=0.75, epsilon=0.0)

    mean, squares = (MEAN + GRADIENT) / 2, 0.75 * SQUARES + 0.25 * GRADIENT**2
    x = X - RATE * (mean / (1 - 0.5**3)) / np.sqrt(squares / (1 - 0.75**3))
    assert_close(run(step, RATE, X, GRADIENT, MEAN, SQUARES), [x, mean, squares], 1e-12)


def test_tensors_come_in_whole_groups():
    with pytest.raises(opruntime.Error, match="3 tensors for each"):
        opruntime.Builder().Adagrad(RATE, 0, X, GRADIENT)
