"""Replacing the nodes that read some weights, in subgraphs too, by nodes that read new weights of the same names."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.ir import Builder, Graph, Node, Value
from opruntime.ir.rewriting import copy_nodes, copy_of, rewrite, start_copy
from opruntime.ops.control.reopening import all_nodes as all_nodes
from opruntime.ops.control.reopening import at_every_depth, outer_values

ROUNDED_ACTIVATIONS = "opruntime.accuracy_level_4"
"""A key of the model's metadata: a JSON list of the weights whose products may round their other operand to 8 bits."""


class Replacer:
    """New weights belong to the main graph, so that several subgraphs can share them."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.root, self._copies = start_copy(graph)
        self._outer = outer_values(graph)
        self._names: dict[str, str] = {}

    def replace(self, b: Builder, node: Node, inputs: Sequence[Any]) -> Value | None:
        raise NotImplementedError

    def source(self, value: Value) -> Value:
        """The value of the old graph that this one is, or has captured."""
        return self._outer.get(value, value)

    def weight(self, array: np.ndarray, name: str) -> Value:
        """It gets this name if the old value of that name is no longer needed."""
        array = array.view()
        array.flags.writeable = False
        value = self.root.constant(array, self.root.unique_name(name))
        self._names[value.name] = name
        return value

    def run(self) -> Graph:
        b, graph, copies = self.root, self._graph, self._copies
        copy_nodes(b, graph.nodes, copies, at_every_depth(self.replace))
        named = {value: b.rename(copy_of(b, value, copies), value.name) for value in dict.fromkeys(graph.outputs)}
        result = b.finish([named[value] for value in graph.outputs])
        taken = set(result.values)
        for value in result.constants:
            if (name := self._names.get(value.name)) and name not in taken:
                taken.add(name)
                value.name = name
        return rewrite(dataclasses.replace(result))  # a copy, whose Builder has never held the old weights
