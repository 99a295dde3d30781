"""Fusions: the fused elementwise arithmetic that any kernel can apply to its results.

A fusion works over a space of positions, with vectors along the last axis. On a product it is the epilogue.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from opruntime.codegen import functions
from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Task
from opruntime.codegen.language import F64, I32, I64, Expr, Pointer
from opruntime.codegen.structs import Struct
from opruntime.lazy import cached_property

Access = Literal["fixed", "dense", "strided"]


def access(stride: object) -> Access:
    return "fixed" if stride == 0 else "dense" if stride == 1 else "strided"


class Operand(NamedTuple):
    dtype: np.dtype
    along_vector: Access
    moves: tuple[bool, ...]
    """For each axis before the last, whether the operand's stride is other than zero."""


class Instruction(NamedTuple):
    """`op` is a key of ARITHMETIC or REDUCTIONS, or one of these.

    source: the kernel's own result. load, store: of operand `number`. size: the argument `sizes[number]`. cast.
    """

    op: str
    dtype: np.dtype
    arguments: tuple[int, ...] = ()
    number: int = 0


class Fusion(Struct):
    operands: tuple[Operand, ...]
    instructions: tuple[Instruction, ...]

    @cached_property
    def cycles(self) -> int:
        """About how long one vector takes."""
        return sum(8 if each.op in COSTLY else 2 if each.op in ("load", "store") else 1 for each in self.instructions)


class FusionArguments(Arguments[S, P]):
    operands: Sequence[P] = ()
    """Each has one stride for each axis of the space."""
    sizes: Sequence[S] = ()


class FusedArguments(Arguments[S, P]):
    """The base of the arguments of a kernel that ends in a fusion."""

    fusion: FusionArguments[S, P] = FusionArguments()


def _extreme(beats: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """Max or Min, which keep a NaN from either side."""
    return lambda a, b: a.k.select(beats(a, b) | a.differs(a), a, b)


def _intrinsic(name: str) -> Callable[[Expr], Expr]:
    return lambda x: x.k.math(name, x)


def _sign(x: Expr) -> Expr:
    return x.k.select(x > 0, x.k.constant(1, x.dtype), x.k.select(x < 0, -1, x))


def _quotient(a: Expr, b: Expr) -> Expr:
    """Of integers, toward zero. Division by zero gives zero, and the one quotient that overflows wraps."""
    k = a.k
    if a.dtype.itemsize < 8:  # exact, and no processor divides vectors of integers
        whole = (a.to(F64) / b.to(F64)).to(I32).to(a.dtype)
    else:
        safe = k.select(b.equals(0) | b.equals(-1), 1, b)
        whole = k.compute(f"sdiv {a.typed}, {safe.ref}", a.dtype, a.lanes)
    return k.select(b.equals(0), 0, k.select(b.equals(-1), -a, whole) if a.dtype.kind == "i" else whole)


def _remainder(a: Expr, b: Expr) -> Expr:
    """With the sign of a."""
    k = a.k
    if a.dtype.kind != "f":
        return k.select(b.equals(0), 0, a - _quotient(a, b) * b)
    assert isinstance(k, Task)
    size, step = (k.math("fabs", x).to(F64) for x in (a, b))
    whole = k.math("floor", size / step)  # one too many at worst, which leaves the rest exact
    k.fault((whole >= 2.0**52) & (step > 0) & (size < np.inf))
    rest = k.select(whole.equals(0), size, k.fma(-whole, step, size))
    return k.math("copysign", k.select(rest < 0, rest + step, rest).to(a.dtype), a)


def _modulo(a: Expr, b: Expr) -> Expr:
    """With the sign of b."""
    rest = _remainder(a, b)
    rest = a.k.select(rest.differs(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    return a.k.math("copysign", rest, b) if a.dtype.kind == "f" else rest


COSTLY = frozenset({*functions.UNARY, "power"})
ARITHMETIC: dict[str, Callable[..., Expr]] = {
    **functions.UNARY,
    "power": functions.power,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda a, b: a / b if a.dtype.kind == "f" else _quotient(a, b),
    "remainder": _remainder,
    "modulo": _modulo,
    "negate": operator.neg,
    "abs": lambda x: x.k.math("fabs", x) if x.dtype.kind == "f" else x.k.select(x < 0, -x, x),
    "sign": _sign,
    "sqrt": _intrinsic("sqrt"),
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "round": _intrinsic("roundeven"),
    "maximum": _extreme(operator.gt),
    "minimum": _extreme(operator.lt),
    "at_least": lambda x, limit: x.k.at_least(x, limit),
    "at_most": lambda x, limit: x.k.at_most(x, limit),
    "equal": Expr.equals,
    "differ": Expr.differs,
    "less": operator.lt,
    "less_or_equal": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "where": lambda condition, a, b: a.k.select(condition, a, b),
}
REDUCTIONS = ("sum", "product", "largest", "smallest")


class Evaluator:
    """Writes a fusion's instructions for one vector at a time."""

    def __init__(self, k: Task, fusion: Fusion, lanes: int) -> None:
        self.k, self.fusion, self.lanes = k, fusion, lanes
        self.args = k.arguments(FusedArguments).fusion
        self.stores = [index for index, each in enumerate(fusion.instructions) if each.op == "store"]
        self.uniform: dict[int, Expr] = {}
        """The values that are the same at every position."""
        for index, each in enumerate(fusion.instructions):
            if each.op == "size":
                self.uniform[index] = self.args.sizes[each.number].to(each.dtype).splat(lanes)
            elif each.op == "load" and self._is_scalar(fusion.operands[each.number]):
                self.uniform[index] = self.args.operands[each.number].of(each.dtype).load().splat(lanes)

    @staticmethod
    def _is_scalar(operand: Operand) -> bool:
        return operand.along_vector == "fixed" and not any(operand.moves)

    def rows(self, coordinates: Sequence[Expr | int], start: Sequence[Pointer] = (), axis: int = 0) -> list[Pointer]:
        """Where each operand's row begins. Given `start`, the coordinates are of the axes from `axis` on."""
        places = []
        for index, operand in enumerate(self.fusion.operands):
            place = start[index] if start else self.args.operands[index].of(operand.dtype)
            for position, coordinate in enumerate(coordinates, axis):
                if operand.moves[position]:
                    place += coordinate * self.args.operands[index].strides[position]
            places.append(place)
        return places

    def apply(self, rows: Sequence[Pointer], column: Expr, mask: Expr | None, source: Expr) -> None:
        """Run the whole fusion on one vector of the kernel's result."""
        known = dict(self.uniform)
        known.update((i, source) for i, each in enumerate(self.fusion.instructions) if each.op == "source")
        self.evaluate(self.stores, known, rows, column, mask)

    def evaluate(
        self, wanted: Sequence[int], known: dict[int, Expr], rows: Sequence[Pointer], column: Expr, mask: Expr | None
    ) -> None:
        """Add the wanted instructions' values to `known`. Stores come last, so that one may overwrite an input."""
        instructions, needed = self.fusion.instructions, set(wanted)
        for index in reversed(range(len(instructions))):
            if index in needed and index not in known:
                needed.update(instructions[index].arguments)
        for index in sorted(needed - known.keys(), key=lambda index: (instructions[index].op == "store", index)):
            each = instructions[index]
            arguments = [known[argument] for argument in each.arguments]
            if each.op == "load":
                known[index] = self._load(each.number, rows[each.number], column, mask)
            elif each.op == "store":
                known[index] = arguments[0]
                self._store(each.number, rows[each.number], column, mask, arguments[0])
            elif each.op == "cast":
                known[index] = arguments[0].to(each.dtype)
            else:
                known[index] = ARITHMETIC[each.op](*arguments)

    def prefetch(self, rows: Sequence[Pointer], column: Expr) -> None:
        """Ask for the lines that `apply` will touch at this position."""
        for operand, row in zip(self.fusion.operands, rows):
            if operand.along_vector == "dense" and any(operand.moves):
                (row + column).prefetch(level=2)

    def _load(self, index: int, row: Pointer, column: Expr, mask: Expr | None) -> Expr:
        match self.fusion.operands[index].along_vector:
            case "fixed":
                return row.load().splat(self.lanes)
            case "dense":
                return (row + column).load(self.lanes, mask)
        return row.gather(self._offsets(index, column), mask)

    def _store(self, index: int, row: Pointer, column: Expr, mask: Expr | None, value: Expr) -> None:
        match self.fusion.operands[index].along_vector:
            case "fixed":
                row.store(value.lane(0))
            case "dense":
                (row + column).store(value, mask)
            case "strided":
                row.scatter(self._offsets(index, column), value, mask)

    def _offsets(self, index: int, column: Expr) -> Expr:
        stride = self.args.operands[index].strides[len(self.fusion.operands[index].moves)]
        return self.k.vector(range(self.lanes), I64) * stride + column * stride
