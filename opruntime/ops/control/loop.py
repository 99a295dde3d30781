"""Loop. Its inputs line up with its body's: the trip count with the iteration's number, and so on."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Graph, Parameter, TensorType, Type, Value, dims, register, types
from opruntime.ir.schema import INDICES, tensors
from opruntime.ops.control.batching import batch_loop
from opruntime.ops.control.bodies import CAPTURES, DERIVED, final_types, retype_iterated, split_at, split_captures
from opruntime.ops.control.branch import check_single
from opruntime.ops.control.loop_gradient import loop_gradient
from opruntime.ops.control.merging import seen_from_outside
from opruntime.ops.control.stacking import Rows, Stack
from opruntime.ops.control.turns import turns_of

_FIRST_CAPACITY = 16  # rows; the trip count is no guide, since exporters write a huge one for `while`


def _specialise(
    limit: Value | None = None,
    condition: Value | None = None,
    *inputs: Value,
    body: Graph,
    captures: int,
    rows: Rows | None,
    **_: Any,
) -> dict[str, Any]:
    check_single(limit, "the trip count")
    check_single(condition, "the condition")
    initial, captured = split_captures(inputs, captures)
    if len(body.inputs) != 2 + len(inputs):
        raise Error(
            f"its body must take the iteration's number, the condition and {len(initial)} carried values, "
            f"but has {len(body.inputs) - captures} inputs"
        )
    # The condition is true whenever the body runs, which tells a body that only passes it on from one that may stop.
    body = retype_iterated(body, [TensorType(types.INT64, []), Builder().constant(True)], initial, captured, first=1)
    if body.outputs[0].dtype != types.BOOL:
        raise Error(f"its body must return a bool condition first, not {body.outputs[0].type}")
    check_single(body.outputs[0], "the condition that its body returns")
    return {"body": body, "rows": Rows(body.outputs[1 + len(initial) :], inputs, rows)}


def _trip_count(limit: Value | None, condition: Value | None, body: Graph) -> Dim:
    never_stops = all(
        flag is None or (flag.const is not None and flag.const.all()) for flag in (condition, body.outputs[0])
    )
    if limit is None or limit.items is None or not never_stops or dims.below(dims.LARGEST, limit.items[0]):
        return dims.unknown()
    return dims.maximum(limit.items[0], 0)


def _infer(
    limit: Value | None = None,
    condition: Value | None = None,
    *inputs: Value,
    body: Graph,
    captures: int,
    rows: Rows,
    **_: Any,
) -> list[Type]:
    carried = final_types(body.inputs[2 : 2 + len(inputs) - captures], body.outputs[1:])
    if not carried and not rows.types:
        raise Error("its body must return a value besides the condition")
    stacked = rows.stacked_types(_trip_count(limit, condition, body), [0] * len(rows.types))
    return [*seen_from_outside(carried, inputs), *stacked]


def _kernel(
    limit: np.ndarray | None = None,
    condition: np.ndarray | None = None,
    *inputs: Any,
    body: Callable[..., Sequence[Any]],
    captures: int,
    rows: Rows,
) -> tuple[Any, ...]:
    trips = None if limit is None else limit.item()
    carried, captured = split_captures(inputs, captures)
    if (trips is not None and trips <= 0) or (condition is not None and not condition.item()):
        return (*carried, *rows.no_rows(inputs))
    stacks = [Stack(_FIRST_CAPACITY) for _ in rows.types]
    true = np.array(True)
    for iteration in itertools.count() if trips is None else range(trips):
        outputs = body(np.array(iteration, np.int64), true, *carried, *captured)
        carried, new_rows = split_at(outputs[1:], len(carried))
        for stack, row in zip(stacks, new_rows):
            stack.append(row)
        if not outputs[0].item():
            break
    return (*carried, *(stack.array() for stack in stacks))


register(
    "Loop",
    inputs=(
        Parameter("M", INDICES, arity="optional"),
        Parameter("cond", tensors("bool"), arity="optional"),
        Parameter("v_initial", arity="variadic"),
    ),
    attributes={"captures": CAPTURES, "rows": DERIVED},
    specialise=_specialise,
    infer=_infer,
    kernel=_kernel,
    gradient=loop_gradient,
    kind="loop",
    turns=lambda node: turns_of(node).most,
    batch=batch_loop,
)
