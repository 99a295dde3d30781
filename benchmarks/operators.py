"""Single operators outside the hot kinds, each at a size from a model that uses it, against ONNX Runtime."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import command, runtimes
from benchmarks.results import Row
from benchmarks.timing import Outputs, Schedule, compare, on_feeds, relative_error

SCHEDULE = Schedule(rounds=3, block_seconds=0.04, min_calls=3)

Case = tuple[Any, ...]  # a function of a Builder and the inputs, then the arrays to feed


def normal(*shape: int, dtype: type = np.float32) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def uniform(low: float, high: float, *shape: int) -> np.ndarray:
    return np.random.default_rng(shape).uniform(low, high, shape).astype(np.float32)


def indices(stop: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(0, stop, shape)


def boxes(count: int, side: float) -> np.ndarray:
    corners = uniform(0, 0.7 * side, count, 2)
    return np.hstack([corners, corners + uniform(0.03 * side, 0.3 * side, 2, count).T])


def node(operator: str, *fed: np.ndarray, then: tuple[Any, ...] = (), **attributes: Any) -> Case:
    """One node, whose first inputs are fed and the others constant."""
    return (lambda b, *inputs: getattr(b, operator)(*inputs, *then, **attributes), *fed)


def _unpooling(channels: int, side: int) -> Case:
    corners = np.arange(channels * side * side).reshape(1, channels, side, side)[:, :, ::2, ::2]
    winners = corners + np.array([0, 1, side, side + 1])[indices(4, *corners.shape)]
    return node("MaxUnpool", normal(*corners.shape), winners, kernel_shape=[2, 2], strides=[2, 2])


def _suppression(count: int, classes: int, most: int, overlap: float, least_score: float) -> Case:
    limits = np.array([most]), np.float32([overlap]), np.float32([least_score])
    return node("NonMaxSuppression", boxes(count, 640)[None], uniform(0, 1, 1, classes, count) ** 8, then=limits)


def _deformable(channels: int, side: int) -> Case:
    weight = normal(channels, channels, 3, 3)
    feeds = normal(1, channels, side, side), normal(1, 18, side, side), uniform(0, 1, 1, 9, side, side)
    return (lambda b, x, offset, mask: b.DeformConv(x, weight, offset, None, mask, pads=[1] * 4), *feeds)


def _recurrent(operator: str, gates: int) -> Case:
    weights = normal(1, gates * 256, 128) / 16, normal(1, gates * 256, 256) / 16
    return node(operator, normal(100, 1, 128), then=weights, hidden_size=256)


def _loop(b: Any, x: Any) -> Any:
    body = b.subgraph()
    body.input("turn", np.int64, [])
    goes_on, state = body.input("goes_on", bool, []), body.input("state", np.float32, [1, 64])
    step = body.finish([body.Identity(goes_on), body.Tanh(state @ (normal(64, 64) / 16) + 0.5)])
    return b.Loop(np.array(300), np.array(True), x, body=step)


def _scan(b: Any, first: Any, rows: Any) -> Any:
    body = b.subgraph()
    state, row = (body.input(name, np.float32, [1, 64]) for name in ("state", "row"))
    following = body.Tanh(state @ (normal(64, 64) / 16) + row)
    return b.Scan(first, rows, body=body.finish([following, body.Identity(following)]), num_scan_inputs=1)


CASES: dict[str, Callable[[], Case]] = {
    "GatherElements, relative attention": lambda: node(
        "GatherElements", normal(12, 128, 512), indices(512, 12, 128, 128), axis=2
    ),
    "GatherElements, neighbours": lambda: node("GatherElements", normal(4096, 64), indices(4096, 8192, 64), axis=0),
    "GatherND, masked tokens": lambda: node("GatherND", normal(8, 512, 768), indices(512, 8, 80, 1), batch_dims=1),
    "GridSample, optical flow": lambda: node("GridSample", normal(1, 3, 256, 448), uniform(-1, 1, 1, 256, 448, 2)),
    "GridSample, deformable attention": lambda: node("GridSample", normal(8, 32, 40, 40), uniform(-1, 1, 8, 300, 4, 2)),
    "RoiAlign, box head": lambda: node(
        "RoiAlign",
        normal(1, 256, 50, 50),
        boxes(200, 50),
        indices(1, 200),
        output_height=7,
        output_width=7,
        sampling_ratio=2,
    ),
    "DeformConv, backbone": lambda: _deformable(64, 56),
    "Compress, kept rows": lambda: node("Compress", normal(25200, 85), normal(25200) > 0, axis=0),
    "NonZero, mask": lambda: node("NonZero", normal(512, 512) > 1),
    "ScatterElements, messages": lambda: node(
        "ScatterElements", normal(2708, 64), indices(2708, 10556, 1).repeat(64, 1), normal(10556, 64), reduction="add"
    ),
    "ScatterND, pillars": lambda: node(
        "ScatterND", normal(53568, 64), np.arange(0, 48000, 4)[:, None], normal(12000, 64)
    ),
    "MaxUnpool, segmentation": lambda: _unpooling(64, 112),
    "Col2Im, overlapping patches": lambda: node(
        "Col2Im", normal(1, 64 * 9, 56 * 56), then=([56, 56], [3, 3]), pads=[1] * 4
    ),
    "CumSum, last axis": lambda: node("CumSum", normal(8, 32000), then=(1,)),
    "CumSum, outer axis": lambda: node("CumSum", normal(1, 1024, 512), then=(1,)),
    "TopK, vocabulary": lambda: node("TopK", normal(1, 50257), then=([50],)),
    "TopK, proposals": lambda: node("TopK", normal(1, 120000), then=([1000],)),
    "TopK, neighbours": lambda: node("TopK", normal(1024, 1024), then=([20],)),
    "TopK, experts": lambda: node("TopK", normal(1024, 64), then=([4],)),
    "ArgMax, vocabulary": lambda: node("ArgMax", normal(16, 50257), axis=1),
    "ArgMax, segmentation": lambda: node("ArgMax", normal(1, 21, 256, 256), axis=1),
    "NonMaxSuppression, proposals": lambda: _suppression(3000, 1, 1000, 0.7, 0),
    "NonMaxSuppression, 80 classes": lambda: _suppression(8400, 80, 100, 0.45, 0.8),
    "Tanh, float64": lambda: node("Tanh", normal(512, 512, dtype=np.float64)),
    "Exp, float64": lambda: node("Exp", normal(512, 512, dtype=np.float64)),
    "Pow, gamma": lambda: node("Pow", uniform(0, 1, 3, 256, 256), then=(2.2,)),
    "Atan, phase": lambda: node("Atan", normal(513, 400)),
    "Mod, int64": lambda: node("Mod", indices(10**6, 100000), then=(91,)),
    "Trilu, causal mask": lambda: node("Trilu", normal(1024, 1024)),
    "Tile, shared heads": lambda: node("Tile", normal(1, 4, 1, 512, 64), then=([1, 1, 8, 1, 1],)),
    "OneHot, labels": lambda: node("OneHot", indices(1000, 512), then=(np.array(1000), np.float32([0, 1]))),
    "DepthToSpace, super-resolution": lambda: node("DepthToSpace", normal(1, 48, 128, 128), blocksize=4, mode="CRD"),
    "Resize, cubic": lambda: node(
        "Resize", normal(1, 3, 224, 224), then=(None, np.float32([1, 1, 2, 2])), mode="cubic"
    ),
    "LRN, early layer": lambda: node("LRN", normal(1, 96, 55, 55), size=5),
    "STFT, speech": lambda: node("STFT", normal(1, 48000, 1), then=(np.array(160), np.hanning(512).astype(np.float32))),
    "MatMul, one row": lambda: node("MatMul", normal(1, 2048), then=(normal(2048, 2048),)),
    "LSTM, 100 steps": lambda: _recurrent("LSTM", 4),
    "GRU, 100 steps": lambda: _recurrent("GRU", 3),
    "Loop, 300 small turns": lambda: (_loop, normal(1, 64)),
    "Scan, 300 small turns": lambda: (_scan, normal(1, 64), normal(300, 1, 64)),
}


def _error(actual: Outputs, expected: Outputs) -> float:
    """Indices must be the same."""
    is_exact = all(np.array_equal(got, want) for got, want in zip(actual, expected) if want.dtype.kind == "i")
    return relative_error(actual, expected) if is_exact else np.inf


def model(case: Case) -> tuple[bytes, runtimes.Feeds]:
    import opruntime

    b, (function, *arrays) = opruntime.Builder(), case
    feeds = {f"x{position}": array for position, array in enumerate(arrays)}
    outputs = function(b, *(b.input(name, array.dtype, array.shape) for name, array in feeds.items()))
    graph = b.build(*outputs) if isinstance(outputs, tuple) else b.build(outputs)
    return opruntime.to_onnx(graph).SerializeToString(), feeds


def measure(name: str, quick: bool) -> Row:
    import opruntime

    file, feeds = model(CASES[name]())
    ours = on_feeds(lambda: runtimes.our_graph(opruntime.load(file)), feeds)
    peers = {runtimes.ORT: on_feeds(lambda: runtimes.onnx_runtime(file), feeds)}
    return compare(name, ours, peers, SCHEDULE.shortened(quick), error_of=_error)


BENCHMARK = command.Benchmark("Single operators", "geometric mean ≥ 2×, none below 0.9×", CASES, measure)

if __name__ == "__main__":
    command.main(__doc__, BENCHMARK)
