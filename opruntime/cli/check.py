"""`opruntime check`."""

from pathlib import Path
from typing import Annotated

import typer

from opruntime.cli import options, terminal
from opruntime.errors import Error


def check(
    model: Annotated[
        Path,
        typer.Argument(metavar="MODEL", help="An ONNX model, a Caffe2 predict net, or a folder with a model.onnx."),
    ],
    data: Annotated[
        Path | None,
        typer.Option(
            "--data", "--test-data", metavar="FOLDER", help="Saved ONNX test data: a test_data_set_0, or its parent."
        ),
    ] = None,
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Also check gradients against finite differences.")
    ] = False,
    wrt: Annotated[
        list[str] | None,
        typer.Option("--wrt", metavar="NAME", help="Check this gradient, not every input's and weight's. Repeatable."),
    ] = None,
    tolerance: Annotated[
        float,
        typer.Option("--tolerance", min=0, metavar="X", help="The error allowed, as a share of the largest entry."),
    ] = 1e-3,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    init: options.Init = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
) -> None:
    """Check the optimised plan against the NumPy one and saved data, and look for NaN."""
    from opruntime.tools import checking, saved_data

    if (model / "model.onnx").is_file():
        if data is None and not (inputs or dims) and saved_data.data_sets(model):
            data = model
        model = model / "model.onnx"
    if data is not None and (inputs or dims):
        raise Error("saved test data has its own inputs, so --data cannot go with --input or --dim")
    folders = [] if data is None else saved_data.data_sets(data)
    if data is not None and not folders:
        raise Error(f"{str(data)!r} holds no test data, such as input_0.pb or test_data_set_0/input_0.pb")
    graph = options.load_graph(model, init, shapes)
    cases = [saved_data.read_case(graph, folder) for folder in folders]
    cases = cases or [saved_data.Case("", options.get_feeds(graph, inputs, dims, seed))]

    with terminal.working("Planning"):
        checker = checking.Checker(graph, tolerance, threads)
    all_passed = True
    for case in cases:
        with terminal.working("Checking"):
            findings = list(checker.check(case))
        if gradients or wrt:
            with terminal.working("Checking gradients"):
                findings.append(checker.check_gradients(case, wrt or None))
        for finding in findings:
            verdict, style = ("ok", "green") if finding.passed else ("FAILED", "bold red")
            terminal.say(f"{verdict:8}{case.name and f'{case.name}: '}{finding.message}", style)
            all_passed &= finding.passed
    if not all_passed:
        raise typer.Exit(1)
