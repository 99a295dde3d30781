"""Scan. Its inputs are the states, then the scanned tensors, then the captures, as are its body's."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Graph, Node, Parameter, TensorType, Type, Value, dims, register, shapes
from opruntime.ir.registry import as_tuple
from opruntime.kernels import memory
from opruntime.ops.control.bodies import CAPTURES, DERIVED, close, declare, retype_iterated, split_at, split_captures
from opruntime.ops.control.containers import shaped_like, zero_gradient
from opruntime.ops.control.merging import seen_from_outside
from opruntime.ops.control.pullback import by_position, call, inputs_read, pullback, trace
from opruntime.ops.control.stacking import Rows, Stack


@dataclass(frozen=True)
class _Walk:
    """How one scan input is read, or one scan output written."""

    axis: int = 0
    backwards: bool = False

    def reversed(self) -> "_Walk":
        return _Walk(self.axis, not self.backwards)


def _walks(attributes: Mapping[str, Any], side: str, count: int) -> list[_Walk]:
    axes, directions = (attributes[f"scan_{side}_{name}"] or (0,) * count for name in ("axes", "directions"))
    if len(axes) != count or len(directions) != count:
        raise Error(f"scan_{side}_axes and scan_{side}_directions need an entry for each of {count} scan {side}s")
    if not set(directions) <= {0, 1}:
        raise Error(f"scan_{side}_directions must hold 0 or 1, not {list(directions)}")
    return [_Walk(axis, bool(direction)) for axis, direction in zip(axes, directions)]


def _walk_attributes(side: str, walks: Sequence[_Walk]) -> dict[str, Any]:
    return {
        f"scan_{side}_axes": [walk.axis for walk in walks] or None,
        f"scan_{side}_directions": [int(walk.backwards) for walk in walks] or None,
    }


def _split_inputs(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Sequence[Any], ...]:
    """The states, the scanned tensors and the captures."""
    own, captured = split_captures(inputs, attributes["captures"])
    if not 1 <= attributes["num_scan_inputs"] <= len(own):
        raise Error(f"num_scan_inputs must be from 1 to {len(own)}, not {attributes['num_scan_inputs']}")
    return *split_at(own, len(own) - attributes["num_scan_inputs"]), captured


def _common_length(lengths: Sequence[Dim]) -> Dim:
    same = functools.partial(shapes.same_size, what="the lengths of the scan inputs")
    return functools.reduce(same, lengths) if lengths else dims.unknown()


def _row_type(x: Value, axis: int) -> TensorType:
    if not x.has_rank:
        return x.tensor_type
    axis = shapes.axis_index(axis, x.rank)
    return TensorType(x.dtype, x.dims[:axis] + x.dims[axis + 1 :])


def _specialise(*inputs: Value, body: Graph, **attributes: Any) -> dict[str, Any]:
    states, scanned, captured = _split_inputs(inputs, attributes)
    row_types = [_row_type(x, walk.axis) for x, walk in zip(scanned, _walks(attributes, "input", len(scanned)))]
    body = retype_iterated(body, [], states, [*row_types, *captured], first=0)
    return {"body": body, "rows": Rows(body.outputs[len(states) :], inputs)}


def _infer(*inputs: Value, body: Graph, rows: Rows, **attributes: Any) -> list[Type]:
    states, scanned, _ = _split_inputs(inputs, attributes)
    walks = _walks(attributes, "input", len(scanned))
    length = _common_length([x.dims[walk.axis] for x, walk in zip(scanned, walks) if x.has_rank])
    stacked = rows.stacked_types(length, [walk.axis for walk in _walks(attributes, "output", len(rows.types))])
    return [*seen_from_outside([state.tensor_type for state in body.inputs[: len(states)]], inputs), *stacked]


def _kernel(*inputs: Any, body: Callable[..., Sequence[Any]], rows: Rows, **attributes: Any) -> tuple[Any, ...]:
    states, scanned, captured = _split_inputs(inputs, attributes)
    walks = _walks(attributes, "input", len(scanned))
    scanned = [np.moveaxis(x, walk.axis, 0)[:: -1 if walk.backwards else 1] for x, walk in zip(scanned, walks)]
    length = int(_common_length([len(x) for x in scanned]))  # type: ignore[arg-type]
    stacks = [Stack(length) for _ in rows.types]
    for step in range(length):
        states, new_rows = split_at(body(*states, *[x[step, ...] for x in scanned], *captured), len(states))
        for stack, row in zip(stacks, new_rows):
            if step == 0:
                memory.check_size((length, *row.shape), row.dtype)
            stack.append(row)
    stacked = [stack.array() for stack in stacks] if length else rows.no_rows(inputs)
    walks = _walks(attributes, "output", len(stacked))
    return (*states, *(np.moveaxis(y[:: -1 if walk.backwards else 1], 0, walk.axis) for y, walk in zip(stacked, walks)))


def _record(b: Builder, node: Node, needed: Sequence[int]) -> Sequence[Value]:
    """Scan again, stacking what each step receives as these states."""
    if not needed:
        return []
    body: Graph = node.attrs["body"]
    count = len(_split_inputs(node.inputs, node.attrs)[0])
    forward = Builder("record")
    for value in body.inputs:
        declare(forward, value.type, value.name).contents = value.contents
    forward.makes_gradient = True
    outputs = call(forward, body, forward.inputs)
    recorder = forward.finish([*outputs[:count], *(forward.inputs[position] for position in needed)])
    return b.apply(node.op, node.inputs, {**node.attrs, "body": recorder, **_walk_attributes("output", [])})[count:]


def _gradient(b: Builder, node: Node, dys: Sequence[Value | None], wanted: Sequence[bool]) -> list[Value | None]:
    """A Scan the other way, over the recorded states, the scan inputs and the scan outputs' gradients."""
    body: Graph = node.attrs["body"]
    states, scanned, captured = _split_inputs(node.inputs, node.attrs)
    flow = trace(body, wanted, dys, {position: position for position in range(len(states))})
    if not flow.inputs or not flow.outputs:
        return [None] * len(node.inputs)
    input_walks = dict(enumerate(_walks(node.attrs, "input", len(scanned)), len(states)))
    output_walks = dict(enumerate(_walks(node.attrs, "output", len(dys) - len(states)), len(states)))
    stacked = [position for position in flow.other_inputs if position in input_walks]
    summed = [position for position in flow.other_inputs if position not in input_walks]
    if any(not isinstance(node.operands[position].type, TensorType) for position in summed):
        raise Error("a Scan's state cannot hold the gradient of a captured sequence or optional; use a Loop")
    wrt = flow.carried_inputs + summed + stacked
    step = pullback(body, flow.outputs, wrt)
    needed = sorted(inputs_read(step).intersection(range(len(states))))

    starts = [dys[position] or zero_gradient(b, node.outputs[position]) for position in flow.carried_outputs]
    starts += [zero_gradient(b, node.operands[position]) for position in summed]
    sources = [(tape, _Walk()) for tape in _record(b, node, needed)]
    sources += zip(scanned, input_walks.values())
    sources += [(dy, output_walks[position]) for position in flow.other_outputs if (dy := dys[position])]

    backward = b.subgraph()
    passed, totals = split_at([declare(backward, start.type) for start in starts], len(flow.carried_inputs))
    recalled, rows = split_at([declare(backward, _row_type(x, walk.axis), "row") for x, walk in sources], len(needed))
    rows, row_seeds = split_at(rows, len(scanned))
    gradients = call(
        backward, step, [*by_position(len(states), needed, recalled), *rows, *captured, *passed, *row_seeds]
    )
    passed_on, shares = split_at(gradients, len(passed))
    totals = [total + share for total, share in zip(totals, shares)]
    results = b.Scan(
        *starts,
        *(x for x, _ in sources),
        body=close(backward, [*passed_on, *totals, *shares[len(totals) :]]),
        num_scan_inputs=len(sources),
        **_walk_attributes("input", [walk.reversed() for _, walk in sources]),
        **_walk_attributes("output", [input_walks[position].reversed() for position in stacked]),
    )
    results = [shaped_like(b, result, node.operands[position]) for result, position in zip(as_tuple(results), wrt)]
    return by_position(len(node.inputs), wrt, results)


register(
    "Scan",
    inputs=(Parameter("initial_state_and_scan_inputs", arity="variadic"),),
    attributes={"captures": CAPTURES, "rows": DERIVED},
    specialise=_specialise,
    infer=_infer,
    kernel=_kernel,
    gradient=_gradient,
)
