"""Rewriting inside subgraphs, where the new nodes may read outer values that the old ones did not."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opruntime.ir import Builder, Graph, Node, Value
from opruntime.ir.rewriting import Rewrite, copy_nodes, copy_of
from opruntime.ops.control.bodies import close, split_captures


def all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in node.subgraphs.values():
            yield from all_nodes(body)


def outer_values(graph: Graph) -> dict[Value, Value]:
    """For each stand-in of a captured value, at any depth, the outermost value that it stands for."""
    outer: dict[Value, Value] = {}
    for node in all_nodes(graph):
        for body in node.subgraphs.values():
            stand_ins, captured = (split_captures(x, node.attrs["captures"])[1] for x in (body.inputs, node.inputs))
            outer.update(
                (inner, outer.get(value, value)) for inner, value in zip(stand_ins, captured) if inner and value
            )
    return outer


def reopened(
    b: Builder, node: Node, inputs: Sequence[Any], rule_in: Callable[[Builder], Rewrite]
) -> tuple[list[Any], dict[str, Any]]:
    """The inputs and attributes with which `b.apply` copies a node, its subgraphs rewritten.

    `rule_in` gives the rule for a subgraph, from the Builder that holds its inputs.
    """
    own, captured = split_captures(inputs, node.attrs["captures"])

    def copy(body: Graph) -> Graph:
        inner = b.subgraph(body.metadata.name)
        inner.reserve(body.values)
        declared, stand_ins = split_captures(body.inputs, len(captured))
        copies = {x: inner.input(x.name, x.type) for x in declared} | dict(zip(stand_ins, map(inner.adopt, captured)))
        for old, new in copies.items():  # a branch may have been typed without the shapes that it cannot take
            new.type, new.contents = old.type, old.contents
        copy_nodes(inner, body.nodes, copies, rule_in(inner))
        return close(inner, [copy_of(inner, value, copies) for value in body.outputs])

    return list(own), {**node.attrs, **{name: copy(body) for name, body in node.subgraphs.items()}, "captures": 0}


def at_every_depth(rule: Rewrite) -> Rewrite:
    """The rule for the nodes that have no subgraphs, wherever they are."""

    def deep(b: Builder, node: Node, inputs: Sequence[Any]) -> Any:
        if not node.subgraphs:
            return rule(b, node, inputs)
        return b.apply(node.op, *reopened(b, node, inputs, lambda _: deep), len(node.outputs))

    return deep
