"""What only a real process shows: its imports, signals and pipes."""

import os
import signal
import subprocess
import sys

import pytest

COMMAND = [sys.executable, "-u", "-m", "opruntime"]


@pytest.mark.parametrize("arguments", ["-c import+opruntime", "-m opruntime --help", "-m opruntime run --help"])
def test_nothing_heavy_is_imported(arguments):
    command = [sys.executable, "-X", "importtime", *(word.replace("+", " ") for word in arguments.split())]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}
    assert "opruntime" in packages
    assert packages.isdisjoint({"numpy", "onnx", "llvmlite", "scipy", "google", "rich"})


def test_version_and_bad_usage(cli):
    assert cli("--version").out.startswith("opruntime 0.")
    assert "--kernels" in cli("run m.onnx --kernels gpu", status=2).err


def test_ctrl_c_stops_an_endless_loop_quietly(write_model):
    write_model("""g (float x) => (float y) { y = Loop ("", "", x) <
        body = b (int64 i, bool go, float a) => (bool on, float next) { on = Identity(go)  next = Neg(a) }> }""")
    with subprocess.Popen(
        [*COMMAND, "run", "m.onnx", "--timeout", "60"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    ) as process:
        assert process.stdout.readline().startswith(b"Made-up inputs")
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == (b"", 130)


@pytest.mark.parametrize("buffering", [[], ["-u"]])
def test_a_closed_pipe_ends_the_command_quietly(layer, buffering):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, *buffering, "-m", "opruntime", "inspect", "m.onnx"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert result.stderr == b""
