"""From process start to the first result of ResNet-50, against ONNX Runtime."""

from benchmarks import command, runtimes
from benchmarks.fresh_process import compare_processes
from benchmarks.models import MODELS
from benchmarks.results import Row

IS_WARM = {"resnet50, warm kernel cache": True, "resnet50, no kernel cache": False}


def measure(name: str, quick: bool) -> Row:
    checked = [MODELS["resnet50"].feeds()]
    return compare_processes(
        name, "first_result", "resnet50", runtimes.ORT, rounds=1 if quick else 3, warm=IS_WARM[name], checked=checked
    )


BENCHMARK = command.Benchmark("Start-up", "≥ 0.5× with a warm cache, ≥ 0.125× with none", IS_WARM, measure)

if __name__ == "__main__":
    command.main(__doc__, BENCHMARK)
