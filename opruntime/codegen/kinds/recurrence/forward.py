"""A recurrent layer's steps, from its projected input."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from opruntime.codegen.arguments import P, S
from opruntime.codegen.kernel import Task
from opruntime.codegen.kinds.recurrence.steps import Spot, Stepper, StepsArguments, StepsKernel
from opruntime.codegen.language import F32, Expr, Pointer


class RecurrenceArguments(StepsArguments[S, P]):
    projected: P
    y: P
    """Both are [direction, step, row]."""
    initial: Sequence[P]
    final: Sequence[P]
    """For each state, [direction, row]."""
    bias: P
    """[direction]: what a linear GRU adds before its reset."""


class Recurrence(StepsKernel):
    keeps_tape: bool

    def emit(self, k: Task) -> None:
        _Forward(k, self).emit()


class _Forward(Stepper):
    """The planes hold the hidden state before and after a step, and two for the cell's own use."""

    def __init__(self, k: Task, kernel: Recurrence) -> None:
        super().__init__(k, kernel)
        self.args, self.keeps_tape = k.arguments(RecurrenceArguments), kernel.keeps_tape

    def emit(self) -> None:
        k, steps = self.k, self.args.steps
        even, odd, memory, _ = self.planes
        with self.every_spot() as spot:
            if self.kernel.has_lengths:
                k.fault(~self.length(spot).within(steps + 1))
            for state, plane in enumerate([even, memory][: self.state_count]):
                self.keep(plane, spot, self.at_row(self.args.initial[state], spot).load(self.lanes, spot.mask))

        with self.steps():
            self.before, self.after = k.select(self.is_odd, odd, even), k.select(self.is_odd, even, odd)
            {"rnn": self._rnn, "lstm": self._lstm, "gru": self._gru, "linear_gru": self._linear_gru}[self.kernel.cell]()

        with self.every_spot() as spot:
            for state, plane in enumerate([k.select((steps & 1).equals(1), odd, even), memory][: self.state_count]):
                final = self.unless_empty(spot, self.kept(plane, spot))
                self.at_row(self.args.final[state], spot).store(final, spot.mask)

    def _rnn(self) -> None:
        with self._products(self.before, [0]) as (spot, (recurrent,)):
            self._advance(spot, self._gate(0, spot, 0, recurrent))

    def _lstm(self) -> None:
        memory = self.planes[2]
        with self._products(self.before, [0, 1, 2, 3]) as (spot, sums):
            enter, leave, forget, new = (self._gate(gate, spot, gate // 3, sums[gate]) for gate in range(4))
            old = self._noted(spot, self.kept(memory, spot))
            cell = forget * old + enter * new
            self.keep(memory, spot, self.if_running(spot, cell, old))
            self._advance(spot, leave * self.activations[2].apply(cell))

    def _gru(self) -> None:
        updates, reset_states = self.planes[2:]
        with self._products(self.before, [0, 1]) as (spot, (update, reset)):
            self.keep(updates, spot, self._gate(0, spot, 0, update))
            reset_state = self._gate(1, spot, 0, reset) * self.kept(self.before, spot)
            self.keep(reset_states, spot, self._noted(spot, self.if_running(spot, reset_state, 0)))
        with self._products(reset_states, [2]) as (spot, (new,)):
            self._blend(spot, self.kept(updates, spot), self._gate(2, spot, 1, new))

    def _linear_gru(self) -> None:
        bias = self.args.bias.of(F32) + self.direction * self.args.bias.strides[0]
        with self._products(self.before, [0, 1, 2]) as (spot, (update, reset, new)):
            new = self._noted(spot, new + (bias + spot.column).load(self.lanes, spot.mask))
            new = self._gate(2, spot, 1, self._gate(1, spot, 0, reset) * new)
            self._blend(spot, self._gate(0, spot, 0, update), new)

    def _products(self, state: Pointer, gates: Sequence[int]) -> AbstractContextManager[tuple[Spot, list[Expr]]]:
        fetched = [*((self.args.projected, gate) for gate in gates), (self.args.y, 0)]
        if self.keeps_tape:
            fetched += [(self.tape.hidden, 0), (self.tape.inner, 0)][: 1 + (self.kernel.cell != "rnn")]
        return self.products(dict.fromkeys(gates, state), self.pitch, fetched)

    def _gate(self, gate: int, spot: Spot, activation: int, recurrent: Expr) -> Expr:
        value = self.activations[activation].apply(self.read(self.args.projected, spot, gate) + recurrent)
        if self.keeps_tape:
            self.write(self.tape.gates, spot, value, gate)
        return value

    def _noted(self, spot: Spot, inner: Expr) -> Expr:
        if self.keeps_tape:
            self.write(self.tape.inner, spot, inner)
        return inner

    def _blend(self, spot: Spot, update: Expr, new: Expr) -> None:
        self._advance(spot, new + update * (self.kept(self.before, spot) - new))

    def _advance(self, spot: Spot, hidden: Expr) -> None:
        old = self.kept(self.before, spot)
        self.keep(self.after, spot, self.if_running(spot, hidden, old))
        self.write(self.args.y, spot, self.if_running(spot, hidden, 0))
        if self.keeps_tape:
            self.write(self.tape.hidden, spot, old)
