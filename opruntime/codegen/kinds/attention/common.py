"""What the attention kernels share: their arguments, finding a query, and the softmax's steps."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from opruntime.codegen import functions
from opruntime.codegen.arguments import Address, Arguments, P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.language import F32, I32, I64, Expr, Pointer
from opruntime.codegen.machine import CACHE_LINE, Machine
from opruntime.codegen.schedules import Count, Schedule, ceil_divide

LINE = CACHE_LINE // F32.itemsize

LOWEST = float(np.finfo(np.float32).min)
"""Where a row's largest logit starts. Unlike -inf, it can be subtracted from a hidden key's."""

_POWER_OF_TWO = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151264, 0.00132647272)  # |x| <= 1 / 2
_ROUNDING = 1.5 * 2**23 + 127  # adding it leaves a number's biased exponent in the last bits
_NEGLIGIBLE = -70.0  # smaller weights are zero, since their products would be subnormal, and slow


def in_lines(floats: int) -> int:
    """Rounded up to whole cache lines, and so to whole vectors."""
    return ceil_divide(floats, LINE) * LINE


def tile_width(machine: Machine) -> int:
    """The rows that `many_queries` takes at once."""
    return machine.lanes(F32) * (2 if machine.is_x86 else 4)


def most_few_rows(machine: Machine) -> int:
    """With more rows than this, a whole tile is quicker than a dot product for each."""
    return tile_width(machine) // 2


class AttentionArguments(Arguments[S, P]):
    q: P
    k: P
    v: P
    y: P
    bias: P | None
    """These five have strides over batch, heads and sequence, and a contiguous last axis."""
    starts: P | None
    stops: P | None
    sinks: P | None
    partials: P | None
    shared_heads: S
    group: S
    """The heads of Q to one of K."""
    rows: S
    keys: S


class AttentionSchedule(Schedule):
    units: Count
    """Key heads in the whole batch."""
    rows: Count
    keys: Count
    size: int
    value_size: int


class Query(NamedTuple):
    q: Pointer
    y: Pointer
    bias: Pointer | None
    start: Expr
    stop: Expr
    sink: Expr


class AttentionKernel(Kernel):
    """A result that is not finite is a fault: which keys a NaN reaches depends on which were skipped."""

    size: int
    value_size: int
    stored: tuple[np.dtype, np.dtype]
    """The dtypes of the keys and of the values."""
    scale: float
    softcap: float
    bias: Literal["none", "shared", "by row"]
    has_starts: bool
    has_stops: bool
    has_sinks: bool
    zeros_for: str

    def query(self, k: Task, unit: Expr, row: Expr) -> Query:
        args = k.arguments(AttentionArguments)
        entry, shared_head = k.unravel(unit, [unit, args.shared_heads])
        position, member = k.unravel(row, [row, args.group])
        head = shared_head * args.group + member

        def place(tensor: Address | None) -> Pointer:
            assert tensor is not None
            return tensor.of(F32) + k.dot([entry, head, position], tensor.strides[:3])

        def limit(table: Address | None, least: Expr | int) -> Expr:
            assert table is not None
            return k.at_most(k.at_least(table.of(I64)[k.dot([entry, position], table.strides[:2])], least), args.keys)

        start = limit(args.starts, 0) if self.has_starts else k.index(0)
        stop = limit(args.stops, start) if self.has_stops else args.keys
        sink = args.sinks.of(F32)[head] if self.has_sinks and args.sinks else k.constant(-math.inf, F32)
        return Query(place(args.q), place(args.y), None if self.bias == "none" else place(args.bias), start, stop, sink)

    def capped(self, scores: Expr) -> Expr:
        return functions.tanh(scores * (1 / self.softcap)) * self.softcap if self.softcap > 0 else scores

    def normaliser(self, k: Task, query: Query, total: Expr) -> Expr:
        """What turns a row's weighted sum into its result."""
        is_empty = total.equals(0.0)
        if self.zeros_for == "blind":  # a query that does see keys has no weight only if its scores are -inf
            with k.when(is_empty):
                seen = (
                    query.start if query.bias is None else first_above(query.bias, query.start, query.stop, -math.inf)
                )
                k.fault(seen < query.stop)
        return 1.0 / total if self.zeros_for == "nothing" else k.select(is_empty, 0.0, 1.0 / total)


class Head(NamedTuple):
    """The keys or the values of one head."""

    first: Pointer
    step: Expr

    def load(self, key: Expr, at: int, mask: Expr | None) -> Expr:
        return (self.first + key * self.step + at).load(key.k.machine.lanes(F32), mask).to(F32)

    def prefetch(self, key: Expr, size: int, level: int) -> None:
        for at in range(0, size, CACHE_LINE // self.first.dtype.itemsize):
            (self.first + key * self.step + at).prefetch(level)


def keys_and_values(k: Task, unit: Expr, dtypes: Sequence[np.dtype]) -> list[Head]:
    args = k.arguments(AttentionArguments)
    place = k.unravel(unit, [unit, args.shared_heads])
    return [Head(x.of(t) + k.dot(place, x.strides[:2]), x.strides[2]) for x, t in zip((args.k, args.v), dtypes)]


def weight(x: Expr) -> Expr:
    """exp(x) for a vector that is not positive, in half the instructions of the general function."""
    k = x.k
    biased = k.fma(x, math.log2(math.e), _ROUNDING)
    fraction = k.fma(x, math.log2(math.e), _ROUNDING - biased)
    power = functions.polynomial(fraction, _POWER_OF_TWO) * (biased.reinterpret(I32) << 23).reinterpret(F32)
    return k.select(x < _NEGLIGIBLE, 0.0, power)


def pieces(k: Task, count: int) -> Sequence[tuple[int, Expr | None]]:
    """Where each vector of a row of this length starts, and the mask of a last, partial one."""
    lanes = k.machine.lanes(F32)
    starts = range(0, count, lanes)
    return [(at, None if at + lanes <= count else k.first_lanes(k.index(count - at), lanes)) for at in starts]


def any_above(row: Pointer, at: Expr, stop: Expr, floor: float) -> Expr:
    """Whether the vector at this place, as far as it lies before `stop`, holds a NaN or a number above the floor."""
    lanes = row.k.machine.lanes(F32)
    return (~((row + at).load(lanes, row.k.first_lanes(stop - at, lanes), -math.inf) <= floor)).any()


def first_above(row: Pointer, start: Expr, stop: Expr, floor: float) -> Expr:
    """The start of the first such vector, or a place from `stop` on."""
    k = row.k
    at = k.variable(start)
    with k.repeat(lambda: (at.value < stop) & ~any_above(row, at.value, stop, floor)):
        at.value += k.machine.lanes(F32)
    return at.value


def store_result(k: Task, y: Pointer, value: Expr, mask: Expr | None) -> None:
    is_lost = (value - value).differs(0.0)
    k.fault(is_lost if mask is None else is_lost & mask)
    y.store(value, mask)
