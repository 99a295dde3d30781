"""`opruntime grad` and `opruntime convert`, the commands that write a model."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import opruntime
from opruntime.cli import options, terminal
from opruntime.errors import Error

if TYPE_CHECKING:
    from opruntime.ir import Graph

Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The ONNX model to write.")]


def grad(
    model: options.Model,
    of: Annotated[
        list[str],
        typer.Option(
            "--of",
            metavar="NAME[=SEED]",
            help="The value to differentiate, seeded with ones or by a new input SEED. Repeatable.",
        ),
    ],
    wrt: Annotated[
        list[str], typer.Option("--wrt", metavar="NAME", help="An input, weight or intermediate value. Repeatable.")
    ],
    output: Output,
    opset: options.Opset = None,
    shapes: options.Shapes = None,
    init: options.Init = None,
) -> None:
    """Write a model's gradient graph as standard ONNX."""
    options.check_output(output, model, init)
    graph = options.load_graph(model, init, shapes)
    with terminal.working("Differentiating"):
        backward = opruntime.grad(graph, of=_targets(graph, of), wrt=wrt)
    _save(backward, output, opset)


def _targets(graph: Graph, of: Sequence[str]) -> list[str] | dict[str, str]:
    seeded = [text.rpartition("=") for text in of if "=" in text and text not in graph.values]
    if seeded and len(seeded) < len(of):
        raise Error("give a seed input to every --of, as in --of y=dy, or to none")
    return {name: seed for name, _, seed in seeded} or list(of)


def convert(
    model: options.Model,
    output: Output,
    opset: options.Opset = None,
    shapes: options.Shapes = None,
    init: options.Init = None,
) -> None:
    """Write a Caffe2 net, or an ONNX model of any opset, as standard ONNX."""
    options.check_output(output, model, init)
    _save(options.load_graph(model, init, shapes), output, opset)


def _save(graph: Graph, output: Path, opset: int | None) -> None:
    from opruntime.tools.tensor_files import required_inputs

    with terminal.working("Saving"):
        opruntime.save(graph, output, opset)
    rows = [("input", value.name, str(value.type)) for value in required_inputs(graph)]
    rows += [("output", value.name, str(value.type)) for value in graph.outputs]
    terminal.say(f"Wrote {output}")
    terminal.table(("", "Name", "Type"), rows)
    _warn_of_unknown_ranks(graph)


def _warn_of_unknown_ranks(graph: Graph) -> None:
    from opruntime.formats.onnx.interface import output_types
    from opruntime.ir import TensorType

    written = [*((value, value.type) for value in graph.inputs), *zip(graph.outputs, output_types(graph))]
    if names := [value.name for value, type_ in written if isinstance(type_, TensorType) and type_.dims is None]:
        advice = " Give each input's shape with --shape."
        warnings.warn(
            f"the rank of {', '.join(map(repr, dict.fromkeys(names)))} is unknown. Runtimes accept such a "
            f"model, but ONNX's checker refuses it.{advice if any(v.name in names for v in graph.inputs) else ''}",
            stacklevel=1,
        )
