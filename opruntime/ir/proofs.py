"""What a shape rule may rely on: what holds for every size and, while a plan is made, what the plan will check."""

from opruntime.ir import assumptions, dims
from opruntime.ir.dims import Dim


def at_least(a: Dim, b: Dim) -> bool:
    """Whether a >= b, by proof or by assumption."""
    if isinstance(a, int) and isinstance(b, int):
        return a >= b
    assumed = assumptions.current.get()
    return dims.at_least(a, b) if assumed is None else assumed.at_least(a, b)


def equal(a: Dim, b: Dim) -> bool:
    """Whether a == b, by proof or by assumption."""
    return a == b or ((assumed := assumptions.current.get()) is not None and assumed.equal(a, b))


def capped(size: Dim, limit: Dim) -> Dim:
    """min(size, limit), where `size` is expected to be the smaller."""
    order = _ordered(size, limit)
    return dims.minimum(size, limit) if order is None else order[0]


def floored(size: Dim, limit: Dim) -> Dim:
    """max(size, limit), where `size` is expected to be the greater."""
    order = _ordered(limit, size)
    return dims.maximum(size, limit) if order is None else order[1]


def _ordered(low: Dim, high: Dim) -> tuple[Dim, Dim] | None:
    """The two in ascending order. A proof either way comes first, then an assumption of the order given."""
    if isinstance(low, int) and isinstance(high, int):
        return (low, high) if low <= high else (high, low)
    for holds in (dims.at_least, at_least):
        for smaller, greater in ((low, high), (high, low)):
            if holds(greater, smaller):
                return smaller, greater
    return None


def plausible(size: Dim, exactly: Dim | None = None) -> bool:
    """Whether a rule may go on as if the size were not negative or, given `exactly`, equal to that.

    A graph's types describe only runs that succeed, so outside a plan it may. A plan can replace the kernel, and its
    checks, by a view: there the condition is assumed, and a rule that cannot assume it leaves its sizes unknown.
    """
    if assumptions.current.get() is None:
        return True
    return at_least(size, 0) if exactly is None else equal(size, exactly)
