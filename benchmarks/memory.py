"""Peak resident memory of a process that loads a model and runs it three times. Linux only."""

from benchmarks import command, runtimes
from benchmarks.fresh_process import compare_processes
from benchmarks.results import Row

PEERS = {"inference": runtimes.ORT, "training": runtimes.PYTORCH}
ROWS = ["resnet50 inference", "vit inference", "resnet50 training", "minilm training"]


def measure(name: str, quick: bool) -> Row:
    model, work = name.split()
    # Peaks hardly vary, so one round is enough. An empty kernel cache counts the compiler's memory too.
    return compare_processes(name, f"{work}_memory", model, PEERS[work], rounds=1, warm=False)


BENCHMARK = command.Benchmark("Peak memory", "≥ 0.8× for inference, ≥ 1× for training", ROWS, measure, unit="MB")

if __name__ == "__main__":
    command.main(__doc__, BENCHMARK)
