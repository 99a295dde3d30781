"""Terms: elementwise expressions over views, on their way to becoming a kernel's formula."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.codegen.formula import Access, Formula, Instruction, Operand
from opruntime.ir.dims import Dim
from opruntime.ir.types import BOOL
from opruntime.lowering.views import View

_COMPARISONS = ("equal", "differ", "less", "less_or_equal")


class Term:
    """`op` is one of a formula's. The payload is a load's view, or the size that a size term stands for."""

    __slots__ = ("arguments", "dtype", "op", "payload", "weight")

    def __init__(self, op: str, dtype: np.dtype, arguments: tuple[Term, ...] = (), payload: Any = None) -> None:
        self.op, self.dtype, self.arguments, self.payload = op, dtype, arguments, payload
        self.weight: int = 1 + sum(argument.weight for argument in arguments)

    def cast(self, dtype: np.dtype) -> Term:
        return self if dtype == self.dtype else Term("cast", dtype, (self,))

    @property
    def loads(self) -> list[View]:
        return [term.payload for term in in_order([self]) if term.op == "load"]

    def replace_loads(self, replacement: Callable[[View], Term]) -> Term:
        new: dict[Term, Term] = {}
        for term in in_order([self]):
            if term.op == "load":
                new[term] = replacement(term.payload)
            else:
                new[term] = Term(term.op, term.dtype, tuple(new[x] for x in term.arguments), term.payload)
        return new[self]


@dataclass(frozen=True)
class Pending:
    """A tensor that has not been computed yet. Every load in its term has these dims."""

    term: Term
    dims: tuple[Dim, ...]


def load(view: View) -> Term:
    return Term("load", view.dtype, payload=view)


def size_term(size: Dim, dtype: np.dtype) -> Term:
    return Term("size", dtype, payload=size)


def apply(op: str, *arguments: Term) -> Term:
    return Term(op, BOOL if op in _COMPARISONS else arguments[-1].dtype, arguments)


def in_order(roots: Iterable[Term]) -> list[Term]:
    """Every term under the roots once, arguments first."""
    done: dict[Term, None] = {}
    stack = list(roots)[::-1]
    while stack:
        waiting = [argument for argument in stack[-1].arguments if argument not in done]
        if waiting and stack[-1] not in done:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


def write_formula(stores: Mapping[View, Term], axes: Sequence[int | None]) -> tuple[Formula, dict[str, Any]]:
    """The formula for these stores, and its arguments. `axes` says whose strides each of the kernel's axes takes."""
    views: dict[View, int] = {}
    sizes: dict[Dim, int] = {}
    instructions: dict[Instruction, int] = {}
    numbers: dict[Term, int] = {}
    tables: dict[str, dict[Any, int]] = {"load": views, "size": sizes}
    for term in in_order(stores.values()):
        table = tables.get(term.op)
        index = 0 if table is None else table.setdefault(term.payload, len(table))
        instruction = Instruction(term.op, term.dtype, tuple(numbers[x] for x in term.arguments), index)
        numbers[term] = instructions.setdefault(instruction, len(instructions))
    written = [
        Instruction("store", view.dtype, (numbers[term],), views.setdefault(view, len(views)))
        for view, term in stores.items()
    ]
    operands = []
    arguments: dict[str, Any] = {"sizes": list(sizes)}
    for view, index in views.items():
        *outer, inner = strides = [0 if axis is None else view.strides[axis] for axis in axes]
        along_vector: Access = "fixed" if inner == 0 else "dense" if inner == 1 else "strided"
        operands.append(Operand(view.dtype, along_vector, tuple(stride != 0 for stride in outer)))
        arguments.update({f"operand{index}": view, f"strides{index}": strides})
    return Formula(tuple(operands), (*instructions, *written)), arguments
