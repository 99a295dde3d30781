"""Telling a graph's parameters from its other weights, and giving weights new data."""

from collections.abc import Mapping

import numpy as np

from opruntime.ir import Graph, Node, NoGradient, Value, types
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy
from opruntime.ir.schema import frozen_array

# The positions of float inputs that are statistics or settings, which no gradient step should move.
_SETTINGS = {
    "Attention": (3,),
    "BatchNormalization": (3, 4),
    "Clip": (1, 2),
    "CastLike": (1,),
    "DequantizeLinear": (1, 2),
    "Dropout": (1,),
    "OneHot": (1, 2),
    "Pad": (2,),
    "Pow": (1,),
    "QLinearConv": (1, 4, 6),
    "QLinearMatMul": (1, 4, 6),
    "QuantizeLinear": (1, 2),
    "Resize": (1, 2),
    "RotaryEmbedding": (1, 2),
}
_LAYERS = ("Gemm", "MatMul", "Conv", "ConvTranspose", "PRelu", "BatchNormalization", "InstanceNormalization")


def parameters(graph: Graph) -> list[str]:
    """The float weights that the outputs change smoothly with, less statistics, settings and single numbers."""
    reached, settings, in_layers = set(graph.outputs), set[Value | None](), set[Value]()
    for node in reversed(graph.nodes):
        if node.op.name == "Identity" and node.output in settings:
            settings.update(node.inputs)
        settings.update(map(node.input, _SETTINGS.get(node.op.name, ())))
        stops = isinstance(node.op.gradient, NoGradient) and node.op.gradient.zero
        if not stops and not reached.isdisjoint(node.outputs):
            reached.update(value for value in node.operands if value not in settings)
        if _is_layer(node):
            in_layers.update(node.operands)

    def is_parameter(value: Value, array: np.ndarray) -> bool:
        is_number = array.ndim == 0 or (array.size <= 1 and value not in in_layers)
        is_real = types.is_float(array.dtype) and array.itemsize > 1
        return is_real and not is_number and value in reached and value not in settings

    return [name for name, array in graph.weights.items() if is_parameter(graph.value(name), array)]


def _is_layer(node: Node) -> bool:
    """Whether a weight of one element is a parameter here, as the bias of a layer with one output is."""
    if node.op.name == "Add":
        return any(value.producer is not None and value.producer.op.name in _LAYERS for value in node.operands)
    return node.op.name in _LAYERS


def with_weights(graph: Graph, arrays: Mapping[str, np.ndarray]) -> Graph:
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
