"""Installed outside the checkout, from a wheel and from a git URL, the command runs a model."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opruntime

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def as_wheel(source):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    (wheel,) = (source / "dist").glob("*.whl")
    return wheel


def as_git_url(source):
    if shutil.which("git") is None:
        pytest.skip("git is not installed")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment["GIT_CONFIG_GLOBAL"] = os.devnull
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Add everything"]):
        call("git", *arguments, cwd=source, env=environment)
    return f"git+{source.as_uri()}"


def package_files(folder):
    files = (path for path in (folder / "opruntime").rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in files if "__pycache__" not in path.parts}


@pytest.mark.parametrize("publish", [as_wheel, as_git_url])
def test_the_installed_command_runs_a_model(publish, tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    for folder in ("opruntime", "schemas"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    call(sys.executable, "-m", "pip", "install", *offline, "--target", target, publish(source))
    assert package_files(target) == package_files(source)

    b = opruntime.Builder()
    image = b.input("x", np.float32, ["batch", 4, 64, 64])
    opruntime.save(b.build(y=b.AveragePool(image, kernel_shape=[2, 2], strides=[2, 2])), tmp_path / "model.onnx")
    x = np.random.default_rng(0).random((1, 4, 64, 64), np.float32)
    np.save(tmp_path / "x.npy", x)

    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(target)}}
    assert call(sys.executable, "-c", "import opruntime; print(opruntime.__file__)", **outside).startswith(str(target))
    call(target / "bin" / "opruntime", "run", "model.onnx", "--input", "x=x.npy", "--output", "y.npz", **outside)
    expected = x.reshape(1, 4, 32, 2, 32, 2).mean((3, 5))
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["y"], expected, atol=1e-6)
