"""MaxPool's gradient over channels-last images. Each input cell collects from its windows, so tasks never collide.

Both kernels work over (batch, spatial axes, channels). Their argument `spans<axis>` holds, for each position on a
spatial axis, the first and the stop of the positions that it meets in the other image.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opruntime.codegen.kernel import Task
from opruntime.codegen.kinds.rows import Reader, RowKernel
from opruntime.codegen.language import I32, I64, Expr


def _spans(k: Task, position: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
    entries = [k.pointer(f"spans{axis}", I64) + 2 * coordinate for axis, coordinate in enumerate(position)]
    return [(entry[0], entry[1]) for entry in entries]


@contextlib.contextmanager
def _box(k: Task, spans: Sequence[tuple[Expr, Expr]]) -> Iterator[list[Expr]]:
    with contextlib.ExitStack() as loops:
        yield [loops.enter_context(k.loop(first, stop)) for first, stop in spans]


def _number(k: Task, cell: Sequence[Expr]) -> Expr:
    return k.dot(cell, k.sizes("numbering", len(cell))).to(I32)


@dataclass(frozen=True)
class FirstMaximum(RowKernel):
    """The number of the cell that wins each window: its first NaN, or else its first maximum.

    Arguments: `x` with `x_strides`, and `numbering`, the strides by which an image's cells are numbered.
    """

    dtype: np.dtype

    def reader(self, k: Task, coordinates: Sequence[Expr]) -> Reader:
        spans, strides = _spans(k, coordinates[1:]), k.sizes("x_strides", self.rank - 1)

        def read(channel: Expr, mask: Expr | None) -> Expr:
            best = k.variable(k.constant(-math.inf, self.dtype, self.lanes))
            winner = k.variable(_number(k, [first for first, _ in spans]).splat(self.lanes))
            with _box(k, spans) as cell:
                place = k.pointer("x", self.dtype) + (k.dot([coordinates[0], *cell], strides) + channel)
                value, so_far = place.load(self.lanes, mask), best.value
                wins = ~(value <= so_far) & so_far.equals(so_far)
                best.value, winner.value = k.select(wins, value, so_far), k.select(wins, _number(k, cell), winner.value)
            return winner.value

        return read


@dataclass(frozen=True)
class RouteToMaxima(RowKernel):
    """For each cell, the sum of dY over the windows that it wins.

    Arguments: `dy` and `marks`, with their `_strides`. A window's mark is its winner's number under `numbering`, or
    with `all_ties` its maximum, which is compared with `x`.
    """

    dtype: np.dtype
    all_ties: bool

    def reader(self, k: Task, coordinates: Sequence[Expr]) -> Reader:
        spans = _spans(k, coordinates[1:])

        def read(channel: Expr, mask: Expr | None) -> Expr:
            def load(name: str, dtype: np.dtype, position: Sequence[Expr]) -> Expr:
                offset = k.dot([coordinates[0], *position], k.sizes(f"{name}_strides", self.rank - 1))
                return (k.pointer(name, dtype) + (offset + channel)).load(self.lanes, mask)

            own = load("x", self.dtype, coordinates[1:]) if self.all_ties else _number(k, coordinates[1:])
            total = k.variable(k.constant(0, self.dtype, self.lanes))
            with _box(k, spans) as window:
                wins = load("marks", own.dtype, window).equals(own)
                if self.all_ties:
                    wins |= own.differs(own)
                total.value += k.select(wins, load("dy", self.dtype, window), 0)
            return total.value

        return read
