"""`b.grad`: gradients as Values, inside a Builder."""

from collections.abc import Sequence
from typing import Any

from opruntime.autodiff.sweep import backpropagate, making_gradients
from opruntime.autodiff.transform import check_float
from opruntime.errors import Error
from opruntime.ir import Builder, Node, Value, registry
from opruntime.ir.graph import needed_nodes
from opruntime.ops.common import full_like, zeros_like


def grad_of_values(b: Builder, of: Value | Sequence[Value], wrt: Value | Sequence[Value], seed: Any = None) -> Any:
    """See `Builder.grad`."""
    targets, sources = _values(b, of, "of"), _values(b, wrt, "wrt")
    seeds = [seed] * len(targets) if isinstance(of, Value) or seed is None else seed
    if not isinstance(seeds, list | tuple) or len(seeds) != len(targets):
        raise Error(f"`seed` must be a list of {len(targets)}, one entry for each of `of`")
    nodes = needed_nodes(_visible_nodes(b), targets)
    with making_gradients(b):
        gradients = backpropagate(b, nodes, [(y, _seed(b, y, dy)) for y, dy in zip(targets, seeds)], sources)
        # A copy, so that a gradient which is the seed, or another's too, is still a value of its own.
        results = [b.Identity(gradient) if gradient else zeros_like(b, x) for gradient, x in zip(gradients, sources)]
    return results[0] if isinstance(wrt, Value) else results


def _values(b: Builder, given: Any, role: str) -> list[Value]:
    values = list(given) if isinstance(given, list | tuple) else [given]
    if not values or not all(isinstance(value, Value) for value in values):
        raise Error(f"`{role}` is a Value or a list of Values, not {given!r:.80}; b.value(name) finds one by its name")
    for value in values:
        b.adopt(check_float(value, role))  # which refuses another Builder's
    return values


def _visible_nodes(b: Builder) -> list[Node]:
    """The nodes of this Builder and those around it, with an Identity for each captured value."""
    if b.parent is None:
        return b.nodes
    identity = registry.lookup("Identity", "")
    captures = [Node(identity, (outer,), {}, outputs=(inner,)) for outer, inner in b.captured.items()]
    return [*_visible_nodes(b.parent), *captures, *b.nodes]


def _seed(b: Builder, y: Value, seed: Any) -> Value:
    if seed is None or isinstance(seed, int | float):
        return full_like(b, y, 1 if seed is None else seed)
    dy = b.adopt(seed) if isinstance(seed, Value) else b.constant(seed, dtype=y.dtype)
    if dy.dtype != y.dtype:
        raise Error(f"the seed of {y.name!r} must be {y.dtype}, not {dy.dtype}")
    return dy if y.has_rank and dy.type == y.type else b.CheckShape(dy, b.Shape(y))
