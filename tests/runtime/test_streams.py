"""A stream gives what feeding each output back by hand gives, and keeps its caches in place."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import opruntime
import opruntime.onnxruntime as ort
from opruntime.lowering import optimisations
from opruntime.runtime.executor import native_steps
from opruntime.runtime.executor.context import Watch
from opruntime.runtime.executor.executable import Executable
from tests.support import assert_close, normal

HEADS, SIZE, RING = 2, 8, 6
TABLE = normal(700, SIZE, dtype=np.float32)


def grown(b, past, new):
    return b.Pad(past, b.Concat(np.zeros(6, np.int64), b.Shape(new, start=2, end=3), [0], axis=0))


UPDATES = {
    "Concat": lambda b, past, new, at: b.Concat(past, new, axis=2),
    "two Concats": lambda b, past, new, at: b.Concat(b.Concat(past, new, axis=2), new * 2, axis=-2),
    "Attention": lambda b, past, new, at: b.Attention(new, new, new, None, past, past, outputs=3)[1],
    "Pad and scatter": lambda b, past, new, at: b.TensorScatter(grown(b, past, new), new, at, axis=2),
    "Pad alone": lambda b, past, new, at: grown(b, past, new),
    "ring": lambda b, past, new, at: b.TensorScatter(past, new, at, axis=2, mode="circular"),
    "sum": lambda b, past, new, at: b.Tanh(past + b.ReduceSum(new, [2])),
    "newest first": lambda b, past, new, at: b.Concat(new, past, axis=2),
}
IN_PLACE = ["Concat", "two Concats", "Attention", "Pad and scatter", "Pad alone", "ring"]


def decoder(update):
    """It fails, after it has updated its cache, on a token that is not in its table."""
    b = opruntime.Builder()
    x = b.input("x", np.float32, ["batch", HEADS, "new", SIZE])
    past = b.input("past", np.float32, ["batch", HEADS, RING if update in ("ring", "sum") else "past", SIZE])
    at = b.Cast(b.Floor(b.input("at", np.float32, ["batch"])), to=np.int64)
    present = UPDATES[update](b, past, b.Tanh(x), at)
    found = b.Gather(TABLE, b.input("token", np.int64, [1]) + b.Cast(b.ReduceMax(present * 0, keepdims=0), to=np.int64))
    return b.build(y=b.ReduceSum(present * found, [2]), present=present)


def first_state(update, batch=2):
    return np.zeros((batch, HEADS, RING if update in ("ring", "sum") else 0, SIZE), np.float32)


def step(number, at, batch=2, length=None):
    x = normal(batch, HEADS, length or (3 if number == 0 else 1), SIZE, dtype=np.float32, seed=number)
    return {"x": x, "at": np.float32([at, max(at - 1, 0)][:batch]), "token": [number]}


def plan_of(stream, feeds):
    watch = Watch()
    watch.plans = {}
    stream._run(["y"], feeds, watch)
    return [*watch.plans.values()][-1].plan


@pytest.mark.parametrize("update", UPDATES)
def test_a_stream_gives_what_feeding_back_gives(kernels, update):
    by_hand, session = (
        opruntime.Session(decoder(update), kernels="numpy"),
        opruntime.Session(decoder(update), 2, kernels),
    )
    stream, past, at = session.stream({"past": "present"}), first_state(update), 0
    for number in range(8):
        feeds = step(number, at, length=300 if number == 5 and update != "ring" else None)  # past the spare rows
        y, present = by_hand.run(None, {**feeds, "past": past})
        if number == 3:
            with pytest.raises(opruntime.Error, match="Gather"):
                stream.run(["y"], {**step(99, at), "token": [700]})
            assert_close(stream.state["past"], past)
        fetched = stream.run(None if number % 2 else ["y"], feeds | ({"past": past} if number in (0, 6) else {}))
        assert_close(fetched, [y, present][: len(fetched)])
        for array in fetched:
            array[...] = np.nan  # they are the caller's
        past, at = present, at + feeds["x"].shape[2]
    assert_close(stream.state["past"], past)


@pytest.mark.parametrize("update", IN_PLACE)
def test_a_cache_is_updated_in_place_and_nothing_is_planned_after_one_token(generated, monkeypatch, update):
    session = opruntime.Session(decoder(update))
    stream = session.stream({"past": "present"})
    assert plan_of(stream, {**step(0, 0), "past": first_state(update)}).in_place == (1,)
    address = stream._held[0]["past"].ctypes.data
    assert plan_of(stream, step(1, 3)).in_place == (1,)
    with monkeypatch.context() as patch:
        patch.setattr(Executable, "__init__", lambda *_: pytest.fail("it planned again"))
        for number in range(2, 9):
            stream.run(["y"], step(number, number + 2))
    assert stream._held[0]["past"].ctypes.data == address
    monkeypatch.setattr(optimisations, "CACHES_IN_PLACE", False)
    stream = opruntime.Session(decoder(update)).stream({"past": "present"})
    assert not plan_of(stream, {**step(0, 0), "past": first_state(update)}).in_place


@pytest.mark.parametrize("update", ["Pad and scatter", "ring"])
def test_an_interrupted_run_leaves_the_state_as_it_was(generated, monkeypatch, update):
    stream = opruntime.Session(decoder(update)).stream({"past": "present"})
    stream.run(["y"], {**step(0, 0), "past": first_state(update)})
    before, twin, run = stream.state, stream.copy(), native_steps.LinkedNativeStep.__call__

    def interrupted(self, *given):
        run(self, *given)
        if any(launch.kernel_name == "WriteRows" for launch in self._step.launches):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native_steps.LinkedNativeStep, "__call__", interrupted)
        stream.run(["y"], step(7, 2, length=2))
    assert_close(stream.state["past"], before["past"], tolerance=0)
    assert_close(stream.run(None, step(1, 1, length=2)), twin.run(None, step(1, 1, length=2)), tolerance=0)


def test_copies_go_on_independently_in_threads(generated):
    session = opruntime.Session(decoder("Concat"))
    stream, prompt = session.stream({"past": "present"}), normal(2, HEADS, 4, SIZE, dtype=np.float32)
    stream.run(["y"], {**step(0, 0), "past": prompt})
    assert_close(prompt, normal(2, HEADS, 4, SIZE, dtype=np.float32), tolerance=0)

    def go_on(own, seed):
        return [own.run(["y"], step(seed + number, 0))[0] for number in range(10)]

    expected = [go_on(pickle.loads(pickle.dumps(stream)), seed) for seed in (1, 20, 40)]
    with ThreadPoolExecutor() as pool:
        assert_close(list(pool.map(go_on, [stream.copy(), stream.copy(), stream], (1, 20, 40))), expected)


def test_states_may_swap_or_pass_through(kernels):
    b = opruntime.Builder()
    u, v, same = (b.input(name, np.float32, ["n"]) for name in ("u", "v", "same"))
    session = opruntime.Session(b.build(sum=u + v, old=b.Identity(v), kept=b.Identity(same)), kernels=kernels)
    stream = session.stream({"u": "old", "v": "sum", "same": "kept"})
    stream.run(["kept"], {"u": [0.0], "v": [1.0], "same": [7.0]})[0][...] = 0
    assert [stream.run(["sum"], {})[0].item() for _ in range(4)] == [2, 3, 5, 8]
    assert {name: array.item() for name, array in stream.state.items()} == {"u": 5, "v": 8, "same": 7}


@pytest.mark.parametrize(
    ("states", "message"),
    [
        ({"pas": "present"}, "Did you mean 'past'"),
        ({"at": "present"}, "cannot be fed"),
        ({"present": "past"}, "other way round"),
        (["past"], "takes a dict"),
    ],
)
def test_states_that_do_not_fit_are_refused(states, message):
    with pytest.raises(opruntime.Error, match=message):
        opruntime.Session(decoder("Concat")).stream(states)


def test_a_cache_grows_in_place_to_a_length_that_is_fed(generated):
    b = opruntime.Builder()
    past, new = (b.input(name, np.float32, [1, name, SIZE]) for name in ("past", "new"))
    total = b.Cast(b.Reshape(b.input("total", np.int32, []), [1]), to=np.int64)
    growth = b.Max(total - b.Shape(past, start=1, end=2), 0)
    present = b.TensorScatter(b.Pad(past, b.Concat([0, 0, 0, 0], growth, [0], axis=0)), new, total - 1, axis=1)
    stream = opruntime.Session(b.build(y=b.ReduceSum(present), present=present)).stream({"past": "present"})
    row = np.ones((1, 1, SIZE), np.float32)
    assert plan_of(stream, {"past": row, "new": 2 * row, "total": 3}).in_place
    for total in (-1, 0):
        with pytest.raises(opruntime.Error, match="TensorScatter"):
            stream.run(["y"], {"new": row, "total": total})
    stream.run(["y"], {"new": 5 * row, "total": 1})
    assert stream.state["past"][0, :, 0].tolist() == [5, 0, 2]


def test_a_state_needs_a_first_feed():
    with pytest.raises(opruntime.Error, match="no feed was given for the input 'past'"):
        opruntime.Session(decoder("Concat")).stream({"past": "present"}).run(None, step(0, 0))


def test_a_buffer_bound_to_both_ends_of_a_cache_is_written_in_place(generated, monkeypatch):
    graph, cache = decoder("ring"), first_state("ring")
    session = ort.InferenceSession(opruntime.to_onnx(graph).SerializeToString())
    binding, value = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(cache)
    binding.bind_ortvalue_input("past", value)
    binding.bind_output("y")
    binding.bind_ortvalue_output("present", value)
    monkeypatch.setattr(np, "copyto", lambda *_: pytest.fail("it copied the cache"))
    for number in range(3):
        feeds = {name: np.asarray(feed) for name, feed in step(number, 4 + number).items()}
        expected = opruntime.Session(graph, kernels="numpy").run(None, {**feeds, "past": cache})
        for name, feed in feeds.items():
            binding.bind_cpu_input(name, feed)
        session.run_with_iobinding(binding)
        assert_close([binding.copy_outputs_to_cpu()[0], cache], expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("update", ["Attention", "Pad and scatter", "rows"])
def test_a_sixteen_bit_cache_grows_in_place(generated, dtype, update):
    b, shape = opruntime.Builder(), [SIZE] if update == "rows" else [1, HEADS, SIZE]
    sizes = {"x": 1, "past": "past", "values": "past"}
    x, past, values = (b.input(name, dtype, [*shape[:-1], length, SIZE]) for name, length in sizes.items())
    at, new = b.input("at", np.int64, [1]), b.Tanh(x)
    if update == "Attention":
        y, present, following = b.Attention(x, new, -new, None, past, values, outputs=3)
    elif update == "rows":
        present, following = b.Concat(past, new, axis=0), b.Concat(values, -new, axis=0)
        y = b.ReduceSum(present * following, [0])
    else:
        present, following = UPDATES[update](b, past, new, at), UPDATES[update](b, values, -new, at)
        y = b.Attention(x, present, following)
    graph = b.build(y=y, present=present, following=following)
    stream = opruntime.Session(graph).stream({"past": "present", "values": "following"})
    by_hand = opruntime.Session(graph, kernels="numpy")
    state = dict(zip(("past", "values"), normal(2, *shape[:-1], 3, SIZE).astype(dtype)))
    for number in range(3):
        feeds = {"x": normal(*x.shape, seed=number).astype(dtype), "at": [3 + number]}
        (y,) = stream.run(["y"], feeds | ({} if number else state))
        expected, state["past"], state["values"] = by_hand.run(None, feeds | state)
        assert_close([y, *stream.state.values()], [expected, *state.values()], 2e-2)
    assert plan_of(stream, feeds).in_place == (1, 2)
