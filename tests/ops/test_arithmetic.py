import math

import ml_dtypes
import numpy as np
import pytest

import opruntime
from opruntime.ir import assumptions, dims
from opruntime.kernels import pool
from tests.ops.shorthand import call, gradients
from tests.support import assert_close, assert_differentiates, assert_matches_onnxruntime, normal, run

X, Y = normal(2, 1, 4), normal(3, 4, seed=1)
POSITIVE, INSIDE = abs(X) + 0.5, np.tanh(X) * 0.9


GRADIENT_CASES = {
    **{name: (call(name), X, Y) for name in ["Add", "Sub", "Mul", "Div"]},
    **{name: (call(name), X, Y, normal(4)) for name in ["Min", "Max", "Sum", "Mean"]},
    **{name: (call(name), X) for name in ["Neg", "Abs", "Exp", "Expm1", "Erf", "Sin", "Cos", "Atan", "Sinh", "Cosh"]},
    **{name: (call(name), POSITIVE) for name in ["Reciprocal", "Sqrt", "Log", "Log1p", "Asinh"]},
    **{name: (call(name), INSIDE) for name in ["Tan", "Asin", "Acos", "Atanh"]},
    **{f"Pow {e}": (lambda b, x, e=e: x**e, X) for e in [0, 1, 2, 3, -1]},
    "Acosh": (call("Acosh"), POSITIVE + 1),
    "Mod": (call("Mod"), 5 * X, Y),
    "Mod truncating": (call("Mod", fmod=1), 5 * X, Y),
    "Pow": (call("Pow"), POSITIVE, Y),
    "Pow integer exponents": (call("Pow"), np.array([[0.0], [-1.5], [2]]), np.array([0, 1, 2, 3])),
    "Clip": (call("Clip"), Y, np.array(-0.5), np.array(0.3)),
    "Clip crossed": (call("Clip"), Y, np.array(0.5), np.array(-0.3)),
    "Clip above": (lambda b, x, high: b.Clip(x, None, high), Y, np.array(0.3)),
    "Where": (call("Where"), normal(3, 1) > 0, X, Y),
    "Cast": (lambda b, x: b.Cast(x, to=x.dtype) * x, X),
    "CastLike": (lambda b, x, y: b.CastLike(x, y) * y, X, Y),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradient(case):
    assert_differentiates(*GRADIENT_CASES[case])


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda b, x: b.Max(x, 1.0), [0, 1, 2], [0, 0.5, 1]),
        (lambda b, x: b.Min(x, x, 1.0), [0, 1, 2], [1, 2 / 3, 0]),
        (lambda b, x: b.Clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (lambda b, x: b.Abs(x), [-1, 0], [-1, 0]),
        (lambda b, x: x**3, [-2, 0], [12, 0]),
        (lambda b, x: x ** b.constant(0.0, "weight"), [-2, 0], [0, 0]),
        (lambda b, x: b.Pow(np.float32(0), x), [0, 2], [0, 0]),
    ],
)
def test_gradient_at_kinks(function, x, expected):
    assert_close(gradients(function, np.array(x, np.float32)), [np.array(expected, np.float32)])


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integer_division_truncates_exactly_and_survives_every_divisor(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = np.array([[-11, 11, -11, high, low, low, 5], [3, -3, -3, 3, 3, -1, 0]], dtype)
    assert run(call("Div"), a, b).tolist() == [-3, -3, 3, high // 3, -(-low // 3), low, 0]
    assert run(call("Mod"), a, b).tolist() == [1, -1, -2, high % 3, low % 3, 0, 0]


def test_integer_powers_are_exact():
    base, exponent = np.array([[3, -1, -1, 1, 2, -2], [39, -3, -2, -5, -1, 3]])
    assert run(call("Pow"), base, exponent).tolist() == [3**39, -1, 1, 1, 0, -8]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_nan_propagates(dtype):
    def extremes(b, x):
        return b.Relu(x), b.Min(0, x), b.Max(x, 0), b.Clip(x, 0, 1), b.ReduceMax(x), b.ReduceMin(x)

    assert all(math.isnan(y[-1]) for y in run(extremes, np.array([1, np.nan], dtype)))


@pytest.mark.parametrize("name", ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "BitwiseXor", "Mod"])
def test_integer_operators(name):
    assert_matches_onnxruntime(call(name), (X * 3).astype(np.int32), np.array([[-2], [1], [3]], np.int32))


@pytest.mark.parametrize("shapes", [[(600, 500), (600, 500)], [(2, 300, 500), (300, 1)], [(1, 1), (500, 600)]])
def test_large_arrays_are_split_among_threads(shapes):
    x, y = (normal(*shape, dtype=np.float32, seed=i) for i, shape in enumerate(shapes))
    token = pool.threads.set(2)
    try:
        for left in (x, np.asfortranarray(x)):
            kernels = {name: opruntime.ir.registry.lookup(name).kernel for name in ("Sub", "Where", "Sigmoid")}
            np.testing.assert_array_equal(kernels["Sub"](left, y), x - y, strict=True)
            np.testing.assert_array_equal(kernels["Where"](y > 0, left, y), np.where(y > 0, x, y), strict=True)
            assert_close(kernels["Sigmoid"](left), (1 + np.tanh(x / 2)) / 2)
    finally:
        pool.threads.reset(token)


N = dims.named("n")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda b, s: s * 2 - 1, (2 * N - 1, 11)),
        (lambda b, s: s / 4, (N // 4, 1)),
        (lambda b, s: -s / 4, (-(N // 4), -1)),
        (lambda b, s: (s - 7) / 2, None),
        (lambda b, s: s % 4, (N % 4, 2)),
        (lambda b, s: b.Max(abs(-s), 0), (N, 6)),
        (lambda b, s: b.Cast(s, to=np.int32), (N, 6)),
        (lambda b, s: b.Cast(s, to=np.int8), None),
        (lambda b, s: b.Where(b.Equal(s, -1), 1, s), (N, 6)),
        (lambda b, s: b.Equal(s, 6), None),
        (lambda b, s: (s >= 0) & ~(s < 0), (True, True)),
        (lambda b, s: b.ReduceProd(s), (6 * N,)),
        (lambda b, s: b.ReduceSum(s, keepdims=0), (N + 6,)),
    ],
)
def test_arithmetic_on_symbolic_sizes(function, expected):
    b = opruntime.Builder()
    assert function(b, b.Shape(b.input("x", np.float32, ["n", 6]))).items == expected


def test_a_plan_bets_that_a_dividend_is_not_negative():
    b, bets = opruntime.Builder(), assumptions.Assumptions()
    with bets.active():
        shape = b.Shape(b.input("x", np.float32, ["n"]))
        assert b.Equal(shape, 3).items is None
        assert b.Equal(shape - 7, -1).items == (False,)
        assert ((shape - 7) / 2).items == ((N - 7) // 2,)
    assert list(bets.guards) == [assumptions.Guard(N - 7, exact=False)]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, x: x + np.zeros(2, np.float32), "do not broadcast"),
        (lambda b, x: b.Clip(x, x), "one number"),
        (lambda b, x: b.Mod(x, x, fmod=2), "must be one of"),
    ],
)
def test_mistakes_are_reported_at_the_call(function, message):
    b = opruntime.Builder()
    with pytest.raises(opruntime.Error, match=message):
        function(b, b.input("x", np.float32, [3]))
