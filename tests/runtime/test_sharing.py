"""One session among threads and processes, and what it leaves behind."""

import concurrent.futures
import copy
import gc
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opruntime
from opruntime.ir import Metadata
from opruntime.lazy import cached_property
from tests.codegen.moves import random_graph
from tests.runtime.models import layer, layer_result, rows, run_script
from tests.support import assert_close, normal


def test_eight_threads_get_the_bits_that_one_does(kernels):
    feeds = [{"x": rows(count)} for count in (1, 7, 0, 2000, 300, 4100)]
    alone = opruntime.Session(layer(), threads=2, kernels=kernels)
    expected = [alone.run(["y", "hidden"], feed) for feed in feeds]
    shared = opruntime.Session(layer(), threads=2, kernels=kernels)

    def client(number):
        for turn in range(number, number + 12):
            names = ["y", "hidden"][: 1 + turn % 2]
            assert_close(shared.run(names, feeds[turn % 6]), expected[turn % 6][: len(names)], tolerance=0)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client, range(8)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_can_run_whatever_other_threads_were_doing_at_the_fork(tmp_path):
    script = """
        import itertools, os, signal, threading, time, warnings
        import numpy as np
        import opruntime
        from tests.runtime.models import layer, rows

        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        feeds, done = {"x": rows(3000)}, threading.Event()
        sessions = [opruntime.Session(layer(), 2, kernels) for kernels in ("auto", "numpy")]
        expected = [session.run(None, feeds) for session in sessions]

        def compile_new(length):
            b = opruntime.Builder()
            y = b.input("x", np.float32, [3000, 48])
            for _ in range(length):
                y = -y
            return opruntime.Session(b.build(y=y), 2).run(None, feeds)[0]

        def repeat(work):
            for turn in itertools.takewhile(lambda _: not done.is_set(), itertools.count(1)):
                work(turn)
                time.sleep(0.001)

        works = [compile_new, *(lambda _, session=session: session.run(None, feeds) for session in sessions)]
        threads = [threading.Thread(target=repeat, args=[work]) for work in works]
        signal.alarm(200)
        for thread in threads:
            thread.start()
        for _ in range(6):
            time.sleep(0.01)
            if os.fork() == 0:
                signal.alarm(100)
                same = np.array_equal([session.run(None, feeds) for session in sessions], expected)
                os._exit(0 if same and np.array_equal(compile_new(2), feeds["x"]) else 1)
        done.set()
        print([os.wait()[1] for _ in range(6)])
    """
    assert run_script(script, OPRUNTIME_CACHE_DIR=str(tmp_path)) == "[0, 0, 0, 0, 0, 0]\n"


def test_workers_fall_asleep_and_never_hold_up_the_exit():
    printed = run_script("""
        import time
        import opruntime
        from tests.runtime.models import layer, rows

        session, feeds = opruntime.Session(layer(), threads=3), {"x": rows(4000)}
        session.run(None, feeds)
        for _ in range(100):
            before = time.process_time()
            time.sleep(0.2)
            if time.process_time() - before < 0.002:
                print("idle")
                break
        session.run(None, feeds)  # so that the workers are spinning as the interpreter exits
    """)
    assert printed == "idle\n"


def test_dropped_sessions_do_not_wait_for_the_collector():
    b = opruntime.Builder()
    table = b.constant(np.zeros((2**12, 2**13), np.float32))
    session = opruntime.Session(b.build(y=b.Gather(table, b.input("id", np.int64, [None])) @ rows(2**13)))
    weight, store = weakref.ref(table.const), weakref.ref(session._settings.resources.weights)
    gc.disable()
    try:
        session.run(None, {"id": [1, 2]})
        del b, table, session
        assert store() is None
        opruntime.Session(layer())
        assert weight() is None
    finally:
        gc.enable()


def test_a_session_pickles(kernels):
    session = opruntime.Session(layer(), threads=2, kernels=kernels)
    session.run(None, {"x": rows(3)})
    twin = pickle.loads(pickle.dumps(session))
    assert twin.get_inputs() == session.get_inputs()
    assert_close(twin.run(None, {"x": rows(5)}), [layer_result(rows(5))])


def test_a_session_whose_weights_are_packed_pickles():
    b, w, x = opruntime.Builder(), normal(300, 200, dtype=np.float32), normal(2, 300, dtype=np.float32)
    session = opruntime.Session(b.build(y=b.input("x", np.float32, [2, 300]) @ b.constant(w, "w")))
    assert_close(pickle.loads(pickle.dumps(session)).run(["y", "w"], {"x": x}), [x @ w, w])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph, protocol=4))])
def test_a_copied_graph_is_the_same_graph(duplicate):
    for seed in range(40):
        graph, draft = random_graph(seed)
        twin, feeds = duplicate(graph), draft.feeds()
        assert [(n.op, n.is_gradient, n.output.name) for n in twin.nodes] == [
            (n.op, n.is_gradient, n.output.name) for n in graph.nodes
        ]
        assert [x.shape for x in twin.inputs] == [x.shape for x in graph.inputs]
        assert not any(value.const.flags.writeable for value in twin.constants)
        try:
            expected = opruntime.Session(graph, kernels="numpy").run(None, feeds)
        except opruntime.Error:
            continue
        assert_close(opruntime.Session(twin, kernels="numpy").run(None, feeds), expected, tolerance=0)


def test_a_copy_keeps_symbols_defaults_and_metadata():
    b = opruntime.Builder()
    b.metadata = Metadata("mine", {"doc_string": "A test."})
    x, scale = b.input("x", np.float32, ["n", None]), b.input("scale", np.float32, [], default=2)
    graph = b.build(y=x[::2] * scale * b.constant(3.0, "w"))
    twin = pickle.loads(pickle.dumps(graph))
    assert (str(twin), twin.metadata, twin.weights) == (str(graph), graph.metadata, {"w": 3, "scale": 2})
    assert twin.outputs[0].dims == (graph.outputs[0].dims[0], twin.inputs[0].dims[1])
    backward = opruntime.Session(opruntime.grad(twin, of="y", wrt="x"))
    assert backward.run(["x_grad"], {"x": [[1.0], [1.0]]})[0].tolist() == [[6], [0]]


def test_a_deep_chain_pickles_plans_and_differentiates_without_recursion(kernels):
    b = opruntime.Builder()
    y = b.input("x", np.float32, [2])
    for _ in range(1500):
        y = -y
    graph = pickle.loads(pickle.dumps(opruntime.grad(b.build(y=y), of="y", wrt="x")))
    assert_close(opruntime.Session(graph, kernels=kernels).run(None, {"x": [1.0, 2.0]}), [[1, 2], [1, 1]])


def test_a_cached_property_that_one_thread_is_computing_holds_up_no_other():
    class Lazy:
        @cached_property
        def value(self):
            return self is second or other.submit(lambda: second.value).result(timeout=60)

    first, second = Lazy(), Lazy()
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        assert first.value is True
    assert vars(first) == vars(second) == {"value": True}
