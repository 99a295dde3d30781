"""scikit-learn pipelines on a batch of 2,000 rows, against ONNX Runtime."""

import numpy as np

from benchmarks import command, runtimes
from benchmarks.results import Row
from benchmarks.sources.pipelines import PIPELINES
from benchmarks.timing import Outputs, Schedule, compare, on_feeds, relative_error

SCHEDULE = Schedule(rounds=3, block_seconds=0.1, min_calls=3)
FITTED_ROWS, FED_ROWS = 1000, 2000


def _error(actual: Outputs, expected: Outputs) -> float:
    """Of the scores alone: where two classes tie, ONNX Runtime's label depends on how its threads split the sum."""

    def scores(outputs: Outputs) -> Outputs:
        last = outputs[-1]
        return [np.array([list(row.values()) for row in last]) if isinstance(last, list) else last]

    return relative_error(scores(actual), scores(expected))


def measure(name: str, quick: bool) -> Row:
    import opruntime

    model, feeds = PIPELINES[name](FITTED_ROWS, FED_ROWS)
    ours = on_feeds(lambda: runtimes.our_graph(opruntime.load(model)), feeds)
    peers = {runtimes.ORT: on_feeds(lambda: runtimes.onnx_runtime(model.SerializeToString()), feeds)}
    return compare(name, ours, peers, SCHEDULE.shortened(quick), error_of=_error)


BENCHMARK = command.Benchmark("scikit-learn pipelines", "none below 1×", PIPELINES, measure)

if __name__ == "__main__":
    command.main(__doc__, BENCHMARK)
