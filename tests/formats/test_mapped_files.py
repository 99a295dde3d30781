"""A loaded graph keeps its weights, whatever happens to its files."""

import contextlib
import gc
import os
import pickle
import subprocess
import sys
import tempfile

import numpy as np
import onnx
import pytest

import opruntime
from opruntime.kernels import mapped_files, system
from tests.formats.models import run

WEIGHT = np.arange(50_000, dtype=np.float32)
with_leases = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")
not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to overwrite a mapped file")


@pytest.fixture(autouse=True)
def map_small_files(monkeypatch):
    monkeypatch.setattr(mapped_files, "SMALLEST_MAPPED", 1024)


def saved(path, external_data=False):
    b = opruntime.Builder()
    opruntime.save(b.build(y=b.Neg(b.constant(WEIGHT, "w"))), path, external_data=external_data)
    return path


def assert_whole(graph):
    mapped_files.check(graph.weights["w"])
    np.testing.assert_array_equal(run(graph)[0], -WEIGHT)


@pytest.mark.parametrize("external_data", [False, True])
def test_weights_are_views_of_the_files_that_a_graph_names(tmp_path, external_data):
    graph = opruntime.load(saved(tmp_path / "m.onnx", external_data))
    file, offset = mapped_files.locate(graph.weights["w"].reshape(100, -1).T[3:])
    assert file.path == max(tmp_path.iterdir()) and file.signature.size == file.path.stat().st_size
    assert file.path.read_bytes()[offset : offset + 4] == WEIGHT[3].tobytes()
    assert not file.bytes.flags.writeable and mapped_files.locate(WEIGHT) is None
    mapped_files.evict(graph.weights["w"])
    assert_whole(graph)
    assert mapped_files.locate(pickle.loads(pickle.dumps(graph)).weights["w"]) is None


@with_leases
@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize("writer", ["this process", "another", "replace", "delete"])
def test_a_graph_outlives_its_files(tmp_path, external_data, writer):
    graph = opruntime.load(saved(tmp_path / "m.onnx", external_data))
    assert mapped_files.mapped_under(graph.arrays)
    for path in list(tmp_path.iterdir()):
        if writer == "another":
            subprocess.run(["cp", os.devnull, path], check=True, timeout=20)
            continue
        if writer != "this process":
            path.unlink()
        if writer != "delete":
            path.write_bytes(b"short")
    mapped_files.evict(graph.weights["w"])
    assert_whole(graph)
    assert_whole(opruntime.load(opruntime.to_onnx(graph)))


@with_leases
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_outlives_the_file_too(tmp_path):
    graph = opruntime.load(path := saved(tmp_path / "m.onnx"))
    written, announce = os.pipe()
    if not (child := os.fork()):
        status = 1
        try:
            os.read(written, 1)
            assert_whole(graph)
            status = 0
        finally:
            os._exit(status)
    path.write_bytes(b"short")
    os.write(announce, b"!")
    assert os.waitpid(child, 0)[1] == 0
    assert_whole(graph)


@not_on_windows
@pytest.mark.parametrize("can_clone", [False, True])
def test_without_a_lease_a_graph_outlives_its_file_too(tmp_path, monkeypatch, can_clone):
    @contextlib.contextmanager
    def clone(descriptor, folder):
        with tempfile.TemporaryFile() as copy:
            os.write(copy.fileno(), os.pread(descriptor, 1 << 20, 0))
            yield copy

    if can_clone:
        monkeypatch.setattr(system, "clone", clone)
    with saved(tmp_path / "m.onnx").open("r+b") as writer:  # no lease is given while the file is open for writing
        graph = opruntime.load(tmp_path / "m.onnx")
        writer.truncate(10)
    mapped_files.evict(graph.weights["w"])
    assert_whole(pickle.loads(pickle.dumps(graph)))
    assert_whole(graph)
    assert os.listdir(tmp_path) == ["m.onnx"]


@not_on_windows
def test_a_file_that_only_others_can_write_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    with saved(tmp_path / "m.onnx").open("r+b") as writer:
        graph = opruntime.load(tmp_path / "m.onnx")
        (tmp_path / "m.onnx").rename(tmp_path / "moved.onnx")
        assert_whole(graph)
        writer.truncate(10)
    for use in (run, opruntime.to_onnx, pickle.dumps, lambda graph: graph.weights):
        with pytest.raises(opruntime.Error, match=r"m\.onnx' was overwritten"):
            use(graph)


@pytest.mark.parametrize("kind", [bytes, bytearray])
def test_bytes_are_copied_only_if_they_could_change(tmp_path, kind):
    data = kind(saved(tmp_path / "m.onnx").read_bytes())
    graph = opruntime.load(data)
    assert np.shares_memory(graph.weights["w"], np.frombuffer(data, np.uint8)) == (kind is bytes)
    del data
    assert_whole(graph)


def test_a_small_file_is_read(tmp_path, monkeypatch):
    monkeypatch.undo()
    graph = opruntime.load(path := saved(tmp_path / "m.onnx"))
    path.write_bytes(b"short")
    mapped_files.evict(graph.weights["w"])
    assert_whole(graph)


@with_leases
def test_a_dropped_graph_holds_no_descriptor(tmp_path):
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    opruntime.load(saved(tmp_path / "m.onnx", external_data=True))
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) == before


def test_a_file_for_each_tensor_under_a_limit_on_open_files(tmp_path):
    resource = pytest.importorskip("resource")
    b = opruntime.Builder()
    graph = b.build(y=b.Sum(*[b.constant(np.full(300, i, np.float32), f"w:{i}") for i in range(400)]))
    onnx.save(opruntime.to_onnx(graph), tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert run(tmp_path / "m.onnx")[0][0] == sum(range(400))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
