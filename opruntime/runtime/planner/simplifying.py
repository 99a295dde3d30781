"""What every plan starts from: the problem as a simplified graph of its own."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Graph, Node, TensorType, Value, assumptions
from opruntime.ir.dims import Atom, Dim, symbols_in
from opruntime.ir.graph import needed_nodes
from opruntime.ir.rewriting import copy_nodes, copy_of
from opruntime.kernels import memory
from opruntime.passes.block_weights import with_block_weights
from opruntime.passes.half_precision import compute_in_float32, has_halves
from opruntime.passes.simplify import Simplifier
from opruntime.runtime.model import Model
from opruntime.runtime.problem import Problem


@dataclass
class Simplified:
    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]

    @property
    def given_symbols(self) -> set[Atom]:
        """Those that the feeds show."""
        return symbols_in(size for x in self.inputs if x.has_rank for size in (*x.dims, *(x.items or ())))


@contextlib.contextmanager
def simplified(
    model: Model,
    problem: Problem,
    input_dims: Sequence[Sequence[Dim] | None],
    simplifier: Simplifier,
    known: Mapping[int, bool | Dim] | None = None,
    on_copy: Callable[[Value, Value], None] | None = None,
) -> Iterator[Simplified]:
    """The graph inferred afresh from these input sizes, and from the `known` contents of some inputs of one element."""
    graph, constants = _part(model, problem)
    b = Builder()
    b.reserve(graph.values)
    copies = {value: b.constant(data, value.name) for value, data in zip(graph.inputs[len(input_dims) :], constants)}
    for position, (value, sizes) in enumerate(zip(graph.inputs, input_dims)):
        type_ = TensorType(value.dtype, sizes) if isinstance(value.type, TensorType) else value.type
        copies[value] = b.input(value.name, type_)
        if known and position in known:
            contents = np.full([1] * value.rank, known[position])
            if contents.dtype.hasobject:
                copies[value].contents = contents
            else:
                copies[value] = b.constant(contents)

    def rewrite(b: Builder, node: Node, inputs: Any) -> list[Value]:
        first = len(b.nodes)
        outputs = simplifier(b, node, inputs)
        if on_copy is not None:
            for counted in (y for part in b.nodes[first:] if part.op.counts for y in part.outputs):
                on_copy(counted, counted)  # a count may arise inside the node's replacement
            for old, new in zip(node.outputs, outputs):
                on_copy(old, new)
        return outputs

    with np.errstate(all="ignore"):
        copy_nodes(b, graph.nodes, copies, rewrite)
    yield Simplified(list(b.inputs), [copy_of(b, value, copies) for value in graph.outputs], b.nodes)
    # A graph is full of cycles, and what folding made should not wait for Python's collector.
    for value in (*copies.values(), *(value for node in b.nodes for value in node.operands)):
        value.contents = None


def _part(model: Model, problem: Problem) -> tuple[Graph, list[np.ndarray]]:
    """What the problem needs of the graph, and data for those of its inputs that follow the problem's own."""
    graph, fed = model.graph, set(problem.inputs)
    defaults = {name: data for name, data in model.defaults.items() if name not in fed}
    inputs, outputs = (tuple(map(graph.value, names)) for names in ((*problem.inputs, *defaults), problem.outputs))
    part = Graph(inputs, outputs, needed_nodes(graph.nodes, outputs, inputs), metadata=graph.metadata)
    token = assumptions.current.set(None)  # these sizes are the graph's own, not yet those of a plan
    try:
        part = with_block_weights(part, {graph.value(name): data for name, data in defaults.items()})
        return compute_in_float32(part) if has_halves(part.nodes) else part, list(defaults.values())
    finally:
        assumptions.current.reset(token)


def check_static_sizes(nodes: Sequence[Node]) -> None:
    checked = set[object]()
    for node in nodes:
        for value in node.outputs:
            if value.type not in checked and value.has_rank and all(isinstance(size, int) for size in value.dims):
                checked.add(value.type)
                try:
                    memory.check_size(value.dims, value.dtype)  # type: ignore[arg-type]
                except Error as error:
                    raise node.error(error) from None
