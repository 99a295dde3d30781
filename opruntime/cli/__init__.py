"""The `opruntime` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

from opruntime.errors import Error

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports death by SIGINT and SIGPIPE


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 1 for a bad model or file or a failed check, and with 2 for bad usage."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe or file would get the locale's encoding: cp1252 on Windows
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    try:
        from opruntime.cli.app import app

        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: _complain("warning", str(message))
                app(arguments, prog_name="opruntime")
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush complains
        sys.exit(_PIPE_CLOSED)
    except (Error, OSError, MemoryError) as error:
        _complain("error", str(error) or "there is not enough memory")
        sys.exit(1)


def _complain(kind: str, message: str) -> None:
    from opruntime.ir.shapes import printable

    print(f"{kind}: {printable(message)}", file=sys.stderr)
