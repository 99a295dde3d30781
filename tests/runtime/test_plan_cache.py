"""Graphs and plans from the cache: never stale, and never more than a loss of time."""

import dataclasses
import os
import pickle
import signal
import sys
import time
import weakref

import numpy as np
import onnx
import pytest

import opruntime
from opruntime import cache, interrupts
from opruntime.codegen import machine
from opruntime.kernels import digests
from opruntime.runtime.planner import optimised, reference
from tests.runtime.models import run_script
from tests.support import assert_close, normal

X = normal(70, 128, dtype=np.float32) / 4


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """The plans that have been made, with an empty cache of them."""
    folder, made = cache._folder, []
    monkeypatch.setattr(cache, "_folder", lambda kind: str(tmp_path / kind) if kind == "plans" else folder(kind))
    monkeypatch.setattr(cache, "KEEPS_PLANS", True)
    for module, name in ((optimised, "optimised_plan"), (reference, "reference_plan")):
        make = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, make=make: made.append(1) or make(*given))
    return made


def net(seed, scale=0.5):
    """It packs one weight, folds another, and has a NumPy step with a subgraph. It gives the right result too."""
    b, w, v = opruntime.Builder(), normal(128, 128, dtype=np.float32, seed=seed), normal(128, 128, dtype=np.float32)
    h = b.input("x", np.float32, ["n", 128]) @ b.constant(w, "w") @ (b.Transpose(b.constant(v, "v")) * (seed + 1))
    for _ in range(16):
        h = -h
    yes, no = b.subgraph(), b.subgraph()
    y = b.If(b.ReduceSum(h * h) > 0, then_branch=yes.build(yes.MatMul(h, v * scale)), else_branch=no.build(no.Neg(h)))
    return b.build(y=y), X @ w @ (v.T * (seed + 1)) @ (v * scale)


def check(graph, expected, **options):
    assert_close(opruntime.Session(graph, **options).run(None, {"x": X}), [expected], 1e-4)


@pytest.mark.parametrize("kernels", ["auto", "numpy"])
def test_a_graph_built_again_is_not_planned_again(planned, kernels):
    check(*net(0), kernels=kernels)
    first = len(planned)
    check(*net(0), kernels=kernels)
    assert len(planned) - first < first  # but for the small branch
    check(*net(1), kernels=kernels)
    check(*net(0, scale=0.25), kernels=kernels)


@pytest.mark.parametrize("external_data", [False, True])
def test_changed_files_get_no_stale_plan(planned, tmp_path, monkeypatch, external_data):
    monkeypatch.setattr(digests, "_SMALLEST_REMEMBERED", 0)
    path = tmp_path / "m.onnx"
    for seed in (0, 1, 1, 0):
        graph, expected = net(seed)
        (tmp_path / "data").write_bytes(b"")
        onnx.save(
            opruntime.to_onnx(graph), path, save_as_external_data=external_data, location="data", size_threshold=0
        )
        for file in (path, tmp_path / "data"):
            os.utime(file, (0, 0))
        time.sleep(0.06)  # so that the digests are remembered
        for _ in range(2):
            loaded = opruntime.load(path)
            check(loaded, expected)
        assert "nodes" not in vars(loaded)


def test_a_graph_from_the_cache_is_the_same_graph(planned, tmp_path):
    opruntime.save(net(0)[0], tmp_path / "m.onnx")
    first, second = (opruntime.load(tmp_path / "m.onnx") for _ in range(2))
    (tmp_path / "m.onnx").unlink()
    assert "nodes" not in vars(second)
    assert opruntime.to_onnx(pickle.loads(pickle.dumps(second))) == opruntime.to_onnx(first)
    assert not any(weight.flags.writeable for weight in second.weights.values())
    assert not hasattr(second, "no_such_thing")


def test_a_model_given_as_bytes_is_cached_too(planned):
    for seed in (0, 1):
        graph, expected = net(seed)
        for _ in range(2):
            check(loaded := opruntime.load(opruntime.to_onnx(graph).SerializeToString()), expected)
        assert "nodes" not in vars(loaded)


def test_a_changed_source_file_is_another_version(planned, tmp_path, monkeypatch):
    (package := tmp_path / "package").mkdir()
    monkeypatch.setattr(cache, "__file__", str(package / "cache.py"))
    monkeypatch.setattr(cache, "_CLOCK_TICK_NS", 0)
    versions = []
    for text in ("a = 1", "a = 2", "a = 1"):
        (package / "cache.py").write_text(text)
        os.utime(package / "cache.py", (0, 0))
        time.sleep(0.02)
        versions += [cache.version.__wrapped__(), cache.version.__wrapped__()]
    assert [versions.index(version) for version in versions] == [0, 0, 2, 2, 0, 0]


def test_another_version_or_processor_plans_again(planned, monkeypatch):
    host = machine.current()
    for module, name, other in (
        (cache, "version", cache.version()),
        (cache, "version", "another"),
        (machine, "current", dataclasses.replace(host, level3_bytes=host.level3_bytes * 2)),
    ):
        monkeypatch.setattr(module, name, lambda other=other: other)
        planned.clear()
        opruntime.Session(net(0)[0])
        assert planned


def test_damaged_entries_only_cost_time(planned, tmp_path):
    graph, expected = net(0)
    opruntime.save(graph, tmp_path / "m.onnx")
    for damage in (
        lambda entry: entry.write_bytes(entry.read_bytes()[:-9]),
        lambda e: cache.write(e.name, b"?", "plans"),
    ):
        check(opruntime.load(tmp_path / "m.onnx"), expected)
        for entry in (tmp_path / "plans").iterdir():
            damage(entry)
    check(opruntime.load(tmp_path / "m.onnx"), expected)


def test_a_custom_operator_is_never_taken_from_the_cache(planned):
    for factor in (2, 3):
        opruntime.custom_operator("Rescaled", domain="test.cache")(lambda x, *, factor=factor: x * np.float32(factor))
        b = opruntime.Builder()
        y = b.Rescaled(b.input("x", np.float32, X.shape))
        for _ in range(16):
            y = -y
        check(b.build(y=y), X * factor)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere LLVM links the kernels")
def test_after_compile_a_start_imports_neither_onnx_nor_llvm_nor_the_planner(tmp_path):
    b = opruntime.Builder()
    y = b.Det(b.Reshape(b.input("x", np.float32, ["n", 128]) @ np.eye(128, dtype=np.float32), [-1, 2, 2]))
    opruntime.save(b.build(y=y), tmp_path / "m.onnx")
    environment = {"OPRUNTIME_CACHE_DIR": str(tmp_path / "cache"), "MODEL": str(tmp_path / "m.onnx")}
    compiling = "import os, sys, opruntime.cli; sys.argv[1:] = 'compile', os.environ['MODEL']; opruntime.cli.main()"
    assert "Compiled into" in run_script(compiling, **environment)
    script = """
        import os, sys, numpy as np, opruntime

        session = opruntime.Session(opruntime.load(os.environ["MODEL"]), threads=1)
        print(session.run(None, {session.get_inputs()[0].name: np.ones((5, 128), np.float32)})[0].shape)
        from opruntime.onnxruntime import InferenceSession

        assert InferenceSession(os.environ["MODEL"]).get_inputs()[0].name == "x"
        assert opruntime.load(os.environ["MODEL"]).inputs[0].shape == ("n", 128)
        print(sorted({"onnx", "llvmlite", "opruntime.lowering", "opruntime.runtime.planner"} & sys.modules.keys()))
    """
    assert run_script(script, **environment) == "(160,)\n[]\n"


def test_ctrl_c_in_a_weak_references_callback_is_not_lost(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), interrupts.kept():
        watcher = weakref.ref(target := np.zeros(1), interrupt)
        del target
        assert watcher() is None


def test_a_fingerprint_tells_equal_sizes_apart_but_not_equal_objects():
    def fingerprint(share_sizes, share_names):
        b, shape = opruntime.Builder(), opruntime.ir.TensorType(np.float32, [None])
        x, y = b.input("x", shape), b.input("y", shape if share_sizes else opruntime.ir.TensorType(np.float32, [None]))
        for _ in range(20):
            b.node_name = "layer" if share_names else "".join(["lay", "er"])
            x = x + y
        return opruntime.runtime.model.Model(b.build(x))._fingerprint

    assert fingerprint(True, True) == fingerprint(True, False) != fingerprint(False, True)
