"""Small graphs that the Session's tests share, and a way to run a script in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import opruntime
from opruntime.runtime import program
from opruntime.runtime.executor.context import Resources
from opruntime.runtime.executor.weights import WeightStore

W = np.random.default_rng(0).standard_normal((48, 40), np.float32)


def layer():
    """hidden = x . w and y = Relu(hidden), for any number of rows."""
    b = opruntime.Builder()
    x = b.input("x", np.float32, ["rows", 48])
    return b.build(y=b.Relu(b.MatMul(x, b.constant(W, "w"), name="hidden")))


def rows(count, seed=0):
    return np.random.default_rng([seed, count]).standard_normal((count, 48), np.float32)


def layer_result(x):
    return np.maximum(x.astype(np.float64) @ W, 0)


def endless_loop():
    b = opruntime.Builder()
    x, body = b.input("x", np.float32, [4]), b.subgraph()
    body.input("iteration", np.int64, [])
    condition, state = body.input("condition", np.bool_, []), body.input("state", np.float32, [4])
    return b.build(y=b.Loop(None, b.input("go", np.bool_, []), x, body=body.build(condition, state)))


def numpy_kernel(node):
    """The node as a function of its input arrays."""
    return program.kernel_for(node, [None] * len(node.inputs), program.Settings("numpy", Resources(1, WeightStore())))


def run_script(source, **environment):
    """What the script prints. It must end cleanly, and with nothing on stderr."""
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout
