"""Building nodes for all examples at once, each by what its record says."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opruntime.autodiff.batching import fallback
from opruntime.errors import Error
from opruntime.ir import Builder, Graph, Node, TensorType, Value
from opruntime.ir.rewriting import copy_of, expand_node
from opruntime.ops.axes import Move, axes_of
from opruntime.ops.batching import Batch, Operand


class Batcher:
    """`size` is the number of examples, as an int64 vector of one entry.

    With `draws_anew`, a random node gives each example its own draws even where all its inputs are shared.
    """

    def __init__(self, size: Value, draws_anew: bool = False) -> None:
        self._size, self._draws_anew = size, draws_anew

    def call(self, b: Builder, graph: Graph, inputs: Sequence[Operand]) -> list[Operand]:
        """The graph's outputs for these inputs."""
        return self.add_nodes(b, graph.nodes, dict(zip(graph.inputs, inputs)), graph.outputs)

    def add_nodes(
        self, b: Builder, nodes: Sequence[Node], known: dict[Value, Operand], outputs: Sequence[Value]
    ) -> list[Operand]:
        """Add the nodes to `b`, and give what stands for `outputs`. What depends on nothing mapped stays shared.

        `known` gives what stands for the values that the nodes read, and grows. Constants may be left out.
        """

        def operand(value: Value) -> Operand:
            if value not in known:
                known[value] = Operand(copy_of(b, value, {}, keep_names=False), False)
            return Operand(b.adopt(known[value].value), known[value].is_mapped)

        last_reads = {value: index for index, node in enumerate(nodes) for value in node.operands}
        last_reads.update(dict.fromkeys(outputs, len(nodes)))
        outer_name, outer_gradient, index = b.node_name, b.makes_gradient, 0

        def add(node: Node) -> bool:
            b.node_name, b.makes_gradient = node.name or outer_name, node.copy_is_gradient(outer_gradient)
            results = self._node(b, node, [operand(value) if value else None for value in node.inputs])
            known.update(zip(node.outputs, results or ()))
            return results is not None

        while index < len(nodes):
            stop = index + 1
            if not add(nodes[index]):
                stop = fallback.region_end(nodes, index)
                region, inside = [nodes[index]], set(nodes[index].outputs)
                for node in nodes[index + 1 : stop]:
                    if self._draws(node) or any(x in inside or operand(x).is_mapped for x in node.operands):
                        region.append(node)
                        inside.update(node.outputs)
                    else:
                        add(node)
                read = {x: operand(x) for node in region for x in node.operands if x not in inside}
                wanted = [y for node in region for y in node.outputs if last_reads.get(y, 0) >= stop]
                b.makes_gradient = region[0].is_gradient or outer_gradient
                stacked = fallback.one_by_one(b, region, read, wanted, b.adopt(self._size)) if wanted else []
                known.update((old, Operand(new, True)) for old, new in zip(wanted, stacked))
            index = stop
        b.node_name, b.makes_gradient = outer_name, outer_gradient
        return list(map(operand, outputs))

    def _draws(self, node: Node) -> bool:
        return self._draws_anew and node.is_random and not node.op.runs_once

    def _node(self, b: Builder, node: Node, operands: Sequence[Operand | None]) -> list[Operand] | None:
        """None if the node has to take the examples one by one."""
        inputs, mapped = [x and x.value for x in operands], [x is not None and x.is_mapped for x in operands]
        if not any(mapped) and not self._draws(node):
            return [Operand(y, False) for y in b.add_node(node.op, inputs, node.attrs, len(node.outputs))]
        if any(mapped[position] for position in node.op.counts if position < len(mapped)):
            raise node.error("vmap cannot take it, since the shape of its output would differ between examples")
        if not all(x is None or x.has_rank for x in inputs) or not all(map(_is_tensor, node.outputs)):
            return None
        example = node if node.subgraphs else _for_one_example(node, operands)
        through = functools.partial(self._through, b, example, operands)
        batch = Batch(b, example, inputs, mapped, b.adopt(self._size), self.call, through)
        results = node.op.batch and node.op.batch(batch)
        if results is None:
            results = _by_axes(batch)
        if results is None and node.op.expand is not None and not node.op.quantised:  # whose parts stop gradients
            results = through(node.op.expand)
        if results is None:
            return None
        listed = [results] if isinstance(results, Value | Operand) else results
        return [y if isinstance(y, Operand) else Operand(y, True) for y in listed]

    def _through(
        self, b: Builder, node: Node, operands: Sequence[Operand | None], how: Callable[..., Any]
    ) -> list[Operand] | None:
        scratch = Builder()
        inputs = [x and _stand_in(scratch, x) for x in operands]
        try:
            outputs = expand_node(scratch, node, inputs, how)
        except Error:
            return None  # it needs what only a run has
        if outputs is None:
            return None
        known = {inner: x for inner, x in zip(inputs, operands) if inner is not None and x is not None}
        return self.add_nodes(b, scratch.finish(outputs).nodes, known, outputs)


def _is_tensor(value: Value) -> bool:
    return isinstance(value.type, TensorType)


def _stand_in(b: Builder, x: Operand) -> Value:
    """The operand as one example sees it."""
    if x.is_mapped:
        return Value(b, x.value.name, TensorType(x.value.dtype, x.value.dims[1:]))
    return Value(b, x.value.name, x.value.type, x.value.contents)


def _for_one_example(node: Node, operands: Sequence[Operand | None]) -> Node:
    """The node typed afresh, so that its sizes are in the symbols of the new graph."""
    b = Builder()
    b.node_name = node.name
    b.add_node(node.op, [x and _stand_in(b, x) for x in operands], node.attrs, len(node.outputs))
    return b.nodes[-1]


def _by_axes(batch: Batch) -> tuple[Value, ...] | None:
    node, axes = batch.node, axes_of(batch.node)
    if axes is None or not batch.only(*axes.inputs):
        return None
    inputs, attrs = list(batch.inputs), dict(node.attrs)
    for position in axes.inputs:
        if batch.mapped[position] or not axes.broadcasts:
            inputs[position] = batch.aligned(position, axes.rank)
    axes.adapt(Move(batch.b, tuple(range(axes.rank)), batch.size), inputs, attrs)
    return batch.b.add_node(node.op, inputs, attrs, len(node.outputs))
