"""The command line that every benchmark shares: choose rows, print them as they are measured, write JSON."""

import argparse
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from benchmarks import results
from benchmarks.results import Row, Table, format_cost, format_ratio


@dataclass(frozen=True)
class Benchmark:
    title: str
    target: str
    row_names: Iterable[str]
    measure: Callable[[str, bool], Row]  # from a row's name and whether to be quick
    unit: str = "ms"


def select(names: Iterable[str], filters: list[str]) -> list[str]:
    """The names that a filter picks. One with commas asks for all of its parts; an exact name picks only itself."""
    names = list(names)

    def picks(pattern: str, name: str) -> bool:
        return name == pattern if pattern in names else all(part in name for part in pattern.split(","))

    return [name for name in names if not filters or any(picks(pattern, name) for pattern in filters)]


def row_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("filters", nargs="*", help="parts of row names; `pad,NHWC` picks the rows that contain both")
    return parser


def main(description: str | None, *benchmarks: Benchmark, default_json: Path | None = None) -> None:
    parser = row_parser(description)
    parser.add_argument("--quick", action="store_true", help="fewer and shorter blocks")
    parser.add_argument("--json", type=Path, default=default_json, help="write the results to this file")
    options = parser.parse_args()

    tables = []
    for benchmark in benchmarks:
        if names := select(benchmark.row_names, options.filters):
            tables.append(_run(benchmark, names, options.quick))
            if options.json:  # after each table, so that an interrupted run keeps what it has
                results.save(tables, options.json)
    if not tables:
        parser.error("no row matches. Rows: " + "; ".join(name for each in benchmarks for name in each.row_names))
    sys.exit(any(row.ratio is None for table in tables for row in table.rows))


def _run(benchmark: Benchmark, names: list[str], quick: bool) -> Table:
    print(f"\n{benchmark.title} ({benchmark.unit}; a ratio above 1 is a win)", flush=True)
    table = Table(benchmark.title, benchmark.unit, benchmark.target, [])
    width = max(map(len, names))
    for name in names:
        row = benchmark.measure(name, quick)
        table.rows.append(row)
        costs = "   ".join(f"{runtime} {format_cost(cost):>6}" for runtime, cost in row.costs.items())
        print(f"{name:{width}}  {format_ratio(row.ratio):>7}   {costs}", *row.notes, sep="\n    ", flush=True)
    print(table.summary())
    return table
