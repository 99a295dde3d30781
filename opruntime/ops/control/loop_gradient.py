"""Loop's gradient: one Loop records the carried values of each iteration, and a second visits them in reverse."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opruntime.ir import Builder, Graph, Node, TensorType, Value
from opruntime.ir.registry import as_tuple
from opruntime.ops.control.bodies import close, declare, split_at
from opruntime.ops.control.containers import add_gradients, empty_sequence, loop_body, shaped_like, zero_gradient
from opruntime.ops.control.pullback import by_position, call, inputs_read, only_outputs, pullback, states_behind, trace
from opruntime.ops.sweep import Sweep


@dataclass(frozen=True)
class _Tape:
    """A forward run: its trip count, and what each iteration received, by position among the body's inputs."""

    trips: Value
    stacked: dict[int, Value]
    listed: dict[int, Value]
    """Sequences, for the tensors whose shape may change."""


def loop_gradient(
    b: Builder, node: Node, dys: Sequence[Value | None], wanted: Sequence[bool], sweep: Sweep
) -> list[Value | None]:
    body: Graph = node.attrs["body"]
    carried = _carried_positions(node)
    seeds = [None, *dys]  # by position among the body's outputs
    flow = trace(sweep, body, wanted, seeds, {position - 1: position for position in carried})
    if not flow.inputs or not flow.outputs:
        return [None] * len(node.inputs)
    step = pullback(sweep, body, flow.outputs, flow.inputs)
    needed = [position for position in carried if position in inputs_read(step)]
    tape = _record(b, node, needed)

    primals = [_present(node.inputs[position]) for position in flow.inputs]
    starts = [seeds[position] or zero_gradient(b, node.outputs[position - 1]) for position in flow.carried_outputs]
    starts += [zero_gradient(b, x) for x in primals[len(starts) :]]
    last = b.Sub(tape.trips, 1)

    backward, turn, condition = loop_body(b)
    passed, totals = split_at([declare(backward, start.type) for start in starts], len(flow.carried_inputs))
    iteration = backward.Sub(last, turn)
    row_seeds = [backward.Gather(seeds[position], iteration) for position in flow.other_outputs]
    gradients = call(backward, step, [*_recall(backward, node, tape, needed, iteration), *passed, *row_seeds])
    passed_on, shares = split_at(gradients, len(passed))
    totals = [add_gradients(backward, total, share) for total, share in zip(totals, shares)]
    results = as_tuple(b.Loop(tape.trips, True, *starts, body=close(backward, [condition, *passed_on, *totals])))
    return by_position(len(node.inputs), flow.inputs, [shaped_like(b, *pair) for pair in zip(results, primals)])


def _carried_positions(node: Node) -> range:
    return range(2, len(node.attrs["body"].inputs) - node.attrs["captures"])


def _present(value: Value | None) -> Value:
    assert value is not None
    return value


def _record(b: Builder, node: Node, needed: Sequence[int]) -> _Tape:
    body: Graph = node.attrs["body"]
    carried = _carried_positions(node)
    kept = states_behind(body, {position - 1: position for position in carried}, needed, outputs=[0])
    initial = {position: _present(node.inputs[position]) for position in kept}
    tensors = [position for position in needed if isinstance(body.inputs[position].type, TensorType)]
    stacked = [p for p in tensors if body.inputs[p].has_rank and body.inputs[p].type == initial[p].type]
    listed = [position for position in tensors if position not in stacked]
    starts = [b.constant(np.int64(0)), *(empty_sequence(b, initial[position]) for position in listed)]

    forward, iteration, _ = loop_body(b)
    states = {position: declare(forward, body.inputs[position].type) for position in kept}
    count, *lists = [declare(forward, start.type, "tape") for start in starts]
    inputs = [iteration, forward.constant(True), *map(states.get, carried), *node.inputs[carried.stop :]]
    outputs = call(forward, only_outputs(body, [0, *(position - 1 for position in kept)]), inputs)
    lists = [forward.SequenceInsert(items, states[position]) for items, position in zip(lists, listed)]
    proceed = outputs[0] if outputs[0].has_rank and outputs[0].rank == 0 else forward.Squeeze(outputs[0])
    rows = [states[position] for position in stacked]
    recorder = close(forward, [proceed, *outputs[1:], count + 1, *lists, *rows])

    results = as_tuple(b.Loop(node.input(0), node.input(1), *initial.values(), *starts, body=recorder))
    trips, *tapes = results[len(states) :]
    return _Tape(trips, stacked=dict(zip(stacked, tapes[len(listed) :])), listed=dict(zip(listed, tapes)))


def _recall(b: Builder, node: Node, tape: _Tape, needed: Sequence[int], iteration: Value) -> list[Value | None]:
    """The body's inputs in one iteration, with None for the carried values that are not needed."""
    carried = _carried_positions(node)
    states = {position: b.Gather(rows, iteration) for position, rows in tape.stacked.items()}
    states |= {position: b.SequenceAt(items, iteration) for position, items in tape.listed.items()}
    if containers := [position for position in needed if position not in states]:
        # ONNX has no sequence of containers to record these in, so run the loop again as far as this iteration.
        replayed = b.apply(node.op, [iteration, True, *node.inputs[2:]], node.attrs)
        states |= {position: replayed[position - 2] for position in containers}
    return [iteration, b.constant(True), *map(states.get, carried), *node.inputs[carried.stop :]]
