"""Integer arithmetic, and operators that go by positions, against the NumPy tier."""

import numpy as np
import pytest

import opruntime
from tests.codegen.generated import agree, integers
from tests.support import normal, run

pytestmark = pytest.mark.usefixtures("generated")


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.int64])
def test_integer_division_at_the_ends_of_the_range(dtype):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, limits.max]).astype(dtype)
    agree(
        lambda b, x, y: (b.Div(x, y), b.Mod(x, y), b.Mod(x, y, fmod=1), b.BitwiseXor(x, b.BitwiseNot(y))),
        edges[:, None],
        edges,
    )


@pytest.mark.parametrize(("dtype", "axes"), [(np.int64, [1]), (np.int32, [0]), (np.int32, [0, 1])])
def test_integer_reductions(dtype, axes):
    x = integers(-9, 9, 9, 17, dtype=dtype) | 1
    agree(lambda b, x: tuple(getattr(b, f"Reduce{name}")(x, axes) for name in ("Sum", "Prod", "Max", "Min")), x)


@pytest.mark.parametrize(("shape", "axis"), [((5, 33), 1), ((7, 17), 0), ((3, 1, 2), 1), ((9,), 0)])
def test_places_of_extremes_with_ties_and_nan(shape, axis):
    x = integers(-2, 2, *shape, dtype=np.float32)
    x.flat[[2, 4]] = np.nan
    agree(
        lambda b, x: (
            b.ArgMax(x, axis=axis),
            b.ArgMin(x, axis=axis, keepdims=0, select_last_index=1),
            b.Hardmax(x, axis=axis),
        ),
        x,
    )


@pytest.mark.parametrize("diagonal", [-(2**40), -2, 0, 3, 2**62])
def test_trilu(diagonal):
    x = normal(2, 7, 17, dtype=np.float32)
    agree(lambda b, x, k: (b.Trilu(x, k), b.Trilu(x, k, upper=0), b.Trilu(x > 0)), x, np.array(diagonal))


@pytest.mark.parametrize("axis", [0, -1])
def test_one_hot_leaves_out_indices_beyond_its_depth(axis):
    indices = np.append(integers(-20, 20, 32), 2**32)
    agree(lambda b, i, values: b.OneHot(i, np.array(17), values, axis=axis), indices, np.float32([-1, 3]))


def test_tile_of_integers():
    agree(lambda b, x: b.Tile(x, [2, 3]), integers(0, 99, 9, 17))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_of_floats_are_exact(dtype):
    x = np.append(normal(60) * 50, [0, -0.0, 0.3, 0.6, -0.9, 3, -6, 1e9, np.inf, -np.inf, np.nan]).astype(dtype)
    agree(lambda b, x, y: (b.Mod(x, y, fmod=1), b.Mod(x, y)), x[:, None], x)


@pytest.mark.parametrize("time", [0, 1])
def test_reverse_sequence(time):
    def reverse(b, x, lengths):
        return b.ReverseSequence(x, lengths, time_axis=time, batch_axis=1 - time)

    x, lengths = normal(9, 9, 17, dtype=np.float32), np.arange(9)
    agree(reverse, x, lengths + time)
    for bad in (-1, 2):
        with pytest.raises(opruntime.Error, match="between 0 and 9"):
            run(reverse, x, lengths + bad, kernels="auto")
