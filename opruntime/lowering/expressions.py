"""Elementwise expressions over views, on their way to becoming a kernel's fusion."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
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

    __slots__ = ("arguments", "dtype", "op", "payload", "weight")

    def __init__(self, op: str, dtype: np.dtype, arguments: tuple[Expression, ...] = (), payload: Any = None) -> None:
        self.op, self.dtype, self.arguments, self.payload = op, dtype, arguments, payload
        self.weight: int = 1 + sum(argument.weight for argument in arguments)

    def cast(self, dtype: np.dtype) -> Expression:
        return self if dtype == self.dtype else Expression("cast", dtype, (self,))

    @property
    def loads(self) -> list[View]:
        return [expression.payload for expression in in_order([self]) if expression.op == "load"]

    def replace_loads(self, replacement: Callable[[View], Expression]) -> Expression:
        new: dict[Expression, Expression] = {}
        for expression in in_order([self]):
            if expression.op == "load":
                new[expression] = replacement(expression.payload)
            else:
                new[expression] = Expression(
                    expression.op, expression.dtype, tuple(new[x] for x in expression.arguments), expression.payload
                )
        return new[self]


@dataclass(frozen=True)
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


def in_order(roots: Iterable[Expression]) -> list[Expression]:
    """Every expression under the roots once, arguments first."""
    done: dict[Expression, None] = {}
    stack = list(roots)[::-1]
    while stack:
        waiting = [argument for argument in stack[-1].arguments if argument not in done]
        if waiting and stack[-1] not in done:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


def write_fusion(
    stores: Mapping[View, Expression], axes: Sequence[int | None]
) -> tuple[Fusion, FusionArguments[Dim, View]]:
    """The fusion for these stores, and its arguments. `axes` says whose strides each of the kernel's axes takes."""
    views: dict[View, int] = {}
    sizes: dict[Dim, int] = {}
    instructions: dict[Instruction, int] = {}
    numbers: dict[Expression, int] = {}
    tables: dict[str, dict[Any, int]] = {"load": views, "size": sizes}
    for expression in in_order(stores.values()):
        table = tables.get(expression.op)
        index = 0 if table is None else table.setdefault(expression.payload, len(table))
        instruction = Instruction(
            expression.op, expression.dtype, tuple(numbers[x] for x in expression.arguments), index
        )
        numbers[expression] = instructions.setdefault(instruction, len(instructions))
    written = [
        Instruction("store", view.dtype, (numbers[expression],), views.setdefault(view, len(views)))
        for view, expression in stores.items()
    ]
    operands, bound = [], [view.along(axes) for view in views]
    for view in bound:
        *outer, inner = view.strides
        along_vector: Access = "fixed" if inner == 0 else "dense" if inner == 1 else "strided"
        operands.append(Operand(view.dtype, along_vector, tuple(stride != 0 for stride in outer)))
    return Fusion(tuple(operands), (*instructions, *written)), FusionArguments(operands=bound, sizes=list(sizes))
