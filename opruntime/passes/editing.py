"""Cutting a graph at named values. `Builder.from_graph` adds to one."""

import dataclasses
from collections.abc import Iterable

from opruntime.errors import Error
from opruntime.ir import Dim, Graph, TensorType, Type, Value, dims
from opruntime.ir.graph import needed_nodes
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy


def cut(graph: Graph, *, inputs: str | Iterable[str] = (), outputs: str | Iterable[str] | None = None) -> Graph:
    """The part of the graph that computes `outputs`, by default its own, when the values in `inputs` are fed.

    Old inputs stay if they are still needed. Names, weights and metadata are kept.
    """
    if not isinstance(graph, Graph):
        raise Error(f"cut takes a Graph, not {type(graph).__name__}; use opruntime.load or Builder.build")
    starts, ends = _values(graph, inputs), list(graph.outputs) if outputs is None else _values(graph, outputs)
    if not ends:
        raise Error("`outputs` names no value")
    nodes = needed_nodes(graph.nodes, ends, starts)
    used = {*ends, *(value for node in nodes for value in node.operands)}
    for value in starts:
        if value not in used:
            raise Error(f"{value.name!r} cannot be an input: the outputs {[end.name for end in ends]} do not need it")

    kept = [value for value in graph.inputs if value in used and value not in starts]
    defaults = {value.name: graph.defaults[value.name] for value in kept if value.name in graph.defaults}
    declared = {end.name: graph.metadata.declared[end.name] for end in ends if end.name in graph.metadata.declared}
    metadata = dataclasses.replace(graph.metadata, declared=declared)
    part = Graph((*starts, *kept), tuple(ends), nodes, defaults, metadata)
    free_sizes: dict[Dim, Dim] = {}
    b, copies = start_copy(part, {value: _input_type(value, free_sizes) for value in starts})
    copy_nodes(b, nodes, copies)
    return b.finish([copy_of(b, value, copies) for value in ends])


def _values(graph: Graph, names: str | Iterable[str]) -> list[Value]:
    return list(dict.fromkeys(map(graph.value, [names] if isinstance(names, str) else names)))


def _input_type(value: Value, free_sizes: dict[Dim, Dim]) -> Type:
    """A size that was a formula of the old inputs' sizes becomes one of its own."""
    if not value.has_rank:
        return value.type
    sizes = [
        size if isinstance(size, int) or dims.as_symbol(size) else free_sizes.setdefault(size, dims.unknown())
        for size in value.dims
    ]
    return TensorType(value.dtype, sizes)
