"""The progress bar of `fit`."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(total: int | None, wanted: bool) -> Iterator[Callable[[int, str], None]]:
    """A function that shows the work done and a caption on a terminal, and does nothing in a pipe."""
    if not wanted or not sys.stderr.isatty():
        yield lambda done, caption: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as progress:
        task = progress.add_task("training", total=total)
        yield lambda done, caption: progress.update(task, completed=done, description=caption)
