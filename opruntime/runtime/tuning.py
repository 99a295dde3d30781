"""The tuned plan: it bets on how sizes relate, folds shape arithmetic, and runs all that it can as generated code."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.codegen.machine import Machine
from opruntime.ir import Node, Value, dims
from opruntime.ir.assumptions import Assumptions
from opruntime.ir.dims import Dim
from opruntime.ir.types import FLOAT32, FLOAT64, HALVES
from opruntime.lowering.region import Region, lower_region
from opruntime.lowering.registry import rule_for, rule_of, why_not_generated
from opruntime.passes.narrow_types import NarrowTypeSimplifier
from opruntime.runtime.assembly import Assembler
from opruntime.runtime.plan import Plan
from opruntime.runtime.planner import KernelMaker, Problem, Simplified, check_static_sizes, simplify
from opruntime.runtime.sizes import symbols_in
from opruntime.runtime.stages import Stage, cut_into_stages, find_definers

Shape = tuple[int, ...]

SMALLEST_REGION = 1024
"""Elements in a region's largest tensor below which a few NumPy calls are as quick, and need no compiling."""
_FEW_NODES = 8  # a region with more is worth generating however small its tensors are
_GUESSED_BATCH, _GUESSED_SIZE = 1, 224  # for choosing among algorithms before any feed is seen
_ROOM_TO_GROW = 256  # a batch is guessed to be 1, but the same plan serves thousands of rows
_EXPANDED_DTYPES = (*HALVES, FLOAT32, FLOAT64, np.dtype(np.int8), np.dtype(np.uint8))


def tuned_plan(
    problem: Problem,
    kernel_for: KernelMaker,
    machine: Machine,
    ranks: Sequence[int | None],
    examples: Mapping[str, Shape],
) -> Plan:
    """`examples` holds the shapes, by name, of a run on which the plan's bets must come true."""
    bets = Assumptions()
    with bets.active():
        input_dims = _input_dims(problem, ranks, examples, bets)
        simplifier = NarrowTypeSimplifier(_expands)
        graph = simplify(problem, input_dims, simplifier, functools.partial(_note_symbols, bets, examples))
        parts = _partition(graph, machine, bets)
    return Assembler(problem, graph, kernel_for, machine, bets).plan(parts)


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
                bets.guesses.setdefault(symbol, _GUESSED_BATCH if axis == 0 else _GUESSED_SIZE)
                if example is not None:
                    bets.examples[symbol] = example
        result.append(sizes)
    return result


def _note_symbols(bets: Assumptions, examples: Mapping[str, Shape], old: Value, new: Value) -> None:
    """Tell the bets which of a new value's sizes count something in the data, and what they were in the example."""
    if not new.has_rank:
        return
    if new.producer is not None and new.producer.op.counts:
        given = symbols_in(size for value in new.producer.operands if value.has_rank for size in value.dims)
        bets.volatile |= symbols_in(new.dims) - given
    for size, example in zip(new.dims, examples.get(old.name, ())):
        if (symbol := dims.as_symbol(size)) is not None:
            bets.examples.setdefault(symbol, example)


def _expands(node: Node, inputs: Sequence[Value | None]) -> bool:
    """A composite's parts fuse with their neighbours, where generated code has their dtype."""
    first, rule = node.operands[0] if node.operands else None, rule_for(node)
    if first is None or not first.has_rank or first.dtype not in _EXPANDED_DTYPES or not node.op.fuses:
        return False
    return rule is None or (rule.expands is not None and rule.expands(node))


def _partition(graph: Simplified, machine: Machine, bets: Assumptions) -> list[Node | Region]:
    """The graph as regions of generated code, and the nodes between them that NumPy runs."""
    known = symbols_in(size for value in graph.inputs if value.has_rank for size in value.dims)
    definers = find_definers(graph.nodes, known)
    # A bet on a size that only a run can tell keeps the node that tells it.
    guarded = symbols_in(guard.size for guard in bets.guards) & definers.keys()
    roots = [*graph.outputs, *(definers[symbol].output for symbol in guarded)]
    outputs, refused = set(graph.outputs), set[Node]()
    while True:  # handing a node to NumPy changes the stages around it, so each refusal starts over
        stages = cut_into_stages(
            graph.nodes, roots, definers, lambda n: n not in refused and not why_not_generated(n, bets)
        )
        native = (stage for stage in stages if stage.is_native)
        if small := [stage for stage in native if not _is_worth_generating(stage, outputs, bets)]:
            refused.update(node for stage in small for node in stage.nodes)
            continue
        check_static_sizes([node for stage in stages for node in stage.nodes])
        parts = _lower(stages, graph.outputs, machine, bets)
        if not (parts and isinstance(parts[-1], Region) and parts[-1].refused):
            return parts
        refused.update(parts[-1].refused)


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
            if parts[-1].refused:  # type: ignore[union-attr]
                break
        else:
            parts += stage.nodes
    return parts


def _is_worth_generating(stage: Stage, outputs: set[Value], bets: Assumptions) -> bool:
    """Views cost NumPy nothing either, unless a transposed one must be copied for the caller."""
    copies = any(node.output in outputs for node in stage.nodes)
    computing = [n for n in stage.nodes if rule_of(n).kind != "view" or (copies and n.op.name == "Transpose")]
    tensors = (value for node in computing for value in (*node.operands, *node.outputs) if value.has_rank)
    sizes = [dims.product(value.dims) for value in tensors]
    largest = max((n if isinstance(n, int) else bets.estimate(n) * _ROOM_TO_GROW for n in sizes), default=-1)
    return largest >= SMALLEST_REGION or len(computing) > _FEW_NODES
