"""A graph as regions of generated code, and the nodes between them that NumPy runs, each with its reason."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from opruntime.codegen import head_start
from opruntime.codegen.machine import Machine
from opruntime.ir import Node, Value, dims
from opruntime.ir.assumptions import Assumptions
from opruntime.ir.dims import Atom, symbols_in
from opruntime.ir.inference import SMALL
from opruntime.ir.types import BOOL, INT64
from opruntime.lowering.region import Region, lower_region
from opruntime.lowering.registry import rule_for, rule_of, why_not_generated
from opruntime.runtime.planner.caches import Caches
from opruntime.runtime.planner.simplifying import Simplified, check_static_sizes
from opruntime.runtime.planner.stages import Stage, apart_from_counts, cut_into_stages, find_definers, follows_sizes

SMALLEST_REGION = 1024
"""Elements in a region's largest tensor below which a few NumPy calls are as quick, and need no compiling."""
_FEW_NODES = 8  # a region with more is worth generating however small its tensors are
_COUNTED_MARGIN = 8  # a region must be laid out again for each new count
_ROOM_TO_GROW = 256  # a batch is guessed to be 1, but the same plan serves thousands of rows


class OnNumpy(NamedTuple):
    node: Node
    reason: str
    is_fallback: bool = True


def partition(
    graph: Simplified, caches: Caches, machine: Machine, assumptions: Assumptions, however_small: bool
) -> list[OnNumpy | Region]:
    known = graph.given_symbols
    definers = find_definers(graph.nodes, known)
    # An assumption about a size that only a run can tell keeps the node that tells it.
    guarded = symbols_in(guard.size for guard in assumptions.guards) & definers.keys()
    roots = [*graph.outputs, *(node.output for symbol, node in definers.items() if symbol in guarded)]
    if assumptions.volatile and not caches.found and all(_reads_all_it_needs(node, definers) for node in graph.nodes):
        assumptions.provisos = {}
    refusals, outputs = _Refusals(definers, assumptions), set(graph.outputs)
    nodes: Sequence[Node] = graph.nodes
    parts: list[OnNumpy | Region] = []
    orders: dict[Value, Sequence[int]] = {}
    while nodes:
        for node in [node for cache in caches.found for node in cache.chain if refusals[node] is not None]:
            caches.leave(node)
        # The rows that a run overwrites are saved first, so where they are must be known before the region starts.
        earlier = {node: each.starts for node, each in caches.overwrites.items() if each.starts is not None}
        stages = cut_into_stages(nodes, roots, definers, lambda node: refusals[node] is None, earlier)
        if assumptions.provisos is not None:
            stages = [
                each
                for stage in stages
                for each in (apart_from_counts(stage, assumptions.volatile) if stage.is_native else [stage])
            ]
        native = [] if however_small else [stage for stage in stages if stage.is_native]
        if small := [stage for stage in native if not _is_worth_generating(stage, outputs, assumptions)]:
            refusals.add({node: "too small to be worth generating" for stage in small for node in stage.nodes})
            continue
        check_static_sizes([node for stage in stages for node in stage.nodes])
        waiting = set[Node]()
        for index, (stage, leaving) in enumerate(zip(stages, _leaving(stages, graph.outputs))):
            if not stage.is_native:
                parts += [refusals[node] or OnNumpy(node, "") for node in stage.nodes]
                continue
            region = lower_region(stage.nodes, leaving, outputs, orders, machine, assumptions, caches.residents)
            parts.append(region)
            launches = (*region.setup, *region.launches)
            head_start.begin((each.kernel for launch in launches for each in (launch, *launch.members)), machine)
            if region.refused:  # what is lowered stays, and the rest is cut into stages again
                refusals.add(region.refused)
                waiting = {*region.refused, *region.left_over}.union(*(later.nodes for later in stages[index + 1 :]))
                break
        nodes = [node for node in nodes if node in waiting]
    return parts


def _reads_all_it_needs(node: Node, definers: Mapping[Atom, Node]) -> bool:
    """Whether NumPy could stand in for the node's generated code, which does not wait for inputs such as a shape."""
    if (rule := rule_for(node)) is None or all(map(follows_sizes, node.outputs)):
        return True
    others = set(node.operands) - set(rule.data(node))
    is_at_hand = all(value.is_constant or follows_sizes(value) for value in others)
    return is_at_hand or node in definers.values() or why_not_generated(node, Assumptions()) is not None


class _Refusals(dict[Node, OnNumpy | None]):
    """For each node, why NumPy runs it, or None."""

    def __init__(self, definers: Mapping[Atom, Node], assumptions: Assumptions) -> None:
        self._defining, self._assumptions = set(definers.values()), assumptions

    def add(self, reasons: Mapping[Node, str]) -> None:
        self.update((node, OnNumpy(node, reason)) for node, reason in reasons.items())

    def __missing__(self, node: Node) -> OnNumpy | None:
        self[node] = refusal = self._decide(node)
        return refusal

    def _decide(self, node: Node) -> OnNumpy | None:
        if _is_bookkeeping(node) and not node.subgraphs:
            return OnNumpy(node, "arithmetic on a few indices", is_fallback=False)
        if node in self._defining:
            reason: str | None = getattr(node, "refusal", None) or "the shape of its result depends on the data"
        elif (reason := why_not_generated(node, self._assumptions)) is None:
            return None
        if node.subgraphs:
            return OnNumpy(node, f"it runs the plans of its subgraphs ({reason})", is_fallback=False)
        if node.op.kernel is None:
            return OnNumpy(node, "it is planned once a run has shown its inputs", is_fallback=False)
        return OnNumpy(node, reason or "", not all(value.has_rank and 0 in value.dims for value in node.outputs))


def _is_bookkeeping(node: Node) -> bool:
    """It should not open a native stage that NumPy must then wait for."""
    tensors = (*node.operands, *node.outputs)
    small = (v.has_rank and v.dtype in (INT64, BOOL) and dims.at_least(SMALL, dims.product(v.dims)) for v in tensors)
    return all(small) and any(value.dtype == INT64 for value in tensors)


def _leaving(stages: Sequence[Stage], outputs: Sequence[Value]) -> Iterator[list[Value]]:
    """For each stage, the values that it makes for later ones or for the caller."""
    last_use: dict[Value, int] = collections.defaultdict(int)
    for index, stage in enumerate(stages[1:], 1):
        last_use.update(dict.fromkeys(stage.reads, index))
    last_use.update(dict.fromkeys(outputs, len(stages)))
    for index, stage in enumerate(stages):
        yield [value for node in stage.nodes for value in node.outputs if last_use[value] > index]


def _is_costly_view(node: Node) -> bool:
    return "perm" in node.attrs or (
        node.op.kind == "move"
        and node.operands[0].has_rank
        and not dims.at_least(dims.product(node.operands[0].dims), dims.product(node.output.dims))
    )


def _is_worth_generating(stage: Stage, outputs: set[Value], assumptions: Assumptions) -> bool:
    """Views cost NumPy nothing either, unless one that moves or repeats its axes must be copied for the caller."""
    copies = any(node.output in outputs for node in stage.nodes)
    computing = [n for n in stage.nodes if rule_of(n).kind != "view" or (copies and _is_costly_view(n))]
    is_long = len(computing) > _FEW_NODES and not stage.is_counted
    if is_long or any(node.subgraphs or node.op.searches for node in computing):
        return True
    tensors = (value for node in computing for value in (*node.operands, *node.outputs) if value.has_rank)
    sizes = [dims.product(value.dims) for value in tensors]
    if stage.is_counted:
        counted = (assumptions.estimate(size) for size in sizes if dims.symbols(size) & assumptions.volatile)
        return max(counted, default=0) >= SMALLEST_REGION * _COUNTED_MARGIN
    largest = max((n if isinstance(n, int) else assumptions.estimate(n) * _ROOM_TO_GROW for n in sizes), default=-1)
    return largest >= SMALLEST_REGION
