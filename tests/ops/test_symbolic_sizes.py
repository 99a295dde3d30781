"""The shape rules keep sizes as formulas, and every formula is true."""

import contextlib

import numpy as np
import pytest

import opruntime
from opruntime.ir import dims
from opruntime.ir.assumptions import Assumptions
from opruntime.ops.movement.slicing import slice_ranges
from tests.support import normal, run

N, M = dims.named("n"), dims.named("m")
END = np.iinfo(np.int64).max


def built(function):
    b = opruntime.Builder()
    x = b.input("x", np.float32, ["n", "m", 12])
    return function(b, x, b.Shape(x))


def example(n, m=5):
    return {dims.as_symbol(N): n, dims.as_symbol(M): m}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda b, x, s: b.Reshape(x, b.Concat(b.Unsqueeze(s[0], [0]), [-1, 3], axis=0)), (N, 4 * M, 3)),
        (lambda b, x, s: b.Reshape(x, [0, 0, 3, -1]), (N, M, 3, 4)),
        (lambda b, x, s: b.Reshape(x, b.Concat(s[:1] * s[1:2], [12], axis=0)), (N * M, 12)),
        (lambda b, x, s: b.Reshape(x, [-1, 5]), (12 * N * M // 5, 5)),
        (lambda b, x, s: b.Reshape(x, s[::-1]), (12, M, N)),
        (lambda b, x, s: b.Flatten(x, axis=2), (N * M, 12)),
        (lambda b, x, s: b.Expand(x[:, :, :1], s), (N, M, 12)),
        (lambda b, x, s: b.Tile(x, s), (N * N, M * M, 144)),
        (lambda b, x, s: b.ConstantOfShape(b.Split(s, [2, 1])[0]), (N, M)),
        (lambda b, x, s: b.ConstantOfShape(b.ScatterND(s, [[2]], b.Reshape(b.Size(x), [1]))), (N, M, 12 * N * M)),
        (lambda b, x, s: b.Range(0, s[1], 1), (M,)),
        (lambda b, x, s: b.ConstantOfShape(b.Range(s[1], s[1] + 2, 1)), (M, M + 1)),
        (lambda b, x, s: x[::-1, ::2], (N, (M + 1) // 2, 12)),
        (lambda b, x, s: x[:, :, : s[0]], (N, M, dims.minimum(N, 12))),
        (lambda b, x, s: b.Concat(x, x, axis=1), (N, 2 * M, 12)),
        (lambda b, x, s: b.TopK(x, s[:1])[1], (N, M, N)),
    ],
)
def test_sizes_stay_formulas(function, expected):
    assert built(function).dims == expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda b, x, s: x[1:, :-1, : s[0]], (N - 1, M - 1, N)),
        (lambda b, x, s: x[-1:, : 2**31 - 1], (1, M, 12)),
        (lambda b, x, s: b.Squeeze(x[:, :1]), (N, 12)),
        (lambda b, x, s: x[:, :, : s[0] + 12], (N, M, 12)),
        (lambda b, x, s: b.Range(2, s[0], 1), (N - 2,)),
        (lambda b, x, s: b.Range(0.0, b.Cast(s[0], to=np.float32), 1.0), (N,)),
    ],
)
def test_a_plan_bets_away_the_clamps(function, expected):
    with Assumptions().active():
        assert built(function).dims == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda b, x, s: b.Reshape(x, [-1, 7]),
        lambda b, x, s: b.Reshape(x, [2, 30]),
        lambda b, x, s: b.Squeeze(x, [0]),
        lambda b, x, s: b.Split(x, [1, 1])[0],
        lambda b, x, s: b.Concat(x, b.Transpose(x, perm=[1, 0, 2]), axis=2),
    ],
)
def test_a_plan_gets_no_formula_for_sizes_that_the_kernel_refuses(function):
    with Assumptions(example(3)).active():
        assert None in built(function).shape
    with pytest.raises(opruntime.Error):
        run(lambda b, x: function(b, x, b.Shape(x)), normal(3, 5, 12), dynamic=True)


def test_a_reshape_keeps_the_sizes_beside_one_that_is_fed():
    def function(b, x, s):
        return b.Reshape(x, b.Concat([0], b.input("heads", np.int64, [1]), [-1, 2], axis=0))

    assert built(function).shape == ("n", None, None, 2)


def onnx_slice(length, start, end, step):
    start, end = (bound + length if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return range(min(max(start, 0), length), min(max(end, 0), length), step)
    return range(min(max(start, 0), length - 1), min(max(end, -1), length - 1), step)


@pytest.mark.parametrize("betting", [False, True])
def test_slice_ranges_hold_wherever_their_bets_do(betting):
    random = np.random.default_rng(0)
    bounds = [*range(-7, 8), END, -END, 2**31 - 1, -(2**31), "m", "-m", "n"]
    for _ in range(600):
        start, end = (bounds[i] for i in random.integers(len(bounds), size=2))
        step, bets = int(random.choice([-3, -1, 1, 1, 2])), Assumptions(example(*random.integers(7, size=2).tolist()))
        with bets.active() if betting else contextlib.nullcontext():
            b = opruntime.Builder()
            x, m = b.input("x", np.float32, ["n"]), b.Shape(b.input("y", np.float32, ["m"]))
            named = {"m": m, "-m": -m, "n": b.Shape(x)}
            vectors = [named.get(bound) or b.constant([bound]) for bound in (start, end, 0, step)]
            ranges = slice_ranges(x, *vectors)
        if ranges is None:
            assert "-m" in (start, end)
            assert not betting
            continue
        for n, m in np.ndindex(7, 7):
            sizes = example(n, m)
            if all(guard.holds(dims.evaluate(guard.size, sizes)) for guard in bets.guards):
                first, count, _ = (dims.evaluate(part, sizes) for part in ranges[0])
                numbers = [{"m": m, "-m": -m, "n": n}.get(bound, bound) for bound in (start, end)]
                assert count >= 0
                assert range(first, first + count * step, step) == onnx_slice(n, *numbers, step), (start, end, step, n)
