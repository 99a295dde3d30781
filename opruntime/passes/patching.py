"""Replacing a few nodes of a plan's own graph, for the rewrites that must know who else reads a value."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from opruntime.ir import Builder, Node, Value

Readers: TypeAlias = Mapping[Value, Sequence[Node | None]]
"""The nodes that need each value's data. None stands for the graph's caller."""

Patch: TypeAlias = Callable[[Builder, Node], Value | None]
"""(builder, node) -> the value that the builder's newest node computes in place of the node's output, or None."""


def readers_of(nodes: Sequence[Node], outputs: Sequence[Value]) -> Readers:
    readers: dict[Value, list[Node | None]] = collections.defaultdict(list, {value: [None] for value in outputs})
    for node in reversed(nodes):
        if any(value in readers and value.contents is None for value in node.outputs):  # Shape reads no data
            for value in dict.fromkeys(node.operands):
                readers[value].append(node)
    return readers


def made_by(value: Value | None, name: str) -> Node | None:
    """The value's node, if it is of that operator."""
    return value.producer if value and value.producer and value.producer.op.name == name else None


def patched(nodes: Sequence[Node], patch: Patch) -> list[Node]:
    """The nodes, with replacements. These take over the old outputs, and what only the old nodes read is left dead."""
    result: list[Node] = []
    for node in list(nodes):
        b = node.output.builder
        first, b.makes_gradient = len(b.nodes), node.is_gradient
        replacement = patch(b, node)
        added, b.makes_gradient = b.nodes[first:], False
        for part in added:
            part.origin = node.origin
        result += added
        if replacement is None:
            result.append(node)
        else:
            assert replacement.producer is added[-1]
            added[-1].outputs, node.output.producer = node.outputs, added[-1]
    return result
