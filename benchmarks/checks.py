"""The command line of the agreement checks: one verdict for each model, and a failing exit status for any miss."""

import sys
from collections.abc import Callable, Iterable

from benchmarks import command
from benchmarks.timing import describe


def main(description: str | None, names: Iterable[str], check: Callable[[str], tuple[bool, str]]) -> None:
    """`check` says whether a model passed, and what it measured."""
    parser = command.row_parser(description)
    chosen = command.select(names, parser.parse_args().filters)
    if not chosen:
        parser.error("no model matches. Models: " + ", ".join(names))
    failures = 0
    for name in chosen:
        try:
            passed, details = check(name)
        except Exception as failure:
            passed, details = False, describe(failure)
        failures += not passed
        print(f"{name:{2 + max(map(len, chosen))}}{'ok' if passed else 'FAILED':8}{details}", flush=True)
    print(f"{len(chosen) - failures} of {len(chosen)} agree")
    sys.exit(failures > 0)
