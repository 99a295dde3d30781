"""`opruntime inspect`."""

import json
from typing import Annotated, Any

import typer

import opruntime
from opruntime.cli import options, terminal
from opruntime.errors import Error

_SHOWN_NODES = 20


def inspect(
    model: options.Model,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
    all_nodes: Annotated[
        bool, typer.Option("--nodes", help=f"List every node's shapes, not just the first {_SHOWN_NODES}.")
    ] = False,
    plan: Annotated[bool, typer.Option("--plan", help="Show how a Session computes it instead.")] = False,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    init: options.Init = None,
) -> None:
    """Show a model's inputs, outputs, operators, parameters, FLOPs and shapes."""
    from opruntime.tools import inspection

    if plan:
        graph = options.load_graph(model, init, shapes)
        feeds = options.get_feeds(graph, None, dims, seed=0) if dims and not as_json else None
        with terminal.working("Planning"):
            text = opruntime.Session(graph).explain(feeds)
        print(json.dumps({"plan": text}) if as_json else text)
        return
    named_sizes = options.named_sizes(dims)
    try:
        graph = options.load_graph(model, init, shapes)
    except Error:
        if (report := inspection.inspect_unsupported(model, named_sizes)) is None:
            raise
    else:
        with terminal.working("Inferring shapes"):
            report = inspection.inspect_graph(graph, named_sizes, inspection.file_counts(model))
    if as_json:
        print(json.dumps(report, indent=2))
        return
    _print_facts(report)
    ends = [(side, v["name"], v["type"] or "?") for side in ("input", "output") for v in report[f"{side}s"]]
    terminal.table(("", "Name", "Type"), ends)
    terminal.table(("Operator", "Count", "Runs", "Gradient"), map(_operator_row, report["operators"]), ["Count"])
    _print_nodes(report["nodes"], len(report["nodes"]) if all_nodes else _SHOWN_NODES)


def _print_facts(report: dict[str, Any]) -> None:
    work = terminal.quantity(report["flops"], "FLOP")
    declared = {entry["name"]: entry["shape"] for entry in report["inputs"]}
    assumed = {name: list(shape) for name, shape in report["flops_shapes"].items() if name in declared and shape}
    if guesses := [f"{name} {shape}" for name, shape in assumed.items() if shape != declared[name]]:
        work += f" with {', '.join(guesses[:3])}" + ", ..." * (len(guesses) > 3)
    if uncounted := report["flops_uncounted_nodes"]:
        work += f"; {uncounted:,} node{'s' * (uncounted > 1)} of unknown cost left out"
    facts = {
        "Graph": report["name"],
        "Producer": report["producer"],
        "Opsets": ", ".join(f"{domain} {version}" for domain, version in report["opsets"].items()),
        "Nodes": f"{sum(operator['count'] for operator in report['operators']):,}",
        "Parameters": f"{report['parameters']:,} ({terminal.quantity(report['parameter_bytes'], 'B')})",
        "FLOPs": work,
    }
    for name, fact in facts.items():
        if fact:
            terminal.say(f"{name:12}{fact}")
    if missing := [_operator_row(operator)[0] for operator in report["operators"] if not operator["runnable"]]:
        terminal.say(f"This model cannot be run. Not supported: {', '.join(missing)}", "bold red")


def _operator_row(operator: dict[str, Any]) -> tuple[str, ...]:
    name = f"{operator['domain']}.{operator['name']}".removeprefix("ai.onnx.")
    gradient = operator["gradient"]
    verdict = {"zero": "zero", "none": f"no: {gradient.get('reason')}"}.get(gradient["kind"], "yes")
    return name, f"{operator['count']:,}", "yes" if operator["runnable"] else "no", verdict


def _print_nodes(nodes: list[dict[str, Any]], count: int) -> None:
    """As plain lines, since a table of thousands of rows is slow to lay out."""
    if not nodes:
        return
    width = max(len(node["operator"]) for node in nodes[:count]) + 2
    terminal.say()
    terminal.say("Inferred shapes", "bold")
    for node in nodes[:count]:
        outputs = ", ".join(f"{value['name']}: {value['type']}" for value in node["outputs"])
        terminal.say(f"{node['operator']:{width}}{outputs}")
    if len(nodes) > count:
        terminal.say(f"... and {len(nodes) - count:,} more; --nodes lists all")
