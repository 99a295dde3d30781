"""`opruntime run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import opruntime
from opruntime.cli import options, terminal

_SHOWN_ITEMS = 6


def run(
    model: options.Model,
    inputs: options.Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the results: .npz, or for one tensor .npy or .pb."),
    ] = None,
    fetch: Annotated[
        list[str] | None,
        typer.Option("--fetch", metavar="NAME", help="Compute this value in place of the outputs. Repeatable."),
    ] = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    init: options.Init = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    kernels: options.Kernels = options.Tier.auto,
    timeout: Annotated[
        float | None, typer.Option("--timeout", min=0, metavar="SECONDS", help="Give up on a run that takes longer.")
    ] = None,
) -> None:
    """Run a model, and summarise or save its outputs."""
    from opruntime.runtime.feeds import describe
    from opruntime.tools import tensor_files

    graph = options.load_graph(model, init, shapes)
    names = list(dict.fromkeys(fetch or (value.name for value in graph.outputs)))
    values = [graph.value(name) for name in names]
    if output is not None:
        options.check_output(output, model, init, *(path for _, path in options.input_files(graph, inputs)))
        tensor_files.check_destination(output, values)
    feeds = options.get_feeds(graph, inputs, dims, seed)
    with terminal.working("Running"):
        session = opruntime.Session(graph, threads, kernels.value)
        results = dict(zip(names, session.run(names, feeds, timeout=timeout)))
    if output is not None:
        tensor_files.write_values(output, results)
    rows = [(name, "empty" if data is None else describe(data), _summary(data)) for name, data in results.items()]
    terminal.table(("Output", "Type", "Values"), rows)
    if output is not None:
        terminal.say()
        terminal.say(f"Wrote {output}")


def _summary(data: Any) -> str:
    import numpy as np

    from opruntime.tools.tensor_files import flattened, portable

    if not isinstance(data, np.ndarray):
        parts = [f"{key}: {_summary(array)}" for key, array in flattened("", data)]
        return "; ".join(part.lstrip(".") for part in parts[:2]) + "; ..." * (len(parts) > 2)
    cells = portable(data).ravel()
    if cells.size <= _SHOWN_ITEMS or cells.dtype.kind not in "fiu":
        items = [f"{x:.6g}" if isinstance(x, float | complex) else f"{x!r:.40}" for x in cells[:_SHOWN_ITEMS].tolist()]
        return ", ".join(items) + ", ..." * (cells.size > _SHOWN_ITEMS)
    finite = cells[np.isfinite(cells)]
    with np.errstate(all="ignore"):
        figures = {"min": finite.min(), "mean": finite.mean(dtype=float), "max": finite.max()} if finite.size else {}
    counts = {"NaN": np.count_nonzero(np.isnan(cells)), "infinite": np.count_nonzero(np.isinf(cells))}
    parts = [f"{name} {figure:.6g}" for name, figure in figures.items()]
    return ", ".join(parts + [f"{count:,} {name}" for name, count in counts.items() if count])
