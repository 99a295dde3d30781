"""A Hessian as a sum over the nodes that bend: each adds its own second derivative, between its inputs' Jacobians.

That takes the forward sweep alone. Differentiating the gradient also sweeps back through every layer for each unit
vector, which costs more where the layers are wider than the variables are many.
"""

from collections.abc import Sequence

from opruntime.autodiff.basis import chunk_size, on_unit_vectors
from opruntime.autodiff.sweep import ChainRule, ReverseSweep, Share, accumulate, making_gradients
from opruntime.autodiff.tangents import push_forward
from opruntime.ir import Builder, Node, Value, dims
from opruntime.ops.common import cast, full_like


def hessian_by_nodes(b: Builder, nodes: Sequence[Node], of: Sequence[Value], x: Value) -> Value | None:
    """The Hessian as a matrix, or None unless this is known to be the cheaper way."""
    chain = ChainRule(ReverseSweep(), nodes, [x])
    if chain.quantised or not all(value.has_rank for value in chain.active):
        return None
    local, shares = _local_gradients(b, chain, nodes, of)
    if not all(share.flows_on for share in shares):
        return None
    moving = ReverseSweep().active([*nodes, *local], [x])
    bends: dict[Value, Value] = {}
    first = len(b.nodes)
    for share in shares:
        if share.gradient in moving:
            accumulate(b, bends, share.value, share.gradient)
    local += b.nodes[first:]

    cells = sum(dims.product(value.dims) for value in bends)
    sweep_back = sum(node.op.flops(node) for node in nodes if callable(node.op.flops) and node.output in chain.active)
    # Two operations for each cell and variable, and one more since neither factor is a weight that was packed ahead.
    if not bends or not dims.below(3 * dims.product(x.dims) * cells, sweep_back):
        return None
    # Both stacks of every node are held at once.
    if chunk_size(b, x, [], list(chain.active), copies=2 * len(bends)) is not None:
        return None
    ends = [*bends, *bends.values()]
    stacks = on_unit_vectors(b, x, lambda seed: push_forward(b, [*nodes, *local], {x: seed}, ends), ends, [])
    terms = [
        cast(b, b.Flatten(slopes) @ b.Transpose(b.Flatten(jacobian)), x.dtype)
        for jacobian, slopes in zip(stacks, stacks[len(bends) :])
        if jacobian and slopes
    ]
    return b.Sum(*terms) if terms else None


def _local_gradients(
    b: Builder, chain: ChainRule, nodes: Sequence[Node], of: Sequence[Value]
) -> tuple[list[Node], list[Share]]:
    """Every share of the backward pass, and the nodes that make each from a gradient which is held fixed."""
    gradients, local, shares = {y: full_like(b, y, 1) for y in of}, list[Node](), list[Share]()
    with making_gradients(b):
        for node in reversed(nodes):
            # These copies are not among the local nodes, so no tangent passes from one node's share to the next.
            incoming = [b.Identity(gradients[y]) if y in gradients else None for y in node.outputs]
            first = len(b.nodes)
            found = chain.shares(b, node, incoming) if any(incoming) else []
            local += b.nodes[first:]
            shares += found
            for share in found:
                accumulate(b, gradients, share.value, share.gradient)
    return local, shares
