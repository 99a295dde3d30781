"""Attention for many rows, as in a prompt or an encoder.

The rows of a tile lie along the lanes of its vectors. Both products then take keys and values a number at a time, in
their own layout and at any head size, and the softmax never adds across lanes.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opruntime.codegen.arguments import P, S
from opruntime.codegen.kernel import Task
from opruntime.codegen.kinds.attention.common import (
    LOWEST,
    AttentionArguments,
    AttentionKernel,
    AttentionSchedule,
    Head,
    any_above,
    first_above,
    in_lines,
    keys_and_values,
    most_few_rows,
    pieces,
    store_result,
    tile_width,
    weight,
)
from opruntime.codegen.kinds.transpose import transposed
from opruntime.codegen.language import F32, I32, I64, Expr, Pointer
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import BoundCut, Cut, ceil_divide, task_count

HIDING = -1e30
"""A bias this low leaves a key no weight, beside one whose bias is higher."""

_BLOCK = 96  # keys; a multiple of each machine's lanes and of its tile's height
_MOST_TILES = 16  # in a task, which copies each block of keys once for all of them


def _height(machine: Machine) -> int:
    """The keys, or the columns of the result, whose sums a product holds in registers."""
    return 12 if machine.has_avx512 else 6


def _tile_floats(machine: Machine, size: int, value_size: int) -> int:
    return tile_width(machine) * (in_lines(size) + in_lines(value_size) + 7)


def _block_floats(machine: Machine, size: int, value_size: int) -> int:
    return _BLOCK * (in_lines(size) + in_lines(value_size) + tile_width(machine))


class _Tile:
    """A tile's memory. Its matrices have a line of `width` rows for each column of a head."""

    def __init__(self, k: Task, kernel: AttentionKernel, index: Expr) -> None:
        width, sizes = tile_width(k.machine), (kernel.size, kernel.value_size)
        self.queries = k.scratch.of(F32) + (_block_floats(k.machine, *sizes) + index * _tile_floats(k.machine, *sizes))
        self.sums = self.queries + in_lines(kernel.size) * width
        self.tops = self.sums + in_lines(kernel.value_size) * width
        self.totals = self.tops + width
        self.starts, self.stops = (self.tops + 2 * width).of(I32), (self.tops + 3 * width).of(I32)
        self.biases = (self.tops + 4 * width).of(I64)
        self.bounds = (self.tops + 6 * width).of(I64)
        """The start and stop of the keys that some row sees, then of those that all do."""


class TilesCut(Cut[S, P]):
    tiles: S
    """In one task."""
    tasks_each: S
    """For one key head."""


class ManyQueriesSchedule(AttentionSchedule):
    def cut(self, machine: Machine, threads: int) -> BoundCut:
        if self.rows <= most_few_rows(machine):
            return TilesCut[int, np.ndarray](tasks=0, tiles=0, tasks_each=0)
        sizes, every = (self.size, self.value_size), ceil_divide(self.rows, tile_width(machine))
        cycles = self.units * self.rows * self.keys * sum(sizes) / (2 * machine.lanes(F32))
        wanted = max(ceil_divide(every, _MOST_TILES), ceil_divide(task_count(cycles, threads) // 2, self.units))
        tiles = ceil_divide(every, wanted)
        floats, each = _block_floats(machine, *sizes) + tiles * _tile_floats(machine, *sizes), ceil_divide(every, tiles)
        return TilesCut(tasks=self.units * each, scratch=floats * F32.itemsize, tiles=tiles, tasks_each=each)


def _columns(rows: Pointer, at: Expr, mask: Expr | None) -> list[Expr]:
    """A square block's columns, given a table of its rows' addresses."""
    k, lanes = rows.k, rows.k.machine.lanes(F32)
    return transposed([(k.at(rows[lane], F32) + at).load(lanes, mask) for lane in range(lanes)])


def _multiply(
    k: Task, initial: Sequence[Sequence[Expr]], number: Callable[[int, Expr], Expr], lines: Pointer, *span: Expr | int
) -> list[list[Expr]]:
    """initial[i] + the sum over the span of number(i, j) * lines[j]."""
    lanes, width = k.machine.lanes(F32), tile_width(k.machine)
    sums = [[k.variable(vector) for vector in line] for line in initial]
    with k.loop(*span) as j:
        vectors = [(lines + j * width + at).load(lanes) for at in range(0, width, lanes)]
        for i, line in enumerate(sums):
            factor = number(i, j).splat(lanes)
            for total, vector in zip(line, vectors):
                total.value = k.fma(factor, vector, total.value)
    return [[total.value for total in line] for line in sums]


def _load(line: Pointer) -> list[Expr]:
    lanes = line.k.machine.lanes(F32)
    return [(line + at).load(lanes) for at in range(0, tile_width(line.k.machine), lanes)]


def _store(lines: Pointer, *vectors: Sequence[Expr]) -> None:
    for index, vector in enumerate(vector for line in vectors for vector in line):
        (lines + index * vector.lanes).store(vector)


class ManyQueries(AttentionKernel):
    def emit(self, k: Task) -> None:
        args, cut, width = k.arguments(AttentionArguments), k.cut(TilesCut), tile_width(k.machine)
        unit, rank = k.unravel(k.task, [k.task, cut.tasks_each])
        first_row = (cut.tasks_each - 1 - rank) * cut.tiles * width  # late rows see most keys, so they go first
        tiles = k.at_most((args.rows - first_row + width - 1) // width, cut.tiles)
        low, high = k.variable(args.keys), k.variable(0)
        with k.loop(0, tiles) as index:
            tile = _Tile(k, self, index)
            self._begin(k, tile, unit, first_row + index * width)
            low.value, high.value = k.at_most(low.value, tile.bounds[0]), k.at_least(high.value, tile.bounds[1])

        heads, keys = keys_and_values(k, unit, self.stored), k.scratch.of(F32)
        values = keys + _BLOCK * in_lines(self.size)
        scores = values + _BLOCK * in_lines(self.value_size)
        # Blocks start at multiples of their length, so that a row's sums do not depend on which tiles share its task.
        with k.loop(low.value // _BLOCK * _BLOCK, high.value, _BLOCK) as block:
            for head, copy, size in zip(heads, (keys, values), (self.size, self.value_size)):
                self._copy_block(k, head, copy, size, block, high.value)
            with k.loop(0, tiles) as index:
                tile = _Tile(k, self, index)
                start, stop = k.at_least(tile.bounds[0] - block, 0), k.at_most(tile.bounds[1] - block, _BLOCK)
                with k.when(start < stop):
                    self._score(k, tile, keys, scores, start, stop)
                    self._adjust(k, tile, scores, block, start, stop)
                    fading = self._weigh(k, tile, scores, start, stop)
                    self._add_values(k, tile, values, scores, start, stop, fading)

        with k.loop(0, tiles) as index:
            self._finish(k, _Tile(k, self, index), unit, first_row + index * width)

    def _begin(self, k: Task, tile: _Tile, unit: Expr, first_row: Expr) -> None:
        """Rows past the last repeat it."""
        args, lanes, width = k.arguments(AttentionArguments), k.machine.lanes(F32), tile_width(k.machine)
        places, bounds = k.array(width, I64), [k.variable(limit) for limit in (args.keys, 0, 0, args.keys)]
        with k.loop(0, width) as row:
            query = self.query(k, unit, k.at_most(first_row + row, args.rows - 1))
            places[row], tile.starts[row], tile.stops[row] = query.q.address, query.start, query.stop
            tile.totals[row] = query.sink
            if query.bias is not None:
                tile.biases[row] = query.bias.address
            for bound, extreme, limit in zip(
                bounds, (k.at_most, k.at_least, k.at_least, k.at_most), (query.start, query.stop) * 2
            ):
                bound.value = extreme(bound.value, limit)
        for index, bound in enumerate(bounds):
            tile.bounds[index] = bound.value
        if self.bias != "none" and not (self.has_starts or self.has_stops):
            with k.when(first_row + width < args.rows):  # the last tile reads every key, and so meets any NaN
                self._skip_hidden(k, tile)

        sinks = _load(tile.totals)
        tops = [k.at_least(sink, LOWEST) for sink in sinks]
        _store(tile.tops, tops, [weight(sink - top) for sink, top in zip(sinks, tops)])
        with k.loop(0, in_lines(self.value_size) * width, lanes) as at:
            (tile.sums + at).store(k.constant(0, F32, lanes))
        with k.loop(0, width, lanes) as row, k.loop(0, self.size, lanes) as at:
            mask = k.first_lanes(self.size - at, lanes) if self.size % lanes else None
            for offset, column in enumerate(_columns(places + row, at, mask)):
                (tile.queries + (at + offset) * width + row).store(column * self.scale)

    def _skip_hidden(self, k: Task, tile: _Tile) -> None:
        """Narrow the tile's keys to those that the bias lets some row see. A row that sees none weighs them all."""
        keys, lanes = k.arguments(AttentionArguments).keys, k.machine.lanes(F32)
        low, high, rows = k.variable(keys), k.variable(0), 1 if self.bias == "shared" else tile_width(k.machine)
        with k.loop(0, rows) as row:
            bias = k.at(tile.biases[rows - 1 - row], F32)
            first = first_above(bias, k.index(0), keys, HIDING)
            low.value = k.at_most(low.value, k.select(first < keys, first, 0))
            last = k.variable((keys - 1) // lanes * lanes)
            with k.repeat(
                lambda: (first < last.value) & (high.value <= last.value) & ~any_above(bias, last.value, keys, HIDING)
            ):
                last.value -= lanes
            high.value = k.at_least(high.value, last.value + lanes)
        tile.bounds[0], tile.bounds[1] = low.value, k.at_most(high.value, keys)

    def _copy_block(self, k: Task, head: Head, copy: Pointer, size: int, block: Expr, stop: Expr) -> None:
        """Side by side, the rows do not evict each other, whatever their stride. Those past `stop` repeat the last."""
        with k.loop(0, k.at_most(stop - block + _height(k.machine), _BLOCK)) as key:
            for at, mask in pieces(k, size):
                (copy + key * in_lines(size) + at).store(head.load(k.at_most(block + key, stop - 1), at, mask))
            head.prefetch(block + key + _BLOCK, size, level=2)

    def _score(self, k: Task, tile: _Tile, keys: Pointer, scores: Pointer, start: Expr, stop: Expr) -> None:
        lanes, width, height = k.machine.lanes(F32), tile_width(k.machine), _height(k.machine)
        zeros, pitch = [[k.constant(0, F32, lanes)] * (width // lanes)] * height, in_lines(self.size)
        with k.loop(start // height * height, stop, height) as first:
            own = keys + first * pitch
            sums = _multiply(k, zeros, lambda key, column: (own + column)[key * pitch], tile.queries, 0, self.size)
            _store(scores + first * width, *sums)

    def _adjust(self, k: Task, tile: _Tile, scores: Pointer, block: Expr, start: Expr, stop: Expr) -> None:
        """From scores to logits."""
        lanes, width = k.machine.lanes(F32), tile_width(k.machine)
        if self.softcap > 0:
            with k.loop(start * width, stop * width, lanes) as at:
                (scores + at).store(self.capped((scores + at).load(lanes)))
        if self.bias == "shared":
            bias = k.at(tile.biases[0], F32) + block
            with k.loop(start, stop) as key:
                _store(scores + key * width, [vector + bias[key] for vector in _load(scores + key * width)])
        elif self.bias == "by row":
            with k.loop(0, width, lanes) as row, k.loop(start // lanes * lanes, stop, lanes) as first:
                columns = _columns(tile.biases + row, block + first, k.first_lanes(stop - first, lanes))
                for offset, column in enumerate(columns):
                    place = scores + (first + offset) * width + row
                    place.store(place.load(lanes) + column)
        if self.has_starts or self.has_stops:
            with k.when((block + start < tile.bounds[2]) | (block + stop > tile.bounds[3])), k.loop(start, stop) as key:
                place, line = (block + key).to(I32), scores + key * width
                limits = zip(_load(tile.starts), _load(tile.stops), _load(line))
                _store(line, [k.select((low <= place) & (high > place), x, -math.inf) for low, high, x in limits])

    def _weigh(self, k: Task, tile: _Tile, scores: Pointer, start: Expr, stop: Expr) -> list[Expr]:
        """Turn the logits into weights, and give the factors by which earlier ones shrink."""
        width, earlier = tile_width(k.machine), _load(tile.tops)
        largest = [k.variable(top) for top in earlier]
        with k.loop(start, stop) as key:
            for top, logits in zip(largest, _load(scores + key * width)):
                top.value = k.at_least(top.value, logits)
        tops = [top.value for top in largest]
        fading = [weight(old - new) for old, new in zip(earlier, tops)]
        totals = [k.variable(k.constant(0, F32, top.lanes)) for top in tops]
        with k.loop(start, stop) as key:
            weights = [weight(logits - top) for logits, top in zip(_load(scores + key * width), tops)]
            _store(scores + key * width, weights)
            for total, vector in zip(totals, weights):
                total.value += vector
        _store(tile.tops, tops, [k.fma(old, f, new.value) for old, f, new in zip(_load(tile.totals), fading, totals)])
        return fading

    def _add_values(
        self, k: Task, tile: _Tile, values: Pointer, weights: Pointer, start: Expr, stop: Expr, fading: Sequence[Expr]
    ) -> None:
        width, height, pitch = tile_width(k.machine), _height(k.machine), in_lines(self.value_size)

        def add(first: Expr | int, count: int) -> None:
            lines, own = tile.sums + first * width, values + first
            faded = [[x * f for x, f in zip(_load(lines + column * width), fading)] for column in range(count)]
            _store(lines, *_multiply(k, faded, lambda column, key: (own + key * pitch)[column], weights, start, stop))

        whole, rest = divmod(self.value_size, height)
        with k.loop(0, whole * height, height) as first:
            add(first, height)
        if rest:
            add(whole * height, rest)

    def _finish(self, k: Task, tile: _Tile, unit: Expr, first_row: Expr) -> None:
        args, lanes, width = k.arguments(AttentionArguments), k.machine.lanes(F32), tile_width(k.machine)
        turned, pitch = k.scratch.of(F32), in_lines(self.value_size)  # the blocks are done with
        with k.loop(0, width, lanes) as row, k.loop(0, self.value_size, lanes) as at:
            lines = [(tile.sums + (at + offset) * width + row).load(lanes) for offset in range(lanes)]
            for offset, vector in enumerate(transposed(lines)):
                (turned + (row + offset) * pitch + at).store(vector)
        with k.loop(0, k.at_most(args.rows - first_row, width)) as row:
            query = self.query(k, unit, first_row + row)
            factor, sums = self.normaliser(k, query, tile.totals[row]), turned + row * pitch
            k.vectors(
                0,
                k.index(self.value_size),
                lanes,
                lambda at, mask: store_result(k, query.y + at, (sums + at).load(lanes) * factor, mask),
            )
