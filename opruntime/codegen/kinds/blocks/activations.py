"""Rounding a product's left operand to 8 bits, for `tiles.ByteTile`."""

import math
import operator

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.kinds.integer_tile import I8
from opruntime.codegen.language import F32, I32, Expr, Pointer
from opruntime.codegen.schedules import own_units


def words_in_group(group: int) -> int:
    """A group is written as its bytes, their scale, and minus their sum. The last two are float32."""
    return group // 4 + 2


class QuantiseArguments(Arguments[S, P]):
    x: P
    y: P
    """Both are matrices with contiguous rows."""
    length: S


class QuantiseRows(Kernel):
    """Each group gets a scale of its own. Its bytes come in the order in which masks take values out of the other
    operand's words: the lowest of each byte first. A unit is a row.
    """

    group: int
    per_byte: int

    def emit(self, k: Task) -> None:
        args, group, per_word = k.arguments(QuantiseArguments), self.group, 4 * self.per_byte
        order = sorted(range(group), key=lambda i: (i // per_word, i % self.per_byte))
        with k.loop(*own_units(k)) as row:
            x, y = args.x.of(F32) + row * args.x.strides[0], args.y.of(I32) + row * args.y.strides[0]

            def place(first: Expr) -> Pointer:
                return y + first // group * words_in_group(group)

            def measure(first: Expr, mask: Expr | None) -> None:
                # Compared as integers a NaN is the largest, and so reaches the result through the scale.
                magnitudes = (x + first).load(group, mask).reinterpret(I32) & 0x7FFFFFFF
                largest, numbers = magnitudes.fold(k.at_least).reinterpret(F32), place(first).of(F32) + group // 4
                k.fault(largest >= math.inf)  # no scale can hold it
                numbers[0], numbers[1] = largest * (1 / 127), k.at_most(127 / largest, 2.0**127)

            def quantise(first: Expr, mask: Expr | None) -> None:
                numbers = place(first).of(F32) + group // 4
                rounded = k.math("roundeven", (x + first).load(group, mask) * numbers[1]).to(I32)
                place(first).of(I8).store(k.at_most(k.at_least(rounded, -128), 127).to(I8).shuffle(order))
                numbers[1] = (-rounded.fold(operator.add)).to(F32)

            # In one loop, each group would wait for its own division.
            k.vectors(0, args.length, group, measure)
            k.vectors(0, args.length, group, quantise)
