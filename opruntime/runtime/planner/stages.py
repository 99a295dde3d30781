"""Cutting a graph into stages that alternate between NumPy and generated code, with as few changes as it allows."""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from opruntime.ir import Node, Value, dims
from opruntime.ir.dims import Atom, symbols_in
from opruntime.lowering.registry import rule_of


@dataclass
class Stage:
    nodes: list[Node]
    is_native: bool
    is_counted: bool = False
    """Whether its sizes count something in the data, so that a run may have to compute it in NumPy after all."""

    @property
    def reads(self) -> list[Value]:
        return [value for node in self.nodes for value in _reads(node, self.is_native)]


def _reads(node: Node, native: bool) -> list[Value]:
    if all(map(follows_sizes, node.outputs)):
        return []
    return rule_of(node).data(node) if native else list(node.operands)


def symbols_of(value: Value) -> set[Atom]:
    shape = symbols_in(value.dims) if value.has_rank else set()
    return shape | symbols_in(value.items or ()) if follows_sizes(value) else shape


def follows_sizes(value: Value) -> bool:
    """Whether the value follows from the run's sizes alone."""
    return value.producer is not None and value.contents is not None and value.const is None


def decided_by_sizes(nodes: Sequence[Node]) -> dict[Value, set[Atom]]:
    """The tensors, such as positions and masks, that depend on no input's data, each with the symbols it needs."""
    decided: dict[Value, set[Atom]] = {}
    for node in nodes:
        computed = [value for value in node.operands if not value.is_constant]
        if all(map(follows_sizes, node.outputs)):
            decided.update((value, symbols_of(value)) for value in node.outputs)
        elif (
            all(value in decided for value in computed) and not node.is_random and all(v.has_rank for v in node.outputs)
        ):
            decided.update(dict.fromkeys(node.outputs, set().union(*(decided[value] for value in computed))))
    return decided


def find_definers(nodes: Sequence[Node], known: Collection[Atom]) -> dict[Atom, Node]:
    """For each symbol beyond the known ones, the node whose result first shows its value."""
    definers: dict[Atom, Node] = {}
    for node in nodes:
        for value in node.outputs:
            for size in value.dims if value.has_rank else ():
                if (symbol := dims.as_symbol(size)) is not None and symbol not in known:
                    definers.setdefault(symbol, node)
    return definers


def cut_into_stages(
    nodes: Sequence[Node],
    roots: Sequence[Value],
    definers: Mapping[Atom, Node],
    can_lower: Callable[[Node], bool],
    earlier: Mapping[Node, Value],
) -> list[Stage]:
    """The nodes that the roots need, each in the earliest stage of its kind. Even stages are NumPy's.

    A node among `earlier` needs that value from a stage before its own.
    """
    live = set(roots)
    kept: list[tuple[Node, bool, list[Value]]] = []
    for node in reversed(nodes):
        if live.isdisjoint(node.outputs):
            continue
        is_sizes = all(map(follows_sizes, node.outputs))
        native = not is_sizes and can_lower(node)
        read = _reads(node, native)
        if definers:
            shaping = (*node.outputs, *(() if is_sizes else node.operands))
            symbols = set().union(*map(symbols_of, shaping)) & definers.keys()
            read += [definers[symbol].output for symbol in symbols if definers[symbol] is not node]
        live.update(read)
        kept.append((node, native, read))

    stage_of: dict[Value, int] = {}
    from_weights: set[Value] = set()
    for node, native, read in reversed(kept):
        stage = max((stage_of.get(value, 0) for value in read), default=0)
        if node in earlier:
            stage = max(stage, stage_of.get(earlier[node], 0) + 1)
        stage_of.update(dict.fromkeys(node.outputs, stage + (stage + native) % 2))
        if native and read and all(value.is_constant or value in from_weights for value in read):
            from_weights.update(node.outputs)
    first_read: dict[Value, int] = {}
    for node, _, read in kept:  # an unfolded weight waits for the region that reads it, which need not store it
        if node.output in from_weights and (readers := [first_read[y] for y in node.outputs if y in first_read]):
            stage_of.update(dict.fromkeys(node.outputs, min(readers) - 1 + min(readers) % 2))
        stage = stage_of[node.output]
        first_read.update({value: min(stage, first_read.get(value, stage)) for value in read})
    stages: dict[int, list[Node]] = collections.defaultdict(list)
    for node, _, _ in reversed(kept):
        stages[stage_of[node.output]].append(node)
    return [Stage(stages[stage], stage % 2 == 1) for stage in sorted(stages)]


def apart_from_counts(stage: Stage, counts: set[Atom]) -> list[Stage]:
    """A native stage as several, so that a count of zero takes no other nodes along to NumPy. Odd ones are counted."""
    level: dict[Value, int] = {}
    for node in stage.nodes:
        computed = [value for value in _reads(node, True) if not value.is_constant]
        is_counted = any(symbols_of(value) & counts for value in (*node.operands, *node.outputs))
        if is_counted or any(level.get(value) != -1 for value in computed):
            after = max([0, *(level.get(value, 0) for value in computed)])
            level.update(dict.fromkeys(node.outputs, after + (after + is_counted) % 2))
        else:
            level.update(dict.fromkeys(node.outputs, -1))
    first_read: dict[Value, int] = {}
    levels: dict[int, list[Node]] = collections.defaultdict(list)
    for node in reversed(stage.nodes):
        own = level[node.output]
        if own == -1:  # it computes on weights alone, and waits for its first reader
            own = min((first_read[y] for y in node.outputs if y in first_read), default=0)
        first_read.update({value: min(own, first_read.get(value, own)) for value in node.operands})
        levels[own].append(node)
    return [Stage(levels[own][::-1], True, own % 2 == 1) for own in sorted(levels)]
