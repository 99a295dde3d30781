"""The dummy seeds of a gradient that is built only to be transposed, and how they are kept out of the result.

The transpose does not depend on their numbers. But it may ask for the shape of a part of that gradient, or inherit a
test for a zero seed, and either would compute the gradient for nothing.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

from opruntime.autodiff.activity import dependents
from opruntime.autodiff.probing import has_custom
from opruntime.ir import Builder, Dim, Node, TensorType, Value, dims, types
from opruntime.ir.graph import needed_nodes
from opruntime.ir.rewriting import copy_nodes
from opruntime.ops.common import int_vector, scalar, shape_of, size_of
from opruntime.ops.control.containers import zero_gradient

_CALLS: dict[str | None, Callable[[Builder, Any, Any], Value]] = {
    "//": lambda b, p, q: p // q,
    "min": lambda b, p, q: b.Min(p, q),
    "max": lambda b, p, q: b.Max(p, q),
    "broadcast": lambda b, p, q: b.Where(b.Equal(p, 1), q, p),
}


def dummy(b: Builder, node: Node, y: Value, is_quantised: bool) -> Value:
    """Zeros or, for a user's gradient, which may well skip the seeds that are zero, a number just beside them."""
    if not isinstance(y.type, TensorType):
        return zero_gradient(b, y)
    dtype = types.FLOAT32 if is_quantised else y.dtype
    number = 0 if not has_custom([node]) else 1e-4 if dtype.itemsize < 4 else 1e-12
    return b.Expand(b.constant(number, dtype=dtype), shape_of(b, y))


def without_dummies(
    b: Builder,
    forward: Node,
    gradient: Sequence[Node],
    transpose: Sequence[Node],
    dummies: Set[Value],
    results: Sequence[Value | None],
) -> list[Value | None]:
    """The results of the transpose, computed from other values wherever those can tell the same sizes."""
    tainted = set(dummies)
    for node in (*gradient, *transpose):
        if not tainted.isdisjoint(node.inputs):
            tainted.update(node.outputs)
    if tainted.isdisjoint(results):
        return list(results)
    nodes = needed_nodes([*gradient, *transpose], filter(None, results))
    zeros = set[Value]() if has_custom([forward]) else dependents(gradient, dummies)[0]
    around = (x for node in (forward, *gradient) for x in (*node.operands, *node.outputs))
    sizes = _Sizes(b, [x for x in around if x not in tainted])

    def replace(b: Builder, node: Node, inputs: Sequence[Value | None]) -> Any:
        y, x = node.output, node.inputs[0]
        if node.op.name in ("Shape", "Size") and y.items is not None and (vector := sizes.vector(y.items)):
            return vector if y.rank else b.Squeeze(vector)
        if node.op.name == "Equal" and x in zeros and x.has_rank and (vector := sizes.vector(x.dims)):
            return b.Equal(b.Expand(scalar(b, 0, x), vector), inputs[1])
        return None

    copies = {x: x for node in nodes for x in (*node.operands, *node.outputs) if x in dummies or x not in tainted}
    copy_nodes(b, [node for node in nodes if node.output not in copies], copies, replace, keep_names=False)
    return [y and copies.get(y, y) for y in results]


class _Sizes:
    """Computes sizes from the shapes of some values, of which the earlier are preferred."""

    def __init__(self, b: Builder, values: Sequence[Value]) -> None:
        self._b = b
        self._axes = {size: (x, axis) for x in reversed(values) if x.has_rank for axis, size in enumerate(x.dims)}

    def vector(self, sizes: Iterable[Dim]) -> Value | None:
        try:
            return int_vector(self._b, [self._size(size) for size in sizes])
        except KeyError:  # a symbol that none of the values has
            return None

    def _size(self, size: Dim) -> Any:
        if isinstance(size, int):
            return size
        if size in self._axes:
            return size_of(self._b, *self._axes[size])
        terms = (functools.reduce(operator.mul, map(self._atom, atoms), factor) for atoms, factor in size.terms.items())
        return functools.reduce(operator.add, terms)

    def _atom(self, atom: dims.Atom) -> Value:
        if (alone := dims.Size({(atom,): 1})) in self._axes:
            return self._size(alone)
        return _CALLS[atom.function](self._b, *map(self._size, atom.arguments))
