import numpy as np
import pytest

import opruntime
from tests.ops.shorthand import call, gradients
from tests.support import assert_close, assert_differentiates, assert_matches_onnxruntime, normal, run

X = normal(2, 3, 4)
WITH_ZEROS = np.array([[2.0, 0, 3, 1], [0, 0, 5, 2], [0, 0, 0, 4], [1, 2, 3, 4]])
NAMES = [f"Reduce{kind}" for kind in ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]]
AXES = np.array([-1, 0])

GRADIENT_CASES = {
    **{name: (call(name, axes=[2, 0], keepdims=0), X) for name in NAMES},
    **{f"{name} run-time axes": (call(name, keepdims=0), X, AXES, {"dynamic": [False]}) for name in NAMES},
    "ReduceMean unknown rank": (call("ReduceMean", keepdims=0), X, AXES, {"dynamic": [True], "export": False}),
    "ReduceLogSum": (call("ReduceLogSum", axes=[1]), abs(X)),
    "ReduceMean all": (call("ReduceMean", keepdims=0), X),
    "ReduceL2 none": (call("ReduceL2", noop_with_empty_axes=1), X),
    "ReduceProd zeros": (call("ReduceProd", axes=[1]), WITH_ZEROS, {"order": 3, "export": False}),
    "CumSum": (lambda b, x: b.CumSum(x, 1, exclusive=1), X),
    "CumSum reverse": (call("CumSum", reverse=1), X, np.array(-1, np.int32)),
    "CumProd": (lambda b, x: b.CumProd(x, 1), WITH_ZEROS),
    "CumProd reverse": (call("CumProd", exclusive=1, reverse=1), X, np.array(-1, np.int32)),
    "LogCumSumExp": (call("LogCumSumExp", axis=-1), 30 * X),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradient(case):
    *arguments, options = (*GRADIENT_CASES[case], {})
    if isinstance(arguments[-1], dict):
        options = arguments.pop()
    assert_differentiates(*arguments, **options)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (call("ReduceMax"), [3, 1, 3], [0.5, 0, 0.5]),
        (call("ReduceL2"), [0, 0], [0, 0]),
        (call("ReduceLogSumExp"), [1e6, -np.inf, 1e6], [0.5, 0, 0.5]),
        (call("ReduceLogSumExp"), [-np.inf, -np.inf], [0, 0]),
        (call("LogCumSumExp"), [-np.inf, -500, 500], [0, 1, 1]),
    ],
)
def test_gradient_at_ties_and_extremes(function, x, expected):
    assert_close(gradients(function, np.array(x, np.float32)), [np.array(expected)])


@pytest.mark.parametrize(
    ("name", "expected"),
    [("Sum", 0), ("Prod", 1), ("Max", -np.inf), ("Min", np.inf), ("L2", 0), ("LogSumExp", -np.inf), ("Mean", np.nan)],
)
def test_reducing_nothing(name, expected):
    empty = np.zeros((2, 0), np.float32)
    np.testing.assert_array_equal(run(call(f"Reduce{name}", axes=[1], keepdims=0), empty), [expected] * 2)
    assert gradients(call(f"Reduce{name}", axes=[1]), empty)[0].shape == (2, 0)


@pytest.mark.parametrize("name", NAMES[:-1])
def test_integers(name):
    assert_matches_onnxruntime(call(name, axes=[1]), (5 * X).astype(np.int32))


def test_an_integer_mean_is_exact():
    assert run(call("ReduceMean"), np.array([-(2**60), -(2**60) - 3])).tolist() == [-(2**60) - 1]


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 2), (0, 1, 2)])
def test_large_reductions(axes):
    x = normal(3, 400, 300, dtype=np.float32)
    assert_close(run(call("ReduceSum", axes=axes, keepdims=0), x), x.sum(axes, np.float64))


def test_a_long_column_keeps_its_digits():
    assert_close(run(call("ReduceMean", axes=[0]), np.full((500_000, 2), 0.1, np.float32)), np.full((1, 2), 0.1), 1e-6)


@pytest.mark.parametrize("name", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
def test_positions_among_ties(name, last):
    assert_matches_onnxruntime(call(name, axis=-2, keepdims=last, select_last_index=last), X.round().astype(np.float32))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (call("ReduceSum", axes=[2]), "out of range"),
        (call("ReduceL1", axes=[0, -2]), "twice"),
        (call("ArgMax", axis=1), "is empty"),
        (lambda b, x: b.CumSum(x, [0, 1]), "one number"),
    ],
)
def test_mistakes_are_reported_at_the_call(function, message):
    b = opruntime.Builder()
    with pytest.raises(opruntime.Error, match=message):
        function(b, b.input("x", np.float32, [3, 0]))


@pytest.mark.parametrize("shape", [(300, 4), (4, 300), (2, 255, 200)])
@pytest.mark.parametrize(("name", "find"), [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
def test_extremes_of_many_short_lanes(shape, name, find):
    x = normal(*shape).round()
    x.flat[::97] = np.nan
    for axis in range(x.ndim):
        first = run(call(name, axis=axis, keepdims=0), x)
        last = run(call(name, axis=axis - x.ndim, keepdims=0, select_last_index=1), x)
        np.testing.assert_array_equal(first, find(x, axis))
        np.testing.assert_array_equal(last, shape[axis] - 1 - find(np.flip(x, axis), axis))


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_running_sums_across_wide_slices(exclusive, reverse):
    for x in (normal(3, 5, 100), normal(3, 1, 100), (normal(3, 5, 100) * 9).astype(np.int32)):
        assert_matches_onnxruntime(lambda b, x: b.CumSum(x, 1, exclusive=exclusive, reverse=reverse), x)


@pytest.mark.parametrize("axes", [(1,), (2,), (0, 1), (0, 2)])
def test_reducing_many_short_rows(axes):
    x = (normal(2, 40000, 3) * 99).astype(np.int64)
    np.testing.assert_array_equal(run(lambda b, x: b.ReduceSum(x, axes), x), x.sum(axes, keepdims=True))
