"""Graphs as Graphviz pictures. Names appear only inside quoted labels, so they stay text."""

from __future__ import annotations

import contextlib
import itertools
import subprocess
from typing import TYPE_CHECKING

from opruntime.errors import Error
from opruntime.ir import text
from opruntime.ir.shapes import printable

if TYPE_CHECKING:
    from opruntime.ir.graph import Graph, Node, Value

_LONGEST_LINE, _MOST_DETAILS = 48, 8
_NOTEBOOK_NODES, _NOTEBOOK_SECONDS, _NOTEBOOK_LINES = 300, 20, 200

_FONT = 'fontname="Helvetica"'
_FORWARD = 'fillcolor="#dbe9f6" color="#4a7aa8"'
_GRADIENT = 'fillcolor="#fde3c8" color="#c8641b" style="filled,rounded,dashed" class="gradient"'
_TERMINAL = 'shape=ellipse style=filled fillcolor="#eeeeee" color="#777777"'


def source(graph: Graph) -> str:
    """The graph in the DOT language, with types on the edges and gradient nodes in dashed orange."""
    drawing = _Drawing()
    drawing.add_graph(graph)
    header = [
        f"graph [{_FONT} fontsize=11 ranksep=0.3]",
        f'node [{_FONT} fontsize=11 shape=box style="filled,rounded" {_FORWARD}]',
        f'edge [{_FONT} fontsize=9 color="#777777" arrowsize=0.7]',
    ]
    return "digraph {\n" + "".join(f"  {line};\n" for line in header) + "\n".join(drawing.lines) + "\n}\n"


def render(graph: Graph, image_format: str, timeout: float | None = None) -> bytes:
    """The picture in one of Graphviz's output formats, such as "svg"."""
    return render_source(source(graph), image_format, timeout)


def render_source(text: str, image_format: str, timeout: float | None = None) -> bytes:
    command = ["dot", f"-T{image_format}"]
    try:
        result = subprocess.run(command, input=text.encode(), capture_output=True, timeout=timeout)
    except OSError as error:
        raise Error(
            f"drawing a .{image_format} file needs Graphviz's `dot` program, which cannot be started "
            f"({error.strerror}); install Graphviz, or write a .dot file"
        ) from None
    if result.returncode:
        raise Error(f"Graphviz failed: {result.stderr.decode(errors='replace').strip():.300}")
    return result.stdout


def notebook_views(graph: Graph) -> dict[str, str]:
    """The graph by MIME type: as text, and as a picture if it is small enough to read and Graphviz is installed."""
    lines = text.graph_text(graph).split("\n")
    if len(lines) > _NOTEBOOK_LINES:
        lines[_NOTEBOOK_LINES:] = [f"  ... and {len(lines) - _NOTEBOOK_LINES:,} more lines; print(graph) shows all"]
    views = {"text/plain": "\n".join(lines)}
    if _node_count(graph) <= _NOTEBOOK_NODES:
        with contextlib.suppress(Error, subprocess.TimeoutExpired):
            views["image/svg+xml"] = render(graph, "svg", _NOTEBOOK_SECONDS).decode()
    return views


def _node_count(graph: Graph) -> int:
    return len(graph.nodes) + sum(_node_count(body) for node in graph.nodes for body in node.subgraphs.values())


class _Drawing:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._serials = itertools.count()

    def add_graph(self, graph: Graph) -> list[str]:
        """Draw the graph and give its outputs' vertices. Weights are listed in the nodes that read them."""
        vertices = {
            value: self._vertex([value.name], _TERMINAL) for value in graph.inputs if value.name not in graph.defaults
        }
        for node in graph.nodes:
            weights = [f"{value.type} {value.name}" for value in node.operands if _is_weight(value, graph)]
            details = [*weights, *text.attribute_texts(node)]
            details[_MOST_DETAILS:] = ["..."] * (len(details) > _MOST_DETAILS)
            vertex = self._vertex([node.op.name, node.name, *details], _GRADIENT if node.is_gradient else "")
            for value in node.operands:
                if value in vertices:
                    self._edge(vertices[value], vertex, value)
            self._add_bodies(node, vertex)
            vertices.update(dict.fromkeys(node.outputs, vertex))
        ends = [self._vertex([value.name], _TERMINAL) for value in graph.outputs]
        for value, end in zip(graph.outputs, ends):
            if value in vertices:
                self._edge(vertices[value], end, value)
        return ends

    def _add_bodies(self, node: Node, vertex: str) -> None:
        for name, body in node.subgraphs.items():
            self.lines.append(f'  subgraph cluster{next(self._serials)} {{ label={label([name])}; color="#aaaaaa";')
            ends = self.add_graph(body)
            self.lines.append("  }")
            self.lines += [f"  {end} -> {vertex} [style=dotted];" for end in ends]

    def _vertex(self, lines: list[str], style: str) -> str:
        vertex = f"n{next(self._serials)}"
        self.lines.append(f"  {vertex} [{f'label={label(lines)} {style}'.strip()}];")
        return vertex

    def _edge(self, tail: str, head: str, value: Value) -> None:
        self.lines.append(f"  {tail} -> {head} [label={label([f' {value.type}'])} tooltip={label([value.name])}];")


def _is_weight(value: Value, graph: Graph) -> bool:
    return value.is_weight or value.name in graph.defaults


def label(lines: list[str]) -> str:
    return '"' + "\\n".join(_escaped(line) for line in lines if line) + '"'


def _escaped(line: str) -> str:
    """Graphviz gives a meaning to backslashes, quotes and HTML entities, even between quotes."""
    if len(line) > _LONGEST_LINE:
        line = f"{line[: _LONGEST_LINE // 2]}...{line[-_LONGEST_LINE // 2 :]}"
    return printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
