"""`opruntime grad` and `opruntime convert`, the commands that write a model."""

from __future__ import annotations

import enum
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


class Kind(enum.StrEnum):
    grad = "grad"
    jvp = "jvp"
    jacobian = "jacobian"
    hessian = "hessian"


def grad(
    model: options.Model,
    output: Output,
    of: Annotated[
        list[str] | None,
        typer.Option(
            "--of",
            metavar="NAME[=SEED]",
            help="The value to differentiate, seeded with ones or by a new input SEED. Repeatable.",
        ),
    ] = None,
    wrt: Annotated[
        list[str] | None,
        typer.Option(
            "--wrt",
            metavar="NAME[=TANGENT]",
            help="An input, weight or intermediate value; for jvp, with its tangent's new input. Repeatable.",
        ),
    ] = None,
    kind: Annotated[Kind, typer.Option("--kind", help="Which derivative to write.")] = Kind.grad,
    vmap: Annotated[
        list[str] | None,
        typer.Option("--vmap", metavar="INPUT", help="Then map over a new first axis of this input. Repeatable."),
    ] = None,
    opset: options.Opset = None,
    shapes: options.Shapes = None,
    init: options.Init = None,
) -> None:
    """Write a model's gradients, JVP, Jacobian or Hessian as standard ONNX, for one example or mapped over many."""
    only_maps = vmap and not of and not wrt and kind is Kind.grad
    if not only_maps and not (of and wrt):
        raise typer.BadParameter("give both --of and --wrt, or --vmap alone")
    options.check_output(output, model, init)
    graph = options.load_graph(model, init, shapes)
    with terminal.working("Differentiating"):
        if of and wrt:
            targets, sources = _names(graph, "--of", of, kind, Kind.grad), _names(graph, "--wrt", wrt, kind, Kind.jvp)
            graph = getattr(opruntime, kind)(graph, of=targets, wrt=sources)
        if vmap:
            graph = opruntime.vmap(graph, vmap)
    _save(graph, output, opset)


def _names(graph: Graph, option: str, texts: Sequence[str], kind: Kind, seeded_by: Kind) -> list[str] | dict[str, str]:
    seeded = [text.rpartition("=") for text in texts if "=" in text and text not in graph.values]
    if seeded and kind is not seeded_by:
        raise Error(f"{option} takes a seed input only with --kind {seeded_by}")
    if seeded and len(seeded) < len(texts):
        raise Error(f"give a seed input to every {option}, as in {option} y=dy, or to none")
    return {name: seed for name, _, seed in seeded} or list(texts)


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
