"""SequenceMap. Its body gets one item of each sequence among the node's own inputs, and every other input whole."""

from collections.abc import Callable, Sequence
from typing import Any

from opruntime.errors import Error
from opruntime.ir import Builder, Graph, Node, Parameter, SequenceType, Type, Value, register
from opruntime.ir.registry import as_tuple
from opruntime.ops.control.bodies import CAPTURES, close, declare, retype, split_captures
from opruntime.ops.control.containers import add_gradients, empty_sequence, loop_body, shaped_like, zero_gradient
from opruntime.ops.control.merging import item_type, seen_from_outside
from opruntime.ops.control.pullback import by_position, call, pullback, trace
from opruntime.ops.sweep import Sweep


def _mapped(inputs: Sequence[Value], captures: int) -> list[int]:
    own, _ = split_captures(inputs, captures)
    return [position for position, x in enumerate(own) if position == 0 or isinstance(x.type, SequenceType)]


def _specialise(*inputs: Value, body: Graph, captures: int) -> dict[str, Graph]:
    mapped = _mapped(inputs, captures)
    return {"body": retype(body, [item_type(x) if position in mapped else x for position, x in enumerate(inputs)])}


def _infer(*inputs: Value, body: Graph, captures: int) -> list[Type]:
    return seen_from_outside([SequenceType(value.tensor_type) for value in body.outputs], inputs)


def _kernel(*inputs: Any, body: Callable[..., Sequence[Any]], captures: int, output_count: int) -> tuple[Any, ...]:
    own, captured = split_captures(inputs, captures)
    lengths = [len(x) for x in own if isinstance(x, list)]
    if len(set(lengths)) > 1:
        raise Error(f"its sequences must have as many items, but have {lengths}")
    results = []
    for index in range(lengths[0]):
        items = [x[index] if isinstance(x, list) else x for x in own]
        results.append(body(*items, *captured))
    return tuple([outputs[position] for outputs in results] for position in range(output_count))


def _gradient(
    b: Builder, node: Node, dys: Sequence[Value | None], wanted: Sequence[bool], sweep: Sweep
) -> list[Value | None]:
    """A Loop over the items, which lists the gradients of the mapped inputs and sums those of the others."""
    inputs, mapped = node.operands, _mapped(node.operands, node.attrs["captures"])
    flow = trace(sweep, node.attrs["body"], wanted, dys, {})
    if not flow.inputs or not flow.outputs:
        return [None] * len(inputs)
    starts = [
        (empty_sequence if position in mapped else zero_gradient)(b, inputs[position]) for position in flow.inputs
    ]

    body, index, condition = loop_body(b)
    items = [body.SequenceAt(x, index) if position in mapped else x for position, x in enumerate(inputs)]
    seeds = [body.SequenceAt(dys[position], index) for position in flow.outputs]
    shares = call(body, pullback(sweep, node.attrs["body"], flow.outputs, flow.inputs), [*items, *seeds])
    totals = []
    for position, start, share in zip(flow.inputs, starts, shares):
        total = declare(body, start.type)
        totals.append(body.SequenceInsert(total, share) if position in mapped else add_gradients(body, total, share))
    results = as_tuple(b.Loop(b.SequenceLength(inputs[0]), True, *starts, body=close(body, [condition, *totals])))
    gradients = [shaped_like(b, result, inputs[position]) for result, position in zip(results, flow.inputs)]
    return by_position(len(inputs), flow.inputs, gradients)


register(
    "SequenceMap",
    inputs=(Parameter("input_sequence"), Parameter("additional_inputs", arity="variadic")),
    attributes={"captures": CAPTURES},
    specialise=_specialise,
    infer=_infer,
    kernel=_kernel,
    gradient=_gradient,
)
