"""Run every benchmark and write one JSON file, for `python -m benchmarks.report`."""

from pathlib import Path

from benchmarks import (
    command,
    converted,
    core,
    decoders,
    derivatives,
    inference,
    loops,
    lora,
    memory,
    mixed_lengths,
    operators,
    pipelines,
    scaling,
    startup,
    training,
)

command.main(
    __doc__,
    core.BENCHMARK,
    *inference.BENCHMARKS,
    converted.BENCHMARK,
    *decoders.BENCHMARKS,
    operators.BENCHMARK,
    *loops.BENCHMARKS,
    pipelines.BENCHMARK,
    training.BENCHMARK,
    *lora.BENCHMARKS,
    derivatives.BENCHMARK,
    mixed_lengths.BENCHMARK,
    scaling.BENCHMARK,
    *startup.BENCHMARKS,
    memory.BENCHMARK,
    default_json=Path("build/benchmarks.json"),
)
