"""Making each row of a matrix whole 32-bit words, ready to be packed, where its file does not have it so."""

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.language import I32, U8, Expr
from opruntime.codegen.schedules import own_units


class WordsArguments(Arguments[S, P]):
    source: P
    target: P
    used: S
    padded: S
    """The bytes in a row of each."""


class Words(Kernel):
    """From rows of bytes that are strided, or do not fill their last word. A unit is a row."""

    def emit(self, k: Task) -> None:
        args = k.arguments(WordsArguments)
        with k.loop(*own_units(k)) as row:
            source, target = args.source.of(U8) + row * args.source.strides[0], args.target.of(U8) + row * args.padded
            with k.loop(0, args.used) as i:
                target[i] = source[i * args.source.strides[1]]
            with k.loop(args.used, args.padded) as i:
                target[i] = 0


class ColumnsArguments(Arguments[S, P]):
    source: P
    """Contiguous along each column's bytes."""
    target: P
    """Dense, with the rows side by side."""
    rows: S
    length: S


class WordsOfColumns(Kernel):
    """From columns whose values are packed from row to row. A unit is one word of every row."""

    bits: int

    def emit(self, k: Task) -> None:
        args, lanes, per_byte = k.arguments(ColumnsArguments), 2 * k.machine.lanes(I32), 8 // self.bits
        shifts = k.vector([lane % per_byte * self.bits for lane in range(lanes)], I32)
        with k.loop(*own_units(k)) as index:
            first = index * 4 * per_byte

            def gather(row: Expr, mask: Expr | None) -> None:
                words = k.variable(k.constant(0, I32, lanes))
                with k.loop(first, k.at_most(first + 4 * per_byte, args.length)) as column:
                    place = args.source.of(U8) + (column * args.source.strides[0] + row // per_byte)
                    some = place.load(
                        lanes // per_byte, None if mask is None else mask.shuffle(range(0, lanes, per_byte))
                    )
                    values = some.shuffle([lane // per_byte for lane in range(lanes)]).to(I32) >> shifts
                    words.value |= (values & (1 << self.bits) - 1) << ((column - first) * self.bits).to(I32)
                (args.target.of(I32) + (index * args.rows + row)).store(words.value, mask)

            k.vectors(0, args.rows, lanes, gather)
