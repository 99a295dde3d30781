"""`opruntime draw`."""

from pathlib import Path
from typing import Annotated

import typer

from opruntime.cli import options, terminal
from opruntime.errors import Error

_SOURCES, _IMAGES = ("dot", "gv"), ("svg", "png", "pdf")


def draw(
    model: options.Model,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .dot file or, with Graphviz installed, .svg, .png or .pdf. By default, DOT is printed.",
        ),
    ] = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    init: options.Init = None,
) -> None:
    """Draw a model, with shapes on the edges and gradient nodes set apart."""
    from opruntime.formats import files
    from opruntime.ir import dot
    from opruntime.tools import sizes

    kind = "dot" if output is None else output.suffix.lower().removeprefix(".")
    if output is not None:
        options.check_output(output, model, init)
    if kind not in (*_SOURCES, *_IMAGES):
        raise Error(f"{str(output)!r} must be a .dot, .svg, .png or .pdf file")
    graph = options.load_graph(model, init, shapes)
    graph = sizes.with_shapes(graph, sizes.given_shapes(graph, options.named_sizes(dims)))
    if output is None:
        print(dot.source(graph), end="")
        return
    with terminal.working("Drawing"):
        picture = dot.render(graph, kind) if kind in _IMAGES else dot.source(graph).encode()
    with files.replacing(output) as stream:
        stream.write(picture)
    terminal.say(f"Wrote {output}")
