import ml_dtypes
import numpy as np
import pytest

import opruntime
from tests.support import run

LIKE = np.zeros((200, 100), np.float32)
DRAWS = {
    "RandomNormal": lambda b, x, **seed: b.RandomNormal(shape=LIKE.shape, mean=3.0, scale=2.0, **seed),
    "RandomNormalLike": lambda b, x, **seed: b.RandomNormalLike(x, dtype=np.float64, mean=3.0, scale=2.0, **seed),
    "RandomUniform": lambda b, x, **seed: b.RandomUniform(shape=LIKE.shape, low=-1.0, high=5.0, **seed),
    "RandomUniformLike": lambda b, x, **seed: b.RandomUniformLike(x, low=-1.0, high=5.0, **seed),
    "Bernoulli": lambda b, x, **seed: b.Bernoulli(x + 0.2, dtype=np.int32, **seed),
    "Multinomial": lambda b, x, **seed: b.Multinomial(x[:, :3], sample_size=100, **seed),
}
MEANS_AND_VARIANCES = [(3, 4), (3, 4), (2, 3), (2, 3), (0.2, 0.16), (1, 2 / 3)]


@pytest.mark.parametrize(("name", "moments"), list(zip(DRAWS, MEANS_AND_VARIANCES)))
def test_draws_have_the_stated_moments(name, moments):
    y = run(lambda b, x: DRAWS[name](b, x, seed=1.0), LIKE)
    assert y.shape == LIKE.shape
    assert (y.mean(), y.var()) == pytest.approx(moments, rel=0.05)


@pytest.mark.parametrize("name", DRAWS)
def test_only_the_same_seed_repeats_the_draws(name):
    draws = run(lambda b, x: [DRAWS[name](b, x, seed=seed) for seed in (0.0, 0.0, 0.5, None, None)], LIKE)
    assert np.array_equal(draws[0], draws[1])
    assert len({y.tobytes() for y in draws}) == 4


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_rounding_never_reaches_the_upper_limit(dtype):
    assert run(lambda b, x: b.RandomUniformLike(x, dtype=dtype, seed=1.0), LIKE).max() < 1


def test_multinomial_follows_each_row_of_logits():
    logits = np.float32([[1000, -np.inf, 1000 + np.log(3)], [-np.inf, -50, -np.inf]])
    y = run(lambda b, x: b.Multinomial(x, sample_size=4000, seed=2.0), logits)
    assert np.bincount(y[0]) / 4000 == pytest.approx([0.25, 0, 0.75], abs=0.03)
    assert set(y[1]) == {1}


def test_integers_cannot_be_drawn_from_a_normal_distribution():
    with pytest.raises(opruntime.Error, match="float type"):
        opruntime.Builder().RandomNormal(shape=[2], dtype=np.int32)
