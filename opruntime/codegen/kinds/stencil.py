"""Windows over channels-last images, one channel to a lane: depthwise convolution, and max and average pooling."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from opruntime.codegen.formula import Evaluator, Formula
from opruntime.codegen.kernel import Kernel, Task, ceil_divide, share_evenly
from opruntime.codegen.language import I64, Expr, Pointer
from opruntime.codegen.machine import Machine

PIXELS = 4  # neighbours along the last spatial axis share their loads
WIDEST_UNROLLED = 7
_SEGMENT = 128  # output pixels in one unit of work, so that a long 1-D signal is shared and its table stays small


@dataclass(frozen=True)
class Stencil(Kernel):
    """Arguments: `x` with `x_strides` (batch, then spatial); for each spatial axis `lengths`, `counts`, `window`,
    `strides`, `dilations` and `begins`; `channels`; `neutral`, a row that stands in for padding; `weights` as
    [taps, channels]; and the formula's, over (batch, spatial axes, channels).

    Each stretch of an output row first lists the address of every input pixel that it reads, so borders need no code.
    """

    combine: Literal["weighted", "sum", "largest"]
    dtype: np.dtype
    formula: Formula
    rank: int
    unrolled: tuple[int, int, int] | None
    """The last axis's size, stride and dilation, where they are small enough to unroll."""

    def emit(self, k: Task) -> None:
        lanes, counts = k.machine.lanes(self.dtype), k.sizes("counts", self.rank)
        evaluator, table = Evaluator(k, self.formula, lanes), k.scratch.of(I64)
        segments = (counts[-1] + _SEGMENT - 1) // _SEGMENT
        units = k.share(k.size("units"), k.size("block"))
        with k.walk(*units, [k.index(0), *counts[:-1], segments]) as (_, (*position, segment)):
            first, last = k.share(counts[-1], k.index(_SEGMENT), segment)
            self._list_pixels(k, table, position, first, last)
            results = evaluator.rows(position)
            with k.loop(first, last, PIXELS) as pixel:
                entries = table + (pixel - first) * k.size("strides", self.rank - 1)
                totals = k.array(PIXELS * lanes, self.dtype)

                def vector(channel: Expr, mask: Expr | None) -> None:
                    for i, total in enumerate(self._windows(k, entries, channel, mask)):
                        (totals + i * lanes).store(total)
                    with k.loop(0, k.at_most(last - pixel, PIXELS)) as j:
                        rows = evaluator.rows([pixel + j], results, self.rank)
                        evaluator.apply(rows, channel, mask, (totals + j * lanes).load(lanes))

                k.vectors(0, k.size("channels"), lanes, vector)

    def _list_pixels(self, k: Task, table: Pointer, position: list[Expr], first: Expr, last: Expr) -> None:
        lanes, x = k.machine.lanes(I64), k.pointer("x", self.dtype)
        lengths, sizes, strides, dilations, begins = (
            k.sizes(name, self.rank) for name in ("lengths", "window", "strides", "dilations", "begins")
        )
        x_strides = k.sizes("x_strides", self.rank + 1)
        width = (last - first + PIXELS - 2) * strides[-1] + (sizes[-1] - 1) * dilations[-1] + 1
        with k.walk(k.index(0), k.size("window_rows"), sizes[:-1]) as (row, taps), k.loop(0, width, lanes) as column:
            cells = [o * s + tap * d - b for o, s, tap, d, b in zip(position[1:], strides, taps, dilations, begins)]
            cells.append(k.vector(range(lanes), I64) + (first * strides[-1] - begins[-1] + column))
            addresses = x.address + k.dot([position[0], *cells], x_strides) * self.dtype.itemsize
            for cell, length in zip(cells, lengths):
                addresses = k.select(cell.within(length), addresses, k.pointer("neutral", self.dtype).address)
            (table + (row * k.size("table_width") + column)).store(addresses)

    def _windows(self, k: Task, entries: Pointer, channel: Expr, mask: Expr | None) -> list[Expr]:
        """One vector of channels for each of PIXELS neighbouring windows."""
        lanes, last = k.machine.lanes(self.dtype), self.rank - 1
        start = k.constant(-math.inf if self.combine == "largest" else 0, self.dtype, lanes)
        totals = [k.variable(start) for _ in range(PIXELS)]
        size, stride, dilation = self.unrolled or (k.size(name, last) for name in ("window", "strides", "dilations"))
        with k.loop(0, k.size("window_rows")) as row:
            listed = entries + row * k.size("table_width")
            loaded: dict[Any, Expr] = {}

            def take(tap: Any) -> None:
                if self.combine == "weighted":
                    place = k.pointer("weights", self.dtype) + ((row * size + tap) * k.size("channels") + channel)
                    weight = place.load(lanes, mask)
                for pixel, total in enumerate(totals):
                    column = tap * dilation + pixel * stride
                    if column not in loaded:
                        loaded[column] = (k.at(listed[column], self.dtype) + channel).load(lanes, mask)
                    cell = loaded[column]
                    if self.combine == "weighted":
                        total.value = k.fma(cell, weight, total.value)
                    elif self.combine == "sum":
                        total.value += cell
                    else:
                        total.value = k.select(cell.differs(cell), cell, k.at_least(total.value, cell))

            if isinstance(size, int):
                for unrolled_tap in range(size):
                    take(unrolled_tap)
            else:
                with k.loop(0, size) as tap:
                    take(tap)
        return [total.value for total in totals]

    def schedule(
        self,
        machine: Machine,
        threads: int,
        rows: int,
        count: int,
        channels: int,
        window_rows: int,
        stride: int,
        span: int,
    ) -> dict[str, Any]:
        pixels = min(count, _SEGMENT)
        cycles = pixels * ceil_divide(channels, machine.lanes(self.dtype)) * (window_rows * 3 + self.formula.cycles)
        width = (pixels + PIXELS) * stride + span + machine.lanes(I64)
        tasks = share_evenly(machine, threads, rows * ceil_divide(count, _SEGMENT), cycles)
        return {**tasks, "scratch": window_rows * width * 8, "table_width": width, "window_rows": window_rows}
