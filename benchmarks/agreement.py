"""Check that every model agrees with ONNX Runtime on two inputs, of different shapes where sizes are dynamic."""

from benchmarks import checks, runtimes
from benchmarks.models import MODELS
from benchmarks.timing import Schedule, best_medians, relative_error

SCHEDULE = Schedule(rounds=2, block_seconds=0.1, min_calls=1)


def check(name: str) -> tuple[bool, str]:
    workload = MODELS[name]
    ours, theirs = runtimes.ours(workload.path()), runtimes.onnx_runtime(workload.path())
    feeds = workload.feeds()
    errors = [relative_error(ours(inputs), theirs(inputs)) for inputs in (feeds, workload.feeds(1))]
    times = best_medians({"ours": lambda: ours(feeds), "theirs": lambda: theirs(feeds)}, SCHEDULE)
    return max(errors) <= workload.tolerance, (
        f"errors {errors[0]:.1e} and {errors[1]:.1e} (limit {workload.tolerance:.0e}), "
        f"{times['theirs'] / times['ours']:.2f}× the speed of {runtimes.ORT}"
    )


if __name__ == "__main__":
    checks.main(__doc__, MODELS, check)
