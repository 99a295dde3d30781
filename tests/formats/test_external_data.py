"""Data files: where a model may find them, and saves that overlap or are killed."""

import os
import shutil
import signal
import sys

import numpy as np
import onnx
import pytest

import opruntime
from opruntime.formats.onnx import reading
from tests.formats.models import parse, run
from tests.support import run_onnxruntime

posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs fork, links or a colon in a name")


def net(value):
    """The large weight goes to the data file, and the small one stays in the model."""
    b = opruntime.Builder()
    large, small = (b.constant(np.full(size, value, np.float32), f"w{size}") for size in (1000, 1))
    return b.build(y=large + small * 10)


def save(value, path, external_data=True):
    opruntime.save(net(value), path, external_data=external_data)


def value_of(path):
    """Which net the file holds. It is a whole number only if both weights are that net's."""
    return run(path)[0][0] / 11


def names(folder):
    return sorted(os.listdir(folder))


def at_step(monkeypatch, step, act):
    """Call `act` just before the process's rename or removal of a file with that number."""
    steps = iter(range(1000))

    def counting(real):
        def counted(*arguments, **keywords):
            if next(steps) == step:
                act()
            return real(*arguments, **keywords)

        return counted

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, counting(getattr(os, name)))


@pytest.mark.parametrize("step", range(9))
@pytest.mark.parametrize(("exists", "external_data"), [(False, True), (True, True), (True, False)])
def test_a_save_in_the_middle_of_another(tmp_path, monkeypatch, step, exists, external_data):
    path = tmp_path / "m.onnx"
    if exists:
        save(1, path)

    def other():
        save(3, path)
        assert value_of(path) == 3

    at_step(monkeypatch, step, other)
    save(2, path, external_data)
    monkeypatch.undo()
    assert (value := value_of(path)) in (2, 3)
    assert len(names(tmp_path)) == 1 + (value == 3 or external_data)


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("step", range(9))
def test_a_killed_save_leaves_a_whole_model_and_the_next_clears_up(tmp_path, monkeypatch, step):
    save(1, path := tmp_path / "m.onnx")
    if not (child := os.fork()):
        try:
            at_step(monkeypatch, step, lambda: os.kill(os.getpid(), signal.SIGKILL))
            save(2, path)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert value_of(path) in (1, 2)
    save(3, path, external_data=False)
    assert names(tmp_path) == ["m.onnx"]


def test_data_that_cannot_be_removed_yet_goes_with_a_later_save(tmp_path, monkeypatch):
    save(1, path := tmp_path / "m.onnx")

    def as_windows_does_while_it_is_mapped(file, real=os.unlink):
        if str(file).endswith("m.onnx.data"):
            raise PermissionError
        real(file)

    monkeypatch.setattr(os, "unlink", as_windows_does_while_it_is_mapped)
    save(2, path)
    assert "m.onnx.data" in names(tmp_path)
    monkeypatch.undo()
    save(3, path, external_data=False)
    assert names(tmp_path) == ["m.onnx"]


def test_a_load_that_saves_overtake_reads_again(tmp_path, monkeypatch):
    save(1, path := tmp_path / "m.onnx")
    later, read_model = [3, 2], reading.read_model

    def overtaken(source, file=None):
        read = read_model(source, file)
        if later:
            save(later.pop(), path)
        return read

    monkeypatch.setattr(reading, "read_model", overtaken)
    assert value_of(path) == 3


@pytest.mark.parametrize("starts_afresh", [False, True])
def test_a_copy_never_takes_the_weights_of_a_later_save(tmp_path, starts_afresh):
    save(1, path := tmp_path / "m.onnx")
    assert names(tmp_path) == ["m.onnx", "m.onnx.data"]
    shutil.copy(path, tmp_path / "copy.onnx")
    for value in (2, 3):
        for file in list(tmp_path.glob("m.*")) if starts_afresh else ():
            file.unlink()
        save(value, path)
        with pytest.raises(opruntime.Error, match="another save" if starts_afresh else "is missing"):
            opruntime.load(tmp_path / "copy.onnx")


def test_other_tools_read_and_rewrite_the_data(tmp_path):
    save(1, path := tmp_path / "m.onnx")
    onnx.checker.check_model(path)
    model = onnx.load(path)
    assert run_onnxruntime(model, {})[0][0] == 11
    onnx.save(model, path, save_as_external_data=True, location="m.onnx.data")
    assert value_of(path) == 1


def test_a_save_that_cannot_be_made_leaves_nothing(tmp_path, monkeypatch):
    for name in ("m" * 254, "m" * 300, "m\0"):
        with pytest.raises(opruntime.Error, match="cannot be written"):
            save(1, tmp_path / name)

    def exhausted(descriptor):
        raise MemoryError

    monkeypatch.setattr(os, "fsync", exhausted)
    with pytest.raises(opruntime.Error, match="not enough memory"):
        save(1, tmp_path / "m.onnx")
    assert names(tmp_path) == []


def write_model(path, location, count=2):
    model = parse("g () => (float[?] w) {}")
    entries = [{"key": "location", "value": location}]
    model.graph.initializer.add(name="w", data_type=1, dims=[count], data_location=1, external_data=entries)
    path.write_bytes(model.SerializeToString())
    return path


@posix
@pytest.mark.parametrize(
    ("location", "name", "count"),
    [("w:0", "w:0", 2), ("empty", "empty", 0), ("sub\\w", "sub/w", 2), ("./sub/../w", "w", 2)],
)
def test_locations(tmp_path, location, name, count):
    (tmp_path / "sub").mkdir()
    (tmp_path / name).write_bytes(np.ones(count, np.float32).tobytes())
    assert run(write_model(tmp_path / "m.onnx", location, count))[0].tolist() == [1] * count


@posix
@pytest.mark.parametrize("model_is_shared", [False, True])
def test_the_hugging_face_cache_with_its_shared_store(tmp_path, model_is_shared):
    snapshot, blobs = tmp_path / "models--a--b/snapshots/abc", tmp_path / "models--a--b/blobs"
    store = tmp_path / "blobs/1a"
    for folder in (snapshot, blobs, store):
        folder.mkdir(parents=True)
    model, data, foreign = ("1a" + digit * 62 for digit in "012")
    for file in (store / data, store / foreign, tmp_path / "token"):
        file.write_bytes(np.ones(2, np.float32).tobytes())
    if model_is_shared:
        (blobs / "model").symlink_to(f"../../blobs/1a/{model}")
    (blobs / "data").symlink_to(f"../../blobs/1a/{data}")
    (blobs / "token").symlink_to("../../token")
    (snapshot / "foreign").symlink_to(store / foreign)
    for name in ("model", "data", "token"):
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    assert run(write_model(snapshot / "model", "data"))[0].tolist() == [1, 1]
    for location in ("token", "foreign", foreign):
        with pytest.raises(opruntime.Error, match=r"outside the model's folder|is missing"):
            opruntime.load(write_model(snapshot / "model", location))
