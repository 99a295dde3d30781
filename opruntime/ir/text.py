"""Graphs as text, for people to read."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from opruntime.ir.shapes import printable

if TYPE_CHECKING:
    from opruntime.ir.graph import Graph, Node, Value

_SHOWN_ITEMS = 8


def graph_text(graph: Graph) -> str:
    inputs = ", ".join(_typed(value) + " = default" * (value.name in graph.defaults) for value in graph.inputs)
    lines = [f"constant {_typed(value)}" for value in graph.constants if not _is_literal(value)]
    for node in graph.nodes:
        lines.append(node_line(node))
        lines += [textwrap.indent(f"{name} = {graph_text(body)}", "  ") for name, body in node.subgraphs.items()]
    lines.append(f"return {', '.join(map(_operand, graph.outputs))}")
    return f"graph {printable(graph.metadata.name)}({inputs}):\n" + textwrap.indent("\n".join(lines), "  ")


def node_line(node: Node) -> str:
    """The node, leaving out its subgraphs and the attributes that have their default."""
    arguments = [*map(_operand, node.inputs), *attribute_texts(node)]
    return f"{', '.join(map(_typed, node.outputs))} = {printable(node.op.name)}({', '.join(arguments)})"


def attribute_texts(node: Node) -> list[str]:
    texts = []
    for name, value in node.attrs.items():
        default = node.op.schema.attributes[name].default
        if name not in node.subgraphs and (isinstance(value, np.ndarray) or value != default):
            texts.append(f"{name}={_literal(value)}")
    return texts


def _typed(value: Value) -> str:
    return f"{printable(value.name)}: {value.type}"


def _is_literal(value: Value) -> bool:
    return value.is_constant and not value.is_weight and np.size(value.contents) <= _SHOWN_ITEMS  # type: ignore[arg-type]


def _operand(value: Value | None) -> str:
    if value is None:
        return "None"
    return _literal(value.contents) if _is_literal(value) else printable(value.name)


def _literal(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.size <= _SHOWN_ITEMS else f"<{value.dtype}{list(value.shape)}>"
    if isinstance(value, tuple):
        return repr(list(value)) if len(value) <= _SHOWN_ITEMS else f"<{len(value)} items>"
    return repr(value)
