"""Which weights are tuned, by which optimizer, and the account of that which a user can read."""

import collections
import fnmatch
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from opruntime.errors import Error, did_you_mean
from opruntime.ir import Graph, Node, Value, types
from opruntime.ops.axes import elementwise
from opruntime.ops.control.reopening import all_nodes, outer_values
from opruntime.passes.weights import UNREACHED, parameters, why_not_parameters
from opruntime.training.optimizers import AdamW, Optimizer

Patterns: TypeAlias = str | Iterable[str]


def as_patterns(role: str, given: Patterns) -> list[str]:
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if wrong := [pattern for pattern in patterns if not isinstance(pattern, str)]:
        raise Error(f"`{role}` holds names and patterns, not {wrong[0]!r}")
    return patterns


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def choose_weights(graph: Graph, patterns: Sequence[str] | None, excluded: Sequence[str], model: Graph) -> list[str]:
    """The weights to tune, in the graph's order. A pattern matches only parameters, and a name any float weight."""
    weights, candidates = graph.stored_weights, parameters(graph)
    chosen = set(candidates) if patterns is None else set()
    for pattern in patterns or ():
        is_name = pattern in weights and types.is_float(weights[pattern].dtype)
        matches = [pattern] if is_name else [name for name in candidates if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            skipped = [
                f" {name!r} is left out: {why}."
                for name, why in why_not_parameters(graph).items()
                if why and _matches(name, pattern)
            ]
            hint = "".join(skipped[:1]) or did_you_mean(pattern, candidates)
            hint = hint or f" Some that it does depend on: {candidates[:5]}."
            raise Error(f"{pattern!r} matches no float weight that the loss depends on.{hint}")
        chosen.update(matches)
    for pattern in excluded:
        matches = [name for name in {**model.stored_weights, **weights} if _matches(name, pattern)]
        if not matches:
            raise Error(f"`exclude` holds {pattern!r}, which matches no weight.{did_you_mean(pattern, weights)}")
        if chosen and not (chosen := chosen.difference(matches)):
            raise Error("`exclude` leaves no weight to tune")
    if not chosen:
        raise Error('there are no weights to tune; a constant is a weight once it has a name: b.constant(array, "w")')
    return [name for name in weights if name in chosen]


def assign_optimizers(tuned: Sequence[str], given: Optimizer | Mapping[str, Optimizer] | None) -> dict[str, Optimizer]:
    """In a dict, a weight takes the first pattern that matches it."""
    groups = given if isinstance(given, Mapping) else {"*": AdamW() if given is None else given}
    assigned: dict[str, Optimizer] = {}
    for pattern in as_patterns("optimizer", groups):
        if not isinstance(optimizer := groups[pattern], Optimizer):
            raise Error(f"an optimizer must be opruntime.SGD(...) or opruntime.AdamW(...), not {optimizer!r}")
        matches = [name for name in tuned if name not in assigned and _matches(name, pattern)]
        if not matches and pattern != "*":
            raise Error(f"the optimizer for {pattern!r} gets no tuned weight; the first pattern that matches counts")
        assigned.update(dict.fromkeys(matches, optimizer))
    if rest := [name for name in tuned if name not in assigned]:
        raise Error(f'no optimizer\'s pattern matches {rest[0]!r}; end the dict with "*", or use `exclude`')
    return {name: assigned[name] for name in tuned}


def summary(
    model: Graph,
    graph: Graph,
    optimizers: Mapping[str, Optimizer],
    statistics: Collection[str],
    patterns: Sequence[str] | None,
    excluded: Sequence[str],
) -> str:
    """`graph` is the model's with the loss."""
    weights, reasons = {**model.stored_weights, **graph.stored_weights}, why_not_parameters(graph)
    left_out: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for name, array in weights.items():
        reason = reasons.get(name, UNREACHED)
        if name in statistics:
            reason = "a running statistic, which follows the batches"
        elif any(_matches(name, pattern) for pattern in excluded):
            reason = "excluded"
        elif patterns is not None and not any(_matches(name, pattern) for pattern in patterns):
            reason = "not among `weights`"
        if name not in optimizers:
            left_out[str(reason)][name] = array
    for body in (body for node in all_nodes(model) for body in node.subgraphs.values()):
        for name, array in body.stored_weights.items():
            left_out["it belongs to a subgraph; opruntime.lora reaches those of products"][name] = array

    def heading(arrays: Collection[np.ndarray]) -> str:
        count = sum(array.size for array in arrays)
        return f"{len(arrays):,} weight{'s' * (len(arrays) != 1)}, {count:,} number{'s' * (count != 1)}"

    def line(name: str, array: np.ndarray) -> str:
        return f"  {name!r}: {array.dtype.name}{list(array.shape)}"

    lines, readers = [f"Tuned: {heading([weights[name] for name in optimizers])}"], _readers(graph)
    for name, optimizer in optimizers.items():
        own = readers[graph.value(name)]
        operators = ", ".join(dict.fromkeys(node.op.name for node in own))
        lines.append(f"{line(name, weights[name])}, {type(optimizer).__name__}, read by {operators}")
        if any(_works_on_an_input(node, graph) for node in own):
            lines[-1] += " on an input: exclude it if it is a fixed normalisation"
    for reason, arrays in left_out.items():
        lines += [f"Left out ({reason}): {heading(arrays.values())}", *(line(*pair) for pair in arrays.items())]
    return "\n".join(lines)


def _readers(graph: Graph) -> dict[Value, list[Node]]:
    outer, readers = outer_values(graph), collections.defaultdict(list)
    for node in all_nodes(graph):
        for value in () if node.subgraphs else node.operands:
            readers[outer.get(value, value)].append(node)
    return readers


def _works_on_an_input(node: Node, graph: Graph) -> bool:
    """Whether it is arithmetic on an input that no layer has seen yet."""
    while node.op.axes is elementwise or node.op.kind in ("move", "reshape", "cast"):
        data = [x for x in node.operands if not x.is_constant and x.name not in graph.defaults]
        if len(data) != 1 or not data[0].has_rank or data[0].dtype.kind == "i":  # such as indices into a table
            return False
        if data[0].producer is None:
            return True
        node = data[0].producer
    return False
