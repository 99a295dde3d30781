"""Which integers the sweep follows.

A plain integer, such as an index or the result of a Cast, has no gradient. A code is different: it is the output of a
`quantised` operator and stands for a real number, so it carries a float32 gradient, straight through the rounding.
Whatever is computed from codes in their own dtype, as by Reshape or MaxPool, is a code too.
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
    """The values that change smoothly with the sources, and the codes among them."""
    active, codes = set(sources), set[Value]()
    for node in nodes:
        if active.isdisjoint(node.inputs):
            continue
        blocked = obstacle(node, codes) is not None  # followed all the same, so that the sweep meets it and refuses
        if isinstance(node.op.gradient, NoGradient) and node.op.gradient.zero and not blocked:
            continue
        if blocked or node.op.quantised or casts_codes(node, codes):
            codes.update(value for value in node.outputs if _can_be_code(_element(value)))
        elif dtypes := {value.dtype for value in node.operands if value in codes}:
            codes.update(value for value in node.outputs if _element(value) in dtypes)
        active.update(value for value in node.outputs if carries_gradient(value) or value in codes)
    return active, codes


def obstacle(node: Node, codes: Set[Value]) -> str | None:
    """Why the gradient of codes cannot pass through this node, if it cannot."""
    if any(map(_returns_codes, node.subgraphs.values())):
        return "quantised values leave its subgraph; dequantise them inside it"
    if node.op.quantised or codes.isdisjoint(node.inputs):
        return None
    if node.subgraphs or not all(isinstance(value.type, types.TensorType) for value in node.operands + node.outputs):
        return "quantised values cannot be followed into a subgraph or a container; dequantise them first"
    opaque = node.is_random or node.op.name == "BitCast"  # neither can be run again on floats to the same effect
    for position, value in enumerate(node.inputs):
        if value is not None and value in codes and (opaque or not takes_floats(node, position)):
            return f"it does not treat the quantised {value.name!r} as real numbers; dequantise it first"
    return None


def casts_codes(node: Node, codes: Set[Value]) -> bool:
    """A cast keeps the numbers, so a code stays one in a wider integer type."""
    return node.op.name in ("Cast", "CastLike") and node.inputs[0] in codes


def takes_floats(node: Node, position: int) -> bool:
    allowed = node.op.schema.parameter(position).allowed
    return allowed is None or "tensor(float)" in allowed


def _returns_codes(body: Graph) -> bool:
    _, codes = dependents(body.nodes, filter(carries_gradient, body.inputs))
    return not codes.isdisjoint(body.outputs)


def _can_be_code(dtype: np.dtype) -> bool:
    return types.is_integer(dtype) or (types.is_float(dtype) and dtype.itemsize == 1)


def _element(value: Value) -> np.dtype:
    return types.innermost(value.type).dtype
