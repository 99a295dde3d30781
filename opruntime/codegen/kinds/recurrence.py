"""The steps of an RNN, GRU or LSTM: the matrix tile multiplies the hidden state, and the gates follow at once.

A task takes some rows of the batch through every step of one direction, so no thread ever waits for another.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from opruntime.codegen import functions
from opruntime.codegen.kernel import Kernel, Task, ceil_divide, task_count
from opruntime.codegen.kinds.tile import Tile
from opruntime.codegen.language import F32, I32, I64, Expr, Pointer
from opruntime.codegen.machine import Machine

ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "Sigmoid": functions.sigmoid,
    "Tanh": functions.tanh,
    "Relu": lambda x: x.k.at_least(x, 0),
}
_PLANES = 4  # of scratch, each [rows, pitch]: the hidden state before and after a step, and two for the cell's own use
_MOST_ROWS = 64  # in a task, so that its states stay in cache beside the weights


@dataclass(frozen=True)
class Recurrence(Kernel):
    """Arguments: `tile`; `steps`, `batch`, `hidden`, and `backwards_from`, the first direction that runs backwards.

    These tensors are contiguous along their last axis, and have `_strides` for the others: `projected` and `y` as
    [direction, step, row], and `initial<state>` and `final<state>` as [direction, row]. `weights` is packed, as
    [direction, gate, panel]. `bias`, as [direction], is what a linear GRU adds before its reset. `lengths` is dense.
    """

    tile: Tile
    cell: Literal["rnn", "lstm", "gru", "linear_gru"]
    activations: tuple[str, ...]
    has_lengths: bool

    def emit(self, k: Task) -> None:
        _Emitter(k, self).emit()

    def schedule(
        self, machine: Machine, threads: int, directions: int, steps: int, batch: int, hidden: int
    ) -> dict[str, Any]:
        """Every task reads all the weights at every step, so there are only as many as keep the threads busy."""
        cycles = directions * steps * batch * hidden * hidden / self.tile.lanes
        shares = ceil_divide(min(threads, task_count(cycles, threads)), directions)
        block = ceil_divide(batch, shares * ceil_divide(batch, shares * _MOST_ROWS))
        blocks, panels = ceil_divide(batch, block), ceil_divide(hidden, self.tile.width)
        pitch = panels * self.tile.width + self.tile.lanes  # rows should not share their cache sets
        return {
            "tasks": directions * blocks,
            "scratch": _PLANES * block * pitch * F32.itemsize,
            "block": block,
            "blocks": blocks,
            "panels": panels,
            "pitch": pitch,
            "tile_rows": ceil_divide(block, ceil_divide(block, self.tile.rows)),
        }


@dataclass(frozen=True)
class _Spot:
    """One vector of one row. `row` counts within the task."""

    row: Expr
    column: Expr
    mask: Expr


class _Emitter:
    def __init__(self, k: Task, kernel: Recurrence) -> None:
        self.k, self.kernel, self.lanes = k, kernel, kernel.tile.lanes
        self.direction, block = k.unravel(k.task, [0, k.size("blocks")])
        self.first_row, stop = k.share(k.size("batch"), k.size("block"), block)
        self.rows = stop - self.first_row
        self.planes = [k.scratch.of(F32) + k.size("block") * k.size("pitch") * plane for plane in range(_PLANES)]
        self.activations = [ACTIVATIONS[name] for name in kernel.activations]

    def emit(self) -> None:
        k, steps = self.k, self.k.size("steps")
        even, odd, memory, _ = self.planes
        states = 2 if self.kernel.cell == "lstm" else 1
        with self._every_spot() as spot:
            if self.kernel.has_lengths:
                k.fault(~self._length(spot).within(steps + 1))
            for state, plane in enumerate([even, memory][:states]):
                self._keep(plane, spot, self._place(f"initial{state}", spot).load(self.lanes, spot.mask))

        with k.loop(0, steps) as step:
            self.time = k.select(self.direction >= k.size("backwards_from"), steps - 1 - step, step)
            self.is_odd = (step & 1).equals(1)
            self.before, self.after = k.select(self.is_odd, odd, even), k.select(self.is_odd, even, odd)
            {"rnn": self._rnn, "lstm": self._lstm, "gru": self._gru, "linear_gru": self._linear_gru}[self.kernel.cell]()

        with self._every_spot() as spot:
            for state, plane in enumerate([k.select((steps & 1).equals(1), odd, even), memory][:states]):
                value = self._kept(plane, spot)
                if self.kernel.has_lengths:
                    value = k.select(self._length(spot) > 0, value, 0)
                self._place(f"final{state}", spot).store(value, spot.mask)

    # The cells

    def _rnn(self) -> None:
        (f,) = self.activations
        with self._products(self.before, [0]) as (spot, (recurrent,)):
            self._advance(spot, f(self._input(0, spot) + recurrent))

    def _lstm(self) -> None:
        (f, g, h), memory = self.activations, self.planes[2]
        with self._products(self.before, [0, 1, 2, 3]) as (spot, recurrent):
            enter, leave, forget, new = (self._input(gate, spot) + sums for gate, sums in enumerate(recurrent))
            old = self._kept(memory, spot)
            cell = f(forget) * old + f(enter) * g(new)
            self._keep(memory, spot, self._if_running(spot, cell, old))
            self._advance(spot, f(leave) * h(cell))

    def _gru(self) -> None:
        (f, g), (updates, reset_states) = self.activations, self.planes[2:]
        with self._products(self.before, [0, 1]) as (spot, (update, reset)):
            self._keep(updates, spot, f(self._input(0, spot) + update))
            self._keep(reset_states, spot, f(self._input(1, spot) + reset) * self._kept(self.before, spot))
        with self._products(reset_states, [2]) as (spot, (new,)):
            self._blend(spot, self._kept(updates, spot), g(self._input(2, spot) + new))

    def _linear_gru(self) -> None:
        k, (f, g) = self.k, self.activations
        bias = k.pointer("bias", F32) + self.direction * k.size("bias_strides", 0)
        with self._products(self.before, [0, 1, 2]) as (spot, (update, reset, new)):
            new = f(self._input(1, spot) + reset) * (new + (bias + spot.column).load(self.lanes, spot.mask))
            self._blend(spot, f(self._input(0, spot) + update), g(self._input(2, spot) + new))

    def _blend(self, spot: _Spot, update: Expr, new: Expr) -> None:
        self._advance(spot, new + update * (self._kept(self.before, spot) - new))

    def _advance(self, spot: _Spot, hidden: Expr) -> None:
        self._keep(self.after, spot, self._if_running(spot, hidden, self._kept(self.before, spot)))
        self._place("y", spot, self.time).store(self._if_running(spot, hidden, 0), spot.mask)

    # Loops

    @contextlib.contextmanager
    def _products(self, state: Pointer, gates: Sequence[int]) -> Iterator[tuple[_Spot, list[Expr]]]:
        """A loop over every spot, with the state's products with these gates' weights."""
        k, tile, hidden, panels = self.k, self.kernel.tile, self.k.size("hidden"), self.k.size("panels")
        table, sums = k.array(tile.rows, I64), [k.array(tile.rows * tile.width, F32) for _ in gates]
        with k.loop(0, panels) as turn, k.loop(0, self.rows, k.size("tile_rows")) as first:
            # Going to and fro starts each step with the weights that are still in cache.
            panel = k.select(self.is_odd, panels - 1 - turn, turn)
            count, start = k.at_most(self.rows - first, k.size("tile_rows")), panel * tile.width
            with k.loop(0, count) as row:
                table[row] = (state + (first + row) * k.size("pitch")).address
            for gate, place in zip(gates, sums):
                weights = k.pointer("weights", F32) + k.dot(
                    [self.direction, gate, panel], k.sizes("weights_strides", 3)
                )
                k.call(k.size("tile"), count, place, 0, table, 0, 1, 0, F32.itemsize, hidden, weights, table, 0)
            with k.loop(0, count) as row, k.loop(0, k.at_most(hidden - start, tile.width), self.lanes) as offset:
                products = [(place + (row * tile.width + offset)).load(self.lanes) for place in sums]
                yield self._spot(first + row, start + offset), products

    @contextlib.contextmanager
    def _every_spot(self) -> Iterator[_Spot]:
        with self.k.loop(0, self.rows) as row, self.k.loop(0, self.k.size("hidden"), self.lanes) as column:
            yield self._spot(row, column)

    def _spot(self, row: Expr, column: Expr) -> _Spot:
        return _Spot(row, column, self.k.first_lanes(self.k.size("hidden") - column, self.lanes))

    # Memory

    def _place(self, name: str, spot: _Spot, *time: Expr) -> Pointer:
        k, coordinates = self.k, [self.direction, *time, self.first_row + spot.row]
        return k.pointer(name, F32) + (k.dot(coordinates, k.sizes(f"{name}_strides", len(coordinates))) + spot.column)

    def _input(self, gate: int, spot: _Spot) -> Expr:
        return (self._place("projected", spot, self.time) + gate * self.k.size("hidden")).load(self.lanes, spot.mask)

    def _kept(self, plane: Pointer, spot: _Spot) -> Expr:
        return (plane + (spot.row * self.k.size("pitch") + spot.column)).load(self.lanes)

    def _keep(self, plane: Pointer, spot: _Spot, value: Expr) -> None:
        (plane + (spot.row * self.k.size("pitch") + spot.column)).store(value)

    def _length(self, spot: _Spot) -> Expr:
        return self.k.pointer("lengths", I32)[self.first_row + spot.row].to(I64)

    def _if_running(self, spot: _Spot, value: Expr, otherwise: Any) -> Expr:
        """Past its length a row holds its states, so going backwards it starts there."""
        return self.k.select(self.time < self._length(spot), value, otherwise) if self.kernel.has_lengths else value
