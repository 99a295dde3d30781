"""An exact 8-bit product for x86 without VNNI, which adds a few steps up in 16 bits before it widens them.

Each step then takes one multiplication, not two. A 16-bit sum may wrap on its way, as long as it ends within range.
Started from -128 * (the sum of its weights), it ends as the sum of (a - 128) * weight, which is in range for any `a` if
the weights' sizes add up to less than 256. Trained weights of a reduced range nearly always do, and where they do not,
that run of steps is widened one by one.
"""

import functools
import operator
from collections.abc import Iterator

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Kernel, Routine, Task
from opruntime.codegen.kinds.integer_tile import I16, IntegerTile
from opruntime.codegen.kinds.product import Chunk, Multiplier, Product, ProductArguments
from opruntime.codegen.kinds.product_schedule import ProductSchedule
from opruntime.codegen.language import I32, I64, U8, Expr, Function, Pointer
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import own_units
from opruntime.codegen.structs import Struct

RUN = 4
"""The words along the depth that are added up in 16 bits."""

_MIDDLE = 128
_TOO_LARGE = 1  # in place of a run's starts, which are multiples of _MIDDLE


class StartsArguments(Arguments[S, P]):
    b: P
    """[panel, depth, width]. A unit is a panel."""
    starts: P
    """[panel, 1 + runs, width]: what the 32-bit sums start from, and then each run's pairs of 16-bit ones."""
    runs: S


class Starts(Kernel):
    width: int

    def emit(self, k: Task) -> None:
        args, width = k.arguments(StartsArguments), self.width
        with k.loop(*own_units(k)) as panel:
            b, starts = (view.of(I32) + panel * view.strides[0] for view in (args.b, args.starts))
            taken_off = k.variable(k.constant(0, I32, width))
            with k.loop(0, args.runs) as run:
                words = [(b + (run * RUN + step) * width).load(width) for step in range(RUN)]
                halves = [[w << 24 - 8 * byte >> 24 for w in words for byte in pair] for pair in ((0, 1), (2, 3))]
                low, high = (functools.reduce(operator.add, half) * _MIDDLE for half in halves)
                sizes = [functools.reduce(operator.add, (k.at_least(w, -w) for w in half)) for half in halves]
                overflows = (k.at_least(*sizes) * _MIDDLE >= 2**15).any()
                (starts + (run + 1) * width).store(k.select(overflows, _TOO_LARGE, -low & 0xFFFF | -high << 16))
                taken_off.value += k.select(overflows, 0, low + high)
            starts.store(taken_off.value)


class ShortSumTile(Struct, Routine):
    """All of a whole tile's sums. Its parameters are where they go, the table of its rows, the depth, the panel, its
    starts, and what to prefetch and in which steps.
    """

    tile: IntegerTile
    parameter_count = 7

    def emit(self, k: Function) -> None:
        sums_at, table_at, depth, b_at, starts_at, ahead_at, ahead_step = k.parameters
        tile, lanes, width = self.tile, self.tile.lanes, self.tile.width
        b, starts, runs = k.at(b_at, I32), k.at(starts_at, I32), depth // RUN
        rows = [k.at(k.at(table_at, I64)[row], I32) for row in range(tile.rows)]
        places = [(row, column) for row in range(tile.rows) for column in range(0, width, lanes)]
        # The registers are the short sums', so the long ones stay in memory.
        sums = {(row, column): k.at(sums_at, I32) + (row * width + column) for row, column in places}
        for (_, column), place in sums.items():
            place.store((starts + column).load(lanes))

        def operands(start: Expr, step: int = 0) -> Iterator[tuple[tuple[int, int], Expr, Expr]]:
            weights = {at: (b + start * width + (step * width + at)).load(lanes) for at in range(0, width, lanes)}
            for row, words in enumerate(rows):
                a = (words + start)[step].splat(lanes)
                yield from (((row, column), a, vector) for column, vector in weights.items())

        def one_by_one(start: Expr, stop: Expr) -> None:
            totals = {place: k.variable(sums[place].load(lanes)) for place in places}
            with k.loop(start, stop) as at:
                for place, a, weights in operands(at):
                    totals[place].value = tile.multiply_add(a, weights, totals[place].value)
            for place in places:
                sums[place].store(totals[place].value)

        def together(start: Expr, own: Pointer) -> None:
            totals = {place: (own + place[1]).load(lanes).reinterpret(I16) for place in places}
            for step in range(RUN):
                k.at(ahead.value, U8).prefetch(level=2)
                ahead.value += ahead_step
                for place, a, weights in operands(start, step):
                    totals[place] = _kept(totals[place] + tile.pair_sums(a, weights))
            for place in places:
                sums[place].store(sums[place].load(lanes) + tile.widened(totals[place]))

        ahead = k.variable(ahead_at)
        with k.loop(0, runs) as run:
            own, start = starts + (run + 1) * width, run * RUN
            (own + runs * width).prefetch(level=2)
            fits = own[0].differs(_TOO_LARGE)
            k.either(fits, lambda: together(start, own), lambda: one_by_one(start, start + RUN), likely=True)
        with k.when(runs * RUN < depth):
            one_by_one(runs * RUN, depth)


def _kept(value: Expr) -> Expr:
    """Keeps LLVM from regrouping a chain of integer sums, which would take more registers than there are."""
    return value.k.compute(f'call {value.type} asm sideeffect "", "=v,0"({value.typed})', value.dtype, value.lanes)


class ShortSumArguments(ProductArguments[S, P]):
    short_tile: S
    starts: P


class ShortSumProduct(Product):
    """For one matrix, without taps, and rows that are contiguous. Too few rows for a tile never read the starts."""

    def _multiplier(self, k: Task, chunk: Chunk) -> Multiplier:
        args, ordinary = k.arguments(ShortSumArguments), super()._multiplier(k, chunk)
        b, following = self._chunk_of_b(k, chunk)
        starts, prefetches = (
            args.starts.of(I32) + chunk.panel * args.starts.strides[0],
            self._shares(k, chunk, following),
        )

        def multiply(count: Expr, sums: Pointer, initial: Expr, table: Pointer) -> None:
            k.either(
                count.equals(self.tile.rows),
                lambda: k.call(args.short_tile, sums, table, args.depth, b, starts, *prefetches()),
                lambda: ordinary(count, sums, initial, table),
            )

        return multiply


class ShortSumSchedule(ProductSchedule):
    def _longest_chunk(self, machine: Machine) -> int:
        return self.depth
