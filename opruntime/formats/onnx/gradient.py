"""The training domain's Gradient operator, which differentiates a part of the graph that holds it."""

from collections.abc import Sequence

from opruntime.errors import Error
from opruntime.ir import Builder, Value
from opruntime.ir.graph import needed_nodes
from opruntime.ir.rewriting import copy_nodes
from opruntime.ops.common import full_like, zeros_like


def build_gradient(
    b: Builder, y: Value, xs: Sequence[Value], zs: Sequence[Value], inputs: Sequence[Value]
) -> tuple[Value, ...]:
    """dy/dx for each of `xs`, where `inputs` take the places of `xs` and `zs` in the computation of y."""
    from opruntime.autodiff.sweep import backpropagate  # few files have this operator

    replaced = [b.adopt(value) for value in (*xs, *zs)]
    if len(inputs) != len(replaced):
        raise Error(f"xs and zs name {len(replaced)} values, but it has {len(inputs)} inputs")
    y = b.adopt(y)
    nodes = needed_nodes(b.nodes, [y], replaced)
    computed = {value for node in nodes for value in node.outputs}
    copies = {value: value for node in nodes for value in node.operands if value not in computed}
    stand_ins = [b.Identity(value) for value in inputs]
    copies.update(zip(replaced, stand_ins))

    first = len(b.nodes)
    copy_nodes(b, nodes, copies, keep_names=False)
    forward, y, variables = b.nodes[first:], copies.get(y, y), stand_ins[: len(xs)]
    gradients = backpropagate(b, forward, [(y, full_like(b, y, 1))], variables)
    return tuple(gradient or zeros_like(b, x) for gradient, x in zip(gradients, variables))
