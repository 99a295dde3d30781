"""The forward sweep. An operator has no rule for it: a node's gradient is linear in its seeds, and is transposed."""

from collections.abc import Iterable, Mapping, Sequence, Set

from opruntime.autodiff.dummies import dummy, without_dummies
from opruntime.autodiff.sweep import ChainRule, ReverseSweep, accumulate, making_gradients
from opruntime.ir import Builder, Node, NoGradient, Value

_TRANSPOSE = ReverseSweep(finds_forms=False, is_linear=True)


def push_forward(
    b: Builder, nodes: Sequence[Node], seeds: Mapping[Value, Value], of: Sequence[Value]
) -> list[Value | None]:
    """Add to `b` the tangent of each of `of`, given those of some values. None stands for zero."""
    chain, tangents = ChainRule(ReverseSweep(), nodes, list(seeds)), dict(seeds)
    useful = _reaching(nodes, of, chain.active)
    with making_gradients(b):
        for node in nodes:
            outputs = [y for y in node.outputs if y in useful]
            if not outputs or chain.active.isdisjoint(node.inputs):
                continue
            first = len(b.nodes)
            dummies = {y: dummy(b, node, y, y in chain.quantised) for y in outputs}
            shares = chain.shares(b, node, [dummies.get(y) for y in node.outputs])
            pairs = [(gradient, (tangents if flows_on else seeds).get(x)) for x, gradient, flows_on in shares]
            given = [(gradient, tangent) for gradient, tangent in pairs if tangent]
            gradient_nodes, middle = b.nodes[first:], len(b.nodes)
            found = _TRANSPOSE.backpropagate(b, gradient_nodes, given, list(dummies.values()))
            found = without_dummies(b, node, gradient_nodes, b.nodes[middle:], set(dummies.values()), found)
            for y, tangent in zip(outputs, found):
                if tangent is not None:
                    accumulate(b, tangents, y, tangent)
    return [tangents.get(y) for y in of]


def _reaching(nodes: Sequence[Node], targets: Iterable[Value], active: Set[Value]) -> set[Value]:
    """The values that a reverse sweep would visit, so that neither direction refuses what the other takes."""
    useful = {y for y in targets if y in active}
    for node in reversed(nodes):
        is_flat = isinstance(node.op.gradient, NoGradient) and node.op.gradient.zero
        if not is_flat and not useful.isdisjoint(node.outputs):
            useful.update(x for x in node.operands if x in active)
    return useful
