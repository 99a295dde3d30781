"""What is to be planned: some outputs of a graph, given some of its values. It is plain data, and is cached."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from opruntime.errors import Error, did_you_mean
from opruntime.ir import Graph, Node, OptionalType, Type, Value
from opruntime.ir.dims import symbols_in
from opruntime.ir.graph import needed_nodes
from opruntime.ir.types import BOOL, INT64
from opruntime.runtime.feeds import SharedSize, shared_sizes

_MOST_SWITCHES = 3
_FEW_TURNS = 16
_INTEGERS = (INT64, "int32")


class Request(NamedTuple):
    """What a caller asks of a Session."""

    outputs: tuple[str, ...]
    """None of them means the graph's own."""
    fed: tuple[str, ...]
    replaced: tuple[str, ...] = ()
    """For each output, the feed that it may be written over."""
    states: tuple[tuple[str, str], ...] = ()
    """A stream's inputs, each with the output that goes back into it. Those outputs follow the others."""


class Problem(NamedTuple):
    inputs: tuple[str, ...]
    types: tuple[Type, ...]
    outputs: tuple[str, ...]
    replaced: tuple[str, ...]
    states: tuple[str, ...]
    """The inputs that the last outputs go back into."""
    shared_sizes: tuple[SharedSize, ...]
    """Axes of the inputs that a run must find equal."""
    switches: tuple[int, ...]
    """The positions of the single booleans that choose a branch. Each choice gets plans of its own."""
    lengths: tuple[int, ...]
    """In a stream, the positions of the single integers that decide a shape, such as the length that a cache grows to.
    A plan takes each for a size."""
    runs_once: bool
    """Whether a node has an effect outside the run, so that no plan may reorder it or start again."""
    repeats: bool
    """Whether a search, or a loop over tensors of more than a few turns, is much work however small its tensors are."""
    most_elements: int
    """Of any tensor, leaving out its symbolic axes."""
    most_growing: int
    """The same, among the tensors that have symbolic axes."""


class Variant(NamedTuple):
    """What a plan takes as given about its inputs, beyond their types. Inputs are named by position."""

    ranks: tuple[tuple[int, int], ...] = ()
    """Of those whose rank is open."""
    switches: tuple[tuple[int, bool], ...] = ()
    empty: tuple[tuple[int, int], ...] = ()
    """The axes of length 0, such as those of a decoder's first cache."""


def length_name(name: str) -> str:
    """What the value of one of a problem's `lengths` is called among sizes."""
    return f"{name}.item()"


def required_inputs(graph: Graph) -> list[Value]:
    return [value for value in graph.inputs if value.name not in graph.defaults]


def pose(graph: Graph, request: Request) -> Problem:
    """Check a caller's names, and find the inputs that they imply."""
    for name in request.fed:
        if name not in graph.values:
            wanted = [value.name for value in required_inputs(graph)]
            hint = did_you_mean(name, wanted) or f" Its inputs are {wanted}."
            raise Error(f"the graph has no input or value named {name!r}.{hint}")
    outputs = [graph.value(name) for name in request.outputs] or list(graph.outputs)
    outputs += [graph.value(name) for _, name in request.states]
    fed = set(map(graph.value, request.fed))
    nodes = needed_nodes(graph.nodes, outputs, fed)
    used = {*outputs, *(value for node in nodes for value in node.inputs)}
    missing = [value for value in required_inputs(graph) if value in used and value not in fed]
    if needed := [value.name for value in missing if not isinstance(value.type, OptionalType)]:
        raise Error(f"no feed was given for the input{'s' * (len(needed) > 1)} {', '.join(map(repr, needed))}")
    fed.update(missing)
    inputs = [value for value in graph.values.values() if value in fed]
    problem = survey(nodes, inputs, outputs)._replace(replaced=request.replaced, states=tuple(dict(request.states)))
    if request.states:
        problem = problem._replace(lengths=_deciding_inputs(nodes, inputs, _INTEGERS, _shaping_operands))
    # Exporters reuse size names loosely, and a forward pass does not mind. A gradient was derived from them.
    is_strict = any(node.is_gradient for node in nodes)
    return problem._replace(shared_sizes=tuple(shared_sizes(inputs))) if is_strict else problem


def survey(nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> Problem:
    """The problem of computing the outputs by these nodes."""
    tensors = {value for node in nodes for value in (*node.operands, *node.outputs) if value.has_rank}
    shapes = {value.dims for value in tensors}
    return Problem(
        tuple(value.name for value in inputs),
        tuple(value.type for value in inputs),
        tuple(value.name for value in outputs),
        replaced=(),
        states=(),
        shared_sizes=(),
        switches=_deciding_inputs(nodes, inputs, [BOOL], _condition)[:_MOST_SWITCHES],
        lengths=(),
        runs_once=_runs_once(nodes),
        repeats=any(map(_repeats, nodes)),
        most_elements=max(map(fixed_elements, shapes), default=0),
        most_growing=max((fixed_elements(shape) for shape in shapes if symbols_in(shape)), default=1),
    )


def fixed_elements(shape: Sequence[object]) -> int:
    return math.prod(size for size in shape if isinstance(size, int))


def _runs_once(nodes: Sequence[Node]) -> bool:
    return any(node.op.runs_once or any(_runs_once(g.nodes) for g in node.subgraphs.values()) for node in nodes)


def _repeats(node: Node) -> bool:
    if node.op.searches:
        return True
    if node.op.turns is not None and all(value.has_rank for value in (*node.operands, *node.outputs)):
        most = node.op.turns(node)
        if not isinstance(most, int) or most > _FEW_TURNS:
            return True
    return any(_repeats(inner) for graph in node.subgraphs.values() for inner in graph.nodes)


def _deciding_inputs(
    nodes: Sequence[Node], inputs: Sequence[Value], dtypes: Collection[Any], asked: Callable[[Node], Sequence[Value]]
) -> tuple[int, ...]:
    """The one-element inputs of these dtypes from which, with sizes and constants, an `asked` operand follows."""
    singles = [i for i, x in enumerate(inputs) if x.has_rank and x.dtype in dtypes and set(x.dims) <= {1}]
    deciders = {inputs[position]: frozenset([position]) for position in singles}
    found = set[int]()
    for node in nodes if singles else ():
        found.update(*(deciders.get(value, ()) for value in asked(node)))
        varying = [value for value in node.operands if value.contents is None]
        if not node.subgraphs and not node.is_random and all(value in deciders for value in varying):
            deciders.update(dict.fromkeys(node.outputs, frozenset().union(*map(deciders.__getitem__, varying))))
    return tuple(sorted(found))


def _condition(node: Node) -> Sequence[Value]:
    """Such as the `use_cache_branch` of a merged decoder. With it known, the chosen branch is planned in line."""
    return node.operands[: node.op.kind == "branch"]


def _shaping_operands(node: Node) -> Sequence[Value]:
    """Those of a node that moves data into a shape which those of its inputs do not tell."""
    if node.op.kind != "move" or not node.output.has_rank:
        return ()
    given = symbols_in(size for value in node.operands if value.has_rank for size in value.dims)
    return () if symbols_in(node.output.dims) <= given else node.operands[1:]
