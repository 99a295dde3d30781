"""Runs that fail, or must be stopped: the message names the user's node, and the session goes on working."""

import signal
import sys

import numpy as np
import pytest

import opruntime
from tests.runtime.models import endless_loop, run_script
from tests.support import assert_close, normal


def test_too_many_tokens_name_the_node_and_both_shapes(kernels):
    b, table = opruntime.Builder(), normal(1, 16, 8, dtype=np.float32)
    tokens = b.input("tokens", np.float32, ["batch", "length", 8])
    positions = b.Slice(table, [0], b.Shape(tokens, start=1, end=2), [1])
    b.node_name = "embeddings"
    session = opruntime.Session(b.build(y=tokens + positions), kernels=kernels)
    with pytest.raises(opruntime.Error, match=r"node 'embeddings' \(Add\).*\[2, 17, 8\].*\[1, 16, 8\]"):
        session.run(None, {"tokens": np.zeros((2, 17, 8), np.float32)})
    assert_close(session.run(None, {"tokens": np.zeros((1, 9, 8), np.float32)}), [table[:, :9]])


COMPOSITES = {
    "LayerNormalization": lambda b, x, other: b.LayerNormalization(x, other, name="result"),
    "RMSNormalization": lambda b, x, other: b.RMSNormalization(x, other, name="result"),
    "PRelu": lambda b, x, other: b.PRelu(x, other, name="result"),
    "Mean": lambda b, x, other: b.Mean(x, other, name="result"),
    "Gemm": lambda b, x, other: b.Gemm(x, x, other, transA=1, name="result"),
}


@pytest.mark.parametrize(("name", "dtype"), [("", np.float32), ("mine", np.float32), ("", np.float16)])
@pytest.mark.parametrize("operator", COMPOSITES)
def test_a_fault_inside_a_composite_names_the_users_node(kernels, operator, name, dtype):
    b = opruntime.Builder()
    b.node_name = name
    y = COMPOSITES[operator](b, b.input("x", dtype, [2, None]), b.input("other", dtype, [None]))
    label = rf"node 'mine' \({operator}\)" if name else f"the {operator} node of 'result'"
    with pytest.raises(opruntime.Error, match=f"^{label}"):
        opruntime.Session(b.build(y), kernels=kernels).run(
            None, {"x": np.ones((2, 4), dtype), "other": np.ones(3, dtype)}
        )


def test_a_composites_parts_do_not_broadcast_what_it_would_not(kernels):
    b = opruntime.Builder()
    y = b.PRelu(b.input("x", np.float32, [1]), b.input("slope", np.float32, [None]))
    with pytest.raises(opruntime.Error, match="PRelu"):
        opruntime.Session(b.build(y), kernels=kernels).run(None, {"x": [1.0], "slope": [1.0, 2.0]})


def test_an_index_out_of_range_fails_only_its_own_run(kernels):
    b, table = opruntime.Builder(), normal(5, 8, dtype=np.float32)
    y = b.Relu(b.Gather(table, b.input("ids", np.int64, [None]), name="embedded"))
    session = opruntime.Session(b.build(y), kernels=kernels)
    with pytest.raises(opruntime.Error, match="the Gather node of 'embedded'"):
        session.run(None, {"ids": [0, 5]})
    assert_close(session.run(None, {"ids": [4, 0]}), [np.maximum(table[[4, 0]], 0)])


def test_a_timeout_stops_an_endless_loop(kernels):
    session, x = opruntime.Session(endless_loop(), kernels=kernels), np.ones(4, np.float32)
    with pytest.raises(opruntime.Error, match=r"timeout of 0\.05 seconds"):
        session.run(None, {"x": x, "go": True}, timeout=0.05)
    assert_close(session.run(None, {"x": x, "go": False}, timeout=1000), [x])


@pytest.mark.parametrize("timeout", ["1", -1, float("nan")])
def test_a_timeout_is_a_number_of_seconds(timeout):
    with pytest.raises(opruntime.Error, match="timeout must be"):
        opruntime.Session(endless_loop()).run(None, {"x": [0.0] * 4, "go": False}, timeout=timeout)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_ctrl_c_stops_an_endless_loop(kernels):
    session, x = opruntime.Session(endless_loop(), kernels=kernels), np.ones(4, np.float32)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            session.run(None, {"x": x, "go": True})
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert_close(session.run(None, {"x": x, "go": False}), [x])


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_terabytes_are_refused_without_being_touched():
    printed = run_script("""
        import resource
        import numpy as np
        import opruntime

        N = 2**20
        column, row, one = np.ones((N, 1), np.float32), np.ones((1, N), np.float32), np.ones((1, 1, 1, 1), np.float32)
        MODELS = [
            (lambda b, x, y: b.ReduceSum(x + y), column, row),
            (lambda b, x, y: b.ReduceSum(b.Where(x > 0, x, y)), column, row),
            (lambda b, x, y: b.ReduceSum(b.MatMul(x, y)), column, row),
            (lambda b, x, y: b.Relu(b.Gather(y, b.Cast(x, to=np.int64) - 1)), column, row),
            (lambda b, shape: b.ReduceSum(b.ConstantOfShape(shape)), np.array([N, N])),
            (lambda b, x, shape: b.ReduceSum(b.Expand(x, shape)), row, np.array([N, N])),
            (lambda b, x, y: b.ReduceSum(b.Expand(x, b.Shape(y))), column, row),
            (lambda b, x, repeats: b.Tile(x, repeats), row, np.array([N, 1])),
            (lambda b, x, pads: b.Pad(x, pads), row, np.array([N, 0, 0, 0])),
            (lambda b, x, sizes: b.Resize(x, None, None, sizes), one, np.array([1, 1, N, N])),
            (lambda b, x: b.PadImage(x, pads=[N, N, 0, 0]), one),
            (lambda b, x: b.Conv(x, one, pads=[N, N, 0, 0]), one),
            (lambda b, x: b.ReduceSum(b.Unfold(x, dim=1, size=N // 2, step=1)), row),
            (lambda b, limit: b.Range(0, limit, 1), np.array(N * N)),
        ]
        resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
        for number, (function, *arrays) in enumerate(MODELS):
            for known in ("data", "shapes", "ranks"):
                for kernels in ("numpy", "auto"):
                    b, feeds = opruntime.Builder(), {f"x{i}": x for i, x in enumerate(arrays) if known != "data"}
                    inputs = [b.constant(x) for x in arrays if known == "data"] + [
                        b.input(name, x.dtype, [n if known == "shapes" or n < N else None for n in x.shape])
                        for name, x in feeds.items()
                    ]
                    try:
                        opruntime.Session(b.build(y=function(b, *inputs)), 2, kernels).run(None, feeds)
                        print(number, known, kernels, "ran")
                    except opruntime.Error as error:
                        if "limits.tensor_bytes" not in str(error) or " node of " not in str(error):
                            print(number, known, kernels, error)
    """)
    assert not printed
