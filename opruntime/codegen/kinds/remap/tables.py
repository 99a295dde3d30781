"""The tables that drive the remap kernels, made from axis maps once for each set of sizes.

A *line* is the last mapped axis with all that lies inside it, and is contiguous. The mapped axes before it number the
*rows* of a plane. Neither table grows with the number of planes, and the line's hardly grows with its length.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kinds.remap.axis_maps import AxisMap, Links
from opruntime.kernels import memory

ABSENT = -1
_MOST_PIECES = 4096


class Piece(NamedTuple):
    """A run of a target line. Its links count from its first target, and from its shift in the source line."""

    links: Links
    divisors: np.ndarray


class RowTables(Arguments[S, P]):
    """Block r has the taps from `tap_ends[r]` to `tap_ends[r + 1]`. A tap is an offset, or ABSENT, for each row."""

    plane_rows: S
    source_plane: S
    tap_ends: P
    taps: P
    tap_weights: P
    row_divisors: P


class VectorTables(Arguments[S, P]):
    """Vector v has the loads from `load_ends[v]` to `load_ends[v + 1]`, and load l likewise its `pick_ends`. A pick
    names, for each 32-bit word of the target, the word of the load that goes there, or ABSENT.
    """

    load_ends: P
    loads: P
    pick_ends: P
    picks: P
    pick_weights: P


class LineTables(VectorTables[S, P]):
    pieces: P
    """Each is (first target, length, shift of the sources, first vector)."""
    advance: S
    divisors: P
    places: P
    is_new: P
    """Within a piece, equal loads are kept in one place, which the first of them fills."""
    place_count: S


def row_tables(
    axes: Sequence[AxisMap], line: int, height: int, divisor: int, dtype: np.dtype, least_taps: int = 1
) -> RowTables[int, np.ndarray]:
    """The source lines of a block of `height` rows, for each row that a block may start at. It may cross planes."""
    targets, sources, weights = np.zeros(1, np.int64), np.zeros(1, np.int64), np.array([1 / divisor])
    divisors, plane = np.array([float(divisor)]), line
    for axis in reversed(axes):
        length, count = axis.lengths
        links = axis.links(0, count, plane)
        targets = np.add.outer(links.targets * len(divisors), targets).ravel()
        sources = np.add.outer(links.sources, sources).ravel()
        weights = np.outer(links.weights, weights).ravel()
        divisors, plane = np.outer(axis.divisors(0, count), divisors).ravel(), plane * length
    rows = len(divisors)
    members = (np.arange(rows)[:, None] + np.arange(height)) % rows
    tap_ends = _ends(np.bincount(targets, minlength=rows)[members].max(axis=1, initial=least_taps))
    planes_back, blocks = np.divmod(targets[:, None] - np.arange(height), rows)
    places = tap_ends[blocks] + earlier_equals(targets)[:, None], np.arange(height)
    taps, tap_weights = np.full((tap_ends[-1], height), ABSENT, np.int64), np.zeros((tap_ends[-1], height), dtype)
    taps[places], tap_weights[places] = sources[:, None] - planes_back * plane, weights[:, None]
    return RowTables(
        plane_rows=rows,
        source_plane=plane,
        tap_ends=tap_ends,
        taps=taps,
        tap_weights=tap_weights,
        row_divisors=divisors[members].astype(dtype),
    )


def row_runs(tables: RowTables[int, np.ndarray], taps: int) -> np.ndarray:
    """For each row of a plane, as (length, step): the rows from it on that differ only by a step in the source.

    `tables` are those for blocks of one row, which has at least `taps` lines.
    """
    rows, ends = tables.plane_rows, tables.tap_ends
    places = ends[:-1, None] + np.arange(taps)
    offsets = tables.taps[places, 0]
    is_plain = (np.diff(ends) == taps) & (offsets != ABSENT).all(axis=1)
    if rows == 1:  # the only run that crosses planes
        return np.array([np.iinfo(np.int32).max if is_plain[0] else 1, tables.source_plane], np.int64)
    steps, factors = np.diff(offsets, axis=0), np.hstack([tables.tap_weights[places, 0], tables.row_divisors])
    is_even = (steps == steps[:, :1]).all(axis=1) & (factors[:-1] == factors[1:]).all(axis=1)
    goes_on, step = np.append(is_plain[:-1] & is_plain[1:] & is_even, False), np.append(steps[:, 0], 0)
    # A run ends with the row after the last of its equal steps.
    last_steps = np.flatnonzero(~np.append(goes_on[1:] & (step[1:] == step[:-1]), False))
    each = np.arange(rows)
    lengths = np.where(goes_on, last_steps[np.searchsorted(last_steps, each)] + 2 - each, 1)
    return np.stack([lengths, step], axis=1, dtype=np.int64)


def line_tables(axis: AxisMap, inner: int, lanes: int, piece: int, dtype: np.dtype) -> LineTables[int, np.ndarray]:
    """The line as `pieces` of about `piece` elements.

    Pieces that differ only by their shift share their vectors. A vector holds `advance` targets: where windows
    overlap within a vector, leaving its last lanes idle can spare the extra load that only they would need.
    """
    advances = {lanes, lanes - lanes // 8, lanes - lanes // 4} if axis.overlaps and inner < lanes // 4 else {lanes}
    options = [_line_tables(axis, inner, lanes, advance, piece, dtype) for advance in sorted(advances, reverse=True)]
    return min(options, key=_cost)


def _cost(tables: LineTables[int, np.ndarray]) -> int:
    """About how long a line takes, in picks."""
    _, lengths, _, first = tables.pieces.T
    vectors = -(-lengths // tables.advance)
    loads = tables.load_ends[np.stack([first, first + vectors])]
    return 2 * vectors.sum() + np.diff(3 * loads + tables.pick_ends[loads], axis=0).sum()


def _line_tables(
    axis: AxisMap, inner: int, lanes: int, advance: int, piece: int, dtype: np.dtype
) -> LineTables[int, np.ndarray]:
    pieces, kinds = cut_line(axis, inner, advance, piece)
    links, divisors, first_vectors = [], [], [0]
    for kind in kinds:
        vector, lane = np.divmod(np.arange(len(kind.divisors)), advance)
        places, vectors = vector * lanes + lane, int(vector[-1]) + 1
        links.append(kind.links._replace(targets=places[kind.links.targets] + first_vectors[-1] * lanes))
        divisors.append(np.ones(vectors * lanes))
        divisors[-1][places] = kind.divisors
        first_vectors.append(first_vectors[-1] + vectors)
    pieces[:, -1] = np.array(first_vectors)[pieces[:, -1]]
    tables = _vector_tables(Links(*map(np.concatenate, zip(*links))), first_vectors[-1], lanes, dtype)
    kept, is_new = _shared_loads(tables.loads, tables.load_ends[first_vectors])
    return LineTables(
        pieces=pieces,
        advance=advance,
        divisors=_aligned(np.concatenate(divisors), dtype),
        places=kept,
        is_new=is_new,
        place_count=int(kept.max(initial=0)) + 1,
        **vars(tables),
    )


def cut_line(axis: AxisMap, inner: int, lanes: int, piece: int) -> tuple[np.ndarray, Iterator[Piece]]:
    """The pieces in order, as (first target, length, shift of the sources, kind), and then one piece of each kind."""
    (source_width, width), count = axis.widths(inner), axis.lengths[1]
    longest = piece * max(1, count * width // (_MOST_PIECES * piece))
    runs, run_kinds, run_shifts, typical_runs = _cut_axis(axis, _cells_in_piece(axis, width, longest, lanes))
    parts, part_kinds, part_shifts, typical_parts = _cut_cell(axis, inner, longest)
    columns = (
        np.add.outer(runs[:-1] * width, parts[:-1]),
        np.outer(np.diff(runs), np.diff(parts)),
        np.add.outer(run_shifts * source_width, part_shifts),
        np.add.outer(run_kinds * len(typical_parts), part_kinds),
    )

    def kinds() -> Iterator[Piece]:
        for start, stop, shift in typical_runs:
            cells = axis.links(start, stop, source_width)
            for within in typical_parts:
                size = len(within)
                targets = np.add.outer(cells.targets * size, np.arange(size)).ravel()
                sources = np.add.outer(cells.sources - shift * source_width, within).ravel()
                yield Piece(
                    Links(targets, sources, cells.weights.repeat(size)), axis.divisors(start, stop).repeat(size)
                )

    return np.stack(columns, axis=-1, dtype=np.int64).reshape(-1, 4), kinds()


def _cells_in_piece(axis: AxisMap, width: int, longest: int, lanes: int) -> int:
    """Whole periods, so that pieces are alike, and whole vectors, as far as there is room."""
    most, period = longest // width, axis.interior.targets
    if axis.lengths[1] <= most:
        return most
    in_vectors = math.lcm(period, lanes // math.gcd(width, lanes))
    return next((most // step * step for step in (in_vectors, period) if step <= most), max(most, 1))


def _cut_axis(axis: AxisMap, cells: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[Any]]:
    """Runs of cells: their bounds, kinds and shifts, and the (start, stop, shift) of one of each kind."""
    count, interior = axis.lengths[1], axis.interior
    bounds = np.append(np.arange(0, count, cells), count)
    starts, stops = bounds[:-1], bounds[1:]
    periods, phases = np.divmod(starts, interior.targets)
    repeats = (starts >= interior.start) & (stops <= interior.stop) & (stops - starts == cells)
    _, typical, kinds = np.unique(np.where(repeats, -1 - phases, starts), return_index=True, return_inverse=True)
    shifts = periods * interior.sources
    return bounds, kinds, shifts, np.stack([starts, stops, shifts], axis=1)[typical].tolist()


def _cut_cell(axis: AxisMap, inner: int, longest: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[np.ndarray]]:
    """Parts of a cell, which is one unless it is long: their bounds, kinds and shifts, and each kind's offsets."""
    width = axis.widths(inner)[1]
    bounds = np.append(np.arange(0, width, longest), width)
    kind_of: dict[bytes, int] = {}
    kinds, shifts = [], []
    for start, stop in itertools.pairwise(bounds):
        within = axis.within(np.arange(start, stop, dtype=np.int64), inner)
        kinds.append(kind_of.setdefault((within - within[0]).tobytes(), len(kind_of)))
        shifts.append(within[0])
    return bounds, np.array(kinds), np.array(shifts), [np.frombuffer(key, np.int64) for key in kind_of]


def _vector_tables(links: Links, vectors: int, lanes: int, dtype: np.dtype) -> VectorTables[int, np.ndarray]:
    """Cover each target vector's sources with the fewest *loads*, and route their lanes with the fewest *picks*."""
    vector, lane = np.divmod(links.targets, lanes)
    # Offsets are spread out so that one sort, and one search, serve all the vectors.
    keys = vector * (links.sources.max(initial=0) - links.sources.min(initial=0) + lanes) + links.sources
    order = np.argsort(keys, kind="stable")
    vector, lane, keys, sources, weights = (array[order] for array in (vector, lane, keys, *links[1:]))
    beyond = np.searchsorted(keys, keys + lanes)
    opens = np.zeros(len(keys) + 1, bool)
    opens[-1], frontier = True, np.flatnonzero(np.diff(vector, prepend=-1))
    while frontier.size:
        opens[frontier] = True
        frontier = beyond[frontier]
        frontier = frontier[~opens[frontier]]
    firsts, load = np.flatnonzero(opens[:-1]), np.cumsum(opens[:-1]) - 1
    turn = earlier_equals(load * lanes + lane)
    pick_ends = _ends(np.maximum.reduceat(turn, firsts) + 1)
    words = dtype.itemsize // 4
    picks, pick_weights = np.full((pick_ends[-1], lanes, words), ABSENT, np.int8), np.zeros((pick_ends[-1], lanes))
    places = pick_ends[load] + turn, lane
    picks[places] = (sources - sources[firsts][load])[:, None] * words + np.arange(words)
    pick_weights[places] = weights
    return VectorTables(
        load_ends=_ends(np.bincount(vector[firsts], minlength=vectors)),
        loads=sources[firsts].astype(np.int64),
        pick_ends=pick_ends,
        picks=picks,
        pick_weights=_aligned(pick_weights.ravel(), dtype),
    )


def _shared_loads(loads: np.ndarray, piece_ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    places, is_new = np.zeros(len(loads), np.int64), np.zeros(len(loads), bool)
    for start, stop in itertools.pairwise(piece_ends):
        _, firsts, places[start:stop] = np.unique(loads[start:stop], return_index=True, return_inverse=True)
        is_new[start + firsts] = True
    return places, is_new


def _ends(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)], dtype=np.int64)


def earlier_equals(keys: np.ndarray) -> np.ndarray:
    """For each key, how often it has come before."""
    order = np.argsort(keys, kind="stable")
    counts = np.empty(len(keys), np.int64)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts


def _aligned(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    copy = memory.permanent(values.size * dtype.itemsize).view(dtype)
    copy[:] = values
    return copy
