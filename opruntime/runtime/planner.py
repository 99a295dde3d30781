"""What every plan starts from, and the plain plan, which runs each node's NumPy kernel and assumes nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Graph, Node, TensorType, Value, dims
from opruntime.ir.dims import Dim
from opruntime.ir.graph import needed_nodes
from opruntime.ir.rewriting import copy_nodes, copy_of
from opruntime.kernels import memory
from opruntime.passes.half_precision import compute_in_float32, has_halves
from opruntime.passes.simplify import Simplifier
from opruntime.runtime.context import Settings
from opruntime.runtime.numpy_step import NumpyStep
from opruntime.runtime.plan import Plan


@dataclass(frozen=True)
class Problem:
    """What to plan: some outputs of a graph, given some of its values as inputs and others as constants."""

    graph: Graph
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    settings: Settings
    constants: Mapping[Value, np.ndarray] = field(default_factory=dict)
    replaces: Mapping[Value, Value] = field(default_factory=dict)
    """Outputs that a plan may write over an input, each with that input."""


@dataclass
class Simplified:
    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]


KernelMaker = Callable[[Node, Settings], Callable[..., Any]]


def _without_halves(problem: Problem) -> Problem:
    """The problem with float32 in place of its 16-bit intermediates."""
    given, count = (*problem.inputs, *problem.constants), len(problem.inputs)
    nodes = needed_nodes(problem.graph.nodes, problem.outputs, given)
    if not has_halves(nodes):
        return problem
    graph = compute_in_float32(Graph(given, tuple(problem.outputs), nodes))
    constants = dict(zip(graph.inputs[count:], problem.constants.values()))
    return Problem(graph, graph.inputs[:count], graph.outputs, problem.settings, constants)


def simplify(
    problem: Problem,
    input_dims: Sequence[Sequence[Dim] | None],
    simplifier: Simplifier,
    on_copy: Callable[[Value, Value], None] | None = None,
) -> Simplified:
    """The problem as a graph of its own, inferred afresh from these input sizes."""
    problem = _without_halves(problem)
    b = Builder()
    b.reserve(problem.graph.values)
    copies = {value: b.constant(data, value.name) for value, data in problem.constants.items()}
    for value, sizes in zip(problem.inputs, input_dims):
        type_ = TensorType(value.dtype, sizes) if isinstance(value.type, TensorType) else value.type
        copies[value] = b.input(value.name, type_)

    def rule(b: Builder, node: Node, inputs: Any) -> list[Value]:
        outputs = simplifier(b, node, inputs)
        if on_copy is not None:
            for old, new in zip(node.outputs, outputs):
                on_copy(old, new)
        return outputs

    with np.errstate(all="ignore"):
        copy_nodes(b, needed_nodes(problem.graph.nodes, problem.outputs, copies), copies, rule)
    constants = {value for node in b.nodes for value in node.operands if value.is_constant}
    problem.settings.constant_bytes += sum(dims.product(value.dims) * value.dtype.itemsize for value in constants)  # type: ignore[assignment]
    return Simplified(list(b.inputs), [copy_of(b, value, copies) for value in problem.outputs], b.nodes)


def check_static_sizes(nodes: Sequence[Node]) -> None:
    for node in nodes:
        for value in node.outputs:
            if value.has_rank and all(isinstance(size, int) for size in value.dims):
                try:
                    memory.check_size(value.dims, value.dtype)  # type: ignore[arg-type]
                except Error as error:
                    raise node.error(error) from None


class Slots(dict[Value, int]):
    """Numbers values as they are first asked for, and gathers the constants among them."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        super().__init__((value, slot) for slot, value in enumerate(inputs, 1))
        self.constants: list[Any] = [None] * (1 + len(inputs))

    def __missing__(self, value: Value) -> int:
        self[value] = len(self.constants)
        self.constants.append(value.const if value.is_constant else None)
        return self[value]


def plain_plan(problem: Problem, kernel_for: KernelMaker) -> Plan:
    def open_dims(value: Value) -> list[Dim] | None:
        return [n if isinstance(n, int) else dims.unknown() for n in value.dims] if value.has_rank else None

    graph = simplify(problem, list(map(open_dims, problem.inputs)), Simplifier(lambda node, inputs: False))
    nodes, slots = needed_nodes(graph.nodes, graph.outputs), Slots(graph.inputs)
    check_static_sizes(nodes)
    steps = [NumpyStep(node, kernel_for(node, problem.settings), slots) for node in nodes]
    outputs = [slots[value] for value in graph.outputs]
    return Plan(steps, slots.constants, len(graph.inputs), outputs)
