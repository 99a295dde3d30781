"""Types that hold for several values at once: both branches of an If, every iteration, every item of a sequence.

An anonymous symbol stands for one number in a tensor's type. Inside a sequence's type it means that items may differ.
"""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from opruntime.errors import Error
from opruntime.ir import Dim, OptionalType, SequenceType, TensorType, Type, Value, dims, types

_VARIES = dims.unknown()
"""Marks where merged types disagree. Being one symbol, it lets `==` tell when merging has stopped changing a type."""


@dataclass(frozen=True, slots=True)
class EmptySequenceType(SequenceType):
    """A sequence with no items, which therefore takes on the sizes of the first one put in."""


def map_sizes(type_: Type, change: Callable[[Dim], Dim | None]) -> Type:
    """The type with each size changed, where None gives a fresh unknown."""
    if isinstance(type_, TensorType):
        return type_ if type_.dims is None else TensorType(type_.dtype, map(change, type_.dims))
    return dataclasses.replace(type_, element=map_sizes(type_.element, change))


def merge(a: Type, b: Type) -> Type:
    """What is true of both. Pass the result through `settled` before giving it to a value."""
    if isinstance(a, OptionalType) or isinstance(b, OptionalType):
        return OptionalType(merge(content_type(a), content_type(b)))
    if a.onnx_name != b.onnx_name:
        raise Error(f"one value cannot be both {a} and {b}")
    if isinstance(a, EmptySequenceType) or isinstance(b, EmptySequenceType):
        return b if isinstance(a, EmptySequenceType) else a
    if not isinstance(a, TensorType) and not isinstance(b, TensorType):
        return dataclasses.replace(a, element=map_sizes(merge(a.element, b.element), _named_or_varying))
    assert isinstance(a, TensorType) and isinstance(b, TensorType)
    if a.dims is None or b.dims is None or len(a.dims) != len(b.dims):
        return TensorType(a.dtype, None)
    return TensorType(a.dtype, [left if left == right else _VARIES for left, right in zip(a.dims, b.dims)])


def _named_or_varying(size: Dim) -> Dim:
    return _VARIES if dims.public(size) is None else size


def settled(merged: Type) -> Type:
    """A merged type with a fresh unknown for each size that was in dispute."""
    return map_sizes(merged, lambda size: None if size == _VARIES else size)


def shapeless(type_: Type) -> Type:
    """The type with no rank, which holds for every value of its kind."""
    if isinstance(type_, TensorType):
        return TensorType(type_.dtype, None)
    if isinstance(type_, SequenceType):
        return SequenceType(shapeless(type_.element))
    return dataclasses.replace(type_, element=shapeless(type_.element))


def content_type(type_: Type) -> Type:
    return type_.element if isinstance(type_, OptionalType) else type_


def item_type(sequence: Value) -> TensorType:
    """The type of one item, with fresh unknowns for the sizes that items need not share."""
    container = content_type(sequence.type)
    if not isinstance(container, SequenceType) or not isinstance(container.element, TensorType):
        raise Error(f"{sequence.name!r} must be a sequence of tensors, but is {sequence.type}")
    element = container.element
    return TensorType(element.dtype, element.dims and [None if dims.public(s) is None else s for s in element.dims])


def seen_from_outside(body_types: Iterable[Type], inputs: Iterable[Value]) -> list[Type]:
    """A body's types without the symbols born in it, which take another value each time that it runs."""
    outer: set[dims.Atom] = set()
    for value in inputs:
        for size in (*(types.innermost(value.type).dims or ()), *symbolic_entries(value)):
            outer |= dims.symbols(size)
    return [map_sizes(type_, lambda size: size if dims.symbols(size) <= outer else None) for type_ in body_types]


def symbolic_entries(value: Value) -> tuple[Dim, ...]:
    """The entries of a shape vector that is known, but not as plain numbers."""
    return (value.items or ()) if value.const is None else ()
