"""MaxPool's gradient over channels-last images. Each input cell collects from its windows, so tasks never collide.

Both kernels work over (batch, spatial axes, channels).
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from opruntime.codegen.arguments import Address, P, S
from opruntime.codegen.kernel import Task
from opruntime.codegen.kinds.rows import Reader, RowArguments, RowKernel
from opruntime.codegen.language import I32, I64, Expr
from opruntime.codegen.schedules import (
    Recipe,
)
from opruntime.kernels.geometry import Window


class WindowArguments(RowArguments[S, P]):
    x: P
    spans: Sequence[P]
    """For each position on each spatial axis, the first and the stop of those that it meets in the other image."""
    numbering: Sequence[S]
    """The strides by which an image's cells are numbered."""


class RoutingArguments(WindowArguments[S, P]):
    dy: P
    marks: P


class CellsOfWindows(Recipe):
    window: Window

    def make(self) -> np.ndarray:
        w = self.window
        return (np.arange(w.count)[:, None] * w.stride - w.begin + [0, w.size]).clip(0, w.length)


class WindowsOfCells(Recipe):
    window: Window

    def make(self) -> np.ndarray:
        w = self.window
        return ((np.arange(w.length)[:, None] + w.begin - [w.size, 0]) // w.stride + 1).clip(0, w.count)


def _spans(k: Task, position: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
    args = k.arguments(WindowArguments)
    entries = [args.spans[axis].of(I64) + 2 * coordinate for axis, coordinate in enumerate(position)]
    return [(entry[0], entry[1]) for entry in entries]


@contextlib.contextmanager
def _box(k: Task, spans: Sequence[tuple[Expr, Expr]]) -> Iterator[list[Expr]]:
    with contextlib.ExitStack() as loops:
        yield [loops.enter_context(k.loop(first, stop)) for first, stop in spans]


def _number(k: Task, cell: Sequence[Expr]) -> Expr:
    args = k.arguments(WindowArguments)
    return k.dot(cell, args.numbering[: len(cell)]).to(I32)


class FirstMaximum(RowKernel):
    """The number of the cell that wins each window: its first NaN, or else its first maximum."""

    dtype: np.dtype

    def reader(self, k: Task, coordinates: Sequence[Expr]) -> Reader:
        args = k.arguments(WindowArguments)
        spans, strides = _spans(k, coordinates[1:]), args.x.strides[: self.rank - 1]

        def read(channel: Expr, mask: Expr | None) -> Expr:
            best = k.variable(k.constant(-math.inf, self.dtype, self.lanes))
            winner = k.variable(_number(k, [first for first, _ in spans]).splat(self.lanes))
            with _box(k, spans) as cell:
                place = args.x.of(self.dtype) + (k.dot([coordinates[0], *cell], strides) + channel)
                value, so_far = place.load(self.lanes, mask), best.value
                wins = ~(value <= so_far) & so_far.equals(so_far)
                best.value, winner.value = k.select(wins, value, so_far), k.select(wins, _number(k, cell), winner.value)
            return winner.value

        return read


class RouteToMaxima(RowKernel):
    """For each cell, the sum of dY over the windows that it wins.

    A window's mark is its winner's number, or with `all_ties` its maximum, which is compared with `x`.
    """

    dtype: np.dtype
    all_ties: bool

    def reader(self, k: Task, coordinates: Sequence[Expr]) -> Reader:
        args = k.arguments(RoutingArguments)
        spans = _spans(k, coordinates[1:])

        def read(channel: Expr, mask: Expr | None) -> Expr:
            def load(image: Address, dtype: np.dtype, position: Sequence[Expr]) -> Expr:
                offset = k.dot([coordinates[0], *position], image.strides[: self.rank - 1])
                return (image.of(dtype) + (offset + channel)).load(self.lanes, mask)

            own = load(args.x, self.dtype, coordinates[1:]) if self.all_ties else _number(k, coordinates[1:])
            total = k.variable(k.constant(0, self.dtype, self.lanes))
            with _box(k, spans) as window:
                wins = load(args.marks, own.dtype, window).equals(own)
                if self.all_ties:
                    wins |= own.differs(own)
                total.value += k.select(wins, load(args.dy, self.dtype, window), 0)
            return total.value

        return read
