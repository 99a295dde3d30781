"""The one exception that users catch."""

from collections.abc import Iterable


class Error(Exception):
    """A bad model, graph, feed or file. The message names the cause."""

    __module__ = "opruntime"


class UsageError(Error, TypeError):
    """For what an object does not support, where Python and NumPy raise a TypeError."""


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, or nothing when none is near."""
    import difflib

    by_lower_case = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(str(name).lower(), by_lower_case, n=3)
    return f" Did you mean {' or '.join(repr(by_lower_case[match]) for match in near)}?" if near else ""
