"""Turn the benchmarks' JSON into Markdown tables, on standard output, and a bar chart of the ratios."""

import argparse
from pathlib import Path

from benchmarks import results
from benchmarks.results import Table, format_cost, format_ratio

WIN, LOSS = "#2a7ab0", "#d1603d"


def markdown(table: Table, avx2: Table | None) -> str:
    runtimes = list(dict.fromkeys(name for row in table.rows for name in (results.OURS, *row.peers)))
    runtimes += dict.fromkeys(name for row in table.rows for name in row.context)
    header = ["", *(f"{name}, {table.unit}" for name in runtimes), "Ratio"]
    body = [
        [row.name, *(format_cost(row.costs.get(name)) for name in runtimes), format_ratio(row.ratio)]
        for row in table.rows
    ]
    summary = table.summary()
    if avx2:
        header += [f"AVX2 kernels, {table.unit}", "AVX2 ratio"]
        narrow = {row.name: [format_cost(row.ours), format_ratio(row.ratio)] for row in avx2.rows}
        body = [cells + narrow.get(cells[0], ["–", "–"]) for cells in body]
        summary += f"\n\nWith our AVX2 kernels, against the same peers at their full width: {avx2.summary()}"
    rule = ["---", *["---:"] * (len(header) - 1)]
    grid = "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *body))
    notes = "\n".join(f"- {row.name}: {note}" for row in table.rows for note in row.notes)
    return "\n\n".join(filter(None, [f"### {table.title}", summary, grid, notes]))


def draw_chart(tables: list[Table], avx2: dict[str, Table], path: Path) -> None:
    """Bars grow from 1× on a logarithmic axis, so that a loss is as visible as a win of the same factor."""
    import matplotlib
    from matplotlib.figure import Figure

    heights = [len(table.rows) + 2 for table in tables]
    figure = Figure(figsize=(8, 0.2 * sum(heights) + 0.8), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for panel, table in zip(panels, tables):
        ratios = [row.ratio or 1 for row in table.rows]
        names = [row.name for row in table.rows]
        colours = [WIN if ratio >= 1 else LOSS for ratio in ratios]
        bars = panel.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
        panel.bar_label(bars, [format_ratio(row.ratio) for row in table.rows], padding=3, fontsize=7)
        if table.title in avx2:
            rows = [row for row in avx2[table.title].rows if row.ratio and row.name in names]
            panel.plot([row.ratio for row in rows], [row.name for row in rows], "k|")
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(table.title, loc="left", fontsize=9, fontweight="bold")
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:g}×")
        panel.set_ylim(len(names) - 0.4, -0.6)
        panel.use_sticky_edges = False
        panel.margins(x=0.12)
        panel.tick_params(labelsize=7)
    panels[-1].set_xlabel("Best peer's cost over ours" + ("; ticks mark our AVX2 kernels" if avx2 else ""), fontsize=8)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "benchmarks"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--avx2", type=Path, help="results of a second run, with OPRUNTIME_ISA=avx2")
    parser.add_argument("--chart", type=Path, help="write the chart to this SVG file")
    options = parser.parse_args()

    machine, tables = results.load(options.results)
    avx2 = {table.title: table for table in results.load(options.avx2)[1]} if options.avx2 else {}
    print("Measured with " + "; ".join(f"{key}: {value}" for key, value in machine.items()) + ".")
    for table in tables:
        print("\n" + markdown(table, avx2.get(table.title)))
    if options.chart:
        draw_chart(tables, avx2, options.chart)


if __name__ == "__main__":
    main()
