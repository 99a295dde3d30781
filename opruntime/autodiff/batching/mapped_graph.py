"""`vmap`, from graph to graph."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

from opruntime.autodiff.batching.batcher import Batcher
from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Graph, SequenceType, TensorType, Type, Value, dims, types
from opruntime.ir.graph import needed_nodes
from opruntime.ir.rewriting import copy_of
from opruntime.ops.batching import Operand, for_each_example


def vmap(graph: Graph, names: str | Iterable[str]) -> Graph:
    """A new graph in which the named inputs, and every output, have a leading axis of open size.

    It gives what running the graph on each entry of that axis gives. A weight that is named becomes an input.
    """
    if not isinstance(graph, Graph):
        raise Error(f"vmap takes a Graph, not {type(graph).__name__}; use opruntime.load or Builder.build")
    mapped, size = _mapped_values(graph, names), _new_size(graph)
    b, known = Builder(), dict[Value, Operand]()
    b.reserve(graph.values)
    for value in dict.fromkeys([*graph.inputs, *mapped]):
        type_ = _with_axis(value.type, size) if value in mapped else value.type
        known[value] = Operand(b.input(value.name, type_), value in mapped)
    b.defaults = {name: array for name, array in graph.defaults.items() if graph.value(name) not in mapped}
    known.update((x, Operand(copy_of(b, x, {}), False)) for x in graph.constants if x not in mapped)
    given = dict(known)
    tensors = [value for value in mapped if isinstance(value.type, TensorType)]
    count = b.Shape(known[tensors[0]].value if tensors else b.SequenceAt(known[mapped[0]].value, 0), end=1)
    known.update((value, Operand(_checked(b, known[value].value, count), True)) for value in tensors[1:])
    nodes = needed_nodes(graph.nodes, graph.outputs)
    outputs = Batcher(count, draws_anew=True).add_nodes(b, nodes, known, graph.outputs)
    named = {old: _output(b, old, given.get(old, new), count) for old, new in dict(zip(graph.outputs, outputs)).items()}
    for old, new in known.items():
        if not new.value.name_is_final and not b.has_name(old.name):
            b.rename(new.value, old.name)
    declared = {
        name: _with_axis(type_, size)
        if name in graph.values and _gains_axis(graph.value(name), known, named)
        else type_
        for name, type_ in graph.metadata.declared.items()
    }
    b.metadata = dataclasses.replace(graph.metadata, declared=declared)
    return b.finish([named[old] for old in graph.outputs])


def _mapped_values(graph: Graph, names: str | Iterable[str]) -> list[Value]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        names = [names]
    values = list(dict.fromkeys(map(graph.value, names)))
    if not values:
        raise Error("vmap needs the name of an input to map")
    for value in values:
        if value.producer is not None:
            raise Error(f"{value.name!r} is computed, and only an input or a weight can be mapped; see opruntime.cut")
        if not isinstance(value.type.element if isinstance(value.type, SequenceType) else value.type, TensorType):
            raise Error(f"{value.name!r} is {value.type}, and only tensors and sequences of them can be mapped")
    return values


def _new_size(graph: Graph) -> Dim:
    """A named size that the graph does not have yet."""
    shapes = (types.innermost(value.type).dims or () for value in graph.values.values())
    taken = {symbol.name for shape in shapes for size in shape for symbol in dims.symbols(size)}
    options = ("examples" if number == 1 else f"examples_{number}" for number in itertools.count(1))
    return dims.named(next(name for name in options if name not in taken))


def _with_axis(type_: Any, size: Dim) -> Type:
    if not isinstance(type_, TensorType):
        return dataclasses.replace(type_, element=_with_axis(type_.element, size))
    return TensorType(type_.dtype, None if type_.dims is None else [size, *type_.dims])


def _checked(b: Builder, x: Value, count: Value) -> Value:
    """A run does not compare sizes of one name, and a single example would broadcast against many."""
    b.node_name = f"as many examples in {x.name} as in the other mapped inputs"
    checked = b.CheckShape(x, b.Concat(count, b.Shape(x, start=1), axis=0))
    b.node_name = ""
    return checked


def _gains_axis(old: Value, known: dict[Value, Operand], outputs: dict[Value, Value]) -> bool:
    return outputs[old].name == old.name if old in outputs else old in known and known[old].is_mapped


def _output(b: Builder, old: Value, new: Operand, count: Value) -> Value:
    """An output that is also a shared input or weight cannot keep its name."""
    y = for_each_example(b, new, count)
    return b.rename(y, old.name if y.name == old.name or not b.has_name(old.name) else b.unique_name(old.name))
