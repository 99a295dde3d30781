"""Rounding a product's left operand to 8 bits, for `tiles.ByteTile`."""

import operator

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.kinds.integer_tile import I8
from opruntime.codegen.language import F32, I32, Expr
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

            def quantise(first: Expr, mask: Expr | None) -> None:
                values, place = (x + first).load(group, mask), y + first // group * words_in_group(group)
                # Compared as integers a NaN is the largest, and so reaches the result through the scale.
                magnitudes = (values.reinterpret(I32) & 0x7FFFFFFF).fold(k.at_least).splat(1)
                largest = magnitudes.reinterpret(F32).lane(0)
                factor = k.at_most(127 / largest, 2.0**127)
                rounded = k.math("roundeven", values * factor).to(I32)
                rounded = k.at_most(k.at_least(rounded, -128), 127)
                place.of(I8).store(rounded.to(I8).shuffle(order))
                place.of(F32)[group // 4] = 1 / factor
                place.of(F32)[group // 4 + 1] = (-rounded.fold(operator.add)).to(F32)

            k.vectors(0, args.length, group, quantise)
