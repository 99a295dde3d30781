"""A recurrent layer in simpler operators: one MatMul for the whole input, then the cell, unrolled or under a Scan."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.ir import Builder, Dim, TensorType, Value
from opruntime.kernels.precision import accumulator
from opruntime.kernels.recurrent import Activation, Primitives, Step
from opruntime.ops.common import cast, int_vector, reshape, scalar, size_of
from opruntime.ops.control.bodies import close, declare
from opruntime.ops.recurrent.layer import RANKS, Inputs, Layer

MOST_UNROLLED_STEPS = 8


def is_unrolled(steps: Dim) -> bool:
    return isinstance(steps, int) and 1 <= steps <= MOST_UNROLLED_STEPS


def expand(layer: Layer, b: Builder, *values: Value | None, **attributes: Any) -> tuple[Value, ...]:
    given = Inputs(*(x and _with_rank(b, x, rank) for x, rank in zip(values, RANKS)))
    inputs = given.map(lambda x: cast(b, x, accumulator(x.dtype)))
    if attributes["layout"]:
        inputs = steps_first(b, inputs)
    x, lengths = inputs.X, inputs.sequence_lens
    size = attributes["hidden_size"] or size_of(b, inputs.R, 2)
    state_shape = int_vector(b, [size_of(b, x, 1), size])

    running = None
    if lengths is not None:
        times = b.Range(0, b.Squeeze(int_vector(b, [size_of(b, x, 0)]), [0]), 1)
        lengths = reshape(b, cast(b, lengths, np.int64), size_of(b, x, 1), 1)
        running = b.Unsqueeze(times, [1, 2]) < lengths
        x = b.Where(running, x, 0)  # so that no NaN in the padding reaches a gradient

    def start(initial: Value | None, index: int) -> Value:
        if initial is None:
            return b.Expand(scalar(b, 0, x), state_shape)
        return b.Reshape(_part(initial, index), state_shape, allowzero=1)

    results = []
    for index, direction in enumerate(layer.directions(inputs, size, attributes, _pick)):
        bias, step = layer.cell(_PRIMITIVES, direction)
        projected = x @ b.Transpose(direction.w)
        if bias is not None:
            projected = projected + bias
        sources = [projected] if running is None else [projected, running]
        initial = [start(state, index) for state in layer.initial_states(inputs)]
        y, states = (_unroll if is_unrolled(x.dims[0]) else _scan)(b, step, sources, initial, direction.backwards)
        if running is not None:
            y, states = b.Where(running, y, 0), [b.Where(lengths > 0, state, 0) for state in states]
        results.append((y, *states))

    ys, *finals = zip(*results)
    outputs = [_stack(b, ys, axis=1), *(_stack(b, states, axis=0) for states in finals)]
    if attributes["layout"]:
        outputs = batch_first(b, outputs)
    return tuple(cast(b, output, given.X.dtype) for output in outputs)


def steps_first(b: Builder, inputs: Inputs) -> Inputs:
    """Inputs of layout 1, in layout 0."""
    present = {name: x for name in ("X", "initial_h", "initial_c") if (x := getattr(inputs, name))}
    return inputs._replace(**{name: b.Transpose(x, perm=[1, 0, 2]) for name, x in present.items()})


def batch_first(b: Builder, outputs: Sequence[Value]) -> list[Value]:
    """Outputs of layout 0, in layout 1."""
    return [b.Transpose(outputs[0], perm=[2, 0, 1, 3]), *(b.Transpose(state, perm=[1, 0, 2]) for state in outputs[1:])]


def _with_rank(b: Builder, x: Value, rank: int) -> Value:
    return b.adopt(x) if x.has_rank else b.Reshape(x, b.Reshape(b.Shape(x), [rank]), allowzero=1)


def _part(x: Value, index: int) -> Value:
    return x if x.dims[0] == 1 else x[index : index + 1]


def _pick(x: Value, index: int) -> Value:
    return x.builder.Squeeze(_part(x, index), [0])


def _stack(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    parts = [b.Unsqueeze(part, [axis]) for part in parts]
    return parts[0] if len(parts) == 1 else b.Concat(*parts, axis=axis)


def _advance(b: Builder, step: Step, rows: Sequence[Value], states: Sequence[Value]) -> Sequence[Value]:
    """One step. `rows` holds the projected input and, if lengths differ, which of the batch are still running."""
    stepped = step(rows[0], *states)
    return stepped if len(rows) == 1 else [b.Where(rows[1], new, old) for new, old in zip(stepped, states)]


def _unroll(
    b: Builder, step: Step, sources: Sequence[Value], states: Sequence[Value], backwards: bool
) -> tuple[Value, Sequence[Value]]:
    order, hidden = -1 if backwards else 1, []
    for time in range(int(sources[0].dims[0]))[::order]:  # type: ignore[arg-type]
        states = _advance(b, step, [_pick(source, time) for source in sources], states)
        hidden.append(states[0])
    return _stack(b, hidden[::order], axis=0), states


def _scan(
    b: Builder, step: Step, sources: Sequence[Value], states: Sequence[Value], backwards: bool
) -> tuple[Value, Sequence[Value]]:
    body = b.subgraph("cell")
    before = [declare(body, state.type, "state") for state in states]
    rows = [declare(body, TensorType(source.dtype, source.dims[1:]), "row") for source in sources]
    after = _advance(body, step, rows, before)
    *finals, y = b.Scan(
        *states,
        *sources,
        body=close(body, [*after, after[0]]),
        num_scan_inputs=len(sources),
        scan_input_directions=[int(backwards)] * len(sources),
        scan_output_directions=[int(backwards)],
    )
    return y, finals


# The primitives on values. Each adds to its operand's Builder, which inside a step is the Scan's body.


def _split(x: Value, sizes: Sequence[int | Value]) -> Sequence[Value]:
    return x.builder.Split(x, int_vector(x.builder, sizes), axis=-1, outputs=len(sizes))


def _activate(x: Value, activation: Activation) -> Value:
    b, (name, alpha, beta, clip) = x.builder, activation
    if clip is not None:
        x = b.Clip(x, -clip, clip)
    match name:
        case "Affine":
            return alpha * x + beta
        case "ScaledTanh":
            return alpha * b.Tanh(beta * x)
        case "HardSigmoid":
            return b.HardSigmoid(x, alpha=alpha, beta=beta)
        case "LeakyRelu" | "ThresholdedRelu" | "Elu":
            return getattr(b, name)(x, alpha=alpha)
    return getattr(b, name)(x)


_PRIMITIVES = Primitives(
    matmul=lambda left, right: left @ right,
    transpose=lambda x: x.builder.Transpose(x),
    split=_split,
    activate=_activate,
    gates=lambda x, size, count, activation: [_activate(gate, activation) for gate in _split(x, [size] * count)],
)
