"""Check that every model agrees with ONNX Runtime on two inputs, of different shapes where sizes are dynamic."""

import math

from benchmarks import checks, pinning, runtimes
from benchmarks.models import MODELS, Workload
from benchmarks.timing import Schedule, best_medians, relative_error

SCHEDULE = Schedule(rounds=2, block_seconds=0.1, min_calls=1)

# Both runtimes are given the same one. The nodes that lead only to it are then checked for nothing but a finite output
# of the right shape.
UNSTABLE_VALUES = {"kokoro": pinning.KOKORO_PHASE}


def errors_with_value_fixed(workload: Workload, value: str) -> list[float]:
    """The errors when the nodes that read `value` are fed the one that ONNX Runtime computed."""
    all_feeds = pinning.with_values(workload.path(), [value], [workload.feeds(0), workload.feeds(1)])
    with pinning.pinned(workload.path(), [value], all_feeds[0]) as path:
        ours, theirs = runtimes.ours(path), runtimes.onnx_runtime(path)
        return [relative_error(ours(feeds), theirs(feeds)) for feeds in all_feeds]


def check(name: str) -> tuple[bool, str]:
    workload = MODELS[name]
    ours, theirs = runtimes.ours(workload.path()), runtimes.onnx_runtime(workload.path())
    feeds = workload.feeds()
    errors = [relative_error(ours(inputs), theirs(inputs)) for inputs in (feeds, workload.feeds(1))]
    remark = ""
    if name in UNSTABLE_VALUES and math.isfinite(max(errors)):
        remark = f"; errors are with its unstable value fixed, and reach {max(errors):.1e} without"
        errors = errors_with_value_fixed(workload, UNSTABLE_VALUES[name])
    times = best_medians({"ours": lambda: ours(feeds), "theirs": lambda: theirs(feeds)}, SCHEDULE)
    return max(errors) <= workload.tolerance, (
        f"errors {errors[0]:.1e} and {errors[1]:.1e} (limit {workload.tolerance:.0e}), "
        f"{times['theirs'] / times['ours']:.2f}× the speed of {runtimes.ORT}{remark}"
    )


if __name__ == "__main__":
    checks.main(__doc__, MODELS, check)
