"""The list of commands."""

from typing import Annotated

import typer

from opruntime.cli import check, compile, draw, export, inspect, profile, run

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120},
)
for command in (
    *(run.run, export.grad, export.convert, compile.compile),
    *(inspect.inspect, draw.draw, check.check, profile.profile),
):
    app.command(short_help=command.__doc__)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"opruntime {version('opruntime')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run, differentiate, convert and look inside ONNX models and Caffe2 nets."""
