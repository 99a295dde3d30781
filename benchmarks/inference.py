"""Whole models at batch 1, against ONNX Runtime and OpenVINO."""

from benchmarks import command, runtimes
from benchmarks.models import MAIN_MODELS, MODELS, OTHER_KINDS
from benchmarks.results import Row
from benchmarks.timing import Schedule, compare, on_feeds

SCHEDULE = Schedule(rounds=5, block_seconds=0.2, min_calls=3)


def measure(name: str, quick: bool) -> Row:
    workload = MODELS[name]
    path, feeds = workload.path(), workload.feeds()
    peers = {
        runtimes.ORT: on_feeds(lambda: runtimes.onnx_runtime(path), feeds),
        runtimes.OPENVINO: on_feeds(lambda: runtimes.openvino(path, feeds), feeds),
    }
    ours = on_feeds(lambda: runtimes.ours(path), feeds)
    return compare(name, ours, peers, SCHEDULE.shortened(quick), tolerance=workload.tolerance)


BENCHMARKS = (
    command.Benchmark("Models", "mean ≥ 1.35× with AVX2, ≥ 1.5× with AVX-512, none below 1.1×", MAIN_MODELS, measure),
    command.Benchmark("Other kinds of model", "1×", OTHER_KINDS, measure),
)

if __name__ == "__main__":
    command.main(__doc__, *BENCHMARKS)
