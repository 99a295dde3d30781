"""Check that every model agrees with ONNX Runtime on two inputs, of different shapes where sizes are dynamic."""

import math
import tempfile
from pathlib import Path

import onnx

from benchmarks import checks, runtimes
from benchmarks.models import MODELS, Workload
from benchmarks.timing import Schedule, best_medians, relative_error

SCHEDULE = Schedule(rounds=2, block_seconds=0.1, min_calls=1)

# Kokoro takes the phase of an STFT, which jumps by 2π on a last-bit difference: ONNX Runtime's waveform changes by 60%
# and more with its optimiser off, but by 1e-5 with this value held fixed. So both runtimes are given the same one.
# The nodes that lead only to this value are then checked for nothing but a finite waveform of the right shape.
UNSTABLE_VALUES = {"kokoro": "/decoder/decoder/generator/Concat_3_output_0"}


def errors_with_value_fixed(workload: Workload, value: str) -> list[float]:
    """The errors when the nodes that read `value` are fed the one that ONNX Runtime computed."""
    model = onnx.load(workload.path())
    model.graph.output.append(onnx.helper.make_tensor_value_info(value, onnx.TensorProto.FLOAT, None))
    exposed = runtimes.onnx_runtime(model.SerializeToString())
    all_feeds = [feeds | {"fixed": exposed(feeds)[-1]} for feeds in map(workload.feeds, (0, 1))]
    model.graph.output.pop()

    sizes = [None] * all_feeds[0]["fixed"].ndim
    model.graph.input.append(onnx.helper.make_tensor_value_info("fixed", onnx.TensorProto.FLOAT, sizes))
    for node in model.graph.node:
        node.input[:] = ["fixed" if name == value else name for name in node.input]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "fixed.onnx"
        onnx.save(model, path)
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
