"""What the two passes share: their arguments, their tasks, and a step's products."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from opruntime.codegen import atomics, functions, lockstep
from opruntime.codegen.arguments import Address, Arguments, P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.kinds.tile import Tile
from opruntime.codegen.language import F32, I32, I64, Expr, Pointer
from opruntime.codegen.machine import CACHE_LINE, Machine
from opruntime.codegen.schedules import BoundCut, Count, Cut, Schedule, ceil_divide, task_count


class Activation(NamedTuple):
    apply: Callable[[Expr], Expr]
    chain: Callable[[Expr, Expr], Expr]
    """(its result, that result's gradient) -> its input's gradient."""


ACTIVATIONS = {
    "Sigmoid": Activation(functions.sigmoid, lambda y, dy: dy * (y * (1.0 - y))),
    "Tanh": Activation(functions.tanh, lambda y, dy: dy * (1.0 - y * y)),
    "Relu": Activation(lambda x: x.k.at_least(x, 0), lambda y, dy: y.k.select(y > 0.0, dy, 0)),
}
PLANES = 4
_SHARE_CYCLES = 4_000  # the least work in a step that is worth the wait for another thread
_MOST_ROWS = 64  # in a task, so that its states stay in cache beside the weights


class Tape(Arguments[S, P]):
    """What the forward pass keeps of each step for the backward pass, as [direction, step, row]."""

    gates: P
    """Activated. They take the place of the projected input."""
    hidden: P
    """The state before the step."""
    inner: P
    """An LSTM's cell before the step, a GRU's state after its reset, or a linear GRU's product before its reset."""


class StepsArguments(Arguments[S, P]):
    """Each tensor is contiguous along its last axis, which the comments leave out."""

    tile: S
    steps: S
    batch: S
    hidden: S
    backwards_from: S
    """The first direction that runs backwards."""
    weights: P
    """Packed, as [direction, gate, panel]."""
    lengths: P | None
    """Dense, and only read with `has_lengths`."""
    tape: Tape[S, P] | None
    planes: P
    """[direction, plane, row], in whole panels: the states between steps."""
    progress: P
    """[direction]: zeros, for `lockstep`."""


class StepsKernel(Kernel):
    tile: Tile
    cell: Literal["rnn", "lstm", "gru", "linear_gru"]
    activations: tuple[str, ...]
    has_lengths: bool
    is_ragged: bool
    """Whether a state may end inside a vector. Masked stores are slow on some processors."""


class StepsCut(Cut[S, P]):
    block: S
    blocks: S
    shares: S
    panels: S
    share_panels: S
    tile_rows: S
    yielder: S


class StepsSchedule(Schedule):
    tile: Tile
    gates: int
    directions: Count
    steps: Count
    batch: Count
    hidden: Count

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        """A task with rows of its own reads all the weights at every step, so few rows are cut by columns instead."""
        directions, batch, hidden, tile = self.directions, self.batch, self.hidden, self.tile
        panels, row_cycles = ceil_divide(hidden, tile.width), hidden * hidden / tile.lanes
        worthwhile = int(self.gates * row_cycles * ceil_divide(batch, 2) // _SHARE_CYCLES)
        shares = min(threads // directions, panels, worthwhile, lockstep.MOST_SHARES)
        if shares > 1 and batch <= tile.rows:
            block = batch
        else:
            cycles = directions * self.steps * batch * row_cycles
            shares, parts = 1, ceil_divide(min(threads, task_count(cycles, threads)), directions)
            block = ceil_divide(batch, parts * ceil_divide(batch, parts * _MOST_ROWS))
        blocks, share_panels = ceil_divide(batch, block), ceil_divide(panels, shares)
        shares = ceil_divide(panels, share_panels)
        return StepsCut(
            tasks=directions * blocks * shares,
            block=block,
            blocks=blocks,
            shares=shares,
            panels=panels,
            share_panels=share_panels,
            tile_rows=ceil_divide(block, ceil_divide(block, tile.rows)),
            yielder=atomics.yielder(),
        )


class Spot(NamedTuple):
    """One vector of one row. `row` counts within the task."""

    row: Expr
    column: Expr
    mask: Expr | None


class Stepper:
    """Writes one task."""

    def __init__(self, k: Task, kernel: StepsKernel) -> None:
        self.k, self.kernel, self.lanes = k, kernel, kernel.tile.lanes
        self.shared, self.cut = k.arguments(StepsArguments), k.cut(StepsCut)
        self.tape: Tape = self.shared.tape  # type: ignore[assignment]
        self.direction, block, share = k.unravel(k.task, [0, self.cut.blocks, self.cut.shares])
        self.first_row, stop = k.share(self.shared.batch, self.cut.block, block)
        self.rows = stop - self.first_row
        planes, progress = self.shared.planes, self.shared.progress
        self.pitch = planes.strides[2]
        first = planes.of(F32) + (self.direction * planes.strides[0] + self.first_row * self.pitch)
        self.planes = [first + planes.strides[1] * plane for plane in range(PLANES)]
        words = progress.of(I64) + self.direction * lockstep.WORDS
        self._lockstep = lockstep.Lockstep(k, words, self.cut.shares, share, self.cut.yielder)
        self.activations = [ACTIVATIONS[name] for name in kernel.activations]
        self.state_count = 2 if kernel.cell == "lstm" else 1

    # Loops

    @contextlib.contextmanager
    def steps(self, last_first: bool = False) -> Iterator[None]:
        k, steps = self.k, self.shared.steps
        is_backwards = self.direction >= self.shared.backwards_from
        with k.loop(0, steps) as step:
            self.time = k.select(~is_backwards if last_first else is_backwards, steps - 1 - step, step)
            self.is_odd = (step & 1).equals(1)
            yield

    @contextlib.contextmanager
    def every_spot(self) -> Iterator[Spot]:
        k, width = self.k, self.kernel.tile.width
        with self._own_panels() as (low, high), k.loop(0, self.rows) as row:
            stop = k.at_most(high * width, self.shared.hidden)
            with k.loop(low * width, stop, self.lanes) as column:
                yield self._spot(row, column)

    @contextlib.contextmanager
    def _own_panels(self) -> Iterator[tuple[Expr, Expr]]:
        with self._lockstep.phase() as share:
            yield self.k.share(self.cut.panels, self.cut.share_panels, share)

    @contextlib.contextmanager
    def products(
        self, left: Mapping[int, Pointer], pitch: Expr, fetched: Sequence[tuple[Address, int]] = ()
    ) -> Iterator[tuple[Spot, list[Expr]]]:
        """A loop over every spot, with the product of each gate's weights and the rows that `left` gives for it.

        `fetched` are the tensors and gates that the loop's body goes on to touch.
        """
        k, tile, hidden = self.k, self.kernel.tile, self.shared.hidden
        sums, strides = [k.array(tile.rows * tile.width, F32) for _ in left], self.shared.weights.strides[:3]
        with (
            self._own_panels() as (low, high),
            k.loop(low, high) as turn,
            k.loop(0, self.rows, self.cut.tile_rows) as first,
        ):
            # Going to and fro starts each step with the weights that are still in cache.
            panel = k.select(self.is_odd, low + high - 1 - turn, turn)
            count, start = k.at_most(self.rows - first, self.cut.tile_rows), panel * tile.width
            with k.loop(first, first + count) as row:
                for tensor, gate in fetched:
                    for offset in range(0, tile.width, CACHE_LINE // F32.itemsize):
                        self.at_step(tensor, Spot(row, start + offset, None), gate).prefetch(level=2)
            a = [rows + first * pitch for rows in left.values()]
            b = [self.shared.weights.of(F32) + k.dot([self.direction, gate, panel], strides) for gate in left]
            following = k.select(self.is_odd, -strides[2], strides[2])
            k.either(
                count.equals(1),
                lambda: self._multiply_one_row(a, b, sums),
                lambda: self._multiply_tiles(a, pitch, count, b, following, sums),
            )
            with k.loop(0, count) as row, k.loop(0, k.at_most(hidden - start, tile.width), self.lanes) as column:
                products = [(place + (row * tile.width + column)).load(self.lanes) for place in sums]
                yield self._spot(first + row, start + column), products

    def _multiply_tiles(
        self, a: list[Pointer], pitch: Expr, count: Expr, b: list[Pointer], following: Expr, sums: list[Pointer]
    ) -> None:
        k, tile, item = self.k, self.kernel.tile, F32.itemsize
        table = k.array(tile.rows, I64)
        with k.loop(0, count) as row:
            table[row] = (row * pitch) * item
        for rows, weights, place in zip(a, b, sums):
            operands = table, 0, 1, rows, item, self.shared.hidden, weights
            k.call(self.shared.tile, count, place, 0, *operands, weights + following, tile.width * item)

    def _multiply_one_row(self, a: list[Pointer], b: list[Pointer], sums: list[Pointer]) -> None:
        """One row of a tile has too few sums to hide the latency of their additions, so the gates go side by side."""
        k, tile, lanes = self.k, self.kernel.tile, self.lanes
        places = [(gate, offset) for gate in range(len(a)) for offset in range(0, tile.width, lanes)]
        totals = {place: k.variable(k.constant(0, F32, lanes)) for place in places}
        with k.loop(0, self.shared.hidden) as depth:
            for (gate, offset), total in totals.items():
                total.value = k.fma(a[gate][depth], (b[gate] + (depth * tile.width + offset)).load(lanes), total.value)
        for (gate, offset), total in totals.items():
            (sums[gate] + offset).store(total.value)

    def _spot(self, row: Expr, column: Expr) -> Spot:
        mask = self.k.first_lanes(self.shared.hidden - column, self.lanes) if self.kernel.is_ragged else None
        return Spot(row, column, mask)

    # Memory

    def at_row(self, tensor: Address, spot: Spot, *time: Expr) -> Pointer:
        k, coordinates = self.k, [self.direction, *time, self.first_row + spot.row]
        return tensor.of(F32) + (k.dot(coordinates, tensor.strides[: len(coordinates)]) + spot.column)

    def at_step(self, tensor: Address, spot: Spot, gate: int = 0) -> Pointer:
        return self.at_row(tensor, spot, self.time) + gate * self.shared.hidden

    def read(self, tensor: Address, spot: Spot, gate: int = 0) -> Expr:
        return self.at_step(tensor, spot, gate).load(self.lanes, spot.mask)

    def write(self, tensor: Address, spot: Spot, value: Expr, gate: int = 0) -> None:
        self.at_step(tensor, spot, gate).store(value, spot.mask)

    def kept(self, plane: Pointer, spot: Spot) -> Expr:
        return (plane + (spot.row * self.pitch + spot.column)).load(self.lanes)

    def keep(self, plane: Pointer, spot: Spot, value: Expr) -> None:
        (plane + (spot.row * self.pitch + spot.column)).store(value)

    def length(self, spot: Spot) -> Expr:
        assert self.shared.lengths is not None
        return self.shared.lengths.of(I32)[self.first_row + spot.row].to(I64)

    def if_running(self, spot: Spot, value: Expr, otherwise: Any) -> Expr:
        """Past its length a row holds its states, so going backwards it starts there."""
        return self.k.select(self.time < self.length(spot), value, otherwise) if self.kernel.has_lengths else value

    def unless_empty(self, spot: Spot, value: Expr) -> Expr:
        """The final states of a row of length 0 are zero."""
        return self.k.select(self.length(spot) > 0, value, 0) if self.kernel.has_lengths else value
