"""What a plan assumes about symbolic sizes.

A graph's types hold for every feed. A plan may do better by assuming, for instance that two sizes which broadcast
together are equal. Each assumption leaves a guard that is checked on every run; when one fails, the session plans again
with that run's sizes as examples.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from opruntime.ir import dims
from opruntime.ir.dims import Atom, Dim, Size


@dataclass(frozen=True)
class Guard:
    """`size` must be zero if `exact`, and otherwise not negative."""

    size: Size
    exact: bool

    def holds(self, value: int) -> bool:
        return value == 0 if self.exact else value >= 0


def guess(axis: int) -> int:
    """A size for an input's axis before any feed is seen: a batch of one, or else an image's side."""
    return 224 if axis else 1


@dataclass
class Assumptions:
    examples: dict[Atom, int] = field(default_factory=dict)
    guards: dict[Guard, None] = field(default_factory=dict)
    guesses: dict[Atom, int] = field(default_factory=dict)

    first_serial: int = field(default_factory=dims.next_serial)
    """Symbols with a later one were made for this plan."""

    volatile: set[Atom] = field(default_factory=set)
    """Counts, such as NonZero's, that may be anything from run to run. A plan only assumes them equal to a size."""

    provisos: dict[Guard, None] | None = None
    """Bounds on counts, such as that some box was found. One that fails costs no new plan: that run computes the
    regions that rely on it in NumPy. It is None until the shapes are settled, since they must hold either way."""

    _granted: set[tuple[Dim, Dim]] = field(default_factory=set, repr=False, compare=False)
    """The pairs for which `at_least` already holds. Every node asks about the same few."""

    def estimate(self, size: Dim) -> int:
        """A likely value, for choosing among algorithms that are all correct."""
        if isinstance(size, int):
            return max(size, 1)
        likely = {s: self.examples.get(s) or self.guesses.get(s, 128) for s in dims.symbols(size)}
        try:
            return max(dims.evaluate(size, likely), 1)
        except ZeroDivisionError:
            return 1

    def equal(self, a: Dim, b: Dim) -> bool:
        """Assume that a == b, unless that is known to be false."""
        return a == b or (not dims.differ(a, b) and self._assume(a - b, exact=True))

    def at_least(self, a: Dim, b: Dim) -> bool:
        """Assume that a >= b, unless that is known to be false."""
        if (a, b) in self._granted:
            return True
        if holds := dims.at_least(a, b) or (not dims.below(a, b) and self._assume(a - b, exact=False)):
            self._granted.add((a, b))
        return holds

    def _assume(self, size: Dim, exact: bool) -> bool:
        assert isinstance(size, Size)
        symbols = dims.symbols(size)
        if not self.volatile.isdisjoint(symbols) and not (exact and len(symbols) > 1):
            if exact or self.provisos is None:
                return False
            self.provisos[Guard(size, exact)] = None
            return True
        guard = Guard(size, exact)
        with contextlib.suppress(KeyError, ZeroDivisionError):  # no example says otherwise
            if not guard.holds(dims.evaluate(size, self.examples)):
                return False
        self.guards[guard] = None
        return True

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Let shape rules assume while a plan is being made."""
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)


current: ContextVar[Assumptions | None] = ContextVar("assumptions", default=None)
