"""Peak resident memory of a process that takes three training steps, against PyTorch. Linux only."""

from benchmarks import command, runtimes
from benchmarks.fresh_process import compare_processes
from benchmarks.results import Row

ROWS = ["resnet50 training", "minilm training"]


def measure(name: str, quick: bool) -> Row:
    # Peaks hardly vary, so one round is enough. An empty kernel cache counts the compiler's memory too.
    return compare_processes(name, "training_memory", name.split()[0], runtimes.PYTORCH, rounds=1, warm=False)


BENCHMARK = command.Benchmark("Peak memory of training", "≥ 1×", ROWS, measure, unit="MB")

if __name__ == "__main__":
    command.main(__doc__, BENCHMARK)
