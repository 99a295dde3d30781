"""The tuned plan: it bets on how sizes relate, folds shape arithmetic, and runs all that it can as generated code."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.codegen.machine import Machine
from opruntime.ir import Node, TensorType, Value, dims
from opruntime.ir.assumptions import Assumptions
from opruntime.ir.dims import Atom, Dim
from opruntime.ir.types import FLOAT32, FLOAT64
from opruntime.lowering.region import Region, lower_region
from opruntime.lowering.registry import FLOAT16, NotLowerableError, can_lower, rule_for
from opruntime.passes.narrow_types import NarrowTypeSimplifier
from opruntime.runtime.context import PlanDoesNotApplyError
from opruntime.runtime.native_step import NativeStep
from opruntime.runtime.numpy_step import NumpyStep, RememberedStep, SizesStep
from opruntime.runtime.plan import Plan, Step
from opruntime.runtime.planner import KernelMaker, Problem, Simplified, Slots, check_static_sizes, simplify
from opruntime.runtime.sizes import Checkpoint, symbols_in
from opruntime.runtime.stages import Stage, cut_into_stages, decided_by_sizes, find_definers, is_formula
from opruntime.runtime.weights import Holders

Shape = tuple[int, ...]

SMALLEST_REGION = 1024
"""Elements in a region's largest tensor below which a few NumPy calls are as quick, and need no compiling."""
_FEW_NODES = 8
_ROOM_TO_GROW = 256  # a batch is guessed to be 1, but the same plan serves thousands of rows
_COUNTING = ("NonZero", "Compress", "Unique", "NonMaxSuppression")
_KEPT_WHOLE = ("STFT",)  # its parts would still wait for NumPy, and round more often
_EXPANDED_DTYPES = (FLOAT16, FLOAT32, FLOAT64, np.dtype(np.int8), np.dtype(np.uint8))


def tuned_plan(
    problem: Problem,
    kernel_for: KernelMaker,
    machine: Machine,
    ranks: Sequence[int | None],
    examples: Mapping[str, Shape],
) -> Plan:
    """`examples` holds the shapes, by name, of a run on which the plan's bets must come true."""
    bets = Assumptions()

    def learn(old: Value, new: Value) -> None:
        if new.has_rank and new.producer is not None and new.producer.op.name in _COUNTING:
            given = symbols_in(size for value in new.producer.operands if value.has_rank for size in value.dims)
            bets.volatile |= symbols_in(new.dims) - given
        for size, example in zip(new.dims, examples[old.name]) if new.has_rank and old.name in examples else ():
            if (symbol := dims.as_symbol(size)) is not None:
                bets.examples.setdefault(symbol, example)

    with bets.active():
        simplifier = NarrowTypeSimplifier(_expands, _widens)
        graph = simplify(problem, _input_dims(problem, ranks, examples, bets), simplifier, learn)
        known = symbols_in(size for value in graph.inputs if value.has_rank for size in value.dims)
        definers = find_definers(graph.nodes, known)
        # A bet on a size that only a run can tell keeps the node that tells it.
        guarded = symbols_in(guard.size for guard in bets.guards) & definers.keys()
        roots = [*graph.outputs, *(definers[symbol].output for symbol in guarded)]
        refused: set[Node] = set()
        while True:
            try:
                stages = cut_into_stages(
                    graph.nodes, roots, definers, lambda n: n not in refused and can_lower(n, bets)
                )
                if small := [s for s in stages if s.is_native and not _is_worth_generating(s, bets)]:
                    refused.update(node for stage in small for node in stage.nodes)
                    continue
                check_static_sizes([node for stage in stages for node in stage.nodes])
                parts = _lower(stages, graph.outputs, machine, bets)
                break
            except NotLowerableError as error:
                refused.add(error.node)
    return _assemble(problem, graph, parts, kernel_for, machine, bets)


def _input_dims(
    problem: Problem, ranks: Sequence[int | None], examples: Mapping[str, Shape], bets: Assumptions
) -> list[list[Dim] | None]:
    """Sizes declared alike share a symbol, unless the example run had them differ."""
    shared: dict[Any, Dim] = {}
    result: list[list[Dim] | None] = []
    for value, rank in zip(problem.inputs, ranks):
        if rank is None:
            result.append(None)
            continue
        sizes = list(value.dims if value.has_rank else [dims.unknown() for _ in range(rank)])
        for axis, (size, example) in enumerate(zip(sizes, examples.get(value.name, [None] * rank))):
            if not isinstance(size, int):
                sizes[axis] = shared.setdefault((size, example), dims.unknown())
                symbol: Any = dims.as_symbol(sizes[axis])
                bets.guesses.setdefault(symbol, 1 if axis == 0 else 224)
                if example is not None:
                    bets.examples[symbol] = example
        result.append(sizes)
    return result


def _expands(node: Node, inputs: Any) -> bool:
    """A composite's parts fuse with their neighbours, where generated code has their dtype."""
    first, rule = node.operands[0] if node.operands else None, rule_for(node)
    if first is None or not first.has_rank or first.dtype not in _EXPANDED_DTYPES or node.op.name in _KEPT_WHOLE:
        return False
    return rule is None or (rule.expands is not None and rule.expands(node))


def _widens(node: Node) -> np.dtype | None:
    """The narrow dtype of a node that generated code can compute only in float32."""
    is_tensors = all(isinstance(value.type, TensorType) for value in (*node.operands, *node.outputs))
    if not node.operands or not is_tensors or node.subgraphs:
        return None
    dtype, rule = node.operands[0].dtype, rule_for(node)
    if (node.op.name == "MaxPool" and dtype.itemsize == 1) or (node.op.name == "Resize" and dtype == FLOAT16):
        return dtype
    if dtype != FLOAT16 or node.op.quantised or node.is_random:
        return None
    is_generated = node.op.expand is not None if rule is None else FLOAT32 in rule.dtypes and dtype not in rule.dtypes
    return dtype if is_generated else None


def _lower(
    stages: Sequence[Stage], outputs: Sequence[Value], machine: Machine, bets: Assumptions
) -> list[Node | Region]:
    last_use: dict[Value, int] = collections.defaultdict(int)
    for index, stage in enumerate(stages):
        last_use.update(dict.fromkeys(stage.reads, index))
    last_use.update(dict.fromkeys(outputs, len(stages)))
    parts: list[Node | Region] = []
    orders: dict[Value, Sequence[int]] = {}
    for index, stage in enumerate(stages):
        if stage.is_native:
            leaving = [value for node in stage.nodes for value in node.outputs if last_use[value] > index]
            parts.append(lower_region(stage.nodes, leaving, set(outputs), orders, machine, bets))
        else:
            parts += stage.nodes
    return parts


def _is_worth_generating(stage: Stage, bets: Assumptions) -> bool:
    computing = [node for node in stage.nodes if rule_for(node).kind != "view"]  # type: ignore[union-attr]
    tensors = (value for node in computing for value in (*node.operands, *node.outputs) if value.has_rank)
    sizes = [dims.product(value.dims) for value in tensors]
    largest = max((n if isinstance(n, int) else bets.estimate(n) * _ROOM_TO_GROW for n in sizes), default=-1)
    return largest >= SMALLEST_REGION or len(computing) > _FEW_NODES


def _assemble(
    problem: Problem,
    graph: Simplified,
    parts: Sequence[Node | Region],
    kernel_for: KernelMaker,
    machine: Machine,
    bets: Assumptions,
) -> Plan:
    slots, known = Slots(graph.inputs), set[Atom]()
    checkpoints: dict[Atom, tuple[int, Checkpoint]] = {}

    def checkpoint(values: Sequence[Value]) -> Checkpoint:
        tensors = [value for value in values if value.has_rank]
        made = Checkpoint([slots[value] for value in tensors], [value.dims for value in tensors], known)
        checkpoints.update(dict.fromkeys(made.binds, (len(checkpoints), made)))
        return made

    def require_known(symbols: Any) -> None:
        if not known.issuperset(symbols):
            raise PlanDoesNotApplyError

    entry, steps = checkpoint(graph.inputs), list[Step]()
    ready, from_sizes = set[Value](), decided_by_sizes(graph.nodes)

    def provide(values: Any) -> None:
        """Shape vectors are worked out from the sizes, when something first reads them."""
        for value in values:
            if is_formula(value) and value not in ready:
                ready.add(value)
                require_known(symbols_in(value.items))
                steps.append(SizesStep(value, slots[value]))

    holders = Holders([*problem.graph.constants, *(value for node in graph.nodes for value in node.operands)])
    for part in parts:
        if isinstance(part, Region):
            provide(part.inputs)
            native = NativeStep(part, slots, machine, problem.settings, bets.estimate, holders)
            if problem.replaces and part is parts[-1]:  # once an input is overwritten, the run cannot start again
                read_before = {slot for step in steps for slot in step.reads} | {slots[y] for y in graph.outputs}
                new = dict(zip([*problem.inputs, *problem.outputs], [*graph.inputs, *graph.outputs]))
                pairs = [(new[y], new[x]) for y, x in problem.replaces.items() if slots[new[x]] not in read_before]
                native.write_in_place(part, pairs)
            require_known(native.needs)
            steps.append(native)
        elif not all(map(is_formula, part.outputs)):
            provide(part.operands)
            step = NumpyStep(part, kernel_for(part, problem.settings), slots)
            step.checkpoint = checkpoint(part.outputs)
            require_known(step.checkpoint.needs)
            ready.update(part.outputs)
            symbols = from_sizes.get(part.output)
            steps.append(step if symbols is None or step.checkpoint.binds else RememberedStep(step, symbols))
    provide(graph.outputs)

    guards = collections.defaultdict(list)
    for guard in bets.guards:
        involved = dims.symbols(guard.size)
        if known >= involved:  # the others are about nodes that turned out not to be needed
            guards[max((checkpoints[symbol] for symbol in involved), key=lambda pair: pair[0])[1]].append(guard)
    for place, listed in guards.items():
        place.guard(listed)
    outputs = [slots[value] for value in graph.outputs]
    is_native = all(isinstance(step, NativeStep) for step in steps)
    is_native &= len({slot for step in steps for slot in step.writes}.intersection(outputs)) == len(outputs)
    return Plan(steps, slots.constants, len(graph.inputs), outputs, entry, is_native)
