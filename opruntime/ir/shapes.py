"""Shape arithmetic that many rules and kernels share. Everything here takes symbolic sizes and plain ints alike."""

import itertools
from collections.abc import Iterable, Sequence

from opruntime.errors import Error
from opruntime.ir import assumptions, dims
from opruntime.ir.dims import Dim, Size


def describe(shape: Sequence[Dim]) -> str:
    return f"[{', '.join(printable(str(size)) for size in shape)}]"


def printable(text: str) -> str:
    """A model's text with its control characters escaped, so that it cannot drive a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def unknown(rank: int) -> tuple[Dim, ...]:
    return tuple(dims.unknown() for _ in range(rank))


def axis_index(axis: int, rank: int) -> int:
    """The axis counted from the front."""
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def axis_indices(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in their given order."""
    indices = tuple(axis_index(axis, rank) for axis in axes)
    if len(set(indices)) != len(indices):
        raise Error(f"axes {list(indices)} name an axis twice")
    return indices


def same_size(a: Dim, b: Dim, what: str) -> Dim:
    """The more informative of two sizes that must be equal."""
    if a == b:
        return a
    if dims.differ(a, b):
        raise Error(f"{what} must be equal, but are {printable(str(a))} and {printable(str(b))}")
    if (assumed := assumptions.current.get()) is not None:
        assumed.equal(a, b)
    return _simpler(a, b)


def same_shape(a: Sequence[Dim], b: Sequence[Dim], what: str) -> tuple[Dim, ...]:
    """The more informative of two shapes that must be equal."""
    if len(a) != len(b) or any(map(dims.differ, a, b)):
        raise Error(f"{what} must be equal, but are {describe(a)} and {describe(b)}")
    return tuple(same_size(left, right, what) for left, right in zip(a, b))


def broadcast(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    """NumPy's broadcasting rule."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        size = sizes[0]
        for other in sizes[1:]:
            if size == 1:
                size = other
            elif other != 1 and other != size:
                if not isinstance(size, Size) and not isinstance(other, Size):
                    raise Error(f"shapes {' and '.join(map(describe, shapes))} do not broadcast together")
                size = _broadcast_symbolic(size, other)
        result.append(size)
    return tuple(reversed(result))


def _broadcast_symbolic(a: Dim, b: Dim) -> Dim:
    if (assumed := assumptions.current.get()) is not None:
        if assumed.equal(a, b):
            return _simpler(a, b)
        for one, other in ((a, b), (b, a)):
            if assumed.equal(one, 1):
                return other
    if isinstance(a, Size) and isinstance(b, Size):
        return dims.either_unless_one(a, b)
    return _simpler(a, b)


def _simpler(a: Dim, b: Dim) -> Dim:
    def complexity(size: Dim) -> tuple[int, int]:
        """Anonymous symbols count against a size, and the more so the later in the graph they were born."""
        return max((s.serial for s in dims.symbols(size) if s.name is None), default=-1), dims.depth(size)

    return min(a, b, key=complexity)
