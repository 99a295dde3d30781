"""The forward sweep. An operator has no rule for it: a node's gradient is linear in its seeds, and is transposed."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence, Set

from opruntime.autodiff.sweep import ChainRule, ReverseSweep, accumulate, making_gradients
from opruntime.ir import Builder, Dim, Node, NoGradient, Value, dims, types
from opruntime.ir.graph import needed_nodes
from opruntime.ir.rewriting import copy_nodes
from opruntime.ops.common import int_vector, shape_of, size_of
from opruntime.ops.control.containers import zero_gradient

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
            dummies = {y: _dummy(b, y, y in chain.quantised) for y in outputs}
            shares = chain.shares(b, node, [dummies.get(y) for y in node.outputs])
            pairs = [(gradient, (tangents if flows_on else seeds).get(x)) for x, gradient, flows_on in shares]
            given = [(gradient, tangent) for gradient, tangent in pairs if tangent]
            found = _TRANSPOSE.backpropagate(b, b.nodes[first:], given, list(dummies.values()))
            for y, tangent in zip(outputs, _without(b, b.nodes[first:], set(dummies.values()), found, node)):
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


def _dummy(b: Builder, y: Value, is_quantised: bool) -> Value:
    """A seed for the gradient that is transposed. The transpose does not depend on its numbers."""
    if is_quantised:
        return b.Expand(b.constant(0, dtype=types.FLOAT32), shape_of(b, y))
    return zero_gradient(b, y)


def _without(
    b: Builder, nodes: Sequence[Node], dummies: Set[Value], results: Sequence[Value | None], forward: Node
) -> Sequence[Value | None]:
    """The results, with the sizes that they read from the dummy gradient read from the forward node's values."""
    nodes = needed_nodes(nodes, filter(None, results))
    dependent, measuring = set(dummies), set[Node]()
    for node in nodes:
        if not dependent.isdisjoint(node.inputs):
            dependent.update(node.outputs)
            if node.op.name == "Shape" and node.output.items is not None:
                measuring.add(node)
    if not measuring:
        return results
    known = [x for x in (*forward.operands, *forward.outputs) if x.has_rank]
    places = {size: (x, axis) for x in known for axis, size in enumerate(x.dims)}

    def measure(b: Builder, node: Node, inputs: object) -> Value | None:
        if node not in measuring:
            return None
        sizes = [_size(b, size, places) for size in node.output.items or ()]
        return None if any(size is None for size in sizes) else int_vector(b, sizes)  # type: ignore[arg-type]

    copies = {x: x for node in nodes for x in (*node.operands, *node.outputs) if x in dummies or x not in dependent}
    copy_nodes(b, [node for node in nodes if node.output not in copies], copies, measure, keep_names=False)
    return [y and copies.get(y, y) for y in results]


def _size(b: Builder, size: Dim, places: Mapping[Dim, tuple[Value, int]]) -> int | Value | None:
    """The size as `int_vector` takes it, if it is a polynomial in the sizes of these axes."""
    if isinstance(size, int):
        return size
    if size in places:
        return size_of(b, *places[size])
    terms = []
    for monomial, factor in size.terms.items():
        atoms = [dims.Size({(atom,): 1}) for atom in monomial]
        if not all(atom in places for atom in atoms):
            return None
        terms.append(functools.reduce(operator.mul, (size_of(b, *places[atom]) for atom in atoms), factor))
    return functools.reduce(operator.add, terms)
