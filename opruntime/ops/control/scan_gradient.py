"""Scan's gradient: one Scan records the states of each step, and a second visits them in reverse."""

import functools
from collections.abc import Sequence
from typing import Any

from opruntime.ir import Builder, Graph, Node, TensorType, Value
from opruntime.ir.registry import as_tuple
from opruntime.ops.control.bodies import close, declare, split_at
from opruntime.ops.control.containers import loop_body, shaped_like, zero_gradient
from opruntime.ops.control.pullback import by_position, call, inputs_read, pullback, trace
from opruntime.ops.control.scan_layout import Walk, read_walks, row_type, split_inputs, walk_attributes
from opruntime.ops.sweep import Sweep


def _as_loop(b: Builder, node: Node, *inputs: Value) -> tuple[Value, ...]:
    states, scanned, captured = split_inputs(inputs, node.attrs)
    walks = read_walks(node.attrs, "input", len(scanned))
    body, step, condition = loop_body(b)
    rows = [body.Gather(x, -1 - step if walk.backwards else step, axis=walk.axis) for x, walk in zip(scanned, walks)]
    outputs = call(body, node.attrs["body"], [*(declare(body, state.type) for state in states), *rows, *captured])
    length = b.Gather(b.Shape(scanned[0]), walks[0].axis)
    results = as_tuple(b.Loop(length, True, *states, body=close(body, [condition, *outputs])))

    def lay_out(y: Value, walk: Walk) -> Value:
        order = list(range(1, y.rank))
        order.insert(walk.axis % y.rank, 0)
        return b.Transpose(y[::-1] if walk.backwards else y, perm=order)

    finals, stacked = split_at(results, len(states))
    return *finals, *map(lay_out, stacked, read_walks(node.attrs, "output", len(stacked)))


def _record(b: Builder, node: Node, needed: Sequence[int]) -> Sequence[Value]:
    """Scan again, stacking what each step receives as these states."""
    if not needed:
        return []
    body: Graph = node.attrs["body"]
    count = len(split_inputs(node.inputs, node.attrs)[0])
    forward = Builder("record")
    for value in body.inputs:
        declare(forward, value.type, value.name).contents = value.contents
    forward.makes_gradient = True
    outputs = call(forward, body, forward.inputs)
    recorder = forward.finish([*outputs[:count], *(forward.inputs[position] for position in needed)])
    return b.apply(node.op, node.inputs, {**node.attrs, "body": recorder, **walk_attributes("output", [])})[count:]


def scan_gradient(
    b: Builder, node: Node, dys: Sequence[Value | None], wanted: Sequence[bool], sweep: Sweep
) -> list[Value | None]:
    """A Scan the other way, over the recorded states, the scan inputs and the scan outputs' gradients."""
    body: Graph = node.attrs["body"]
    states, scanned, captured = split_inputs(node.inputs, node.attrs)
    flow = trace(sweep, body, wanted, dys, {position: position for position in range(len(states))})
    if not flow.inputs or not flow.outputs:
        return [None] * len(node.inputs)
    input_walks = dict(enumerate(read_walks(node.attrs, "input", len(scanned)), len(states)))
    output_walks = dict(enumerate(read_walks(node.attrs, "output", len(dys) - len(states)), len(states)))
    stacked = [position for position in flow.other_inputs if position in input_walks]
    summed = [position for position in flow.other_inputs if position not in input_walks]
    if any(not isinstance(node.operands[position].type, TensorType) for position in summed):
        # A Scan's state cannot hold the gradient of a captured sequence, and a Loop's can.
        return sweep.through_stand_in(b, functools.partial(_as_loop, b, node), node.inputs, dys, wanted)
    wrt = flow.carried_inputs + summed + stacked
    step = pullback(sweep, body, flow.outputs, wrt)
    needed = sorted(inputs_read(step).intersection(range(len(states))))

    starts = [dys[position] or zero_gradient(b, node.outputs[position]) for position in flow.carried_outputs]
    starts += [zero_gradient(b, node.operands[position]) for position in summed]
    # By position among the step's inputs. A scan input that the step does not read may still have to give the length.
    walked: dict[int, tuple[Any, Walk]] = {
        position: (tape, Walk()) for position, tape in zip(needed, _record(b, node, needed))
    }
    first_row_seed = len(node.inputs) + len(flow.carried_outputs)
    walked |= {
        i: (dys[position], output_walks[position]) for i, position in enumerate(flow.other_outputs, first_row_seed)
    }
    rows_read = sorted(inputs_read(step).intersection(input_walks))
    for position in rows_read if rows_read or walked else [len(states)]:
        walked[position] = node.operands[position], input_walks[position]
    sources = list(walked.values())

    backward = b.subgraph()
    passed, totals = split_at([declare(backward, start.type) for start in starts], len(flow.carried_inputs))
    given = {position: declare(backward, row_type(x, walk.axis), "row") for position, (x, walk) in walked.items()}
    given |= enumerate([*captured, *passed], len(states) + len(scanned))
    gradients = call(backward, step, [given.get(position) for position in range(len(step.inputs))])
    passed_on, shares = split_at(gradients, len(passed))
    totals = [total + share for total, share in zip(totals, shares)]
    results = b.Scan(
        *starts,
        *(x for x, _ in sources),
        body=close(backward, [*passed_on, *totals, *shares[len(totals) :]]),
        num_scan_inputs=len(sources),
        **walk_attributes("input", [walk.reversed() for _, walk in sources]),
        **walk_attributes("output", [input_walks[position].reversed() for position in stacked]),
    )
    results = [shaped_like(b, result, node.operands[position]) for result, position in zip(as_tuple(results), wrt)]
    return by_position(len(node.inputs), wrt, results)
