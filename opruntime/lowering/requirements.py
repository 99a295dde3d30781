"""What a rule relies on. Whatever is neither proved nor assumed under a guard hands the node to the NumPy tier."""

from collections.abc import Sequence

from opruntime.ir.assumptions import Assumptions
from opruntime.ir.dims import Dim
from opruntime.lowering.views import View

MISFIT = "its shapes are not known to fit together"


class RefusalError(Exception):
    """A rule cannot prove its node safe for a kernel. The message says why, in a user's words."""


def require(condition: bool, why: str) -> None:
    """Refuse the node unless this holds. Conditions on symbolic sizes come from the assumptions."""
    if not condition:
        raise RefusalError(why)


def require_same(assumptions: Assumptions, a: Sequence[Dim], b: Sequence[Dim]) -> None:
    if len(a) != len(b) or not all(map(assumptions.equal, a, b)):
        raise RefusalError(f"the sizes {list(a)} are not known to equal {list(b)}")


def broadcast(assumptions: Assumptions, view: View, sizes: Sequence[Dim]) -> View:
    if view.dims == sizes:
        return view
    if not view.dims:
        return View(view.buffer, view.offset, tuple(sizes), (0,) * len(sizes), view.read_as)
    extra = len(sizes) - view.rank
    require(extra >= 0, MISFIT)
    strides: list[Dim] = [0] * extra
    for own, stride, size in zip(view.dims, view.strides, sizes[extra:]):
        fits = own != 1 and assumptions.equal(own, size)
        if not fits and not assumptions.equal(own, 1):
            raise RefusalError(f"the sizes {list(view.dims)} are not known to broadcast to {list(sizes)}")
        strides.append(stride if fits else 0)
    return view.restride(sizes, strides)
