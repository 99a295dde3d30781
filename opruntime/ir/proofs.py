"""What a shape rule may rely on: what holds for every size and, while a plan is made, what the plan will check."""

from opruntime.ir import assumptions, dims
from opruntime.ir.dims import Dim


def at_least(a: Dim, b: Dim) -> bool:
    """Whether a >= b, by proof or by a bet."""
    if isinstance(a, int) and isinstance(b, int):
        return a >= b
    bets = assumptions.current.get()
    return dims.at_least(a, b) if bets is None else bets.at_least(a, b)


def equal(a: Dim, b: Dim) -> bool:
    """Whether a == b, by proof or by a bet."""
    return a == b or ((bets := assumptions.current.get()) is not None and bets.equal(a, b))


def capped(size: Dim, limit: Dim) -> Dim:
    """min(size, limit), where `size` is expected to be the smaller."""
    return size if at_least(limit, size) else limit if at_least(size, limit) else dims.minimum(size, limit)


def floored(size: Dim, limit: Dim) -> Dim:
    """max(size, limit), where `size` is expected to be the greater."""
    return size if at_least(size, limit) else limit if at_least(limit, size) else dims.maximum(size, limit)


def plausible(size: Dim, exactly: Dim | None = None) -> bool:
    """Whether a rule may go on as if the size were not negative or, given `exactly`, equal to that.

    A graph's types describe only runs that succeed, so outside a plan it may. A plan can replace the kernel, and its
    checks, by a view: there the condition is a bet, and a rule that loses it leaves its sizes unknown.
    """
    if assumptions.current.get() is None:
        return True
    return at_least(size, 0) if exactly is None else equal(size, exactly)
