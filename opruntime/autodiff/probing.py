"""Transposing a linear operator that has no gradient, such as a custom operator's gradient written in Python."""

from collections.abc import Sequence

from opruntime.ir import Builder, Node, Value
from opruntime.ops.common import cast, shape_of, zeros_like
from opruntime.ops.control.bodies import close


def transpose_by_probing(
    b: Builder, node: Node, incoming: Sequence[Value | None], wanted: Sequence[bool]
) -> list[Value | None]:
    """Each entry of a gradient is what the node makes of one unit vector, dotted with `incoming`: one call each."""
    others = [zeros_like(b, x) if x and want else x for x, want in zip(node.inputs, wanted)]

    def probe(position: int, x: Value) -> Value:
        body, places = b.subgraph("probe"), b.Range(0, b.Size(x), 1)
        chosen = body.Equal(places, body.input("place", places.dtype, []))
        unit = body.Reshape(cast(body, chosen, x.dtype), shape_of(b, x), allowzero=1)
        inputs = [other and body.adopt(other) for other in (*others[:position], unit, *others[position + 1 :])]
        outputs = body.add_node(node.op, inputs, node.attrs, len(node.outputs))
        dots = [cast(body, body.ReduceSum(y * dy, keepdims=0), x.dtype) for y, dy in zip(outputs, incoming) if dy]
        entries = b.Scan(places, body=close(body, [body.Sum(*dots)]), num_scan_inputs=1)
        return b.Reshape(entries, shape_of(b, x), allowzero=1)

    return [probe(position, x) if x and wanted[position] else None for position, x in enumerate(node.inputs)]


def has_custom(nodes: Sequence[Node], *, without_gradient: bool = False) -> bool:
    """Whether a user's operator is among these nodes or in their subgraphs."""
    return any(
        (node.op.custom and not (without_gradient and callable(node.op.gradient)))
        or any(has_custom(body.nodes, without_gradient=without_gradient) for body in node.subgraphs.values())
        for node in nodes
    )
