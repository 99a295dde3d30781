"""The steps of an RNN, GRU or LSTM: the matrix tile multiplies the hidden state, and the gates follow at once.

A task takes some rows of the batch through every step of one direction, so no thread ever waits for another.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from opruntime.codegen import functions
from opruntime.codegen.arguments import Address, Arguments, P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.kinds.tile import Tile
from opruntime.codegen.language import F32, I32, I64, Expr, Pointer
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import (
    BoundCut,
    Count,
    Cut,
    Schedule,
    ceil_divide,
    task_count,
)
from opruntime.codegen.structs import Struct

ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "Sigmoid": functions.sigmoid,
    "Tanh": functions.tanh,
    "Relu": lambda x: x.k.at_least(x, 0),
}
_PLANES = 4  # of scratch, each [rows, pitch]: the hidden state before and after a step, and two for the cell's own use
_MOST_ROWS = 64  # in a task, so that its states stay in cache beside the weights


class RecurrenceArguments(Arguments[S, P]):
    """Each tensor is contiguous along its last axis, which the comments leave out."""

    tile: S
    steps: S
    batch: S
    hidden: S
    backwards_from: S
    """The first direction that runs backwards."""
    projected: P
    y: P
    """Both are [direction, step, row]."""
    initial: Sequence[P]
    final: Sequence[P]
    """For each state, [direction, row]."""
    weights: P
    """Packed, as [direction, gate, panel]."""
    bias: P
    """[direction]: what a linear GRU adds before its reset."""
    lengths: P
    """Dense, and only read with `has_lengths`."""


class RecurrenceCut(Cut[S, P]):
    block: S
    blocks: S
    panels: S
    pitch: S
    tile_rows: S


class Recurrence(Kernel):
    tile: Tile
    cell: Literal["rnn", "lstm", "gru", "linear_gru"]
    activations: tuple[str, ...]
    has_lengths: bool

    def emit(self, k: Task) -> None:
        _Emitter(k, self).emit()


class RecurrenceSchedule(Schedule):
    tile: Tile
    directions: Count
    steps: Count
    batch: Count
    hidden: Count

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        """Every task reads all the weights at every step, so there are only as many as keep the threads busy."""
        directions, batch, hidden = self.directions, self.batch, self.hidden
        cycles = directions * self.steps * batch * hidden * hidden / self.tile.lanes
        shares = ceil_divide(min(threads, task_count(cycles, threads)), directions)
        block = ceil_divide(batch, shares * ceil_divide(batch, shares * _MOST_ROWS))
        blocks, panels = ceil_divide(batch, block), ceil_divide(hidden, self.tile.width)
        pitch = panels * self.tile.width + self.tile.lanes  # rows should not share their cache sets
        return RecurrenceCut(
            tasks=directions * blocks,
            scratch=_PLANES * block * pitch * F32.itemsize,
            block=block,
            blocks=blocks,
            panels=panels,
            pitch=pitch,
            tile_rows=ceil_divide(block, ceil_divide(block, self.tile.rows)),
        )


class _Spot(Struct):
    """One vector of one row. `row` counts within the task."""

    row: Expr
    column: Expr
    mask: Expr


class _Emitter:
    def __init__(self, k: Task, kernel: Recurrence) -> None:
        self.args, self.cut = k.arguments(RecurrenceArguments), k.cut(RecurrenceCut)
        self.k, self.kernel, self.lanes = k, kernel, kernel.tile.lanes
        self.direction, block = k.unravel(k.task, [0, self.cut.blocks])
        self.first_row, stop = k.share(self.args.batch, self.cut.block, block)
        self.rows = stop - self.first_row
        self.planes = [k.scratch.of(F32) + self.cut.block * self.cut.pitch * plane for plane in range(_PLANES)]
        self.activations = [ACTIVATIONS[name] for name in kernel.activations]

    def emit(self) -> None:
        k, steps = self.k, self.args.steps
        even, odd, memory, _ = self.planes
        states = 2 if self.kernel.cell == "lstm" else 1
        with self._every_spot() as spot:
            if self.kernel.has_lengths:
                k.fault(~self._length(spot).within(steps + 1))
            for state, plane in enumerate([even, memory][:states]):
                self._keep(plane, spot, self._place(self.args.initial[state], spot).load(self.lanes, spot.mask))

        with k.loop(0, steps) as step:
            self.time = k.select(self.direction >= self.args.backwards_from, steps - 1 - step, step)
            self.is_odd = (step & 1).equals(1)
            self.before, self.after = k.select(self.is_odd, odd, even), k.select(self.is_odd, even, odd)
            {"rnn": self._rnn, "lstm": self._lstm, "gru": self._gru, "linear_gru": self._linear_gru}[self.kernel.cell]()

        with self._every_spot() as spot:
            for state, plane in enumerate([k.select((steps & 1).equals(1), odd, even), memory][:states]):
                value = self._kept(plane, spot)
                if self.kernel.has_lengths:
                    value = k.select(self._length(spot) > 0, value, 0)
                self._place(self.args.final[state], spot).store(value, spot.mask)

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
        f, g = self.activations
        bias = self.args.bias.of(F32) + self.direction * self.args.bias.strides[0]
        with self._products(self.before, [0, 1, 2]) as (spot, (update, reset, new)):
            new = f(self._input(1, spot) + reset) * (new + (bias + spot.column).load(self.lanes, spot.mask))
            self._blend(spot, f(self._input(0, spot) + update), g(self._input(2, spot) + new))

    def _blend(self, spot: _Spot, update: Expr, new: Expr) -> None:
        self._advance(spot, new + update * (self._kept(self.before, spot) - new))

    def _advance(self, spot: _Spot, hidden: Expr) -> None:
        self._keep(self.after, spot, self._if_running(spot, hidden, self._kept(self.before, spot)))
        self._place(self.args.y, spot, self.time).store(self._if_running(spot, hidden, 0), spot.mask)

    # Loops

    @contextlib.contextmanager
    def _products(self, state: Pointer, gates: Sequence[int]) -> Iterator[tuple[_Spot, list[Expr]]]:
        """A loop over every spot, with the state's products with these gates' weights."""
        k, tile, hidden, panels = self.k, self.kernel.tile, self.args.hidden, self.cut.panels
        table, sums = k.array(tile.rows, I64), [k.array(tile.rows * tile.width, F32) for _ in gates]
        with k.loop(0, panels) as turn, k.loop(0, self.rows, self.cut.tile_rows) as first:
            # Going to and fro starts each step with the weights that are still in cache.
            panel = k.select(self.is_odd, panels - 1 - turn, turn)
            count, start = k.at_most(self.rows - first, self.cut.tile_rows), panel * tile.width
            with k.loop(0, count) as row:
                table[row] = (state + (first + row) * self.cut.pitch).address
            for gate, place in zip(gates, sums):
                weights = self.args.weights.of(F32) + k.dot(
                    [self.direction, gate, panel], self.args.weights.strides[:3]
                )
                k.call(self.args.tile, count, place, 0, table, 0, 1, 0, F32.itemsize, hidden, weights, table, 0)
            with k.loop(0, count) as row, k.loop(0, k.at_most(hidden - start, tile.width), self.lanes) as offset:
                products = [(place + (row * tile.width + offset)).load(self.lanes) for place in sums]
                yield self._spot(first + row, start + offset), products

    @contextlib.contextmanager
    def _every_spot(self) -> Iterator[_Spot]:
        with self.k.loop(0, self.rows) as row, self.k.loop(0, self.args.hidden, self.lanes) as column:
            yield self._spot(row, column)

    def _spot(self, row: Expr, column: Expr) -> _Spot:
        return _Spot(row, column, self.k.first_lanes(self.args.hidden - column, self.lanes))

    # Memory

    def _place(self, tensor: Address, spot: _Spot, *time: Expr) -> Pointer:
        k, coordinates = self.k, [self.direction, *time, self.first_row + spot.row]
        return tensor.of(F32) + (k.dot(coordinates, tensor.strides[: len(coordinates)]) + spot.column)

    def _input(self, gate: int, spot: _Spot) -> Expr:
        return (self._place(self.args.projected, spot, self.time) + gate * self.args.hidden).load(self.lanes, spot.mask)

    def _kept(self, plane: Pointer, spot: _Spot) -> Expr:
        return (plane + (spot.row * self.cut.pitch + spot.column)).load(self.lanes)

    def _keep(self, plane: Pointer, spot: _Spot, value: Expr) -> None:
        (plane + (spot.row * self.cut.pitch + spot.column)).store(value)

    def _length(self, spot: _Spot) -> Expr:
        return self.args.lengths.of(I32)[self.first_row + spot.row].to(I64)

    def _if_running(self, spot: _Spot, value: Expr, otherwise: Any) -> Expr:
        """Past its length a row holds its states, so going backwards it starts there."""
        return self.k.select(self.time < self._length(spot), value, otherwise) if self.kernel.has_lengths else value
