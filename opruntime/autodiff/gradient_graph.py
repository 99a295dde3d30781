"""`grad`: the graph that computes a graph's gradients."""

import dataclasses
from collections.abc import Iterable, Mapping

from opruntime.autodiff.activity import carries_gradient
from opruntime.autodiff.sweep import backpropagate
from opruntime.errors import Error
from opruntime.ir import Builder, Graph, TensorType, Value
from opruntime.ir.graph import needed_nodes
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy
from opruntime.ops.common import full_like, zeros_like


def grad(graph: Graph, of: str | Iterable[str] | Mapping[str, str], wrt: str | Iterable[str]) -> Graph:
    """A new graph whose outputs are the `of` values, then `<name>_grad` for each of `wrt`.

    `of` is a name, a list of names, each seeded with ones, or a dict from name to the new input that carries its seed.
    `wrt` names inputs, weights or intermediate values.
    """
    if not isinstance(graph, Graph):
        raise Error(f"grad takes a Graph, not {type(graph).__name__}; use opruntime.load or Builder.build")
    targets, sources = _float_values(graph, of, "of"), _float_values(graph, wrt, "wrt")
    b, copies = start_copy(graph)
    copy_nodes(b, needed_nodes(graph.nodes, targets + sources), copies)
    forward = list(b.nodes)
    results = [copy_of(b, value, copies) for value in dict.fromkeys(targets)]
    variables = [copy_of(b, value, copies) for value in sources]

    b.makes_gradient = True
    seeds = [(y, _seed(b, graph, y, of[y.name] if isinstance(of, Mapping) else None)) for y in results]
    gradients = backpropagate(b, forward, seeds, variables)
    for variable, gradient in zip(variables, gradients):
        results.append(b.rename(gradient or zeros_like(b, variable), b.unique_name(f"{variable.name}_grad")))
    # A file must give each input and output a rank. Where inference lost one, it is that of the value it belongs to.
    owners = {result.name: variable for result, variable in zip(results[-len(variables) :], variables)}
    owners.update((name, graph.value(target)) for target, name in (of.items() if isinstance(of, Mapping) else ()))
    ranks = {name: type_ for name, owner in owners.items() if (type_ := _rank_only(graph, owner)) is not None}
    b.metadata = dataclasses.replace(b.metadata, declared={**b.metadata.declared, **ranks})
    return b.finish(results)


def _rank_only(graph: Graph, value: Value) -> TensorType | None:
    type_ = value.type if value.has_rank else graph.metadata.declared.get(value.name)
    if not isinstance(type_, TensorType) or type_.dims is None:
        return None
    return TensorType(value.dtype, [None] * len(type_.dims))


def _float_values(graph: Graph, names: str | Iterable[str], role: str) -> list[Value]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        names = [names]
    values = [graph.value(name) for name in names]
    if not values:
        raise Error(f"`{role}` names no value")
    for value in values:
        if not isinstance(value.type, TensorType) or not carries_gradient(value):
            raise Error(f"`{role}` names {value.name!r}, which is {value.type}; only float tensors have gradients")
    return values


def _seed(b: Builder, graph: Graph, y: Value, name: str | None) -> Value:
    if name is None:
        return full_like(b, y, 1)
    if name in graph.values or b.has_name(name):
        raise Error(f"the seed of {y.name!r} needs a new name, and {name!r} is taken")
    # The input declares y's sizes, yet only a run can compare those that are formulas or unknown.
    declared = y.tensor_type.dims and [
        size if isinstance(size, int) or size in _input_sizes(b) else None for size in y.dims
    ]
    seed = b.input(name, TensorType(y.dtype, declared))
    return seed if y.has_rank and seed.dims == y.dims else b.CheckShape(seed, b.Shape(y))


def _input_sizes(b: Builder) -> set[object]:
    return {size for value in b.inputs if value.has_rank for size in value.dims}
