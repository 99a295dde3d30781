"""Errors that are both ours and of the type that Caffe2 raises, so that a script's `except` clauses still work."""

import contextlib
from collections.abc import Iterator

from opruntime.errors import Error


class NetError(Error, RuntimeError):
    pass


class NetValueError(Error, ValueError):
    pass


@contextlib.contextmanager
def as_runtime_errors() -> Iterator[None]:
    """Also a decorator."""
    try:
        yield
    except (NetError, NetValueError):
        raise
    except Error as error:
        raise NetError(str(error)) from error.__cause__
