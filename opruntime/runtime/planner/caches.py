"""Planning a stream's caches so that they are updated in place.

A cache lives at the start of a buffer with spare rows. The state input, and each value on the way from it to the state
output, is *resident*: a view of that buffer, so that a run writes only its new rows.
"""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opruntime.ir import Node, TensorType, Value, dims
from opruntime.ir.dims import Dim, symbols_in
from opruntime.ir.graph import needed_nodes
from opruntime.lazy import cached_property
from opruntime.lowering import optimisations
from opruntime.lowering.rules.caches import Overwrite, evicts, growth_axis, overwrite_of
from opruntime.runtime.planner.simplifying import Simplified
from opruntime.runtime.planner.stages import follows_sizes


@dataclass
class Cache:
    past: Value
    chain: list[Node]
    """The nodes that lead from the state input to the state output."""
    axis: int
    buffer: Value
    """It stands for the whole buffer, and is no part of the graph."""


class Caches:
    def __init__(self, graph: Simplified, states: Iterable[tuple[Value, Value]]) -> None:
        """`states` pairs each input with the output that the next run feeds to it."""
        self.found: list[Cache] = []
        self.residents: dict[Value, Value] = {}
        """Each with its buffer."""
        self.overwrites: dict[Node, Overwrite] = {}
        self._evictions: dict[Value, Node] = {}
        """The state outputs that are a resident without its oldest rows."""
        self._graph, self._capacities = graph, dict[tuple[int, Dim, Dim], Dim]()
        for past, present in states if optimisations.CACHES_IN_PLACE else ():
            self._add(past, present)

    def axis_of(self, resident: Value) -> int:
        return next(cache.axis for cache in self.found if cache.buffer is self.residents[resident])

    def holds(self, past: Value, present: Value) -> bool:
        """Whether the state output is in the input's memory."""
        present = self._evictions[present].operands[0] if present in self._evictions else present
        return present is past or (present in self.residents and self.residents[present] is self.residents.get(past))

    def evicts_in_place(self, node: Node) -> bool:
        return node.output in self._evictions and node.operands[0] in self.residents

    def leave(self, node: Node) -> None:
        """NumPy runs this node after all, which gives it and those after it memory of their own."""
        if node.output in self.residents:
            chain = next(cache.chain for cache in self.found if node in cache.chain)
            for later in chain[chain.index(node) :]:
                self.residents.pop(later.output, None)
                self.overwrites.pop(later, None)

    def _add(self, past: Value, present: Value) -> None:
        eviction = present.producer if present.producer and evicts(present.producer) else None
        if eviction is not None and not self._has_one_reader_each([present]):
            return
        present = eviction.operands[0] if eviction else present
        chain, axes, overwrites, value = list[Node](), set[int](), dict[Node, Overwrite](), present
        while value is not past:
            node = value.producer
            if node is None or not value.has_rank or not node.operands or not node.operands[0].has_rank:
                return
            if (overwrite := overwrite_of(node)) is not None:
                overwrites[node] = overwrite
            if (axis := overwrite.axis if overwrite else growth_axis(node)) is None:
                return
            chain.insert(0, node)
            axes.add(axis)
            value = node.operands[0]
        given = self._graph.given_symbols
        if len(axes) != 1 or past in self.residents or not symbols_in(present.dims) <= given:
            return
        if overwrites and not self._has_one_reader_each([past, *(node.output for node in chain[:-1])]):
            return  # another would see the rows change
        if eviction is not None:
            if axes != {2} or not symbols_in(eviction.output.dims) <= given or present in self._graph.outputs:
                return
            self._evictions[eviction.output] = eviction
        (axis,), sizes = axes, list(past.dims)
        if sizes[axis] != present.dims[axis] or not isinstance(sizes[axis], int):
            sizes[axis] = self._capacities.setdefault((axis, sizes[axis], present.dims[axis]), self._new_capacity())
        buffer = Value(past.builder, past.name, TensorType(past.dtype, sizes))
        self.found.append(Cache(past, chain, axis, buffer))
        self.residents |= dict.fromkeys([past, *(node.output for node in chain)], buffer)
        self.overwrites |= overwrites

    def _new_capacity(self) -> Dim:
        return dims.named(f"capacity of cache {len(self._capacities) + 1}")

    def _has_one_reader_each(self, values: Sequence[Value]) -> bool:
        return all(self._readers[value] == 1 for value in values)

    @cached_property
    def _readers(self) -> collections.Counter[Value]:
        nodes = needed_nodes(self._graph.nodes, self._graph.outputs)
        read = (value for node in nodes if not all(map(follows_sizes, node.outputs)) for value in node.operands)
        return collections.Counter([*read, *set(self._graph.outputs)])
