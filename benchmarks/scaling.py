"""Two threads against one."""

from benchmarks import command, runtimes
from benchmarks.inference import SCHEDULE
from benchmarks.models import MODELS
from benchmarks.results import Row
from benchmarks.timing import compare, on_feeds


def measure(name: str, quick: bool) -> Row:
    path, feeds = MODELS[name].path(), MODELS[name].feeds()
    one_thread = {"one thread": on_feeds(lambda: runtimes.ours(path, threads=1), feeds)}
    return compare(name, on_feeds(lambda: runtimes.ours(path), feeds), one_thread, SCHEDULE.shortened(quick))


BENCHMARK = command.Benchmark("Two threads against one", "≥ 1.8×", ["resnet50"], measure)

if __name__ == "__main__":
    command.main(__doc__, BENCHMARK)
