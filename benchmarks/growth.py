"""Whether time grows linearly with a graph's size, and memory stays flat under load. Linux only.

python -m benchmarks.growth [time] [runs] [sessions]
"""

import argparse
import gc
import mmap
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import opruntime

WIDTH = 16_384  # elements in each tensor, enough for code to be generated


def deep_chain(count: int) -> opruntime.Graph:
    b = opruntime.Builder()
    y = x = b.input("x", np.float32, ["batch", WIDTH])
    for _ in range(count // 2):
        y = b.Tanh(y + x)
    return b.build(y=y)


def wide_fan(count: int) -> opruntime.Graph:
    b = opruntime.Builder()
    x = b.input("x", np.float32, ["batch", WIDTH])
    return b.build(y=b.Sum(*(x * float(factor) for factor in range(2, count + 1))))


def stage_times(make: Callable[[int], opruntime.Graph], count: int) -> dict[str, float]:
    times = {}

    def timed(stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
        gc.collect()
        start = time.process_time()
        result = function(*arguments)
        times[stage] = time.process_time() - start
        return result

    model = timed("export", opruntime.to_onnx, timed("build", make, count)).SerializeToString()
    graphs = [timed("load", opruntime.load, model)]
    timed("plan, NumPy", opruntime.Session, graphs[0], None, "numpy")
    timed("plan, generated", opruntime.Session, graphs[0])
    timed("differentiate", opruntime.grad, graphs[0], "y", "x")
    timed("pickle and back", lambda: pickle.loads(pickle.dumps(graphs[0])))
    timed("drop", lambda: (graphs.clear(), gc.collect()))
    return times


def report_time(small: int, large: int) -> None:
    for make in (deep_chain, wide_fan):
        stage_times(make, 500)  # imports, and compiles the kernels
        before, after = stage_times(make, small), stage_times(make, large)
        print(f"\n{make.__name__:18}{small:8} nodes {large:8} nodes    ratio")
        for stage in before:
            print(f"{stage:18}{before[stage]:12.2f} s {after[stage]:12.2f} s {after[stage] / before[stage]:8.1f}")


def image_model(channels: int) -> opruntime.Graph:
    b, rng = opruntime.Builder(), np.random.default_rng(0)
    x = b.input("x", np.float32, ["batch", 16, "height", "width"])
    hidden = b.Relu(b.Conv(x, rng.random((32, 16, 3, 3), np.float32), pads=[1] * 4))
    pooled = b.AveragePool(hidden, kernel_shape=[2, 2], strides=[2, 2])
    return b.build(y=b.Softmax(b.Conv(pooled, rng.random((channels, 32, 1, 1), np.float32)), axis=1))


def changing_runs(count: int) -> Iterator[object]:
    session, rng = opruntime.Session(image_model(32)), np.random.default_rng(0)
    for _ in range(count):
        yield session.run(None, {"x": np.ones((rng.integers(1, 4), 16, *rng.integers(2, 64, 2)), np.float32)})


def passing_sessions(count: int) -> Iterator[object]:
    for _ in range(count):
        yield opruntime.Session(image_model(16_384)).run(None, {"x": np.ones((1, 16, 4, 4), np.float32)})


def report_memory(title: str, steps: Iterable[object], count: int) -> None:
    peaks = [0] * 5
    for step, _ in enumerate(steps):
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        fifth = step * len(peaks) // count
        peaks[fifth] = max(peaks[fifth], resident)
    print(f"\nPeak MB in each fifth of {count:,} {title}:", *(peak >> 20 for peak in peaks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["runs", "sessions", "time"])
    parser.add_argument("--nodes", type=int, nargs=2, default=[5_000, 50_000])
    options = parser.parse_args()
    if "runs" in options.parts:
        report_memory("runs with changing shapes", changing_runs(10_000), 10_000)
    if "sessions" in options.parts:
        report_memory("sessions of 2 MB, made and dropped", passing_sessions(1_000), 1_000)
    if "time" in options.parts:
        report_time(*options.nodes)


if __name__ == "__main__":
    main()
