"""Copying a graph into a Builder, node by node: the one mechanism under every pass, the sweep and export."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from opruntime.errors import Error
from opruntime.ir.builder import KERNEL_FAULTS, Builder
from opruntime.ir.graph import Graph, Node, Value
from opruntime.ir.registry import as_tuple, keywords
from opruntime.ir.types import Type

Rewrite: TypeAlias = Callable[[Builder, Node, Sequence[Value | None]], Any]
"""(builder, old node, new inputs) -> the values that replace the node's outputs, or None to copy it."""


def copy_nodes(
    b: Builder, nodes: Iterable[Node], copies: dict[Value, Value], rule: Rewrite | None = None, keep_names: bool = True
) -> None:
    """Add the nodes to `b`, inferring their types afresh. `copies` maps old values to new ones, and grows.

    A value that is in `copies` from the start keeps that replacement.
    """
    outer_name, outer_gradient = b.node_name, b.makes_gradient
    for node in nodes:
        inputs = [value and copy_of(b, value, copies, keep_names) for value in node.inputs]
        b.node_name, b.makes_gradient = node.name or outer_name, node.copy_is_gradient(outer_gradient)
        outputs = rule(b, node, inputs) if rule else None
        if outputs is None:
            outputs = b.add_node(node.op, inputs, node.attrs, len(node.outputs))
        for old, new in zip(node.outputs, outputs if isinstance(outputs, list) else as_tuple(outputs)):
            if old not in copies:
                copies[old] = _inherit_name(b, old, new) if keep_names else new
    b.node_name, b.makes_gradient = outer_name, outer_gradient


def copy_of(b: Builder, value: Value, copies: dict[Value, Value], keep_names: bool = True) -> Value:
    """The new value for an old one. Constants are copied when first asked for, sharing their data."""
    if value not in copies:
        if not value.is_constant:
            raise Error(f"{value.name!r} is needed, and nothing provides it")
        copy = b.constant(value.contents)
        copy.is_weight = value.is_weight
        copies[value] = _inherit_name(b, value, copy) if keep_names else copy
    return copies[value]


def _inherit_name(b: Builder, old: Value, new: Value) -> Value:
    return new if new.name_is_final or b.has_name(old.name) else b.rename(new, old.name)


def inline(b: Builder, graph: Graph, inputs: Sequence[Value], rule: Rewrite | None = None) -> list[Value]:
    """Compute the graph on these values inside `b`, and give its outputs."""
    copies = dict(zip(graph.inputs, map(b.adopt, inputs)))
    copy_nodes(b, graph.nodes, copies, rule, keep_names=False)
    return [copy_of(b, value, copies, keep_names=False) for value in graph.outputs]


def start_copy(graph: Graph, inputs: Mapping[Value, Type | Value] | None = None) -> tuple[Builder, dict[Value, Value]]:
    """A Builder with the graph's inputs and metadata, and the map from the old inputs to the new.

    `inputs` gives some of them another type, or the type and known contents of a value.
    """
    b = Builder()
    b.metadata = graph.metadata
    b.reserve(graph.values)
    copies = {}
    for value in graph.inputs:
        like = (inputs or {}).get(value, value)
        copies[value] = b.input(value.name, like.type if isinstance(like, Value) else like)
        copies[value].contents = like.contents if isinstance(like, Value) else None
    b.defaults.update(graph.defaults)
    return b, copies


def rewrite(
    graph: Graph, rule: Rewrite | None = None, inputs: Mapping[Value, Type | Value] | None = None, prune: bool = True
) -> Graph:
    """A new graph with the same input and output names, in which `rule` has replaced the nodes that it wants to."""
    b, copies = start_copy(graph, inputs)
    copy_nodes(b, graph.nodes, copies, rule)
    named = {value: b.rename(copy_of(b, value, copies), value.name) for value in dict.fromkeys(graph.outputs)}
    return b.finish([named[value] for value in graph.outputs], prune)


def retype(graph: Graph, inputs: Sequence[Type | Value]) -> Graph:
    """The subgraph with everything inferred again from what its inputs now are."""
    if len(inputs) != len(graph.inputs):
        raise Error(f"its subgraph {graph.metadata.name!r} has {len(graph.inputs)} inputs, but is given {len(inputs)}")
    return rewrite(graph, inputs=dict(zip(graph.inputs, inputs)))


def expand_node(
    b: Builder,
    node: Node,
    inputs: Sequence[Value | None],
    how: Callable[..., Any] | None = None,
    rule: Rewrite | None = None,
) -> list[Value] | None:
    """Build the node's expansion, or `how` in its place, in `b`. `rule` rewrites the nodes of the expansion in turn."""
    how = how or node.op.expand
    assert how is not None
    scratch = b.subgraph()
    scratch.depth, scratch.node_name = b.depth, b.node_name
    try:
        stand_ins = [value and scratch.adopt(value) for value in inputs]
        outputs = how(scratch, *stand_ins, **keywords(how, node.attrs, len(node.outputs)))
    except KERNEL_FAULTS as error:
        raise node.error(error) from (None if isinstance(error, Error) else error)
    if outputs is None:
        return None
    body = scratch.finish(as_tuple(outputs)[: len(node.outputs)])
    copies = {inner: outer for outer, inner in body.captures}
    copy_nodes(b, body.nodes, copies, rule, keep_names=False)
    return [copy_of(b, value, copies, keep_names=False) for value in body.outputs]
