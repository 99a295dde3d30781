"""Turn the benchmarks' JSON into Markdown tables, on standard output, and a chart of the ratios."""

import argparse
from pathlib import Path

from benchmarks import results
from benchmarks.results import Table, format_cost, format_ratio

WIN, LOSS = "#2a7ab0", "#d1603d"


def overview(tables: list[Table]) -> str:
    """A line for each table."""
    body = []
    for table in tables:
        peers = "; ".join(dict.fromkeys(name for row in table.rows for name in row.peers))
        worst = min(table.rows, key=lambda row: row.ratio or 0)
        worst_cell = f"{format_ratio(worst.ratio)}, {worst.name}"
        body.append([table.title, peers, str(len(table.rows)), format_ratio(table.mean), worst_cell])
    return _grid([["", "Peers", "Rows", "Geometric mean", "Worst row"], ["---", "---", "---:", "---:", "---"], *body])


def markdown(table: Table) -> str:
    runtimes = list(dict.fromkeys(name for row in table.rows for name in (results.OURS, *row.peers)))
    runtimes += dict.fromkeys(name for row in table.rows for name in row.context)
    header = [table.unit, *runtimes, "Ratio"]
    body = [
        [row.name, *(format_cost(row.costs.get(name)) for name in runtimes), format_ratio(row.ratio)]
        for row in table.rows
    ]
    grid = _grid([header, ["---", *["---:"] * (len(header) - 1)], *body])
    notes = "\n".join(f"- {row.name}: {note}" for row in table.rows for note in row.notes)
    return "\n\n".join(filter(None, [f"### {table.title}", grid, notes]))


def _grid(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def draw_chart(tables: list[Table], path: Path) -> None:
    """A dot for each row on a logarithmic axis, so that a loss is as visible as a win of the same factor."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.24 * len(tables) + 0.7), layout="constrained")
    axes = figure.subplots()
    for line, table in enumerate(tables):
        ratios = [row.ratio for row in table.rows if row.ratio]
        colours = [WIN if ratio >= 1 else LOSS for ratio in ratios]
        axes.scatter(ratios, [line] * len(ratios), s=22, c=colours, alpha=0.6, linewidths=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(tables)), [table.title for table in tables])
    axes.set_ylim(len(tables) - 0.4, -0.6)
    axes.grid(axis="y", linewidth=0.3)
    axes.tick_params(labelsize=8)
    axes.set_xlabel("Best peer's cost over ours; a dot is a row", fontsize=8)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "benchmarks"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path, help="write the chart to this SVG file")
    options = parser.parse_args()

    machine, tables = results.load(options.results)
    print("Measured with " + "; ".join(f"{key}: {value}" for key, value in machine.items()) + ".")
    print("", overview(tables), *map(markdown, tables), sep="\n\n")
    if options.chart:
        draw_chart(tables, options.chart)


if __name__ == "__main__":
    main()
