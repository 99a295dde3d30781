"""The last part of making a tuned plan: its nodes and regions become steps, and its bets become guards."""

import collections
from collections.abc import Iterable, Sequence

from opruntime.codegen.machine import Machine
from opruntime.ir import Node, Value, dims
from opruntime.ir.assumptions import Assumptions
from opruntime.ir.dims import Atom
from opruntime.lowering.region import Region
from opruntime.runtime.context import PlanDoesNotApplyError
from opruntime.runtime.native_step import NativeStep
from opruntime.runtime.numpy_step import NumpyStep, RememberedStep, SizesStep
from opruntime.runtime.plan import Plan, Step
from opruntime.runtime.planner import KernelMaker, Problem, Simplified, Slots
from opruntime.runtime.sizes import Checkpoint, symbols_in
from opruntime.runtime.stages import decided_by_sizes, is_formula
from opruntime.runtime.weights import Holders


class Assembler:
    """Adds steps in the order in which they run, keeping track of the symbols that a run has bound by then."""

    def __init__(
        self, problem: Problem, graph: Simplified, kernel_for: KernelMaker, machine: Machine, bets: Assumptions
    ) -> None:
        self._problem, self._graph, self._kernel_for = problem, graph, kernel_for
        self._machine, self._bets = machine, bets
        self._slots = Slots(graph.inputs)
        self._steps: list[Step] = []
        self._computed: set[Value] = set()
        self._known: set[Atom] = set()
        self._binders: dict[Atom, tuple[int, Checkpoint]] = {}
        """The checkpoint that binds each symbol, after a number that is larger for later checkpoints."""
        self._decided_by_sizes = decided_by_sizes(graph.nodes)
        self._holders = Holders([*problem.graph.constants, *(value for node in graph.nodes for value in node.operands)])

    def plan(self, parts: Sequence[Node | Region]) -> Plan:
        graph, slots = self._graph, self._slots
        entry = self._checkpoint(graph.inputs)
        for part in parts:
            if isinstance(part, Region):
                self._add_region(part, is_last=part is parts[-1])
            elif not all(map(is_formula, part.outputs)):
                self._add_node(part)
        self._add_shape_vectors(graph.outputs)
        self._place_guards()
        outputs = [slots[value] for value in graph.outputs]
        written = {slot for step in self._steps for slot in step.writes}
        has_fresh_outputs = len(written.intersection(outputs)) == len(outputs)
        is_native = has_fresh_outputs and all(isinstance(step, NativeStep) for step in self._steps)
        return Plan(self._steps, slots.constants, len(graph.inputs), outputs, entry, is_native)

    def _add_region(self, region: Region, is_last: bool) -> None:
        self._add_shape_vectors(region.inputs)
        settings = self._problem.settings
        step = NativeStep(region, self._slots, self._machine, settings, self._bets.estimate, self._holders)
        if self._problem.replaces and is_last:  # once an input is overwritten, the run cannot start again
            step.write_in_place(region, self._replaceable_inputs())
        self._require_known(step.needs)
        self._steps.append(step)

    def _replaceable_inputs(self) -> list[tuple[Value, Value]]:
        """Each output with the input that it may overwrite, unless an earlier step or the caller may still see that."""
        problem, graph, slots = self._problem, self._graph, self._slots
        seen = {slot for step in self._steps for slot in step.reads} | {slots[y] for y in graph.outputs}
        copies = dict(zip([*problem.inputs, *problem.outputs], [*graph.inputs, *graph.outputs]))
        return [(copies[y], copies[x]) for y, x in problem.replaces.items() if slots[copies[x]] not in seen]

    def _add_node(self, node: Node) -> None:
        self._add_shape_vectors(node.operands)
        step = NumpyStep(node, self._kernel_for(node, self._problem.settings), self._slots)
        step.checkpoint = self._checkpoint(node.outputs)
        self._require_known(step.checkpoint.needs)
        self._computed.update(node.outputs)
        symbols = self._decided_by_sizes.get(node.output)
        # A remembered step is skipped on later runs, so it cannot be the one that binds a symbol.
        self._steps.append(step if symbols is None or step.checkpoint.binds else RememberedStep(step, symbols))

    def _add_shape_vectors(self, values: Iterable[Value]) -> None:
        """Those among the values are worked out from the sizes, when something first reads them."""
        for value in values:
            if is_formula(value) and value not in self._computed:
                self._computed.add(value)
                self._require_known(symbols_in(value.items or ()))
                self._steps.append(SizesStep(value, self._slots[value]))

    def _checkpoint(self, values: Sequence[Value]) -> Checkpoint:
        tensors = [value for value in values if value.has_rank]
        made = Checkpoint([self._slots[value] for value in tensors], [value.dims for value in tensors], self._known)
        self._binders.update(dict.fromkeys(made.binds, (len(self._binders), made)))
        return made

    def _require_known(self, symbols: Iterable[Atom]) -> None:
        if not self._known.issuperset(symbols):
            raise PlanDoesNotApplyError

    def _place_guards(self) -> None:
        """Each guard goes to the checkpoint that binds the last of its symbols."""
        placed = collections.defaultdict(list)
        for guard in self._bets.guards:
            involved = dims.symbols(guard.size)
            if self._known >= involved:  # the others are about nodes that turned out not to be needed
                _, latest = max((self._binders[symbol] for symbol in involved), key=lambda binder: binder[0])
                placed[latest].append(guard)
        for checkpoint, guards in placed.items():
            checkpoint.guard(guards)
