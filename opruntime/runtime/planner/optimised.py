"""The optimised plan: it assumes how sizes relate, folds shape arithmetic, and generates all the code that it can."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.codegen.machine import Machine
from opruntime.ir import Node, TensorType, Value, dims
from opruntime.ir.assumptions import Assumptions, guess
from opruntime.ir.dims import Dim, symbols_in
from opruntime.ir.types import FLOAT32, FLOAT64, HALVES
from opruntime.lowering import optimisations
from opruntime.lowering.registry import ELEMENTS, rule_for
from opruntime.passes.attention import is_attend, with_attention
from opruntime.passes.picked_rows import with_rows_picked_early
from opruntime.passes.pooled_products import with_pools_on_the_smaller_side
from opruntime.runtime.model import Model
from opruntime.runtime.plan.constants import Constants
from opruntime.runtime.plan.steps import Plan
from opruntime.runtime.planner.assembly import Assembler
from opruntime.runtime.planner.caches import Caches
from opruntime.runtime.planner.control import ControlSimplifier
from opruntime.runtime.planner.partition import partition
from opruntime.runtime.planner.simplifying import simplified
from opruntime.runtime.problem import Problem, Variant, length_name

Examples = Mapping[str, tuple[int, ...]]

_EXPANDED_DTYPES = (*HALVES, FLOAT32, FLOAT64, np.dtype(np.int8), np.dtype(np.uint8))


def optimised_plan(
    model: Model,
    problem: Problem,
    variant: Variant,
    examples: Examples,
    machine: Machine,
    however_small: bool,
    constants: Constants,
) -> Plan:
    """`examples` holds the shapes, by name, of a run on which the plan's assumptions must come true."""
    assumptions = Assumptions()
    input_dims = _input_dims(problem, variant, examples, assumptions)
    lengths = {position: _length(problem.inputs[position], examples, assumptions) for position in problem.lengths}
    note_symbols = functools.partial(_note_symbols, assumptions, examples)
    simplifier = ControlSimplifier(functools.partial(_expands, any(node.is_gradient for node in model.graph.nodes)))
    with (
        assumptions.active(),
        simplified(model, problem, input_dims, simplifier, dict(variant.switches) | lengths, note_symbols) as graph,
    ):
        if optimisations.ATTENTION:
            graph.nodes = with_attention(graph.nodes, graph.outputs)
        graph.nodes = with_rows_picked_early(graph.nodes, graph.outputs)
        graph.nodes = with_pools_on_the_smaller_side(graph.nodes, graph.outputs)
        by_name = dict(zip(problem.inputs, graph.inputs))
        presents = enumerate(graph.outputs[len(graph.outputs) - len(problem.states) :], -len(problem.states))
        states = {at: (by_name[name], y) for name, (at, y) in zip(problem.states, presents) if name in by_name}
        caches = Caches(graph, states.values())
        parts = partition(graph, caches, machine, assumptions, however_small)
        replacements = [(y, by_name[name]) for y, name in zip(graph.outputs, problem.replaced)]
        plan = Assembler(graph, caches, assumptions, constants).plan(parts, replacements)
        in_place = [at % len(graph.outputs) for at, (x, y) in states.items() if caches.holds(x, y)]
        return plan._replace(in_place=tuple(in_place))


def _input_dims(
    problem: Problem, variant: Variant, examples: Examples, assumptions: Assumptions
) -> list[list[Dim] | None]:
    """Sizes declared alike share a symbol, unless the example run had them differ."""
    ranks, empty = dict(variant.ranks), set(variant.empty)
    shared: dict[tuple[Dim, int | None], Dim] = {}
    result: list[list[Dim] | None] = []
    for position, (name, type_) in enumerate(zip(problem.inputs, problem.types)):
        if not isinstance(type_, TensorType):
            result.append(None)
            continue
        sizes = list[Dim]((dims.unknown() for _ in range(ranks[position])) if type_.dims is None else type_.dims)
        for axis, (size, example) in enumerate(zip(sizes, examples.get(name, [None] * len(sizes)))):
            if (position, axis) in empty:
                sizes[axis] = 0
            elif not isinstance(size, int):
                if (size, example) not in shared:
                    shared[size, example] = _new_symbol(size, f"{name}.shape[{axis}]", assumptions)
                    symbol: Any = dims.as_symbol(shared[size, example])
                    assumptions.guesses[symbol] = guess(axis)
                    if example is not None:
                        assumptions.examples[symbol] = example
                sizes[axis] = shared[size, example]
        result.append(sizes)
    return result


def _length(name: str, examples: Examples, assumptions: Assumptions) -> Dim:
    """The size that a fed integer stands for."""
    size = _new_symbol(0, length_name(name), assumptions)
    symbol: Any = dims.as_symbol(size)
    assumptions.guesses[symbol] = guess(1)
    assumptions.examples.update((symbol, example) for example in examples.get(length_name(name), ()))
    return size


def _new_symbol(declared: Dim, place: str, assumptions: Assumptions) -> Dim:
    """One with a name that `explain` can show: the declared one if that is free, or else that of its place."""
    own = dims.as_symbol(declared)
    names = [own.name, place] if own is not None and own.name is not None else [place]
    free = (size for size in map(dims.named, names) if dims.as_symbol(size) not in assumptions.guesses)
    return next(free, None) or dims.unknown()


def _note_symbols(assumptions: Assumptions, examples: Examples, old: Value, new: Value) -> None:
    """Say which of a new value's sizes count something in the data, and what they were in the example."""
    if not new.has_rank:
        return
    if new.producer is not None and new.producer.op.counts:
        given = symbols_in(size for value in new.producer.operands if value.has_rank for size in value.dims)
        assumptions.volatile |= symbols_in(new.dims) - given
    for size, example in zip(new.dims, examples.get(old.name, ())):
        if (symbol := dims.as_symbol(size)) is not None:
            assumptions.examples.setdefault(symbol, example)


def _expands(has_backward_pass: bool, node: Node, inputs: Sequence[Value | None]) -> bool:
    """A composite's parts fuse with their neighbours, where generated code has their dtype."""
    first, rule = node.operands[0] if node.operands else None, rule_for(node)
    dtypes = ELEMENTS if node.op.kind == "move" else _EXPANDED_DTYPES
    if first is None or not first.has_rank or first.dtype not in dtypes or not node.op.fuses:
        return False
    if has_backward_pass and is_attend(node):  # the backward pass reads its weights, which its kernel does not keep
        return True
    return rule is None or (rule.expands is not None and rule.expands(node))
