"""Typing a subgraph for the inputs of its node."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Graph, OptionalType, Type, Value, assumptions, rewriting
from opruntime.ops.control.merging import content_type, merge, settled, shapeless

CAPTURES = Attribute("int", 0)
DERIVED = Attribute("object")
"""What `specialise` works out for the kernel. It follows from the node's inputs, and no file holds it."""

# Each pass over a body types the bodies inside it again, so work would grow exponentially with nesting.
_PATIENT_PASSES = 32  # past this many over one body, its carried values give up their shapes and need one pass
_MOST_PASSES = 2048
_passes: ContextVar[collections.Counter[Graph] | None] = ContextVar("passes", default=None)

T = TypeVar("T")


def split_at(items: Sequence[T], count: int) -> tuple[Sequence[T], Sequence[T]]:
    return items[:count], items[count:]


def split_captures(inputs: Sequence[T], captures: int) -> tuple[Sequence[T], Sequence[T]]:
    """A node's own inputs, then those that its bodies capture."""
    if not 0 <= captures <= len(inputs):
        raise Error(f"it cannot have {captures} captures")
    return split_at(inputs, len(inputs) - captures)


@contextlib.contextmanager
def _typing_bodies() -> Iterator[collections.Counter[Graph]]:
    """Count passes from the outermost node down, and assume nothing: a guard in a body cannot be checked outside it."""
    passes = _passes.get() or collections.Counter()
    counting, assuming = _passes.set(passes), assumptions.current.set(None)
    try:
        yield passes
    finally:
        assumptions.current.reset(assuming)
        _passes.reset(counting)


def retype(body: Graph, inputs: Sequence[Type | Value]) -> Graph:
    with _typing_bodies() as passes:
        passes[body] += 1
        if passes[body] > _MOST_PASSES:
            raise Error("its subgraphs are nested too deeply to be typed")
        return rewriting.retype(body, inputs)


def retype_iterated(
    body: Graph, before: Sequence[Type | Value], initial: Sequence[Value], after: Sequence[Type | Value], first: int
) -> Graph:
    """The body, typed for every iteration. Its outputs from `first` on are the next values of those in `initial`."""
    if len(body.outputs) < first + len(initial):
        raise Error(f"its body must return at least {first + len(initial)} values, but returns {len(body.outputs)}")
    carried = [merge(value.type, value.type) for value in initial]
    with _typing_bodies() as passes:
        while True:
            if passes[body] >= _PATIENT_PASSES:
                carried = [shapeless(type_) for type_ in carried]
            typed = retype(body, [*before, *map(settled, carried), *after])
            widened = [merge(type_, value.type) for type_, value in zip(carried, typed.outputs[first:])]
            if widened == carried:
                return typed
            carried = widened


def final_types(inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Type]:
    """The types of carried values after the last iteration, given the body's inputs and outputs for them."""
    return [x.type if isinstance(y.type, OptionalType) else content_type(x.type) for x, y in zip(inputs, outputs)]


def close(body: Builder, outputs: Sequence[Value]) -> Graph:
    """The body's graph, capturing only what it reads."""
    graph = body.finish(outputs)
    read = values_read(graph)
    return dataclasses.replace(graph, captures=tuple(pair for pair in graph.captures if pair[1] in read))


def values_read(graph: Graph) -> set[Value]:
    return {value for node in graph.nodes for value in node.operands}.union(graph.outputs)


def declare(body: Builder, type_: Type, stem: str = "carried") -> Value:
    """A new input of a body."""
    return body.input(body.unique_name(stem), type_)
