"""The pass that keeps float16 and bfloat16 intermediates in float32, so that nothing overflows between two nodes.

A value is rounded only where the graph casts it, where it leaves as an output or joins a cache that does, and where a
sequence, an optional or an operator of bits or types takes it.
"""

import functools
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from opruntime.ir import Builder, Graph, Node, OptionalType, TensorType, Value
from opruntime.ir.registry import OWN_DOMAIN
from opruntime.ir.rewriting import copy_nodes, copy_of, expand_node, start_copy
from opruntime.ir.types import FLOAT32, HALVES, STRING, innermost
from opruntime.ops.common import cast


def has_halves(nodes: Iterable[Node]) -> bool:
    return any(
        any(map(_is_half, (*node.operands, *node.outputs))) or any(has_halves(g.nodes) for g in node.subgraphs.values())
        for node in nodes
    )


def compute_in_float32(graph: Graph) -> Graph:
    """The graph with inputs and outputs of the same types. Its 16-bit weights stay so, each behind a Cast."""
    return _convert(graph, [_dtype(value) for value in graph.inputs], rounds_outputs=True)


def _convert(graph: Graph, input_dtypes: Sequence[np.dtype | None], rounds_outputs: bool) -> Graph:
    input_types = {
        x: x.type if dtype is None else TensorType(dtype, x.tensor_type.dims)
        for x, dtype in zip(graph.inputs, input_dtypes)
    }
    b, copies = start_copy(graph, input_types)
    copy_nodes(
        b, graph.nodes, copies, functools.partial(_convert_node, _cache_updates(graph) if rounds_outputs else ())
    )
    outputs = [(value, copy_of(b, value, copies)) for value in graph.outputs]
    return b.finish([_as_declared(b, old, new) if rounds_outputs else _wide(b, new) for old, new in outputs])


def _cache_updates(graph: Graph) -> set[Node]:
    """The nodes that add rows to a 16-bit cache, or move it, on its way from an input to an output.

    They keep its type, or every step would convert all of it twice, and a stream could not update it in place.
    """
    updates, inputs, outputs = set[Node](), set(graph.inputs), set(graph.outputs)
    for value in graph.outputs:
        chain = []
        while (node := value.producer) and _only_moves(node) and value not in inputs:
            chain.append(node)
            value = node.operands[0]
        adds_rows = any(len(node.operands) > 1 and _is_half(node.operands[1]) for node in chain)
        if adds_rows and value in inputs and _is_half(value):
            updates.update(chain)
    for node in graph.nodes:
        ends = [(node.input(old), node.outputs[new : new + 1]) for old, new in node.op.caches.items()]
        passes_through = bool(ends) and all(past in inputs and outputs.intersection(present) for past, present in ends)
        if passes_through and all(x.has_rank for x in node.operands):
            updates.add(node)
    return updates


def _only_moves(node: Node) -> bool:
    """Whether it copies cells of its first input, perhaps with others. Range has scalars, and Dropout may scale."""
    is_copy = node.op.kind == "move" and node.attrs.get("reduction", "none") == "none" and not node.is_random
    return is_copy and bool(node.operands) and node.operands[0].has_rank and node.operands[0].rank > 0


def _convert_node(
    updates: Collection[Node], b: Builder, node: Node, inputs: Sequence[Value | None]
) -> list[Value] | tuple[Value, ...] | None:
    if not has_halves([node]):
        return None
    if node.op.kind == "cast" and node.output.dtype != STRING:
        return [_convert_cast(b, node, inputs[0])]  # type: ignore[arg-type]
    if node in updates and node.op.caches:
        return expand_node(b, node, [x if at in node.op.caches else x and _wide(b, x) for at, x in enumerate(inputs)])
    if node in updates or _keeps_types(node):
        operands = [new and old and _as_declared(b, old, new) for old, new in zip(node.inputs, inputs)]
        return b.add_node(node.op, operands, node.attrs, len(node.outputs))
    if node.op.widens and inputs[0] and _is_half(inputs[0]):
        operands = [inputs[0], *(x and _wide(b, x) for x in inputs[1:])]
        return b.add_node(node.op, operands, {**node.attrs, "widened": 1}, len(node.outputs))
    # What a body captures it widens itself, so that a weight reaches it in 16 bits.
    captures = node.attrs["captures"] if node.subgraphs else 0
    own, captured = inputs[: len(inputs) - captures], inputs[len(inputs) - captures :]
    bodies = {name: _convert_body(body, captured) for name, body in node.subgraphs.items()}
    operands = [*(x and _wide(b, x) for x in own), *captured]
    return b.add_node(node.op, operands, {**node.attrs, **bodies}, len(node.outputs))


def _convert_cast(b: Builder, node: Node, x: Value) -> Value:
    """A backward pass casts only to match the forward types, and a cast to a value's own type asks for nothing."""
    dtype = node.output.dtype
    if dtype in HALVES and (node.is_gradient or dtype == node.operands[0].dtype):
        dtype = FLOAT32
    return b.Cast(x, **{**node.attrs, "to": dtype})


def _convert_body(body: Graph, captured: Sequence[Value | None]) -> Graph:
    own = body.inputs[: len(body.inputs) - len(captured)]
    dtypes = [FLOAT32 if _is_half(x) else None for x in own] + [_dtype(x) for x in captured if x is not None]
    return _convert(body, dtypes, rounds_outputs=False)


def _keeps_types(node: Node) -> bool:
    """A body can carry a sequence beside its tensors, but what is a tensor inside it may be an optional outside."""
    op = node.op
    if op.quantised or op.random is True or (not op.standard and op.domain != OWN_DOMAIN):
        return True
    if op.kind in ("cast", "bitcast") or (node.subgraphs and op.kind not in ("branch", "loop")):
        return True
    ends = [value for body in node.subgraphs.values() for value in (*body.inputs, *body.outputs)]
    types = [value.type for value in (*node.operands, *node.outputs, *ends) if innermost(value.type).dtype in HALVES]
    return any(isinstance(t, OptionalType) if node.subgraphs else not isinstance(t, TensorType) for t in types)


def _dtype(value: Value) -> np.dtype | None:
    return value.dtype if isinstance(value.type, TensorType) else None


def _is_half(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.type.dtype in HALVES


def _wide(b: Builder, value: Value) -> Value:
    return cast(b, value, FLOAT32) if _is_half(value) else value


def _as_declared(b: Builder, old: Value, new: Value) -> Value:
    return cast(b, new, old.dtype) if _is_half(old) else new
