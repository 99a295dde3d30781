"""A recurrent layer's steps in reverse, from its tape to the gradients of its gates before their activations."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from opruntime.codegen.arguments import P, S
from opruntime.codegen.kernel import Task
from opruntime.codegen.kinds.recurrence.steps import Spot, Stepper, StepsArguments, StepsKernel
from opruntime.codegen.language import Expr, Pointer

RESET_PRODUCT = 3
"""After its gates, a linear GRU gives the gradient of the product that its reset scales."""


class ReverseRecurrenceArguments(StepsArguments[S, P]):
    """All are gradients."""

    y: P
    gates: P
    """Both are [direction, step, row]."""
    final: Sequence[P]
    initial: Sequence[P]
    """For each state, [direction, row]."""


class ReverseRecurrence(StepsKernel):
    def emit(self, k: Task) -> None:
        _Backward(k, self).emit()


class _Backward(Stepper):
    """The first two planes hold the gradients of the hidden state and of an LSTM's cell."""

    def __init__(self, k: Task, kernel: ReverseRecurrence) -> None:
        super().__init__(k, kernel)
        self.args, (self.carry, self.memory) = k.arguments(ReverseRecurrenceArguments), self.planes[:2]

    def emit(self) -> None:
        states = list(enumerate(self.planes[: self.state_count]))
        with self.every_spot() as spot:
            for state, plane in states:
                final = self.at_row(self.args.final[state], spot).load(self.lanes, spot.mask)
                self.keep(plane, spot, self.unless_empty(spot, final))
        with self.steps(last_first=True):
            {"rnn": self._rnn, "lstm": self._lstm, "gru": self._gru, "linear_gru": self._linear_gru}[self.kernel.cell]()
        with self.every_spot() as spot:
            for state, plane in states:
                self.at_row(self.args.initial[state], spot).store(self.kept(plane, spot), spot.mask)

    def _rnn(self) -> None:
        with self.every_spot() as spot:
            self._give(0, spot, 0, self._incoming(spot))
            self._pass_on(self.carry, spot, self.k.constant(0, self.kernel.tile.dtype, self.lanes))
        self._add_products({0: 0})

    def _lstm(self) -> None:
        with self.every_spot() as spot:
            enter, leave, forget, new = (self.read(self.tape.gates, spot, gate) for gate in range(4))
            old, d_hidden, h = self.read(self.tape.inner, spot), self._incoming(spot), self.activations[2]
            shown = h.apply(forget * old + enter * new)
            d_cell = self.kept(self.memory, spot) + h.chain(shown, d_hidden * leave)
            for gate, gradient in enumerate([d_cell * new, d_hidden * shown, d_cell * old, d_cell * enter]):
                self._give(gate, spot, gate // 3, gradient)
            self._pass_on(self.memory, spot, d_cell * forget)
            self._pass_on(self.carry, spot, self.k.constant(0, d_cell.dtype, self.lanes))
        self._add_products({gate: gate for gate in range(4)})

    def _gru(self) -> None:
        with self.every_spot() as spot:
            self._unblend(spot)
        with self._products({2: 2}) as (spot, (d_reset_state,)):
            self._give(1, spot, 0, d_reset_state * self.read(self.tape.hidden, spot))
            share = d_reset_state * self.read(self.tape.gates, spot, 1)
            self._pass_on(self.carry, spot, self.kept(self.carry, spot) + share)
        self._add_products({0: 0, 1: 1})

    def _linear_gru(self) -> None:
        with self.every_spot() as spot:
            d_new = self._unblend(spot)
            self._give(1, spot, 0, d_new * self.read(self.tape.inner, spot))
            d_product = self.if_running(spot, d_new * self.read(self.tape.gates, spot, 1), 0)
            self.write(self.args.gates, spot, d_product, RESET_PRODUCT)
        self._add_products({0: 0, 1: 1, 2: RESET_PRODUCT})

    def _unblend(self, spot: Spot) -> Expr:
        """A GRU's last operation. It gives the gradient of the new state before its activation."""
        update, new = (self.read(self.tape.gates, spot, gate) for gate in (0, 2))
        d_hidden = self._incoming(spot)
        self._give(0, spot, 0, d_hidden * (self.read(self.tape.hidden, spot) - new))
        self._pass_on(self.carry, spot, d_hidden * update)
        # As a difference, like the NumPy tier's, so that an infinite gradient gives NaN on both.
        return self._give(2, spot, 1, self.k.fma(-d_hidden, update, d_hidden))

    def _incoming(self, spot: Spot) -> Expr:
        return self.kept(self.carry, spot) + self.read(self.args.y, spot)

    def _give(self, gate: int, spot: Spot, activation: int, gradient: Expr) -> Expr:
        """Write a gate's gradient, given that of its activated value."""
        gradient = self.activations[activation].chain(self.read(self.tape.gates, spot, gate), gradient)
        self.write(self.args.gates, spot, self.if_running(spot, gradient, 0), gate)
        return gradient

    def _pass_on(self, plane: Pointer, spot: Spot, gradient: Expr) -> None:
        self.keep(plane, spot, self.if_running(spot, gradient, self.kept(plane, spot)))

    def _products(self, written: Mapping[int, int]) -> AbstractContextManager[tuple[Spot, list[Expr]]]:
        """`written` says which of the step's gradients each gate's weights multiply."""
        first = Spot(self.k.index(0), self.k.index(0), None)
        left = {gate: self.at_step(self.args.gates, first, place) for gate, place in written.items()}
        return self.products(left, self.args.gates.strides[2])

    def _add_products(self, written: Mapping[int, int]) -> None:
        with self._products(written) as (spot, sums):
            self.keep(self.carry, spot, sum(sums, self.kept(self.carry, spot)))
