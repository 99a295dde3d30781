"""What has been inferred for earlier nodes. A model repeats its layers, so most nodes have a precedent."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opruntime.ir import assumptions
from opruntime.ir.graph import Node
from opruntime.ir.inference import SMALL, is_small
from opruntime.ir.types import Type

Inferred: TypeAlias = tuple[Sequence[Type], Sequence[np.ndarray | None]]
"""The types of a node's outputs, and their contents."""

_MOST = 4096
_MOST_INPUTS = 16


class Precedents:
    """Types are told apart by identity, which is quick, so equal ones are made the same object as they come up."""

    def __init__(self) -> None:
        self._found: dict[Hashable, tuple[Inferred, Any]] = {}
        self._types: dict[Type, Type] = {}
        self._large: set[int] = set()

    def shared(self, type_: Type) -> Type:
        if (found := self._types.get(type_)) is None:
            found = self._types[type_] = type_
            if not is_small(type_):
                self._large.add(id(type_))
        return found

    def key(self, node: Node, count: int | None) -> Hashable | None:
        """All that the operator's rules can go by. None if that may be more than types and small contents."""
        op, attrs = node.op, node.attrs
        if op.custom or op.specialise is not None or op.counts or len(node.inputs) > _MOST_INPUTS:
            return None
        key: list[Any] = [op, count, id(assumptions.current.get())]
        for name, attribute in attrs.items():
            if type(attribute) is float:
                attribute = attribute.hex(), float  # since 0.0 == -0.0 == 0
            elif type(attribute) is tuple:
                if len(attribute) > SMALL or not set(map(type, attribute)) <= {int}:
                    return None
            elif attribute is not None and type(attribute) is not int and type(attribute) is not str:
                return None
            key += name, attribute
        for value in node.inputs:
            if value is None or (data := value.contents) is None:
                if value is not None and value.producer is not None and id(value.type) not in self._large:
                    return None  # a rule may look at how a shape or a scalar was made, as Reshape's does
                key.append(value and id(value.type))
            elif not isinstance(data, np.ndarray) or (data.size > SMALL and data.dtype.kind != "f"):
                return None
            elif data.size > SMALL:  # a weight, which no type depends on
                key.append((id(value.type),))
            else:
                known = tuple(data.flat) if data.dtype.hasobject else data.tobytes()
                key.append((id(value.type), value.is_constant, known))
        return tuple(key)

    def find(self, key: Hashable | None) -> Inferred | None:
        found = self._found.get(key)
        return found and found[0]

    def add(self, key: Hashable, node: Node, inferred: Inferred) -> None:
        """Not for a node whose rule has made a new symbol: another node's would differ."""
        if len(self._found) == _MOST:
            self._found.clear()
        identified = assumptions.current.get(), [value and value.type for value in node.inputs]  # so that ids stay
        self._found[key] = inferred, identified
