"""Elementwise expressions over views, on their way to becoming a kernel's fusion."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.codegen.fusion import Access, Fusion, FusionArguments, Instruction, Operand
from opruntime.ir.dims import Dim
from opruntime.ir.types import BOOL
from opruntime.lowering.views import View

HEAVIEST_PENDING = 64
"""A longer chain of operations is cut, which bounds both fusions and recursion."""
_COMPARISONS = ("equal", "differ", "less", "less_or_equal")


class Expression:
    """`op` is one of a fusion's. The payload is a load's view, or the size that a `scalar` stands for."""

    __slots__ = ("_under", "arguments", "dtype", "op", "payload", "weight")

    def __init__(self, op: str, dtype: np.dtype, arguments: tuple[Expression, ...] = (), payload: Any = None) -> None:
        self.op, self.dtype, self.arguments, self.payload = op, dtype, arguments, payload
        self._under: list[Expression] | None = None
        self.weight: int = 1
        for argument in arguments:
            self.weight += argument.weight

    def cast(self, dtype: np.dtype) -> Expression:
        return self if dtype == self.dtype else Expression("cast", dtype, (self,))

    @property
    def parts(self) -> list[Expression]:
        """Every expression under this one once, arguments first."""
        if self._under is None:
            self._under = in_order(self.arguments)
        return [*self._under, self]

    @property
    def loads(self) -> list[View]:
        return [part.payload for part in self.parts if part.op == "load"]

    def replace_loads(self, replacement: Callable[[View], Expression]) -> Expression:
        new: dict[Expression, Expression] = {}
        for part in self.parts:
            if part.op == "load":
                new[part] = replacement(part.payload)
            else:
                new[part] = Expression(part.op, part.dtype, tuple(map(new.__getitem__, part.arguments)), part.payload)
        return new[self]


@dataclass(slots=True)
class Pending:
    """A tensor that has not been computed yet. Every load in its expression has these dims."""

    expression: Expression
    dims: tuple[Dim, ...]


def load(view: View) -> Expression:
    return Expression("load", view.dtype, payload=view)


def scalar(size: Dim, dtype: np.dtype) -> Expression:
    return Expression("size", dtype, payload=size)


def apply(op: str, *arguments: Expression) -> Expression:
    return Expression(op, BOOL if op in _COMPARISONS else arguments[-1].dtype, arguments)


def in_order(roots: Iterable[Expression], done: set[Expression] | None = None) -> list[Expression]:
    """Every expression under the roots once, arguments first, apart from those in `done`, to which they are added."""
    done, found = set() if done is None else done, []
    stack: list[tuple[Expression | None, Iterator[Expression]]] = [(None, iter(roots))]
    while stack:
        for argument in stack[-1][1]:
            if argument not in done:
                done.add(argument)
                if argument.arguments:
                    stack.append((argument, iter(argument.arguments)))
                    break
                found.append(argument)
        else:
            if (finished := stack.pop()[0]) is not None:
                found.append(finished)
    return found


def write_fusion(
    stores: Mapping[View, Expression], axes: Sequence[int | None]
) -> tuple[Fusion, FusionArguments[Dim, View]]:
    """The fusion for these stores, and its arguments. `axes` says whose strides each of the kernel's axes takes."""
    views: dict[View, int] = {}
    sizes: dict[Dim, int] = {}
    instructions: dict[tuple[Any, ...], int] = {}
    numbers: dict[Expression, int] = {}
    for part in in_order(stores.values()):
        table: Any = views if part.op == "load" else sizes if part.op == "size" else None
        index = 0 if table is None else table.setdefault(part.payload, len(table))
        key = part.op, part.dtype, tuple(map(numbers.__getitem__, part.arguments)), index
        numbers[part] = instructions.setdefault(key, len(instructions))
    written = [
        Instruction("store", view.dtype, (numbers[expression],), views.setdefault(view, len(views)))
        for view, expression in stores.items()
    ]
    bound = [view.along(axes) for view in views]
    operands = tuple([_operand(view.dtype, view.strides) for view in bound])
    fusion = Fusion(operands, (*map(Instruction._make, instructions), *written))
    return fusion, FusionArguments(operands=bound, sizes=list(sizes))


@functools.lru_cache(maxsize=256)
def _operand(dtype: np.dtype, strides: tuple[Dim, ...]) -> Operand:
    *outer, inner = strides
    along_vector: Access = "fixed" if inner == 0 else "dense" if inner == 1 else "strided"
    return Operand(dtype, along_vector, tuple(stride != 0 for stride in outer))
