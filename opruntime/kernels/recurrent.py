"""RNN, GRU and LSTM.

Each cell is written once, in Python's operators and a few `Primitives`, so it both runs on arrays and builds a graph.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opruntime.errors import Error
from opruntime.kernels import blas, memory

_THREADED_STEP = 1 << 23  # multiplications in one step from which sharing it among threads pays
_LONG_RUN = 1 << 20  # multiplications in all steps from which holding off BLAS's own threads is worth its cost


class Activation(NamedTuple):
    name: str
    alpha: float = 0.0
    beta: float = 0.0
    clip: float | None = None
    """A bound on its input."""


class Primitives(NamedTuple):
    """What a cell needs besides arithmetic. Every matrix is [batch, features]."""

    matmul: Callable[[Any, Any], Any]
    transpose: Callable[[Any], Any]
    split: Callable[[Any, Sequence[Any]], Sequence[Any]]
    """(x, sizes) -> parts of the last axis."""
    activate: Callable[[Any, Activation], Any]
    gates: Callable[[Any, Any, int, Activation], Sequence[Any]]
    """(x, size, count, activation) -> that many parts of the last axis, each activated."""


@dataclass(frozen=True)
class Direction:
    """The weights and settings of one direction."""

    size: Any
    w: Any
    r: Any
    bias: Any
    peepholes: Any
    activations: Sequence[Activation]
    backwards: bool
    variant: bool
    """An LSTM's input_forget, or a GRU's linear_before_reset."""


Step: TypeAlias = Callable[..., tuple[Any, ...]]
"""(projected input, *states) -> the next states, the hidden one first."""

Cell: TypeAlias = Callable[[Primitives, Direction], tuple[Any, Step]]
"""Prepares a direction: gives the bias to add to the input's projection, or None, and the step."""


def _biases(ops: Primitives, direction: Direction, gates: int) -> Sequence[Any]:
    return (None, None) if direction.bias is None else ops.split(direction.bias, [gates * direction.size] * 2)


def _summed_bias(ops: Primitives, direction: Direction, gates: int) -> Any:
    of_input, of_hidden = _biases(ops, direction, gates)
    return None if of_input is None else of_input + of_hidden


def rnn_cell(ops: Primitives, direction: Direction) -> tuple[Any, Step]:
    r, (f,) = ops.transpose(direction.r), direction.activations
    return _summed_bias(ops, direction, 1), lambda x, hidden: (ops.activate(x + ops.matmul(hidden, r), f),)


def gru_cell(ops: Primitives, direction: Direction) -> tuple[Any, Step]:
    size, r, (f, g) = direction.size, ops.transpose(direction.r), direction.activations
    parts = [2 * size, size]
    if direction.variant:
        input_bias, hidden_bias = _biases(ops, direction, 3)

        def linear_before_reset(x: Any, hidden: Any) -> tuple[Any, ...]:
            recurrence = ops.matmul(hidden, r)
            x_gates, x_new = ops.split(x, parts)
            h_gates, h_new = ops.split(recurrence if hidden_bias is None else recurrence + hidden_bias, parts)
            update, reset = ops.gates(x_gates + h_gates, size, 2, f)
            new = ops.activate(x_new + reset * h_new, g)
            return (new + update * (hidden - new),)

        return input_bias, linear_before_reset

    r_gates, r_new = ops.split(r, parts)

    def reset_first(x: Any, hidden: Any) -> tuple[Any, ...]:
        x_gates, x_new = ops.split(x, parts)
        update, reset = ops.gates(x_gates + ops.matmul(hidden, r_gates), size, 2, f)
        new = ops.activate(x_new + ops.matmul(reset * hidden, r_new), g)
        return (new + update * (hidden - new),)

    return _summed_bias(ops, direction, 3), reset_first


def lstm_cell(ops: Primitives, direction: Direction) -> tuple[Any, Step]:
    size, r, (f, g, h) = direction.size, ops.transpose(direction.r), direction.activations
    h = h._replace(clip=None)  # as in ONNX Runtime, only the gates are clipped

    def next_cell(cell: Any, enter: Any, forget: Any, new: Any) -> Any:
        return (1 - enter if direction.variant else forget) * cell + enter * ops.activate(new, g)

    def plain(x: Any, hidden: Any, cell: Any) -> tuple[Any, ...]:
        gates, new = ops.split(x + ops.matmul(hidden, r), [3 * size, size])
        enter, leave, forget = ops.gates(gates, size, 3, f)
        cell = next_cell(cell, enter, forget, new)
        return leave * ops.activate(cell, h), cell

    if direction.peepholes is None:
        return _summed_bias(ops, direction, 4), plain

    p_enter, p_leave, p_forget = ops.split(direction.peepholes, [size] * 3)

    def peeping(x: Any, hidden: Any, cell: Any) -> tuple[Any, ...]:
        enter, leave, forget, new = ops.split(x + ops.matmul(hidden, r), [size] * 4)
        cell = next_cell(cell, ops.activate(enter + p_enter * cell, f), ops.activate(forget + p_forget * cell, f), new)
        return ops.activate(leave + p_leave * cell, f) * ops.activate(cell, h), cell

    return _summed_bias(ops, direction, 4), peeping


# The primitives on arrays

_ONE = np.ones((), np.float32)  # NumPy takes an array sooner than a Python number, and a step is mostly such overhead


def _sigmoid(x: np.ndarray, *_: float) -> np.ndarray:
    y = np.negative(x)
    np.exp(y, y)
    np.add(y, _ONE, y)
    return np.reciprocal(y, y)


_FUNCTIONS: dict[str, Callable[[np.ndarray, float, float], np.ndarray]] = {
    "Sigmoid": _sigmoid,
    "Tanh": lambda x, alpha, beta: np.tanh(x),
    "Relu": lambda x, alpha, beta: np.maximum(x, 0),
    "Affine": lambda x, alpha, beta: alpha * x + beta,
    "LeakyRelu": lambda x, alpha, beta: np.where(x < 0, alpha * x, x),
    "ThresholdedRelu": lambda x, alpha, beta: np.where(x > alpha, x, 0),
    "ScaledTanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "HardSigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "Elu": lambda x, alpha, beta: np.where(x < 0, alpha * np.expm1(x), x),
    "Softsign": lambda x, alpha, beta: x / (1 + np.abs(x)),
    "Softplus": lambda x, alpha, beta: np.logaddexp(x, 0),
}


def _activate(x: np.ndarray, activation: Activation) -> np.ndarray:
    name, alpha, beta, clip = activation
    return _FUNCTIONS[name](x if clip is None else np.clip(x, -clip, clip), alpha, beta)


def _split(x: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    return [x[..., end - size : end] for size, end in zip(sizes, itertools.accumulate(sizes))]


def _gates(x: np.ndarray, size: int, count: int, activation: Activation) -> list[np.ndarray]:
    activated = _activate(x, activation)
    return [activated[:, gate * size : (gate + 1) * size] for gate in range(count)]


def run(
    cell: Cell, x: np.ndarray, directions: Sequence[Direction], initial: Sequence[Any], lengths: np.ndarray | None
) -> tuple[np.ndarray, ...]:
    """Y and the final states, for x of [steps, batch, features] and initial states of [directions, batch, size].

    A state that is None starts at zero.
    """
    (steps, batch, _), size = x.shape, directions[0].size
    if lengths is not None and (lengths.min(initial=0) < 0 or lengths.max(initial=0) > steps):
        raise Error(f"sequence_lens must be from 0 to {steps}, but reaches from {lengths.min()} to {lengths.max()}")
    y = memory.empty((steps, len(directions), batch, size), x.dtype)
    finals = [memory.empty((len(directions), batch, size), x.dtype) for _ in initial]
    work = batch * directions[0].r.size
    ops = Primitives(blas.matmul if work >= _THREADED_STEP else np.matmul, np.transpose, _split, _activate, _gates)
    with blas.single_threaded() if steps * work >= _LONG_RUN else contextlib.nullcontext():
        for index, direction in enumerate(directions):
            bias, step = cell(ops, direction)
            projected = blas.matmul(x, direction.w.T)
            if bias is not None:
                projected += bias
            states = [np.zeros((batch, size), x.dtype) if state is None else state[index] for state in initial]
            for final, state in zip(finals, _walk(step, projected, states, lengths, direction.backwards, y[:, index])):
                final[index] = state
    if lengths is not None:
        for final in finals:
            final[:, lengths == 0] = 0
    return y, *finals


def _walk(
    step: Step, projected: np.ndarray, states: Sequence[Any], lengths: np.ndarray | None, backwards: bool, y: np.ndarray
) -> Sequence[np.ndarray]:
    """Fill y, and give the last states. A row holds its states past its length, so going backwards it starts there."""
    shortest = len(y) if lengths is None else int(lengths.min(initial=len(y)))
    for time in range(len(y))[:: -1 if backwards else 1]:
        stepped = step(projected[time], *states)
        if lengths is None or time < shortest:
            y[time], states = stepped[0], stepped
        else:
            running = (time < lengths)[:, None]
            y[time] = np.where(running, stepped[0], 0)
            states = [np.where(running, new, old) for new, old in zip(stepped, states)]
    return states
