"""Finding a graph's adapters, and taking them out again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Graph, Node, Value, types
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy
from opruntime.ir.schema import frozen_array
from opruntime.kernels.precision import accumulator
from opruntime.ops.control.reopening import all_nodes, at_every_depth
from opruntime.passes.editing import check_graph
from opruntime.passes.lora.adapting import Adapter
from opruntime.passes.lora.readers import SUFFIXES, Readers, data_of


def adapters_of(graph: Graph, readers: Readers) -> dict[Value, Adapter]:
    weights = graph.weights
    scales = {
        node.operands[0].name: float(scale.item())
        for node in graph.nodes
        if node.op.name == "Mul" and (scale := node.operands[1].const) is not None and scale.ndim == 0
    }
    adapters = {}
    for weight in readers.layers:
        down, up = (weight.name + suffix for suffix in SUFFIXES)
        if down in weights and up in weights:
            adapters[weight] = Adapter(weights[down], weights[up], scales.get(up, 1.0))
    return adapters


def merge_lora(graph: Graph) -> Graph:
    """The graph without its adapters, each added into its float weight. It then runs as fast as the original."""
    check_graph("merge_lora", graph)
    readers = Readers(graph)
    adapters, merged = adapters_of(graph, readers), {}
    if not adapters:
        raise Error("the graph has no adapters to merge; opruntime.lora adds them")
    for weight, (down, up, scale) in adapters.items():
        if not types.is_float(weight.dtype) or weight.dtype.itemsize < 2:
            raise Error(f"{weight.name!r} is quantised, and rounding would lose its adapter; save the graph as it is")
        layer, wide = readers.layers[weight], accumulator(weight.dtype)
        change = (up.astype(wide) * scale @ down.astype(wide)).reshape(layer.shape)
        total = np.add(data_of(graph, weight), change.transpose(np.argsort(layer.axes)), dtype=wide, order="C")
        merged[weight] = frozen_array(total, weight.dtype)
    return without_adapters(graph, readers, list(adapters), merged)


def without_adapters(
    graph: Graph, readers: Readers, adapted: Sequence[Value], data: Mapping[Value, np.ndarray]
) -> Graph:
    """The graph without the branches of these weights, and with new data for some."""
    branch = {graph.value(weight.name + suffix) for weight in adapted for suffix in SUFFIXES}
    ends = set[Node]()
    for node in all_nodes(graph):
        if not node.subgraphs and any(readers.outer.get(x, x) in branch for x in node.operands):
            if node.op.name == "Add":
                ends.add(node)
            else:
                branch.update(node.outputs)
    b, copies = start_copy(graph)
    b.defaults.update({weight.name: array for weight, array in data.items() if weight.const is None})
    own = set(graph.constants)
    inner = {}  # for the weights that belong to a subgraph
    for weight, array in data.items():
        if weight in own:
            copies[weight] = b.constant(array, weight.name)
        elif weight.const is not None:
            inner[weight] = b.constant(array, b.unique_name(weight.name))

    def remove(b: Builder, node: Node, inputs: Sequence[Any]) -> Any:
        sources: list[Any] = [x and readers.outer.get(x, x) for x in node.inputs]
        inputs = [b.adopt(inner[old]) if old in inner else new for old, new in zip(sources, inputs)]
        if node in ends:
            if sources[0] in branch:
                raise node.error("the adapter that it adds was not made by opruntime.lora")
            if not readers.view(node, 0):
                inputs[0].name_is_final = False  # it gets back the name that the sum took from it
            return inputs[0]
        return b.add_node(node.op, inputs, node.attrs, len(node.outputs))

    copy_nodes(b, graph.nodes, copies, at_every_depth(remove))
    named = {value: b.rename(copy_of(b, value, copies), value.name) for value in dict.fromkeys(graph.outputs)}
    return b.finish([named[value] for value in graph.outputs])
