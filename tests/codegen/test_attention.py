"""The attention kernels and the update of a cache, against naive loops and the NumPy tier."""

import itertools

import numpy as np
import pytest

import opruntime
from opruntime.codegen import machine
from tests.support import assert_close, assert_tiers_agree, make_graph, normal, run, run_graph


def floats(*shape, seed=0):
    return normal(*shape, dtype=np.float32, seed=seed)


def naive(q, k, v, bias=None, starts=None, stops=None, sinks=None, scale=None, softcap=0, zeros_for=None):
    batch, heads, length, size = q.shape
    y, keys = np.zeros((batch, heads, length, v.shape[3])), k.shape[2]
    bias = np.broadcast_to(0 if bias is None else bias, (batch, heads, length, keys))
    starts, stops = (np.broadcast_to(n if x is None else x, (batch, length)) for x, n in ((starts, 0), (stops, keys)))
    for b, h, i in itertools.product(*map(range, q.shape[:3])):
        seen, shared = slice(max(starts[b, i], 0), max(stops[b, i], 0)), h // (heads // k.shape[1])
        scores = k[b, shared, seen].astype(float) @ q[b, h, i] * (scale or size**-0.5)
        logits = (np.tanh(scores / softcap) * softcap if softcap else scores) + bias[b, h, i, seen]
        if np.isfinite(logits).any():
            weights = np.exp(logits - logits.max())
            sunk = 0 if sinks is None else np.exp(sinks[h] - logits.max())
            y[b, h, i] = weights @ v[b, shared, seen] / (weights.sum() + sunk)
    return y


def operands(batch, heads, shared, length, keys, size, value_size):
    q, k = floats(batch, heads, length, size), floats(batch, shared, keys, size, seed=1)
    return {"q": q, "k": k, "v": floats(batch, shared, keys, value_size, seed=2)}


def causal_mask(length, keys, fill):
    return np.where(np.arange(keys) <= np.arange(keys - length, keys)[:, None], 0, fill).astype(np.float32)


def windowed(batch, length, keys):
    stops = np.arange(length) + (keys - length + 1) - 9 * np.arange(batch)[:, None]
    return {"starts": stops - 70, "stops": stops, "sinks": floats(6), "bias": floats(batch, 6, length, keys)}


def left_padded(fill):
    def inputs(batch, length, keys):
        mask = np.tile(causal_mask(length, keys, fill), (batch, 1, 1, 1))
        mask[1:, ..., : keys // 2] = fill
        return {"bias": mask}

    return inputs


FORMS = {
    "plain": ((2, 2, 64, 64), {}, lambda *_: {}),
    "windowed": ((6, 2, 21, 75), {"softcap": 3.0, "scale": 0.4, "zeros_for": "blind"}, windowed),
    "hidden rows": ((2, 1, 8, 3), {"zeros_for": "blind"}, left_padded(-np.inf)),
    "lowest rows": ((2, 1, 8, 3), {"zeros_for": "blind"}, left_padded(np.finfo(np.float32).min)),
    "padding": ((3, 3, 5, 16), {}, lambda batch, _, keys: {"bias": causal_mask(batch, keys, -np.inf)[:, None, None]}),
}
SIZES = [(1, 1, 1), (2, 1, 300), (3, 2, 33), (2, 3, 130), (2, 17, 17), (2, 49, 97), (2, 150, 150)]


def open_sized(inputs, attributes):
    """A Session that takes any batch and lengths."""
    b = opruntime.Builder()
    fixed = {"q": (1, 3), "k": (1, 3), "v": (1, 3), "sinks": (0,)}
    values = {
        name: b.input(name, x.dtype, [n if n == 1 or i in fixed.get(name, ()) else None for i, n in enumerate(x.shape)])
        for name, x in inputs.items()
    }
    return b.build(y=b.Attend(*map(values.get, ("q", "k", "v", "bias", "starts", "stops", "sinks")), **attributes))


def kernels_of(session, feeds):
    return [step.kernel for step in session._trace(None, feeds)]


@pytest.mark.parametrize("form", FORMS)
def test_one_plan_serves_few_rows_and_many(generated, form):
    (heads, shared, *widths), attributes, more = FORMS[form]
    cases = [operands(b, heads, shared, s, t, *widths) | more(b, s, t) for b, s, t in SIZES]
    graph = open_sized(cases[-1], attributes)
    session, alone = (opruntime.Session(graph, threads=threads) for threads in (2, 1))
    for feeds in cases:
        expected, (y,) = naive(**feeds, **attributes), session.run(None, feeds)
        assert_close(y, expected)
        assert_close(run_graph(graph, feeds), [expected])
        np.testing.assert_array_equal(alone.run(None, feeds)[0], y)
        assert None not in kernels_of(session, feeds)


class _FourLanes(machine.Machine):
    is_x86 = False


class _SixteenLanes(machine.Machine):
    has_avx512 = True


@pytest.mark.skipif(not machine.current().is_x86, reason="an x86 host stands in for the others")
@pytest.mark.parametrize("other", [_FourLanes, _SixteenLanes])
def test_other_vector_widths(monkeypatch, other):
    (heads, shared, *widths), attributes, more = FORMS["windowed"]
    cases = [operands(2, heads, shared, s, 130, *widths) | more(2, s, 130) for s in (2, 30)]
    stand_in = other(**vars(machine.current()))
    monkeypatch.setattr(machine, "current", lambda: stand_in)
    monkeypatch.setattr(machine, "why_unsupported", lambda _: None)
    session = opruntime.Session(open_sized(cases[0], attributes), threads=1, kernels="generated")
    for feeds in cases:
        assert_close(session.run(None, feeds), [naive(**feeds, **attributes)])


@pytest.mark.parametrize("length", [2, 60])
def test_numbers_that_are_not_finite_spread_as_on_the_numpy_tier(generated, length):
    clean = operands(2, 2, 1, length, 120, 8, 3) | {"bias": np.tile(causal_mask(length, 120, -np.inf), (2, 1, 1, 1))}
    clean["bias"][..., 60:] = -np.inf
    graph = open_sized(clean, {"zeros_for": "blind"})
    session = opruntime.Session(graph)
    for name, number, place in itertools.product(clean, (np.nan, np.inf, -np.inf), (0, -1)):
        feeds = clean | {name: clean[name].copy()}
        feeds[name][0, 0, place, place] = number
        assert_close(session.run(None, feeds), run_graph(graph, feeds))


@pytest.mark.parametrize(("axis", "mode"), [(2, "linear"), (1, "circular"), (3, "linear")])
def test_tensor_scatter(generated, axis, mode):
    cache, shape = floats(2, 6, 7, 11), [3 if i == axis else n for i, n in enumerate((2, 6, 7, 11))]
    starts = np.array([4, 0] if mode == "linear" else [-8, 11])

    def twice(b, cache, update, starts):
        doubled = cache * 2
        padded = b.Pad(cache, [0, 0, 0, 0, 0, 0, 0, 0] if axis == 1 else [0, 2], None, None if axis == 1 else [axis])
        return doubled, *(b.TensorScatter(x, update, starts, axis=axis, mode=mode) for x in (cache, doubled, padded))

    assert_tiers_agree(twice, cache, floats(*shape), starts, dynamic=[True])


def test_rows_outside_the_cache_are_an_error(generated):
    with pytest.raises(opruntime.Error, match="outside a cache"):
        run(lambda b, *x: b.TensorScatter(*x), floats(1, 4, 8), floats(1, 2, 8), np.array([3]), kernels="auto")


def test_the_lengths_of_an_attention_mask_are_summed_in_generated_code(generated):
    mask = np.random.default_rng(0).integers(-(2**58), 2**58, (3, 37))
    graph, feeds = make_graph(lambda b, x: [b.ReduceSum(x, [axis], keepdims=0) for axis in (0, 1)], mask, dynamic=True)
    assert_close(opruntime.Session(graph, kernels="generated").run(None, feeds), [mask.sum(0), mask.sum(1)])
