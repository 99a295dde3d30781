"""`opruntime profile`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import opruntime
from opruntime.cli import options, terminal

if TYPE_CHECKING:
    from opruntime.tools.profiling import Row

_FIGURES = ("Calls", "ms", "Share", "Speed")
_COMPUTE_BOUND = 2  # FLOPs for each byte moved, above which arithmetic says more about a step than memory does


def profile(
    model: options.Model,
    runs: Annotated[int, typer.Option("--runs", min=1, metavar="N", help="Take the median of this many runs.")] = 7,
    top: Annotated[int, typer.Option("--top", min=0, metavar="N", help="List the N slowest nodes; 0 lists all.")] = 15,
    trace: Annotated[
        Path | None, typer.Option("--trace", metavar="FILE", help="Write a Chrome trace of the last run.")
    ] = None,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    init: options.Init = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    kernels: options.Kernels = options.Tier.auto,
) -> None:
    """Show where a run's time goes, by operator and by node."""
    from opruntime.formats import files
    from opruntime.tools import profiling

    graph = options.load_graph(model, init, shapes)
    if trace is not None:
        options.check_output(trace, model, init, *(path for _, path in options.input_files(graph, inputs)))
    feeds = options.get_feeds(graph, inputs, dims, seed)
    with terminal.working("Planning"):
        profiler = profiling.Profiler(graph, opruntime.Session(graph, threads, kernels.value), feeds)
    for _ in terminal.rounds("Timing", runs):
        profiler.measure()
    result = profiler.result()
    if trace is not None:
        with files.replacing(trace) as stream:
            stream.write(json.dumps(result.chrome_trace()).encode())

    steps, total = result.steps, sum(step.seconds for step in result.steps)
    terminal.say(
        f"A run takes {result.seconds * 1e3:.3f} ms, the median of {runs}. "
        f"Timed one by one, its {len(steps):,} steps take {total * 1e3:.3f} ms."
    )
    operators = [(row.operator, row.tier, *_figures(row, total)) for row in result.by_operator()]
    terminal.table(("Operator", "Tier", *_FIGURES), operators, _FIGURES)
    nodes = [(row.nodes, row.operator, row.tier, *_figures(row, total)[1:]) for row in steps[: top or None]]
    terminal.table(("Node", "Operators", "Tier", *_FIGURES[1:]), nodes, _FIGURES)
    if len(nodes) < len(steps):
        terminal.say(f"... and {len(steps) - len(nodes):,} more; --top 0 lists all")
    if trace is not None:
        terminal.say(f"Wrote {trace}; open it in chrome://tracing or Perfetto")


def _figures(row: Row, total: float) -> Sequence[str]:
    amount, unit = (row.flops, "GFLOP/s") if row.flops > _COMPUTE_BOUND * row.bytes else (row.bytes, "GB/s")
    speed = f"{amount / row.seconds / 1e9:.1f} {unit}" if amount and row.seconds else ""
    return f"{row.calls:,}", f"{row.seconds * 1e3:.3f}", f"{row.seconds / (total or 1):.1%}", speed
