"""What commands print. All of it is plain text: a model's names are never read as markup or as escapes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_UNLIMITED_WIDTH = 100_000  # so that a row stays one line in a pipe


def say(text: str = "", style: str | None = None) -> None:
    from opruntime.ir.shapes import printable

    if style and sys.stdout.isatty():
        _console().print(printable(text), style=style, soft_wrap=True)
    else:
        print(printable(text))


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> None:
    """A blank line, then a table. The `numeric` columns are set to the right."""
    from rich.table import Table

    from opruntime.ir.shapes import printable

    grid = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        grid.add_column(header, justify="right" if header in numeric else "left", overflow="fold")
    for row in rows:
        grid.add_row(*map(printable, row))
    console = _console()
    with console.capture() as captured:
        console.print(grid)
    print("", *(line.rstrip() for line in captured.get().splitlines()), sep="\n")


@contextlib.contextmanager
def working(activity: str) -> Iterator[None]:
    """Show a spinner and the time taken, on a terminal only. Print nothing meanwhile."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = SpinnerColumn(), "{task.description}", TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as progress:
        progress.add_task(activity, total=None)
        yield


def rounds(activity: str, count: int) -> Iterator[int]:
    """Count with a progress bar that is drawn only between rounds, so that it takes no time from them."""
    from rich.console import Console
    from rich.progress import track

    if sys.stderr.isatty():
        yield from track(range(count), activity, console=Console(stderr=True), transient=True, auto_refresh=False)
    else:  # older releases of rich end even a hidden bar with a blank line
        yield from range(count)


def quantity(number: float, unit: str) -> str:
    """Such as "8.18 GFLOP"."""
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= 0.9995 * scale:
            return f"{number / scale:.3g} {prefix}{unit}"
    return f"{number:.3g} {unit}"


def _console() -> Console:
    from rich.console import Console

    width = None if sys.stdout.isatty() else _UNLIMITED_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)
