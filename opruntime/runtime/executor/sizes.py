"""A run's sizes: binding symbols to the shapes that turn up, and checking a plan's assumptions about them."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from opruntime.ir import dims
from opruntime.ir.assumptions import Guard
from opruntime.ir.dims import Atom, Dim, symbols_in
from opruntime.runtime.executor.context import BeyondKernelError, PlanDoesNotApplyError
from opruntime.runtime.plan.steps import ShapeCheck

Sizes: TypeAlias = dict[Atom, int]
T = TypeVar("T")

_LONGEST = 2**30  # so that sums of a few fit an int32, as sizes do not wrap
_USES_TO_COMPILE = 3
MOST_REMEMBERED = 128
"""Sets of sizes for each step. More would let memory grow with the shapes that a server has seen."""


class PerSizes(Generic[T]):
    """Something that depends only on some symbols, worked out once for each set of their values.

    `compute` should not refer to the owner, since a cycle would keep the owner's memory until Python collects it.
    """

    def __init__(self, symbols: Iterable[Atom], compute: Callable[[Sizes], T], most: int = MOST_REMEMBERED) -> None:
        symbols = tuple(symbols)
        self._key = operator.itemgetter(*symbols) if symbols else None
        self._compute, self._most = compute, most
        self._known: dict[Any, T] = {}

    def get(self, sizes: Sizes) -> T:
        key = self._key and self._key(sizes)
        found = self._known.get(key)
        if found is None:
            try:
                found = self._compute(sizes)
            except ZeroDivisionError:
                raise PlanDoesNotApplyError from None
            except (OverflowError, MemoryError):
                raise BeyondKernelError("a stride or a table is beyond reason") from None
            if len(self._known) >= self._most:
                self._known = dict(list(self._known.items())[self._most // 4 :])
            self._known[key] = found
        return found


class Formulas:
    """Some sizes that are evaluated together. Once they prove to change from run to run, they are compiled."""

    def __init__(self, sizes: Iterable[Dim]) -> None:
        self._sizes, self._uses = tuple(sizes), 0
        self._compiled: Callable[[Sizes], list[int]] | None = None

    def __call__(self, values: Sizes) -> list[int]:
        if self._compiled is not None:
            return self._compiled(values)
        self._uses += 1
        if self._uses >= _USES_TO_COMPILE:
            self._compiled = dims.evaluator(self._sizes)
        return dims.evaluate_all(self._sizes, values)


def link_guards(guards: Sequence[Guard]) -> Callable[[Sizes], bool]:
    """Whether they all hold."""
    formulas = Formulas(guard.size for guard in guards)

    def hold(sizes: Sizes) -> bool:
        try:
            return all(map(Guard.holds, guards, formulas(sizes)))
        except ZeroDivisionError:
            return False

    return hold


def link_check(check: ShapeCheck) -> Callable[[Sequence[Any], Sizes], None]:
    """A function of the registers that adds to the sizes, or says that the plan does not apply."""
    registers, bindings, guards = check.registers, check.bindings, check.guards
    distinct = dict.fromkeys(check.shapes)  # a decoder has dozens of caches alike
    guarded = [guard.size for guard in guards]

    formulas = Formulas([*guarded, *(size for shape in distinct for size in shape)])
    spans = list(itertools.pairwise(itertools.accumulate(map(len, distinct), initial=len(guards))))

    def expect(sizes: Sizes) -> list[tuple[int, ...]] | bool:
        values = formulas(sizes)
        if not all(map(Guard.holds, guards, values)):
            return False
        shapes = [tuple(values[start:stop]) for start, stop in spans]
        return list(map(shapes.__getitem__, numbers))

    numbers = list(map({shape: number for number, shape in enumerate(distinct)}.__getitem__, check.shapes))
    expected = PerSizes(symbols_in([*guarded, *(size for shape in distinct for size in shape)]), expect).get

    def run(values: Sequence[Any], sizes: Sizes) -> None:
        shapes = [values[register].shape for register in registers]
        try:
            for position, axis, symbol in bindings:
                sizes[symbol] = shapes[position][axis]
        except IndexError:
            raise PlanDoesNotApplyError from None
        for register, symbol in check.lengths:
            sizes[symbol] = length = values[register].item()
            if not 0 <= length <= _LONGEST:
                raise BeyondKernelError("a fed length is negative or huge")
        if shapes != expected(sizes):
            raise PlanDoesNotApplyError

    return run
