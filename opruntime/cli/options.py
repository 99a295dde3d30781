"""The options that commands share, and what turns them into a graph and its feeds."""

from __future__ import annotations

import enum
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import opruntime
from opruntime.cli import terminal
from opruntime.errors import Error

if TYPE_CHECKING:
    from opruntime.ir import Graph


class Tier(enum.StrEnum):
    auto = "auto"
    numpy = "numpy"
    generated = "generated"


Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX model, or a Caffe2 predict net.")]
Init = Annotated[Path | None, typer.Option("--init", metavar="FILE", help="A Caffe2 net's init net.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="INPUT=SIZES", help="An input's shape, such as data=1,3,224,224. Repeatable."),
]
Dims = Annotated[
    list[str] | None, typer.Option("--dim", metavar="NAME=SIZE", help="A named size, such as batch=4. Repeatable.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="A .npy, .npz or .pb file. Repeatable. With none, inputs are made up.",
    ),
]
Seed = Annotated[int, typer.Option("--seed", min=0, metavar="N", help="The seed of made-up inputs.")]
Threads = Annotated[
    int | None,
    typer.Option("--threads", min=1, metavar="N", help="How many threads. By default, one for each fast CPU."),
]
Kernels = Annotated[
    Tier, typer.Option("--kernels", help="With numpy, no code is generated. With generated, using NumPy is an error.")
]
Opset = Annotated[
    int | None, typer.Option("--opset", metavar="N", help="By default 21, or the lowest later one that will do.")
]


def load_graph(model: Path, init: Path | None, shapes: Sequence[str] | None) -> Graph:
    given = dict(map(_parse_shape, shapes or ()))
    with terminal.working("Loading"):
        from opruntime.formats.caffe2.reading import recognised_net
        from opruntime.tools import sizes

        if given and init is None and recognised_net(model) is None:
            return sizes.narrowed(opruntime.load(model), given)
        return opruntime.load(model, init=init, shapes=given or None)


def _parse_shape(text: str) -> tuple[str, list[int | str]]:
    name, _, listed = text.rpartition("=")
    sizes = [size.strip() for size in listed.strip("[]()").split(",") if size.strip()]
    if not name or not all(size.isdecimal() or size.isidentifier() for size in sizes):
        raise Error(f"--shape takes an input's name and its sizes, such as data=batch,3,224,224, not {text!r}")
    return name, [int(size) if size.isdecimal() else size for size in sizes]


def named_sizes(dims: Sequence[str] | None) -> dict[str, int]:
    sizes = {}
    for text in dims or ():
        name, _, size = text.rpartition("=")
        if not name or not size.isdecimal():
            raise Error(f"--dim takes a size's name and a whole number, such as batch=4, not {text!r}")
        sizes[name] = int(size)
    return sizes


def input_files(graph: Graph, inputs: Sequence[str] | None) -> list[tuple[str | None, Path]]:
    return [_split_input(graph, text) for text in inputs or ()]


def _split_input(graph: Graph, text: str) -> tuple[str | None, Path]:
    """Both a name and a path may hold "=", so look for the split that names a value."""
    splits = [(text[:position], text[position + 1 :]) for position, char in enumerate(text) if char == "="]
    named = [split for split in splits if split[0] in graph.values]
    if not named and (not splits or os.path.exists(text)):
        return None, Path(text)
    name, path = (named or splits)[0]
    return name, Path(path).expanduser()  # a shell leaves the ~ in x=~/x.npy alone


def get_feeds(graph: Graph, inputs: Sequence[str] | None, dims: Sequence[str] | None, seed: int) -> dict[str, Any]:
    """The feeds in the given files or, with none, made-up ones, which are then listed."""
    from opruntime.runtime.feeds import describe
    from opruntime.tools import example_inputs, sizes, tensor_files

    if inputs:
        if dims:
            raise Error("--dim sets the sizes of made-up inputs, so it cannot go with --input")
        return tensor_files.read_feeds(graph, input_files(graph, inputs))
    feeds = example_inputs.make_feeds(graph, named_sizes(dims), seed)
    if feeds:
        listed = ", ".join(f"{name} {describe(data)}" for name, data in feeds.items())
        shapes = sizes.given_shapes(graph, named_sizes(dims)).values()
        guessed = any(not isinstance(size, int) for shape in shapes for size in shape)
        terminal.say(f"Made-up inputs: {listed}" + " (--dim or --shape sets the sizes)" * guessed)
    return feeds


def check_output(output: Path, model: Path, *other_sources: Path | None) -> None:
    """Refuse, before any work, a path that cannot be written or that holds something which the command reads."""
    label = repr(str(output))
    if not output.parent.is_dir():
        raise Error(f"{label} cannot be written: its folder does not exist")
    if not output.exists():
        return
    if not output.is_file():
        raise Error(f"{label} is not a regular file; name the file to write")
    external_data = [model.parent / f"{model.name}{ending}" for ending in (".data", "_data")]
    if any(
        source and source.exists() and output.samefile(source) for source in (model, *external_data, *other_sources)
    ):
        raise Error(f"{label} is one of the files being read; write to another")
