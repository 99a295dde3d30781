"""A run's sizes: binding symbols to the shapes that turn up, and checking a plan's bets on them."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from opruntime.ir import dims
from opruntime.ir.assumptions import Guard
from opruntime.ir.dims import Atom, Dim
from opruntime.runtime.context import PlanDoesNotApplyError

Sizes: TypeAlias = dict[Atom, int]
T = TypeVar("T")

_REMEMBERED = 128  # sets of sizes for each step; more would let memory grow with the shapes that a server has seen


def symbols_in(sizes: Iterable[Any]) -> set[Atom]:
    return set().union(*map(dims.symbols, sizes))


class PerSizes(Generic[T]):
    """Something that depends only on some symbols, worked out once for each set of their values."""

    def __init__(self, symbols: Iterable[Atom], compute: Callable[[Sizes], T]) -> None:
        self.symbols = tuple(symbols)
        self._key = operator.itemgetter(*self.symbols) if self.symbols else lambda sizes: None
        self._compute = compute
        self._known: dict[Any, T] = {}

    def __call__(self, sizes: Sizes) -> T:
        key = self._key(sizes)
        found = self._known.get(key)
        if found is None:
            try:
                found = self._compute(sizes)
            except ZeroDivisionError:
                raise PlanDoesNotApplyError from None
            except (OverflowError, MemoryError):  # a stride or a table beyond reason, which no other plan would mend
                raise PlanDoesNotApplyError(because_of_data=True) from None
            if len(self._known) >= _REMEMBERED:
                self._known = dict(list(self._known.items())[_REMEMBERED // 4 :])
            self._known[key] = found
        return found


class Checkpoint:
    """Where arrays enter a plan, from a feed or a NumPy kernel. Generated code trusts only shapes that passed here."""

    def __init__(self, slots: Sequence[int], shapes: Sequence[Sequence[Dim]], known: set[Atom]) -> None:
        """Symbols that are not yet `known` are bound here, and added to it."""
        self._slots, self._guards = slots, list[Guard]()
        self._bindings: list[tuple[int, int, Atom]] = []
        for position, shape in enumerate(shapes):
            for axis, size in enumerate(shape):
                if (symbol := dims.as_symbol(size)) is not None and symbol not in known:
                    known.add(symbol)
                    self._bindings.append((position, axis, symbol))
        self.binds = {symbol for _, _, symbol in self._bindings}
        self._shapes = shapes
        self.guard([])

    def guard(self, guards: Iterable[Guard]) -> None:
        """Check these too. Their symbols must all be bound by now."""
        self._guards += guards
        expressions = [*(size for shape in self._shapes for size in shape), *(guard.size for guard in self._guards)]
        self._expected = PerSizes(symbols_in(expressions), self._expect)

    @property
    def needs(self) -> tuple[Atom, ...]:
        return self._expected.symbols

    def _expect(self, sizes: Sizes) -> list[tuple[int, ...]] | bool:
        if not all(map(Guard.holds, self._guards, dims.evaluate_all([g.size for g in self._guards], sizes))):
            return False
        return [tuple(dims.evaluate_all(shape, sizes)) for shape in self._shapes]

    def __call__(self, values: list[Any], sizes: Sizes) -> None:
        shapes = [values[slot].shape for slot in self._slots]
        try:
            for position, axis, symbol in self._bindings:
                sizes[symbol] = shapes[position][axis]
        except IndexError:
            raise PlanDoesNotApplyError from None
        if shapes != self._expected(sizes):
            raise PlanDoesNotApplyError
