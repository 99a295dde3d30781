"""Editing a graph: cutting it, replacing its values or weights, and calling it from another."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error, did_you_mean
from opruntime.ir import Builder, Dim, Graph, Node, TensorType, Type, Value, dims, types
from opruntime.ir.graph import needed_nodes
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy
from opruntime.kernels.precision import accumulator
from opruntime.passes.weights import with_data


def check_graph(taker: str, graph: object) -> None:
    if not isinstance(graph, Graph):
        raise Error(f"{taker} takes a Graph, not {type(graph).__name__}; use opruntime.load or Builder.build")


def cut(graph: Graph, *, inputs: str | Iterable[str] = (), outputs: str | Iterable[str] | None = None) -> Graph:
    """The part of the graph that computes `outputs`, by default its own, when the values in `inputs` are fed.

    Old inputs stay if they are still needed. Names, weights and metadata are kept.
    """
    check_graph("cut", graph)
    starts, ends = _values(graph, inputs), list(graph.outputs) if outputs is None else _values(graph, outputs)
    if not ends:
        raise Error("`outputs` names no value")
    nodes = needed_nodes(graph.nodes, ends, starts)
    used = {*ends, *(value for node in nodes for value in node.operands)}
    for value in starts:
        if value not in used:
            raise Error(f"{value.name!r} cannot be an input: the outputs {[end.name for end in ends]} do not need it")

    kept = [value for value in graph.inputs if value in used and value not in starts]
    defaults = {value.name: graph.defaults[value.name] for value in kept if value.name in graph.defaults}
    declared = {end.name: graph.metadata.declared[end.name] for end in ends if end.name in graph.metadata.declared}
    metadata = dataclasses.replace(graph.metadata, declared=declared)
    part = Graph((*starts, *kept), tuple(ends), nodes, defaults, metadata)
    free_sizes: dict[Dim, Dim] = {}
    b, copies = start_copy(part, {value: _input_type(value, free_sizes) for value in starts})
    copy_nodes(b, nodes, copies)
    return b.finish([copy_of(b, value, copies) for value in ends])


def _values(graph: Graph, names: str | Iterable[str]) -> list[Value]:
    return list(dict.fromkeys(map(graph.value, [names] if isinstance(names, str) else names)))


def _input_type(value: Value, free_sizes: dict[Dim, Dim]) -> Type:
    """A size that was a formula of the old inputs' sizes becomes one of its own."""
    if not value.has_rank:
        return value.type
    sizes = [
        size if isinstance(size, int) or dims.as_symbol(size) else free_sizes.setdefault(size, dims.unknown())
        for size in value.dims
    ]
    return TensorType(value.dtype, sizes)


def with_weights(graph: Graph, weights: Mapping[str, Any]) -> Graph:
    """See `Graph.with_weights`."""
    if not isinstance(weights, Mapping):
        raise Error(f"with_weights takes a dict from weight name to array, not {type(weights).__name__}")
    own, arrays = graph.weights, {}
    for name, data in weights.items():
        if name not in own:
            raise Error(f"the graph has no weight named {name!r}.{did_you_mean(name, own)}")
        value = graph.value(name)
        try:
            given = _as_value(Builder(), data, value.type)
        except Error as error:
            raise Error(f"weight {name!r}: {error}") from None
        # A Trainer holds 16-bit weights in float32.
        is_widened = value.dtype in types.HALVES and given.dtype == accumulator(value.dtype)
        if not _fits(TensorType(value.dtype, given.dims) if is_widened else given.type, value.type):
            hint = "; opruntime.replace can change a shape" * (given.dtype == value.dtype)
            raise Error(f"weight {name!r} must be {value.type}, but the array is {given.type}{hint}")
        arrays[name] = given.contents
    return with_data(graph, arrays)


def _as_value(b: Builder, data: Any, wanted: Type) -> Value:
    """As among an operator's inputs, Python's numbers and lists take the dtype that is wanted, if it holds them."""
    value = b.adopt(data)
    if isinstance(data, list | tuple | int | float) and isinstance(wanted, TensorType):
        is_lossy = types.is_float(value.dtype) and not types.is_float(wanted.dtype)
        return value if is_lossy else b.constant(data, dtype=wanted.dtype)
    return value


def _fits(given: Type, wanted: Type) -> bool:
    if isinstance(wanted, types.OptionalType) and not isinstance(given, types.OptionalType):
        wanted = wanted.element
    if given.onnx_name != wanted.onnx_name:
        return False
    own, declared = types.innermost(given).dims, types.innermost(wanted).dims
    return own is None or declared is None or (len(own) == len(declared) and not any(map(dims.differ, own, declared)))


def replace(graph: Graph, changes: Mapping[str, Callable[[Builder, Value], Any]]) -> Graph:
    """The graph in which the readers of each named value read `function(builder, value)` instead.

    A function may declare inputs and weights, and `builder.value` finds what has been computed so far. Its result has
    the value's dtype, and any shape that the readers take. The result gets the name of a computed value.
    """
    check_graph("replace", graph)
    if not isinstance(changes, Mapping) or not all(map(callable, changes.values())):
        raise Error("replace takes a dict from a value's name to a function (builder, value) -> value")
    functions = {graph.value(name): function for name, function in changes.items()}
    b, copies = start_copy(graph)

    def changed(old: Value, copy: Value) -> Value:
        outer, b.node_name = b.node_name, ""
        result = functions[old](b, copy)
        if not isinstance(result, Value | np.ndarray | np.generic):
            raise Error(f"the function for {old.name!r} must return a Value, not {result!r:.80}")
        result, b.node_name = b.adopt(result), outer
        if result.type.onnx_name != old.type.onnx_name:
            raise Error(f"{old.name!r} is {old.type}, so {result.type} cannot replace it")
        return result

    def copy_node(b: Builder, node: Node, inputs: Sequence[Value | None]) -> list[Value] | None:
        if functions.keys().isdisjoint(node.outputs):
            return None
        results = []
        for old, new in zip(node.outputs, b.add_node(node.op, inputs, node.attrs, len(node.outputs))):
            b.lend_name(new, old.name)
            results.append(b.rename(changed(old, new), old.name) if old in functions else new)
        return results

    for value in graph.constants:
        copies[value] = b.constant(value.contents)
        copies[value].is_weight = value.is_weight
        b.lend_name(copies[value], value.name)
        b.shared_weights[value.name, id(value.contents)] = b.copied[value.name] = copies[value]
    copies |= {old: changed(old, copies[old]) for old in functions if old.producer is None}
    for value in graph.constants:
        b.copied[value.name].name_is_final = True
    copy_nodes(b, graph.nodes, copies, copy_node)

    outputs = [copies[value] for value in graph.outputs]
    reshaped = {old.name for old, new in zip(graph.outputs, outputs) if not _fits(new.type, old.type)}
    declared = {name: type_ for name, type_ in graph.metadata.declared.items() if name not in reshaped}
    b.metadata = dataclasses.replace(b.metadata, declared=declared)
    needed = set(needed_nodes(graph.nodes, graph.outputs))
    spare = [copies[node.output] for node in graph.nodes if node not in needed]  # they can still be fetched
    return dataclasses.replace(b.finish([*outputs, *spare]), outputs=tuple(outputs))


def call(b: Builder, graph: Graph, inputs: Sequence[Any], named_inputs: Mapping[str, Any]) -> Any:
    """See `Builder.call`."""
    check_graph("call", graph)
    root, nodes = b, needed_nodes(graph.nodes, graph.outputs)
    while root.parent is not None:
        root = root.parent
    root.reserve(graph.values)
    b.reserve(graph.values)
    copies = _arguments(b, graph, inputs, named_inputs)
    for value in dict.fromkeys([*(x for node in nodes for x in node.operands), *graph.outputs]):
        if value not in copies and (value.is_weight or value.name in graph.defaults):
            data = graph.defaults.get(value.name, value.contents)
            if (key := (value.name, id(data))) not in root.shared_weights:
                name = root.unique_name(value.name) if root.has_name(value.name) else value.name
                root.shared_weights[key] = root.constant(data, name)
            copies[value] = b.adopt(root.shared_weights[key])
        elif value not in copies and value in graph.inputs:
            raise Error(f"call needs a value for the graph's input {value.name!r}")
    copy_nodes(b, nodes, copies, keep_names=False)
    for value in (value for node in nodes for value in node.outputs):
        b.lend_name(copies[value], value.name)
    root.metadata = dataclasses.replace(root.metadata, fields=_merged(graph.metadata.fields, root.metadata.fields))
    outputs = tuple(copy_of(b, value, copies, keep_names=False) for value in graph.outputs)
    return outputs[0] if len(outputs) == 1 else outputs


def _arguments(b: Builder, graph: Graph, inputs: Sequence[Any], named: Mapping[str, Any]) -> dict[Value, Value]:
    formal = {value.name: value for value in graph.inputs}
    required = [name for name in formal if name not in graph.defaults]
    if len(inputs) > len(required) or not named.keys().isdisjoint(required[: len(inputs)]):
        raise Error(f"the graph's inputs are {required}, and call takes each of them once")
    arguments = {}
    for name, data in (*zip(required, inputs), *named.items()):
        if name not in formal:
            raise Error(f"the graph has no input named {name!r}.{did_you_mean(name, formal) or f' It has {required}.'}")
        value = arguments[formal[name]] = _as_value(b, data, formal[name].type)
        if not _fits(value.type, formal[name].type):
            raise Error(f"the graph's input {name!r} must be {formal[name].type}, but is given {value.type}")
    return arguments


def _merged(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    both = [key for key in earlier if isinstance(earlier[key], Mapping) and key in later]
    return {**earlier, **later, **{key: {**earlier[key], **later[key]} for key in both}}
