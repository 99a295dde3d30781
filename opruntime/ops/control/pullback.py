"""The gradient of one run of a body, which the gradients of If, Loop, Scan and SequenceMap are built from."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from opruntime.errors import Error
from opruntime.ir import Builder, Graph, Value
from opruntime.ir.graph import needed_nodes
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy
from opruntime.ops.control.bodies import declare, values_read
from opruntime.ops.control.containers import gradient_type, zero_gradient
from opruntime.ops.sweep import Sweep


def pullback(sweep: Sweep, body: Graph, seeded: Sequence[int], wrt: Sequence[int]) -> Graph:
    """A graph from the body's inputs, then the gradients of its `seeded` outputs, to those of its inputs `wrt`.

    It computes again whatever it needs of the body.
    """
    if random := next((node for node in body.nodes if node.is_random), None):
        raise Error(
            f"{random.label} draws random numbers in a subgraph, and the backward pass would draw others; "
            "draw them outside the subgraph"
        )
    b, copies = start_copy(body)
    b.makes_gradient = True
    copy_nodes(b, body.nodes, copies)
    forward, variables = list(b.nodes), [b.inputs[position] for position in wrt]
    outputs = [copy_of(b, body.outputs[position], copies) for position in seeded]
    seeds = [(y, declare(b, gradient_type(y), "seed")) for y in outputs]
    gradients = sweep.backpropagate(b, forward, seeds, variables)
    return b.finish([gradient or zero_gradient(b, x) for gradient, x in zip(gradients, variables)])


def inputs_read(graph: Graph) -> set[int]:
    """The positions of the inputs that the graph needs."""
    read = values_read(graph)
    return {position for position, value in enumerate(graph.inputs) if value in read}


def only_outputs(graph: Graph, positions: Sequence[int]) -> Graph:
    outputs = tuple(graph.outputs[position] for position in positions)
    return dataclasses.replace(graph, outputs=outputs, nodes=needed_nodes(graph.nodes, outputs))


def states_behind(body: Graph, feeds: dict[int, int], states: Sequence[int], outputs: Sequence[int]) -> list[int]:
    """The carried inputs that it takes to compute these `states` and `outputs` in every iteration. See `trace`."""
    found = set(states)
    while True:
        read = inputs_read(only_outputs(body, [*outputs, *(y for y, x in feeds.items() if x in found)]))
        if (more := read.intersection(feeds.values())) <= found:
            return sorted(found)
        found |= more


def call(b: Builder, graph: Graph, inputs: Sequence[Value | None]) -> list[Value]:
    """Compute the graph inside `b`. An input that it does not read may be None."""
    copies = {inner: b.adopt(outer) for inner, outer in zip(graph.inputs, inputs) if outer is not None}
    copy_nodes(b, graph.nodes, copies, keep_names=False)
    return [copy_of(b, value, copies, keep_names=False) for value in graph.outputs]


@dataclass(frozen=True)
class Flow:
    """Where gradients pass in a body, as positions among its inputs and outputs."""

    carried_inputs: list[int]
    carried_outputs: list[int]
    other_inputs: list[int]
    other_outputs: list[int]

    @property
    def inputs(self) -> list[int]:
        return self.carried_inputs + self.other_inputs

    @property
    def outputs(self) -> list[int]:
        return self.carried_outputs + self.other_outputs


def trace(
    sweep: Sweep, body: Graph, wanted: Sequence[bool], seeds: Sequence[Value | None], feeds: dict[int, int]
) -> Flow:
    """Find what lies between a wanted input and a seeded output over any number of iterations.

    `feeds` maps each output that is carried to the input that it becomes.
    """
    sources = {x for x, want in zip(body.inputs, wanted) if want}
    while True:
        active = sweep.active(body.nodes, sources)
        fed = {body.inputs[after] for before, after in feeds.items() if body.outputs[before] in active}
        if fed <= sources:
            break
        sources |= fed

    seeded = {position for position, seed in enumerate(seeds) if seed is not None}
    while True:
        targets = [body.outputs[position] for position in seeded]
        useful = {x for node in needed_nodes(body.nodes, targets) for x in node.operands}.union(targets)
        feeding = {before for before, after in feeds.items() if body.inputs[after] in useful}
        if feeding <= seeded:
            break
        seeded |= feeding

    carried = [before for before, after in feeds.items() if before in seeded and body.inputs[after] in sources]
    return Flow(
        carried_inputs=[feeds[before] for before in carried],
        carried_outputs=carried,
        other_inputs=[i for i, x in enumerate(body.inputs) if x in sources and x in useful and i not in feeds.values()],
        other_outputs=[i for i in sorted(seeded) if i not in feeds and body.outputs[i] in active],
    )


def by_position(count: int, positions: Sequence[int], gradients: Sequence[Value]) -> list[Value | None]:
    """A gradient maker's result, from the gradients of some inputs."""
    found = dict(zip(positions, gradients))
    return [found.get(position) for position in range(count)]
