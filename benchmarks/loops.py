"""Loops of many small turns, and recurrent layers, against ONNX Runtime on the same exported file."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import opruntime
from benchmarks import command, runtimes
from benchmarks.results import Row
from benchmarks.timing import Schedule, compare, on_feeds

SCHEDULE = Schedule(rounds=4, block_seconds=0.2)
TURNS = 300

Case = tuple[opruntime.Graph, dict[str, np.ndarray]]


def _random(*shape: int, fan_in: int = 1) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * fan_in**-0.5


def scan(batch: int, width: int) -> Case:
    """A tanh cell along a sequence."""
    b = opruntime.Builder()
    start, x = b.input("h", np.float32, ["batch", width]), b.input("x", np.float32, ["steps", "batch", width])
    body = b.subgraph()
    h, row = (body.input(name, np.float32, ["batch", width]) for name in ("state", "row"))
    h = body.Tanh(h @ _random(width, width, fan_in=2 * width) + row)
    last, y = b.Scan(start, x, body=body.build(h, body.Identity(h)), num_scan_inputs=1)
    return b.build(last=last, y=y), {"h": _random(batch, width), "x": _random(TURNS, batch, width)}


def loop(width: int, stops_itself: bool) -> Case:
    """The same cell, which gathers its own row. The trip count is fed, or else the body's condition ends it."""
    b = opruntime.Builder()
    start, x = b.input("h", np.float32, [1, width]), b.input("x", np.float32, ["steps", 1, width])
    trips = b.input("trips", np.int64, [])
    body = b.subgraph()
    turn, going = body.input("turn", np.int64, []), body.input("going", np.bool_, [])
    h = body.input("state", np.float32, [1, width])
    h = body.Tanh(h @ _random(width, width, fan_in=2 * width) + body.Gather(x, turn))
    going = turn + 1 < trips if stops_itself else body.Identity(going)
    last, y = b.Loop(2**63 - 1 if stops_itself else trips, True, start, body=body.build(going, h, body.Identity(h)))
    return b.build(last=last, y=y), {"h": _random(1, width), "x": _random(TURNS, 1, width), "trips": np.array(TURNS)}


def recurrent(kind: str, steps: int, batch: int, width: int, directions: int) -> Case:
    b, rows = opruntime.Builder(), width * (4 if kind == "LSTM" else 3)
    w, r = _random(2, directions, rows, width, fan_in=3 * width)
    options: dict[str, Any] = {"linear_before_reset": 1} if kind == "GRU" else {}
    options |= {"hidden_size": width, "direction": "bidirectional" if directions == 2 else "forward"}
    x = b.input("x", np.float32, ["steps", "batch", width])
    y = getattr(b, kind)(x, w, r, _random(directions, 2 * rows, fan_in=100), **options)[0]
    return b.build(y=y), {"x": _random(steps, batch, width)}


LOOPS: dict[str, Callable[[], Case]] = {
    "Scan, 300 turns of 1 × 32": partial(scan, 1, 32),
    "Scan, 300 turns of 8 × 128": partial(scan, 8, 128),
    "Loop, 300 turns of 1 × 32": partial(loop, 32, False),
    "Loop with an exit, 300 turns of 1 × 32": partial(loop, 32, True),
}
LAYERS: dict[str, Callable[[], Case]] = {
    "LSTM, two-way, batch 32": partial(recurrent, "LSTM", 100, 32, 256, 2),
    "GRU, two-way, batch 32": partial(recurrent, "GRU", 100, 32, 256, 2),
    "LSTM, batch 1": partial(recurrent, "LSTM", 200, 1, 128, 1),
    "GRU, batch 1": partial(recurrent, "GRU", 200, 1, 128, 1),
}


def measure(name: str, quick: bool) -> Row:
    graph, feeds = (LOOPS | LAYERS)[name]()
    model = opruntime.to_onnx(graph).SerializeToString()
    ours = on_feeds(lambda: runtimes.our_graph(opruntime.load(model)), feeds)
    peers = {runtimes.ORT: on_feeds(lambda: runtimes.onnx_runtime(model), feeds)}
    return compare(name, ours, peers, SCHEDULE.shortened(quick))


BENCHMARKS = (
    command.Benchmark("Loops of small turns", "≥ 1.5×", LOOPS, measure),
    command.Benchmark("Recurrent layers", "≥ 1×", LAYERS, measure),
)

if __name__ == "__main__":
    command.main(__doc__, *BENCHMARKS)
