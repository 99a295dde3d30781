"""Telling a graph's parameters from its other weights, and giving weights new data."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from opruntime.ir import Graph, Node, NoGradient, Value, types
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy
from opruntime.ir.schema import frozen_array

NOT_FLOATS, UNREACHED = "quantised, or not floats", "no gradient of the loss reaches it"


def parameters(graph: Graph) -> list[str]:
    """The float weights that the outputs change smoothly with, less statistics, settings and single numbers."""
    return [name for name, reason in why_not_parameters(graph).items() if reason is None]


def why_not_parameters(graph: Graph) -> dict[str, str | None]:
    """For each weight, the reason in a user's words, or None for a parameter."""
    reached, settings, in_layers = set(graph.outputs), set[Value | None](), set[Value | None]()
    for node in reversed(graph.nodes):
        if node.op.kind == "reshape" and node.output in settings:
            settings.add(node.inputs[0])
        settings.update(map(node.input, node.op.settings))
        stops = isinstance(node.op.gradient, NoGradient) and node.op.gradient.zero
        if not stops and not reached.isdisjoint(node.outputs):
            reached.update(value for value in node.operands if value not in settings)
        in_layers.update(_learned(node))

    def reason(value: Value, array: np.ndarray) -> str | None:
        if not types.is_float(array.dtype) or array.dtype.itemsize == 1:
            return NOT_FLOATS
        if value in settings:
            return "a statistic or a setting, which only its exact name tunes"
        if value not in reached:
            return UNREACHED
        if array.ndim == 0 or (array.size <= 1 and value not in in_layers):
            return "a single number, which only its exact name tunes"
        return None

    return {name: reason(graph.value(name), array) for name, array in graph.stored_weights.items()}


def _learned(node: Node) -> Iterable[Value | None]:
    """The inputs at which a weight of one element is a parameter, as the bias of a layer with one output is."""
    if node.op.name == "Add" and any(x.producer is not None and x.producer.op.weights for x in node.operands):
        return node.operands
    return map(node.input, node.op.weights)


def with_data(graph: Graph, arrays: Mapping[str, Any]) -> Graph:
    """The graph with this data in the named weights, which keep their dtypes."""
    b, copies = start_copy(graph)
    for name, array in arrays.items():
        value = graph.value(name)
        if name in graph.defaults:
            b.defaults[name] = frozen_array(array, value.dtype)
        else:
            copies[value] = b.constant(array, name, value.dtype)
    copy_nodes(b, graph.nodes, copies)
    return b.finish([copy_of(b, value, copies) for value in graph.outputs], prune=False)
