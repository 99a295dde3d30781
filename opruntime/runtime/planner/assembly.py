"""The last part of making an optimised plan: its nodes and regions become steps, and its assumptions guards."""

import collections
from collections.abc import Iterable, Sequence

from opruntime.errors import Error
from opruntime.ir import Node, Value, dims
from opruntime.ir.assumptions import Assumptions, Guard
from opruntime.ir.dims import Atom, Dim, symbols_in
from opruntime.ir.graph import needed_nodes
from opruntime.lowering.region import Region
from opruntime.runtime.plan.constants import Constants
from opruntime.runtime.plan.launches import Tensor
from opruntime.runtime.plan.steps import (
    NOTHING,
    EvictStep,
    NumpyStep,
    Plan,
    PreserveStep,
    ReserveStep,
    ShapeCheck,
    SizesStep,
    Step,
    ViewStep,
)
from opruntime.runtime.planner.caches import Caches
from opruntime.runtime.planner.partition import OnNumpy
from opruntime.runtime.planner.regions import Regions
from opruntime.runtime.planner.registers import Registers
from opruntime.runtime.planner.simplifying import Simplified
from opruntime.runtime.planner.stages import decided_by_sizes, follows_sizes, symbols_of

_ENTRY = -1


class Assembler:
    """Adds steps in the order in which they run, keeping track of the symbols that a run has bound by then."""

    def __init__(self, graph: Simplified, caches: Caches, assumptions: Assumptions, constants: Constants) -> None:
        self._graph, self._caches, self._assumptions = graph, caches, assumptions
        self._registers = Registers(graph.inputs, constants)
        self._regions = Regions(self._registers, assumptions.estimate)
        self._steps: list[Step] = []
        self._computed: set[Value] = set()
        self._binders: dict[Atom, int] = {}
        """The position of the step whose check binds each symbol."""
        self._decided_by_sizes: dict[Value, set[Atom]] = {}

    def plan(self, parts: Sequence[OnNumpy | Region], replacements: Sequence[tuple[Value, Value]]) -> Plan:
        """`replacements` pairs outputs with the inputs that they may be written over."""
        graph = self._graph
        if any(isinstance(part, OnNumpy) for part in parts):
            self._decided_by_sizes = decided_by_sizes(graph.nodes)
        lengths = [(self._registers[x], symbol) for x in graph.inputs for symbol in symbols_in(x.items or ())]
        self._binders.update((symbol, _ENTRY) for _, symbol in lengths)
        entry = self._check(graph.inputs, _ENTRY)._replace(lengths=tuple(lengths))
        self._reserve()
        evictions = []
        for part in parts:
            if isinstance(part, Region):
                # Once an input is overwritten, the run cannot start again.
                self._add_region(part, replacements if part is parts[-1] else ())
            elif self._caches.evicts_in_place(part.node):
                evictions.append(part.node)
            elif not all(map(follows_sizes, part.node.outputs)):
                self._add_node(part)
        self._add_on_demand(graph.outputs)
        self._evict(evictions)
        guards = self._place_guards()
        entry = entry._replace(guards=tuple(guards.pop(_ENTRY, ())))
        for position, placed in guards.items():
            step = self._steps[position]
            if not isinstance(step, NumpyStep) or step.check is None:
                raise Error("it would assume something of a cache's capacity")
            self._steps[position] = NumpyStep(**{**vars(step), "check": step.check._replace(guards=tuple(placed))})
        return self._registers.plan(self._steps, graph.outputs, self._regions.setup, entry)

    def _add_region(self, region: Region, replacements: Sequence[tuple[Value, Value]]) -> None:
        if not region.launches:
            return
        self._add_on_demand(region.inputs)
        self._preserve(region)
        registers = self._registers
        replacements = () if self._assumptions.provisos else replacements
        if replacements:  # an earlier step or the caller may still see the input
            seen = {at for step in self._steps for at in step.reads} | {registers[y] for y in self._graph.outputs}
            replacements = [(y, x) for y, x in replacements if registers[x] not in seen]
        step, symbols = self._regions.step(region, self._binders.keys(), replacements)
        self._require_known(symbols)
        provisos = self._provisos(region)
        self._steps.append(step._replace(provisos=provisos, otherwise=self._in_numpy(region)) if provisos else step)

    def _provisos(self, region: Region) -> tuple[Guard, ...]:
        if not self._assumptions.provisos:
            return ()
        values = (value for node in region.nodes for value in (*node.operands, *node.outputs))
        counts = set().union(*map(symbols_of, values)) & self._assumptions.volatile
        involved = {guard: dims.symbols(guard.size) for guard in self._assumptions.provisos}
        return tuple(
            guard for guard, symbols in involved.items() if symbols & counts and symbols <= self._binders.keys()
        )

    def _in_numpy(self, region: Region) -> tuple[NumpyStep | SizesStep, ...]:
        nodes = needed_nodes(region.nodes, region.outputs)
        shapes = dict.fromkeys(value for node in nodes for value in node.operands if follows_sizes(value))
        return (*map(self._sizes_step, shapes), *map(self._registers.numpy_step, nodes))

    def _sizes_step(self, value: Value) -> SizesStep:
        self._require_known(symbols_in(value.items or ()))
        return SizesStep((self._registers[value],), Tensor(value.dtype, value.dims), value.items or ())

    def _add_node(self, part: OnNumpy) -> None:
        node = part.node
        self._add_on_demand(node.operands)
        check = self._check(node.outputs, len(self._steps))
        self._require_known(symbols_in(size for shape in check.shapes for size in shape))
        self._computed.update(node.outputs)
        symbols = self._decided_by_sizes.get(node.output)
        # Such a step is skipped on later runs, so it cannot be the one that binds a symbol.
        decided_by = None if symbols is None or check.bindings else tuple(sorted(symbols, key=lambda s: s.serial))
        self._steps.append(
            self._registers.numpy_step(
                node, reason=part.reason, is_fallback=part.is_fallback, check=check, decided_by=decided_by
            )
        )

    def _add_on_demand(self, values: Iterable[Value]) -> None:
        """Shape vectors are worked out from the sizes, and caches cut from their buffers, when first read."""
        views: dict[tuple[int, Dim], list[Value]] = collections.defaultdict(list)
        for value in values:
            if value in self._caches.residents and value.producer is not None and value not in self._computed:
                self._computed.add(value)
                axis = self._caches.axis_of(value)
                views[axis, value.dims[axis]].append(value)
            if follows_sizes(value) and value not in self._computed:
                self._computed.add(value)
                self._steps.append(self._sizes_step(value))
        for (axis, length), group in views.items():
            buffers = self._numbered(map(self._caches.residents.__getitem__, group))
            self._steps.append(ViewStep(buffers, self._numbered(group), axis, length))

    def _reserve(self) -> None:
        groups = collections.defaultdict(list)
        for cache in self._caches.found:
            groups[cache.axis, cache.chain[-1].output.dims[cache.axis], cache.buffer.dims[cache.axis]].append(cache)
        for (axis, length, capacity), group in groups.items():
            self._binders.update(dict.fromkeys(dims.symbols(capacity), len(self._steps)))
            pasts, buffers = (self._numbered(values) for values in zip(*((c.past, c.buffer) for c in group)))
            self._steps.append(ReserveStep(pasts, buffers, axis, length, capacity))

    def _preserve(self, region: Region) -> None:
        groups = collections.defaultdict(list)
        for cache in self._caches.found:
            for node in cache.chain:
                if node in self._caches.overwrites and node.output in region.views:
                    length, kept = node.output.dims[cache.axis], cache.past.dims[cache.axis]
                    groups[self._caches.overwrites[node], length, kept, cache.buffer.dims[0]].append(cache.buffer)
        for ((starts, axis, rows, is_circular), length, kept, _), buffers in groups.items():
            self._add_on_demand(filter(None, [starts]))
            reads = (NOTHING if starts is None else self._registers[starts], *self._numbered(buffers))
            self._steps.append(PreserveStep(reads, axis, rows, length, kept, is_circular))

    def _evict(self, nodes: Sequence[Node]) -> None:
        """It comes last, when nothing needs the rows that go."""
        groups = collections.defaultdict(list)
        for node in nodes:
            groups[node.operands[1], node.operands[0].dims[2], node.output.dims[2]].append(node)
        for (counts, used, length), group in groups.items():
            self._add_on_demand([counts])
            reads = self._numbered([counts, *(self._caches.residents[node.operands[0]] for node in group)])
            self._steps.append(EvictStep(reads, self._numbered(node.output for node in group), used, length))

    def _numbered(self, values: Iterable[Value]) -> tuple[int, ...]:
        return tuple([self._registers[value] for value in values])

    def _check(self, values: Sequence[Value], step: int) -> ShapeCheck:
        """Symbols that no earlier check has bound are bound by this one."""
        tensors, bindings = [value for value in values if value.has_rank], []
        for position, value in enumerate(tensors):
            for axis, size in enumerate(value.dims):
                if (symbol := dims.as_symbol(size)) is not None and symbol not in self._binders:
                    self._binders[symbol] = step
                    bindings.append((position, axis, symbol))
                    if symbol.name is None and symbol.serial > self._assumptions.first_serial:  # the plan's own
                        symbol.name = f"{value.name}.shape[{axis}]"
        registers = tuple(self._registers[value] for value in tensors)
        return ShapeCheck(registers, tuple(value.dims for value in tensors), tuple(bindings))

    def _require_known(self, symbols: set[Atom]) -> None:
        if not symbols <= self._binders.keys():
            raise Error("a size is needed before any tensor shows it")

    def _place_guards(self) -> dict[int, list[Guard]]:
        """Each guard goes to the check that binds the last of its symbols."""
        placed = collections.defaultdict(list)
        for guard in self._assumptions.guards:
            involved = dims.symbols(guard.size)
            if involved <= self._binders.keys():  # the others are about nodes that turned out not to be needed
                placed[max(map(self._binders.__getitem__, involved))].append(guard)
        return placed
