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
    "Tan": (np.tan, 5),
    "Asin": (np.arcsin, 4),
    "Acos": (np.arccos, 4),
    "Atan": (np.arctan, 4),
    "Sinh": (np.sinh, 7),
    "Cosh": (np.cosh, 4),
    "Asinh": (np.arcsinh, 5),
    "Acosh": (np.arccosh, 5),
    "Atanh": (np.arctanh, 5),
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
    x = arguments(1e7 if name in ("Sin", "Cos", "Tan") else LIMITS.max)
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


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float64_accuracy(generated, name):
    """The references are themselves good to about one unit in the last place."""
    is_periodic = name in ("Sin", "Cos", "Tan")
    spread = np.logspace(-320, 7 if is_periodic else 308, 3000)
    x = np.concatenate(
        [spread, np.linspace(0, 7, 9001), np.linspace(7, 750, 999), np.arange(99) * (np.pi / 2), [np.nan]]
    )
    x = np.concatenate([x, -x, [] if is_periodic else [np.inf, -np.inf]])
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name][0](x)
    y = run(lambda b, x: getattr(b, name)(x), x, kernels="generated", dynamic=True)
    np.testing.assert_allclose(y, exact, rtol=5 * 2.0**-52, atol=np.finfo(np.float64).tiny * 2.0**-40)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_general_powers(generated, dtype):
    special = [0, 0.5, 1, 2, 3, 2.5, 1e-40, 1e30, np.inf, np.nan]
    x = np.concatenate([special, np.logspace(-30, 30, 150), np.linspace(0.6, 1.5, 150)]).astype(dtype)
    y = np.concatenate([special, np.linspace(0, 300, 140)]).astype(dtype)
    x, y = np.append(x, -x)[:, None], np.append(y, -y)
    with np.errstate(all="ignore"):
        exact = np.power(*np.broadcast_arrays(x.astype(np.float64), y.astype(np.float64))).astype(dtype)
    actual, limits = run(lambda b, x, y: b.Pow(x, y), x, y, kernels="generated"), np.finfo(dtype)
    np.testing.assert_allclose(actual, exact, rtol=4 * limits.eps, atol=4 * limits.smallest_subnormal)
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))
