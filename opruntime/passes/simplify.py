"""The pass that readies a graph for a plan: folding constants, merging twins, and expanding composite operators.

It is one sweep. Each rule sees inputs that are already simplified, so their effects compound without iteration.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from opruntime import limits
from opruntime.errors import Error
from opruntime.ir import Builder, Graph, Node, Value, dims, proofs
from opruntime.ir.builder import KERNEL_FAULTS
from opruntime.ir.inference import SMALL
from opruntime.ir.registry import as_tuple, keywords
from opruntime.ir.rewriting import expand_node, inline

Inputs = Sequence[Value | None]


class Simplifier:
    """A rule for `ir.rewriting.copy_nodes`. `expands` says which nodes that have a kernel are better off in parts."""

    def __init__(self, expands: Callable[[Node, Inputs], bool]) -> None:
        self._expands = expands
        self._seen: dict[Hashable, list[Value]] = {}
        self._allowance = limits.folded_bytes

    def __call__(self, b: Builder, node: Node, inputs: Inputs) -> list[Value]:
        if node.is_random:
            return self._replace(b, node, inputs)
        attributes = tuple(map(_attribute_key, node.attrs.values()))
        key = (node.op, tuple(map(_input_key, inputs)), attributes, len(node.outputs))
        if key not in self._seen:
            self._seen[key] = self._replace(b, node, inputs)
        return self._seen[key]

    def _replace(self, b: Builder, node: Node, inputs: Inputs) -> list[Value]:
        first = len(b.nodes)
        replacement = node.op.simplify and node.op.simplify(b, node, *inputs)
        if isinstance(replacement, Graph):  # whose nodes are the user's own
            return inline(b, replacement, inputs[len(inputs) - node.attrs["captures"] :], self)  # type: ignore[arg-type]
        outputs = self._simplify(b, node, inputs) if replacement is None else list(as_tuple(replacement))
        for part in b.nodes[first:]:
            part.origin = node
        return outputs

    def _simplify(self, b: Builder, node: Node, inputs: Inputs) -> list[Value]:
        outputs = b.add_node(node.op, inputs, node.attrs, len(node.outputs))
        added = b.nodes[-1]
        if (folded := self._fold(b, added)) is not None:
            return folded
        if node.op.expand is not None and (self._needs_parts(added) or self._expands(added, inputs)):
            try:
                results = expand_node(b, added, inputs, rule=self)
            except Error:
                results = None  # it needs what only a run has; the run expands it, or reports what is wrong
            if results and (node.op.kernel is None or _keeps_shapes(added, results)):
                return results
        return list(outputs)

    def _needs_parts(self, node: Node) -> bool:
        """Whether nothing can run the node whole."""
        return node.op.kernel is None

    def _fold(self, b: Builder, node: Node) -> list[Value] | None:
        results: Sequence[Any] = [value.const for value in node.outputs]
        if any(result is None for result in results):
            if not self._is_foldable(node):
                return None
            assert node.op.kernel is not None
            try:
                arrays = [value and value.const for value in node.inputs]
                results = as_tuple(node.op.kernel(*arrays, **keywords(node.op.kernel, node.attrs, len(node.outputs))))
            except KERNEL_FAULTS as error:
                raise node.error(error) from error
        constants = []
        for value, result in zip(node.outputs, results):
            array = np.asarray(result, value.dtype).view()
            array.flags.writeable = False
            constants.append(b.constant(array))
        return constants

    def _is_foldable(self, node: Node) -> bool:
        """Whether the node computes from constants alone, and its results fit what folding may still add."""
        for value in node.inputs:
            if value is not None and value.const is None:
                return False
        if node.op.kernel is None or node.subgraphs or node.is_random:
            return False
        sizes = [_bytes(value) for value in node.outputs]
        if None in sizes:
            return False
        growth = sum(size or 0 for size in sizes) - max((_bytes(value) or 0 for value in node.operands), default=0)
        if growth > self._allowance:
            return False
        self._allowance -= max(growth, 0)
        return True


def _keeps_shapes(node: Node, results: Sequence[Value]) -> bool:
    """The parts broadcast freely where the node's kernel refuses to, so a plan assumes that they keep its shapes."""
    given = {symbol for x in node.operands if x.has_rank for size in x.dims for symbol in dims.symbols(size)}
    pairs = (zip(own.dims, new.dims) for own, new in zip(node.outputs, results) if own.has_rank and new.has_rank)
    return all(proofs.equal(a, b) for sizes in pairs for a, b in sizes if dims.symbols(a - b) <= given)


def _bytes(value: Value) -> int | None:
    """None unless it is a tensor whose sizes are all numbers."""
    if not value.has_rank:
        return None
    fixed = [size for size in value.dims if isinstance(size, int)]
    return math.prod(fixed) * value.dtype.itemsize if len(fixed) == value.rank else None


def _input_key(value: Value | None) -> Hashable:
    """Small constants are the same if their bytes are, and vectors of sizes if their entries are."""
    if value is not None and value.producer is not None and value.contents is not None and value.const is None:
        return value.type, value.items
    if value is None or not value.is_constant or (_bytes(value) or 0) > 8 * SMALL or value.dtype.hasobject:
        return value
    assert value.contents is not None
    return value.type, value.contents.tobytes()


def _attribute_key(value: Any) -> Hashable:
    if isinstance(value, np.ndarray) and value.size <= SMALL:
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, float):
        return repr(value)
    if isinstance(value, tuple) and not (value and isinstance(value[0], np.ndarray)):
        return value
    return value if isinstance(value, int | str | None) else _Identity(value)


class _Identity:
    """Stands for an object in a key, and keeps it alive so that its id is not reused."""

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.target is other.target
