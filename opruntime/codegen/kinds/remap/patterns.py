"""A line of fixed sizes as a few patterns, each of which becomes straight code in the unrolled kernel."""

from typing import NamedTuple

import numpy as np

from opruntime.codegen.kinds.remap.axis_maps import AxisMap
from opruntime.codegen.kinds.remap.tables import ABSENT, Piece, cut_line, earlier_equals

_PIECE_VECTORS = 16  # enough for overlapping windows to share most of their loads
_MOST_OPERATIONS = 1200  # loads, shuffles and stores in a kernel, which bounds the time to compile it


class Pattern(NamedTuple):
    """How a piece is made. Its targets take one source in each turn, counted from the lowest that any of them has."""

    sources: tuple[tuple[int, ...], ...]
    """[turn][target], or ABSENT."""
    weights: tuple[tuple[float, ...], ...]
    divisors: tuple[float, ...]

    @property
    def length(self) -> int:
        return len(self.divisors)


def line_patterns(axis: AxisMap, inner: int, taps: int, lanes: int) -> tuple[tuple[Pattern, ...], np.ndarray] | None:
    """The patterns, and the line's pieces as (shift of the sources, pattern). None if their code would be too long."""
    pieces, kinds = cut_line(axis, inner, lanes, _PIECE_VECTORS * lanes)
    numbers: dict[Pattern, int] = {}
    lowest_and_number, operations = [], 0
    for kind in kinds:
        lowest = int(kind.links.sources.min()) if kind.links.sources.size else 0
        pattern = _pattern(kind, lowest)
        if pattern not in numbers:
            operations += _operations(pattern, taps, lanes)
        if operations > _MOST_OPERATIONS:
            return None
        lowest_and_number.append((lowest, numbers.setdefault(pattern, len(numbers))))
    table = np.array(lowest_and_number, np.int64)[pieces[:, 3]]
    table[:, 0] += pieces[:, 2]
    return tuple(numbers), table


def _pattern(piece: Piece, lowest: int) -> Pattern:
    targets, sources, weights = piece.links
    turns = earlier_equals(targets)
    shape = (turns.max(initial=0) + 1, len(piece.divisors))
    all_sources, all_weights = np.full(shape, ABSENT), np.zeros(shape)
    all_sources[turns, targets], all_weights[turns, targets] = sources - lowest, weights
    return Pattern(
        tuple(map(tuple, all_sources.tolist())), tuple(map(tuple, all_weights.tolist())), tuple(piece.divisors.tolist())
    )


def _operations(pattern: Pattern, taps: int, lanes: int) -> int:
    """A segment is loaded from each line, and shuffled for each target vector and turn that takes from it."""
    sources = np.array(pattern.sources)
    turns, targets = np.nonzero(sources != ABSENT)
    segments = (sources[turns, targets] // lanes).tolist()
    shuffles = set(zip(turns.tolist(), (targets // lanes).tolist(), segments))
    return taps * len(set(segments)) + len(shuffles) + pattern.length // lanes
