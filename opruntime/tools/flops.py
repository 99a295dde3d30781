"""A model of each node's arithmetic.

A multiply-add counts two, moving data counts nothing, and other operators count one for each cell that they touch.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Node, TensorType, Value, types
from opruntime.ir.rewriting import expand_node
from opruntime.ops.common import cells


def count(node: Node, shapes: Mapping[str, Sequence[object]] | None = None) -> int | None:
    """None where a size or a loop's length is unknown. `shapes` holds, by name, what a run has shown."""
    try:
        found = _count(_sized(node, shapes or {}))
    except Error:
        return None
    return found if isinstance(found, int) else None


def _sized(node: Node, shapes: Mapping[str, Sequence[object]]) -> Node:
    def sized(value: Value) -> Value:
        if value.is_constant or value.name not in shapes:
            return value
        return Value(value.builder, value.name, TensorType(value.dtype, shapes[value.name]))  # type: ignore[arg-type]

    inputs = tuple(value and sized(value) for value in node.inputs)
    return dataclasses.replace(node, inputs=inputs, outputs=tuple(map(sized, node.outputs)))


def _count(node: Node) -> Dim | None:
    if node.subgraphs:
        branches = [_total(body.nodes) for body in node.subgraphs.values()] if node.op.kind == "branch" else [None]
        return None if None in branches else max(filter(None, branches), default=0)
    if callable(node.op.flops):
        return node.op.flops(node)
    if node.op.flops == "parts":
        b = Builder()
        inputs = [x and b.input(f"input{i}", x.type) for i, x in enumerate(node.inputs)]
        return None if expand_node(b, node, inputs) is None else _total(b.nodes)
    ends = (*node.operands[:1], node.output)
    if node.op.kind != "compute" or not all(isinstance(value.type, TensorType) for value in ends):
        return 0
    if not any(types.is_float(value.dtype) for value in ends):
        return 0
    known = [size for size in map(cells, ends) if isinstance(size, int)]
    return max(known) if len(known) == len(ends) else None


def _total(nodes: Sequence[Node]) -> int | None:
    counts = [count(node) for node in nodes]
    return None if None in counts else sum(filter(None, counts))
