"""Activity analysis: which values the sweep follows.

A plain integer, such as an index or the result of a Cast, has no gradient. A quantised value is different: it is the
output of a `quantised` operator and stands for a real number, so it carries a float32 gradient, straight through the
rounding. Whatever is computed from quantised values in their own dtype, as by Reshape or MaxPool, is quantised too.
"""

from collections.abc import Iterable, Sequence, Set

import numpy as np

from opruntime.ir import types
from opruntime.ir.graph import Graph, Node, Value
from opruntime.ir.registry import NoGradient


def carries_gradient(value: Value) -> bool:
    """Whether a gradient can flow through the value: floats and complex numbers, alone or in a container."""
    dtype = _element(value)
    return types.is_float(dtype) or dtype.kind == "c"


def dependents(nodes: Sequence[Node], sources: Iterable[Value]) -> tuple[set[Value], set[Value]]:
    """The values that change smoothly with the sources, and the quantised ones among them."""
    active, quantised = set(sources), set[Value]()
    for node in nodes:
        if active.isdisjoint(node.inputs):
            continue
        blocked = obstacle(node, quantised) is not None  # followed all the same, so that the sweep meets it and refuses
        if isinstance(node.op.gradient, NoGradient) and node.op.gradient.zero and not blocked:
            continue
        if blocked or node.op.quantised or casts_quantised(node, quantised):
            quantised.update(value for value in node.outputs if _can_be_quantised(_element(value)))
        elif dtypes := {value.dtype for value in node.operands if value in quantised}:
            quantised.update(value for value in node.outputs if _element(value) in dtypes)
        active.update(value for value in node.outputs if carries_gradient(value) or value in quantised)
    return active, quantised


def obstacle(node: Node, quantised: Set[Value]) -> str | None:
    """Why the gradient of quantised values cannot pass through this node, if it cannot."""
    if any(map(_returns_quantised, node.subgraphs.values())):
        return "quantised values leave its subgraph; dequantise them inside it"
    if node.op.quantised or quantised.isdisjoint(node.inputs):
        return None
    if node.subgraphs or not all(isinstance(value.type, types.TensorType) for value in node.operands + node.outputs):
        return "quantised values cannot be followed into a subgraph or a container; dequantise them first"
    opaque = node.is_random or node.op.kind == "bitcast"  # neither can be run again on floats to the same effect
    for position, value in enumerate(node.inputs):
        if value is not None and value in quantised and (opaque or not takes_floats(node, position)):
            return f"it does not treat the quantised {value.name!r} as real numbers; dequantise it first"
    return None


def casts_quantised(node: Node, quantised: Set[Value]) -> bool:
    """A cast keeps the numbers, so a value stays quantised in a wider integer type."""
    return node.op.kind == "cast" and node.inputs[0] in quantised


def takes_floats(node: Node, position: int) -> bool:
    allowed = node.op.schema.parameter(position).allowed
    return allowed is None or "tensor(float)" in allowed


def _returns_quantised(body: Graph) -> bool:
    _, quantised = dependents(body.nodes, filter(carries_gradient, body.inputs))
    return not quantised.isdisjoint(body.outputs)


def _can_be_quantised(dtype: np.dtype) -> bool:
    return types.is_integer(dtype) or (types.is_float(dtype) and dtype.itemsize == 1)


def _element(value: Value) -> np.dtype:
    return types.innermost(value.type).dtype
