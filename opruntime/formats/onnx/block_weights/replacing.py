"""Replacing the nodes that read some weights, in subgraphs too, by nodes that read new weights of the same names."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opruntime.ir import Builder, Graph, Node, Value
from opruntime.ir.rewriting import copy_nodes, copy_of, rewrite, start_copy
from opruntime.ops.control.bodies import close, split_captures

ROUNDED_ACTIVATIONS = "opruntime.accuracy_level_4"
"""A key of the model's metadata: a JSON list of the weights whose products may round their other operand to 8 bits."""


def all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in node.subgraphs.values():
            yield from all_nodes(body)


class Replacer:
    """New weights belong to the main graph, so that several subgraphs can share them."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.root, self._copies = start_copy(graph)
        self._outer: dict[Value, Value] = {}
        self._names: dict[str, str] = {}
        for node in all_nodes(graph):
            for body in node.subgraphs.values():
                pairs = zip(*(split_captures(x, node.attrs["captures"])[1] for x in (body.inputs, node.inputs)))
                self._outer.update(pairs)  # type: ignore[arg-type]

    def replace(self, b: Builder, node: Node, inputs: Sequence[Any]) -> Value | None:
        raise NotImplementedError

    def source(self, value: Value) -> Value:
        """The value of the old graph that this one is, or has captured."""
        return self.source(self._outer[value]) if value in self._outer else value

    def weight(self, array: np.ndarray, name: str) -> Value:
        """It gets this name if the old value of that name is no longer needed."""
        array = array.view()
        array.flags.writeable = False
        value = self.root.constant(array, self.root.unique_name(name))
        self._names[value.name] = name
        return value

    def run(self) -> Graph:
        b, graph, copies = self.root, self._graph, self._copies
        copy_nodes(b, graph.nodes, copies, self._copy)
        named = {value: b.rename(copy_of(b, value, copies), value.name) for value in dict.fromkeys(graph.outputs)}
        result = b.finish([named[value] for value in graph.outputs])
        taken = set(result.values)
        for value in result.constants:
            if (name := self._names.get(value.name)) and name not in taken:
                taken.add(name)
                value.name = name
        return rewrite(dataclasses.replace(result))  # a copy, whose Builder has never held the old weights

    def _copy(self, b: Builder, node: Node, inputs: Sequence[Any]) -> Any:
        if not node.subgraphs:
            return self.replace(b, node, inputs)
        own, captured = split_captures(inputs, node.attrs["captures"])
        bodies = {name: self._copy_body(b, body, captured) for name, body in node.subgraphs.items()}
        return b.apply(node.op, own, {**node.attrs, **bodies, "captures": 0}, len(node.outputs))

    def _copy_body(self, parent: Builder, body: Graph, captured: Sequence[Value]) -> Graph:
        b = parent.subgraph(body.metadata.name)
        b.reserve(body.values)
        own, stand_ins = split_captures(body.inputs, len(captured))
        copies = {x: b.input(x.name, x.type) for x in own} | dict(zip(stand_ins, map(b.adopt, captured)))
        for old, new in copies.items():  # a branch may have been typed without the shapes that it cannot take
            new.type, new.contents = old.type, old.contents
        copy_nodes(b, body.nodes, copies, self._copy)
        return close(b, [copy_of(b, value, copies) for value in body.outputs])
