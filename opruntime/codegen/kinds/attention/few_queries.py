"""Attention for a few rows, as in decoding. Memory is the limit, so keys and values are read once, where they lie.

The keys are cut into parts so that a few heads can occupy many threads, and a second launch merges the parts. The cut
depends on the sizes alone, so that any number of threads gives the same bits.
"""

import math
import operator
from collections.abc import Sequence

import numpy as np

from opruntime.codegen.arguments import P, S
from opruntime.codegen.kernel import Task
from opruntime.codegen.kinds.attention.common import (
    LINE,
    LOWEST,
    AttentionArguments,
    AttentionKernel,
    AttentionSchedule,
    Head,
    in_lines,
    keys_and_values,
    most_few_rows,
    pieces,
    store_result,
    weight,
)
from opruntime.codegen.language import F32, I64, Expr, Pointer
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import BoundCut, UnitCut, ceil_divide, own_units, share_evenly
from opruntime.ir.dims import Dim

_BLOCK = 16  # keys that every row takes in turn, while they are in the first-level cache
_WANTED_PARTS = 32  # over all heads
_SHORTEST_PART = 64
_MOST_SUMS = 8  # vectors of a row's result that are held in registers
_ONE = 1 << 16  # in the fixed point that counts prefetched keys

# A partial result is a row's largest logit and a vector of sums of weights, each on a line, then its sums of values.
_TOP, _TOTAL, _SUMS = 0, LINE, 2 * LINE


def partials_size(machine: Machine, units: Dim, value_size: int) -> Dim:
    return (units + _WANTED_PARTS) * most_few_rows(machine) * (_SUMS + in_lines(value_size))


class PartsCut(UnitCut[S, P]):
    parts: S


class FewQueriesSchedule(AttentionSchedule):
    merges: bool

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        if self.rows > most_few_rows(machine):
            return PartsCut[int, np.ndarray](tasks=0, units=0, block=0, parts=0)
        parts = max(1, min(ceil_divide(_WANTED_PARTS, self.units), self.keys // _SHORTEST_PART))
        if self.merges:
            cut = share_evenly(threads, self.units * self.rows, parts * (self.value_size + 20))
        else:
            cycles = self.keys / parts * (self.size + self.value_size) * 2  # mostly waiting for memory
            cut = share_evenly(threads, self.units * parts, cycles, self.rows * in_lines(self.size) * F32.itemsize)
        return PartsCut(**vars(cut), parts=parts)


def _partial(k: Task, value_size: int, part: Expr, row: Expr) -> Pointer:
    args = k.arguments(AttentionArguments)
    assert args.partials is not None
    return args.partials.of(F32) + (part * args.rows + row) * (_SUMS + in_lines(value_size))


def _lane_sums(vectors: Sequence[Expr]) -> Expr:
    """A vector whose lane i is the sum of the lanes of vector i."""
    lanes, bit = len(vectors), 1
    while len(vectors) > 1:
        own = [lane + (lanes if lane & bit else 0) for lane in range(lanes)]
        beside = [pick ^ bit for pick in own]
        vectors = [a.shuffle(own, b) + a.shuffle(beside, b) for a, b in zip(vectors[::2], vectors[1::2])]
        bit *= 2
    return vectors[0]


class _Prefetcher:
    """Asks for a block's rows a little at a time while all the queries work, so that memory is never idle."""

    def __init__(self, head: Head, size: int, first: Expr, step: Expr) -> None:
        self._head, self._size, self._step, self._key = head, size, step, first.k.variable(first * _ONE)

    def advance(self) -> None:
        self._head.prefetch(self._key.value // _ONE, self._size, level=1)
        self._key.value += self._step


class FewQueries(AttentionKernel):
    def emit(self, k: Task) -> None:
        args, cut, lanes = k.arguments(AttentionArguments), k.cut(PartsCut), k.machine.lanes(F32)
        starts, stops, biases = (k.array(most_few_rows(k.machine), I64) for _ in range(3))
        scaled, logits, pace = k.scratch.of(F32), k.array(_BLOCK, F32), _ONE // args.rows + 1
        lead = k.select(args.rows > 1, _BLOCK, 0)  # the first row reads a block before the last has asked for its end
        with k.loop(*own_units(k)) as part:
            unit, rank = k.unravel(part, [part, cut.parts])
            low, high = k.variable(args.keys), k.variable(0)
            with k.loop(0, args.rows) as row:
                query, partial = self.query(k, unit, row), _partial(k, self.value_size, part, row)
                starts[row], stops[row] = query.start, query.stop
                if query.bias is not None:
                    biases[row] = query.bias.address
                low.value, high.value = k.at_most(low.value, query.start), k.at_least(high.value, query.stop)
                for at, mask in pieces(k, self.size):
                    (scaled + row * in_lines(self.size) + at).store((query.q + at).load(lanes, mask) * self.scale)
                partial[_TOP] = LOWEST
                for at in (_TOTAL, *range(_SUMS, _SUMS + self.value_size, lanes)):
                    (partial + at).store(k.constant(0, F32, lanes))

            length = ((high.value - low.value) // cut.parts + lanes) // lanes * lanes
            first = low.value + rank * length
            last = k.at_most(first + length, high.value)
            keys, values = keys_and_values(k, unit, self.stored)
            with k.loop(first, last, _BLOCK) as block:
                coming_values = _Prefetcher(values, self.value_size, block + lead, pace)
                coming_keys = _Prefetcher(keys, self.size, k.at_most(block + _BLOCK, last) + lead, pace)
                with k.loop(0, args.rows) as row:
                    start = k.at_least(block, starts[row])
                    stop = k.at_most(k.at_most(block + _BLOCK, last), stops[row])
                    with k.when(start < stop):
                        partial, own = _partial(k, self.value_size, part, row), logits + (0 - start)
                        bias = None if self.bias == "none" else k.at(biases[row], F32)
                        top = self._score(
                            k, scaled + row * in_lines(self.size), keys, bias, own, start, stop, coming_values
                        )
                        fading = self._weigh(k, partial, own, start, stop, top)
                        self._add_values(k, partial + _SUMS, values, own, start, stop, fading, coming_keys)

    def _score(
        self,
        k: Task,
        q: Pointer,
        keys: Head,
        bias: Pointer | None,
        logits: Pointer,
        start: Expr,
        stop: Expr,
        coming: _Prefetcher,
    ) -> Expr:
        """Store a row's logits, and give the largest."""
        lanes, spans = k.machine.lanes(F32), pieces(k, self.size)
        factors, top = [(q + at).load(lanes) for at, _ in spans], k.variable(k.constant(LOWEST, F32, lanes))
        with k.loop(start, stop, lanes) as first:
            products = []
            for lane in range(lanes):
                key = k.at_most(first + lane, stop - 1)
                total = k.constant(-0.0, F32, lanes)
                for factor, (at, mask) in zip(factors, spans):
                    total = k.fma(factor, keys.load(key, at, mask), total)
                products.append(total)
                coming.advance()
            scores, is_real = self.capped(_lane_sums(products)), k.first_lanes(stop - first, lanes)
            if bias is not None:
                scores += (bias + first).load(lanes, is_real)
            scores = k.select(is_real, scores, -math.inf)
            (logits + first).store(scores)
            top.value = k.at_least(top.value, scores)
        return top.value.fold(k.at_least)

    def _weigh(self, k: Task, partial: Pointer, logits: Pointer, start: Expr, stop: Expr, top: Expr) -> Expr:
        """Turn the logits into weights, and give the factor by which earlier ones shrink."""
        lanes, earlier = k.machine.lanes(F32), partial[_TOP]
        partial[_TOP] = top = k.at_least(earlier, top)
        fading = weight((earlier - top).splat(lanes))
        total = k.variable((partial + _TOTAL).load(lanes) * fading)
        with k.loop(start, stop, lanes) as first:
            weights = weight((logits + first).load(lanes) - top)
            (logits + first).store(weights)
            total.value += weights
        (partial + _TOTAL).store(total.value)
        return fading

    def _add_values(
        self,
        k: Task,
        sums: Pointer,
        values: Head,
        weights: Pointer,
        start: Expr,
        stop: Expr,
        fading: Expr,
        coming: _Prefetcher,
    ) -> None:
        lanes, spans = k.machine.lanes(F32), pieces(k, self.value_size)
        for first in range(0, len(spans), _MOST_SUMS):
            own = spans[first : first + _MOST_SUMS]
            held = [k.variable((sums + at).load(lanes) * fading) for at, _ in own]
            with k.loop(start, stop) as key:
                for total, (at, mask) in zip(held, own):
                    total.value = k.fma(weights[key], values.load(key, at, mask), total.value)
                if first == 0:
                    coming.advance()
            for total, (at, _) in zip(held, own):
                (sums + at).store(total.value)


class MergeParts(AttentionKernel):
    def emit(self, k: Task) -> None:
        args, parts, lanes = k.arguments(AttentionArguments), k.cut(PartsCut).parts, k.machine.lanes(F32)
        shares = k.array(_WANTED_PARTS, F32)
        with k.walk(*own_units(k), [k.index(0), args.rows]) as (_, (unit, row)):
            query = self.query(k, unit, row)

            def partial(rank: Expr) -> Pointer:
                return _partial(k, self.value_size, unit * parts + rank, row)

            top = k.variable(k.at_least(query.sink, LOWEST))
            with k.loop(0, parts) as rank:
                top.value = k.at_least(top.value, partial(rank)[_TOP])
            total = k.variable(k.constant(0, F32, lanes))
            with k.loop(0, parts) as rank:
                share = weight((partial(rank)[_TOP] - top.value).splat(lanes))
                shares[rank] = share.lane(0)
                total.value = k.fma((partial(rank) + _TOTAL).load(lanes), share, total.value)
            sunk = weight((query.sink - top.value).splat(lanes)).lane(0)
            factor = self.normaliser(k, query, total.value.fold(operator.add) + sunk)

            def merge(at: Expr, mask: Expr | None) -> None:
                merged = k.variable(k.constant(0, F32, lanes))
                with k.loop(0, parts) as rank:
                    merged.value = k.fma((partial(rank) + _SUMS + at).load(lanes), shares[rank], merged.value)
                store_result(k, query.y + at, merged.value * factor, mask)

            k.vectors(0, k.index(self.value_size), lanes, merge)
