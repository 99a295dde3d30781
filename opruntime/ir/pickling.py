"""How graphs are pickled and copied: as flat tables, since following their links would recurse once for each node.

Stored pickles name the functions here, so those keep their names and parameters. A node gets the defaults of any
attributes that its operator has gained since it was pickled.
"""

import copyreg
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opruntime import providers
from opruntime.errors import Error
from opruntime.ir import dims, registry
from opruntime.ir.builder import Builder
from opruntime.ir.dims import Atom, Dim, Size
from opruntime.ir.graph import Graph, Metadata, Node, Value


def _reduce_graph(graph: Graph) -> tuple[Any, ...]:
    providers.check_arrays(*graph.arrays)
    return _graph, _tables(graph)


FOR_THIS_VERSION: Mapping[type, Any] = {Graph: lambda graph: (_graph, (*_tables(graph), True))}
"""Reducers for a pickle that no other version will read. Reading it then needs no schema, and so no onnx."""


def _tables(graph: Graph) -> tuple[Any, ...]:
    if graph.captures:
        raise Error("a subgraph that reads outer values can be pickled only as part of its graph")
    computed = (value for node in graph.nodes for value in node.outputs)
    numbers = {value: number for number, value in enumerate((*graph.inputs, *graph.constants, *computed))}

    def numbered(values: Sequence[Value | None]) -> list[int | None]:
        return [None if value is None else numbers[value] for value in values]

    values = [(value.name, value.type, value.contents, value.is_constant, value.is_weight) for value in numbers]
    nodes = [(n.op, numbered(n.inputs), n.attrs, n.name, numbered(n.outputs), n.is_gradient) for n in graph.nodes]
    return values, nodes, numbered(graph.inputs), numbered(graph.outputs), graph.defaults, graph.metadata


def _graph(
    values: Sequence[tuple[Any, ...]],
    nodes: Sequence[tuple[Any, ...]],
    inputs: Sequence[int],
    outputs: Sequence[int],
    defaults: Mapping[str, np.ndarray],
    metadata: Metadata,
    has_all_attributes: bool = False,
) -> Graph:
    b, made = Builder(), list[Any]()
    for name, type_, contents, is_constant, is_weight in values:
        value = Value(b, name, type_, contents)
        value.is_constant, value.is_weight, value.name_is_final = is_constant, is_weight, True
        made.append(value)
        _freeze(contents)
    for op, reads, attrs, name, writes, is_gradient in nodes:
        operands = tuple(None if number is None else made[number] for number in reads)
        if not has_all_attributes:
            attrs = {key: attrs.get(key, formal.default) for key, formal in op.schema.attributes.items()} | dict(attrs)
        b.nodes.append(Node(op, operands, attrs, name, tuple(made[number] for number in writes), is_gradient))
        for value in b.nodes[-1].outputs:
            value.producer = b.nodes[-1]
        _freeze(*attrs.values())
    _freeze(*defaults.values())
    b.reserve(value.name for value in made)
    b.inputs, b.defaults, b.metadata = [made[number] for number in inputs], dict(defaults), metadata
    return b.finish([made[number] for number in outputs], prune=False)


def _freeze(*items: object) -> None:
    """Arrays come back writeable, and a run would hand such a one to its caller as a fresh result."""
    for item in items:
        if isinstance(item, np.ndarray):
            item.flags.writeable = False
        elif isinstance(item, tuple) and item and isinstance(item[0], np.ndarray):
            _freeze(*item)


def _atom(name: str | None, function: str | None, arguments: tuple[Dim, ...]) -> Atom:
    """Named symbols and calls are this process's own, so that they equal those of its other graphs."""
    if function:
        size = dims.call(function, *arguments)
    elif name is None:
        size = dims.unknown()
    else:
        size = dims.named(name)
    return next(iter(size.terms))[0]


def _built_in(name: str, domain: str) -> registry.Operator:
    return registry.registered(name, domain) or registry.lookup(name, domain)


def _size(terms: Sequence[tuple[Sequence[Atom], int]]) -> Dim:
    return sum(factor * dims.product(Size({(atom,): 1}) for atom in monomial) for monomial, factor in terms)


copyreg.pickle(Graph, _reduce_graph)
copyreg.pickle(registry.Operator, lambda op: (registry.lookup if op.custom else _built_in, (op.op_type, op.domain)))
copyreg.pickle(Atom, lambda atom: (_atom, (atom.name, atom.function, atom.arguments)))
copyreg.pickle(Size, lambda size: (_size, (list(size.terms.items()),)))  # type: ignore[arg-type,return-value]
