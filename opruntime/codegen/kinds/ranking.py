"""What TopK and NonMaxSuppression share: finding a row's best cells, the earlier first among equals.

Cells are compared by keys, which are signed integers that are larger for better cells.
"""

from collections.abc import Callable

import numpy as np

from opruntime.codegen.kernel import Task
from opruntime.codegen.language import I32, I64, Expr, Pointer

_DIGITS = 256
_GROUP = 4  # vectors that one branch passes over


def key_dtype(dtype: np.dtype) -> np.dtype:
    return I64 if dtype.itemsize == 8 else I32


def key_of(x: Expr, largest: bool = True) -> Expr:
    """NaN counts as the largest number, and the two zeros are equal."""
    dtype = key_dtype(x.dtype)
    if x.dtype.kind == "f":
        bits, top = (x + 0.0).reinterpret(dtype), np.iinfo(dtype).max
        x = x.k.select(x.differs(x), top, bits ^ (bits >> 8 * dtype.itemsize - 1 & top))
    return x.to(dtype) if largest else ~x.to(dtype)


def _bits(mask: Expr) -> Expr:
    """At most 64 lanes as an int64, with lane 0 lowest."""
    packed = mask.k.assign(f"bitcast {mask.typed} to i{mask.lanes}")
    return mask.k.compute(f"{'bitcast' if mask.lanes == 64 else 'zext'} i{mask.lanes} {packed} to i64", I64)


def each_passing(
    k: Task, row: Pointer, length: Expr, passes: Callable[[Expr], Expr], take: Callable[[Expr], None]
) -> None:
    """Call `take` with the position of each cell that passes, in order. A few dozen cells are tested at a time."""
    lanes = _GROUP * k.machine.lanes(row.dtype)
    with k.loop(0, length, lanes) as first:
        waiting = k.variable(0)

        def test(mask: Expr | None) -> None:
            passed = passes((row + first).load(lanes, mask))
            waiting.value = _bits(passed if mask is None else passed & mask)

        k.either(first + lanes <= length, lambda: test(None), lambda: test(k.first_lanes(length - first, lanes)), True)
        with k.repeat(lambda: waiting.value.differs(0)):
            bits = waiting.value
            take(first + k.intrinsic("cttz.i64", bits, bits, "i1 true"))
            waiting.value = bits & bits - 1


class Candidates:
    """A list of keys and their positions, in scratch."""

    def __init__(self, k: Task, dtype: np.dtype, room: Expr) -> None:
        self.k, self.count, self._room = k, k.variable(0), room
        self.keys = k.scratch.of(dtype)
        self.positions = (self.keys + 2 * room).of(I32)
        self.end = self.positions + 2 * room
        """Where the scratch is free again."""

    @staticmethod
    def bytes_for(dtype: np.dtype, room: int) -> int:
        return 2 * room * (dtype.itemsize + 4)

    def append(self, key: Expr, position: Expr) -> None:
        count = self.count.value
        self.keys[count], self.positions[count], self.count.value = key, position, count + 1

    def sort(self) -> None:
        """Best first. A radix sort is stable and has no branch to mispredict. Its passes go to and fro."""
        k, count, places = self.k, self.count.value, self.keys.dtype.itemsize
        starts, flip = k.array(places * _DIGITS, I32), np.iinfo(self.keys.dtype).max

        def start(key: Expr, place: Expr) -> Pointer:
            return starts + (place * _DIGITS + ((key ^ flip).to(I64) >> 8 * place & _DIGITS - 1))

        with k.when(count > 1):
            with k.loop(0, places * _DIGITS, 16) as at:
                (starts + at).store(k.constant(0, I32, 16))
            with k.loop(0, count) as i:
                key = self.keys[i]
                for counter in [start(key, k.index(place)) for place in range(places)]:
                    counter.store(counter.load() + 1)
            totals = [k.variable(k.constant(0, I32)) for _ in range(places)]
            with k.loop(0, _DIGITS) as digit:
                for number, total in enumerate(totals):
                    counter = starts + (number * _DIGITS + digit)
                    total.value, counter[0] = total.value + counter[0], total.value
            with k.loop(0, places) as place, k.loop(0, count) as i:
                source = (place & 1) * self._room
                key = self.keys[source + i]
                counter = start(key, place)
                slot = counter.load()
                counter.store(slot + 1)
                target = self._room - source + slot.to(I64)
                self.keys[target], self.positions[target] = key, self.positions[source + i]
