"""Trading time for memory: the backward pass computes a segment of the forward pass again, just before it needs it."""

import collections
import itertools
import math
from collections.abc import Collection, Iterable, Sequence

from opruntime.ir import Graph, Node, TensorType, Value, own_operator
from opruntime.ir.graph import needed_nodes
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy

_TYPICAL_SIZE = 64  # for every open size, so that the cuts serve all batches


def recomputed(graph: Graph, forward: Collection[Node], sources: Sequence[Value], seed: Value, segments: int) -> Graph:
    """The graph that keeps only the values which pass between segments, and all of the last segment's.

    The nodes that are not among `forward` follow those that are, and carry `seed` back to the `sources`. What does not
    depend on the sources, such as a mask, is kept.
    """
    first, second = ([node for node in graph.nodes if (node in forward) == side] for side in (True, False))
    active, flowing = _dependents(first, sources), _dependents(second, [seed])
    places = _segments(first, second, active, segments)
    last = places[first[-1]]
    kept = {x for node in first for x in node.operands if x.producer and places[x.producer] < places[node]}
    kept.update(y for node in first if node.is_random or node.op.runs_once for y in node.outputs)
    kept.update(sources)

    b, copies = start_copy(graph)
    copy_nodes(b, first, copies)
    # For each segment, its values as the backward pass sees them. Its copies start from After nodes, which keep a plan
    # from merging them with the originals or running them early.
    seen: dict[int, dict[Value, Value]] = collections.defaultdict(dict)
    anchors: dict[int, Value] = {}
    current, anchor = last, copy_of(b, seed, copies)

    def recall(value: Value, segment: int) -> Value:
        own = seen[segment]
        if value not in active or segment == last:
            return copy_of(b, value, copies)
        if value in own:
            return own[value]
        if value in kept:
            own[value] = copies[value]
            if isinstance(value.type, TensorType):
                own[value] = own_operator(b, "After")(own[value], anchors.setdefault(segment, anchor))
            return own[value]
        nodes = by_segment[segment]
        for node in needed_nodes(nodes, [value], [*own, *borders[segment]]):
            add(node, [x and recall(x, segment) for x in node.inputs], own)
        return own[value]

    def add(node: Node, inputs: Sequence[Value | None], results: dict[Value, Value]) -> None:
        b.node_name, b.makes_gradient = node.name, node.is_gradient  # so a copy fuses and rounds as its original
        results.update(zip(node.outputs, b.add_node(node.op, inputs, node.attrs, len(node.outputs))))

    by_segment = {segment: list(nodes) for segment, nodes in itertools.groupby(first, places.__getitem__)}
    borders = {
        segment: {x for node in nodes for x in node.operands if x in kept or x not in active}
        for segment, nodes in by_segment.items()
    }
    for node in second:
        homes = {x: places[x.producer] for x in node.operands if x in active and x not in kept and x.producer}
        current = min([current, *homes.values()])
        add(node, [x and recall(x, homes.get(x, current)) for x in node.inputs], copies)
        if node.output in flowing and isinstance(node.output.type, TensorType) and node.output.dtype.kind == "f":
            anchor = copies[node.output]
    return b.finish([b.rename(copy_of(b, value, copies), value.name) for value in graph.outputs])


def _dependents(nodes: Sequence[Node], sources: Iterable[Value]) -> set[Value]:
    """The sources, and the values that follow from their data, which a shape does not."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.update(value for value in node.outputs if value.contents is None)
    return found


def _segments(forward: Sequence[Node], backward: Sequence[Node], active: set[Value], count: int) -> dict[Node, int]:
    """Each forward node's segment. They save about as much as each other, and end where little passes between them."""
    saved = {value for node in backward if node.output.contents is None for value in node.operands} & active
    totals = list(itertools.accumulate(sum(_bytes(y) for y in node.outputs if y in saved) for node in forward))
    last_reads = {value: place for place, node in enumerate(forward) for value in node.operands}
    changes = [0] * len(forward)
    for place, node in enumerate(forward):
        for value in active.intersection(node.outputs):
            changes[place] += _bytes(value)
            changes[last_reads.get(value, place)] -= _bytes(value)
    passing, share, ends = list(itertools.accumulate(changes)), totals[-1] / count, set()
    for goal in (share * number for number in range(1, count)):
        costs = [
            (max(abs(total - goal), share / 4), passing[at], abs(total - goal), at) for at, total in enumerate(totals)
        ]
        ends.add(min(costs)[-1])
    return dict(zip(forward, itertools.accumulate((place in ends for place in range(len(forward))), initial=0)))


def _bytes(value: Value) -> int:
    if not value.has_rank:
        return 0
    sizes = [size if isinstance(size, int) else _TYPICAL_SIZE for size in value.dims]
    return math.prod(sizes) * value.dtype.itemsize
