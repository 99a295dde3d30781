"""The vector functions, against float64."""

import numpy as np
import pytest
import scipy.special

from tests.support import run

# Each function's reference, and its largest error in units in the last place.
FUNCTIONS = {
    "Exp": (np.exp, 2),
    "Expm1": (np.expm1, 4),
    "Log": (np.log, 4),
    "Log1p": (np.log1p, 5),
    "Sigmoid": (scipy.special.expit, 4),
    "Tanh": (np.tanh, 7),
    "Erf": (scipy.special.erf, 7),
    "Sin": (np.sin, 3),
    "Cos": (np.cos, 3),
    "Sqrt": (np.sqrt, 0.5),
}
LIMITS = np.finfo(np.float32)


def arguments(largest):
    """Floats of every exponent, a dense sweep of the range in which the functions bend, and multiples of pi / 2."""
    every_exponent = np.arange(0, np.float32(largest).view(np.uint32), 9973, np.uint32).view(np.float32)
    x = np.concatenate([every_exponent, np.linspace(0, 110, 200_001), np.arange(2000) * (np.pi / 2)])
    return np.concatenate([x, -x]).astype(np.float32)


def both_results(name, x):
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name][0](x.astype(np.float64))
        return run(lambda b, x: getattr(b, name)(x), x, kernels="auto", dynamic=True), exact, exact.astype(np.float32)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_accuracy(generated, name):
    x = arguments(1e7 if name in ("Sin", "Cos") else LIMITS.max)
    y, exact, rounded = both_results(name, x)
    ordinary = np.isfinite(rounded)
    np.testing.assert_array_equal(y[~ordinary], rounded[~ordinary])
    x, y, exact, rounded = (array[ordinary] for array in (x, y, exact, rounded))
    unit = np.where(np.abs(rounded) < LIMITS.tiny, LIMITS.tiny, np.spacing(np.minimum(np.abs(rounded), 3e38)))
    errors = np.abs(y - exact) / unit
    assert errors.max() <= FUNCTIONS[name][1], f"at {x[errors.argmax()]}"


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("x", [[0.0, -0.0, np.nan], [np.inf, -np.inf], [LIMITS.max, LIMITS.min]])
def test_special_values(generated, name, x):
    y, _, rounded = both_results(name, np.array(x, np.float32))
    np.testing.assert_allclose(y, rounded, rtol=3e-7)
    np.testing.assert_array_equal(np.signbit(y[rounded == 0]), np.signbit(rounded[rounded == 0]))


@pytest.mark.parametrize("name", ["Tanh", "Erf", "Sigmoid", "Sin", "Cos"])
def test_bounded_functions_stay_within_one(generated, name):
    assert np.abs(both_results(name, arguments(1e7))[0]).max() == 1


@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 2, 3, 4])
def test_powers_of_special_values(generated, exponent):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -4, 4], np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run(lambda b, x: b.Pow(x, exponent), x, kernels="auto"), x**exponent)


@pytest.mark.parametrize("name", ["Elu", "Selu", "Celu", "Softplus", "Softsign", "Mish", "Swish", "Gelu"])
def test_fused_activations_stay_accurate_near_zero(generated, name):
    x = np.outer([-1, 1], np.logspace(-20, 0, 200)).astype(np.float32)
    exact = run(lambda b, x: getattr(b, name)(x), x.astype(np.float64), kernels="numpy")
    np.testing.assert_allclose(run(lambda b, x: getattr(b, name)(x), x, kernels="auto"), exact, rtol=2e-6)
