"""Windows over channels-last images, one channel to a lane: pooling, and convolution in groups of few channels."""

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from opruntime.codegen.arguments import P, S
from opruntime.codegen.fusion import Evaluator, FusedArguments, Fusion
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.kinds.borders import BorderArguments, is_not_finite, redo_border
from opruntime.codegen.kinds.transpose import joined
from opruntime.codegen.language import I64, Expr, Pointer
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import (
    BoundCut,
    Count,
    Schedule,
    UnitCut,
    ceil_divide,
    own_units,
    share_evenly,
    task_count,
)
from opruntime.kernels.geometry import Window

PIXELS = 4  # neighbours along the last spatial axis share their loads
WIDEST_UNROLLED = 7
_SEGMENT = 128  # output pixels in one unit of work, so that a long 1-D signal is shared and its table stays small


class StencilArguments(FusedArguments[S, P]):
    """The fusion's space is (batch, spatial axes, channels), and so are the axes of x."""

    x: P
    windows: Sequence[Window]
    counts: Sequence[S]
    """The output's spatial sizes."""
    channels: S
    neutral: P
    """A row that stands in for padding."""
    weights: P
    """[inputs in a group, taps, channels], only read by the weighted kernel."""
    border: BorderArguments[S, P] | None = None


class StencilCut(UnitCut[S, P]):
    window_rows: S
    table_width: S
    part: S
    parts: S
    """Of the channels, where an image has too few rows for the threads."""


class Stencil(Kernel):
    """Each segment of an output row first lists the address of every pixel that it reads, so borders need no code."""

    combine: Literal["weighted", "sum", "largest"]
    dtype: np.dtype
    lanes: int
    """The machine's, or a multiple of them that divides the channels."""
    fusion: Fusion
    rank: int
    unrolled: tuple[int, int, int] | None
    """The last axis's size, stride and dilation, where they are small enough to unroll."""
    mends_border: bool = False
    """For an adjoint whose weights may not be finite: see borders.py."""
    group: tuple[int, int] = (1, 1)
    """The input and the output channels of one. A vector holds the outputs of whole groups."""

    def emit(self, k: Task) -> None:
        args = k.arguments(StencilArguments)
        lanes, counts = self.lanes, args.counts[: self.rank]
        evaluator, table = Evaluator(k, self.fusion, lanes), k.scratch.of(I64)
        segments = (counts[-1] + _SEGMENT - 1) // _SEGMENT
        cut = k.cut(StencilCut)
        with k.walk(*own_units(k), [k.index(0), *counts[:-1], segments, cut.parts]) as (_, (*position, segment, part)):
            first, last = k.share(counts[-1], k.index(_SEGMENT), segment)
            self._list_pixels(k, table, position, first, last)
            results = evaluator.rows(position)
            with k.loop(first, last, PIXELS) as pixel:
                entries = table + (pixel - first) * args.windows[self.rank - 1].stride
                totals = k.array(PIXELS * lanes, self.dtype)

                def vector(channel: Expr, mask: Expr | None) -> None:
                    for i, total in enumerate(self._windows(k, entries, channel, mask)):
                        (totals + i * lanes).store(total)
                    if self.mends_border and args.border:
                        is_spoiled = is_not_finite(totals.load(lanes))
                        with k.when(is_spoiled, rarely=True), k.loop(0, k.at_most(last - pixel, PIXELS)) as j:
                            channels = k.at_most(args.channels - channel, lanes)
                            redo_border(k, args.border, [*position, pixel + j], channel, channels, totals + j * lanes)
                    with k.loop(0, k.at_most(last - pixel, PIXELS)) as j:
                        rows = evaluator.rows([pixel + j], results, self.rank)
                        evaluator.apply(rows, channel, mask, (totals + j * lanes).load(lanes))

                if lanes == k.machine.lanes(self.dtype):
                    k.vectors(*k.share(args.channels, cut.part, part), lanes, vector)
                else:
                    with k.loop(*k.share(args.channels, cut.part, part), lanes) as channel:
                        vector(channel, None)

    def _list_pixels(self, k: Task, table: Pointer, position: list[Expr], first: Expr, last: Expr) -> None:
        args, cut = k.arguments(StencilArguments), k.cut(StencilCut)
        lanes, x = k.machine.lanes(I64), args.x.of(self.dtype)
        lengths, sizes, strides, dilations, begins = (
            [getattr(window, name) for window in args.windows[: self.rank]]
            for name in ("length", "size", "stride", "dilation", "begin")
        )
        x_strides = args.x.strides[: self.rank + 1]
        width = (last - first + PIXELS - 2) * strides[-1] + (sizes[-1] - 1) * dilations[-1] + 1
        with k.walk(k.index(0), cut.window_rows, sizes[:-1]) as (row, taps), k.loop(0, width, lanes) as column:
            cells = [o * s + tap * d - b for o, s, tap, d, b in zip(position[1:], strides, taps, dilations, begins)]
            cells.append(k.vector(range(lanes), I64) + (first * strides[-1] - begins[-1] + column))
            addresses = x.address + k.dot([position[0], *cells], x_strides) * self.dtype.itemsize
            for cell, length in zip(cells, lengths):
                addresses = k.select(cell.within(length), addresses, args.neutral.of(self.dtype).address)
            (table + (row * cut.table_width + column)).store(addresses)

    def _windows(self, k: Task, entries: Pointer, channel: Expr, mask: Expr | None) -> list[Expr]:
        """One vector of channels for each of PIXELS neighbouring windows."""
        args, cut = k.arguments(StencilArguments), k.cut(StencilCut)
        lanes, last = self.lanes, args.windows[self.rank - 1]
        start = k.constant(-math.inf if self.combine == "largest" else 0, self.dtype, lanes)
        totals = [k.variable(start) for _ in range(PIXELS)]
        size, stride, dilation = self.unrolled or (last.size, last.stride, last.dilation)
        cell_at = self._cell_reader(k, channel, mask)

        def take(row: Expr, member: int, taps: Sequence[Any]) -> None:
            """Each cell is loaded once, for all the windows that hold it."""
            listed, first = entries + row * cut.table_width, (member * cut.window_rows + row) * size
            readers, weights = collections.defaultdict(list), {}
            for (index, tap), pixel in itertools.product(enumerate(taps), range(PIXELS)):
                readers[tap * dilation + pixel * stride].append((index, totals[pixel]))
            for column in sorted(readers) if isinstance(size, int) else readers:
                cell = cell_at(k.at(listed[column], self.dtype), member)
                for index, total in readers[column]:
                    if self.combine == "weighted":
                        if index not in weights:
                            place = args.weights.of(self.dtype) + ((first + taps[index]) * args.channels + channel)
                            weights[index] = place.load(lanes, mask)
                        total.value = k.fma(cell, weights[index], total.value)
                    elif self.combine == "sum":
                        total.value += cell
                    else:
                        total.value = k.select(cell.differs(cell), cell, k.at_least(total.value, cell))

        with k.loop(0, cut.window_rows) as row:
            for member in range(self.group[0]):
                if isinstance(size, int):
                    take(row, member, range(size))
                else:
                    with k.loop(0, size) as tap:
                        take(row, member, [tap])
        return [total.value for total in totals]

    def _cell_reader(self, k: Task, channel: Expr, mask: Expr | None) -> Callable[[Pointer, int], Expr]:
        """From a pixel and a place in a group, the vector that has in each lane that input of the lane's group."""
        lanes, (inputs, outputs) = self.lanes, self.group
        if inputs == outputs == 1:
            return lambda pixel, _: (pixel + channel).load(lanes, mask)
        first, count = channel // outputs * inputs, lanes // outputs * inputs
        if outputs == k.machine.lanes(self.dtype):
            starts = range(0, count, inputs)
            return lambda pixel, member: joined([pixel[first + (at + member)].splat(outputs) for at in starts])
        if mask is not None:
            mask = k.first_lanes(k.arguments(StencilArguments).channels // outputs * inputs - first, count)
        return lambda pixel, member: (
            (pixel + first).load(count, mask).shuffle([lane // outputs * inputs + member for lane in range(lanes)])
        )


class StencilSchedule(Schedule):
    kernel: Stencil
    rows: Count
    count: Count
    """The output's rows, and the pixels in each."""
    channels: Count
    window_rows: Count
    stride: int
    span: Count
    """Both are along a row."""

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        lanes = self.kernel.lanes
        pixels, vectors = min(self.count, _SEGMENT), ceil_divide(self.channels, lanes)
        cycles = pixels * vectors * (self.window_rows * 3 * self.kernel.group[0] + self.kernel.fusion.cycles)
        width = (pixels + PIXELS) * self.stride + self.span + machine.lanes(I64)
        segments = self.rows * ceil_divide(self.count, _SEGMENT)
        busy = min(threads, task_count(segments * cycles, threads))
        part = vectors if segments >= 2 * busy - 1 else ceil_divide(vectors, ceil_divide(4 * busy, segments))
        parts = ceil_divide(vectors, part)
        units = share_evenly(threads, segments * parts, cycles / parts, self.window_rows * width * 8)
        return StencilCut(
            **vars(units), window_rows=self.window_rows, table_width=width, part=part * lanes, parts=parts
        )
