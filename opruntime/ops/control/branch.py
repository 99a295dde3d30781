"""If.

Exporters write branches that suit only some input shapes, such as a Squeeze under `if size == 1`. A branch that cannot
take the node's inputs is therefore an error only once it is chosen.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Graph, Node, Parameter, Type, Value, dims, register
from opruntime.ir.schema import tensors
from opruntime.ops.control.batching import batch_if
from opruntime.ops.control.bodies import CAPTURES, DERIVED, retype
from opruntime.ops.control.containers import shaped_like
from opruntime.ops.control.merging import merge, seen_from_outside, settled, shapeless
from opruntime.ops.control.pullback import by_position, call, inputs_read, pullback, trace
from opruntime.ops.sweep import Sweep

BRANCHES = ("then_branch", "else_branch")


def check_single(value: Value | None, what: str) -> None:
    if value is not None and value.has_rank and dims.differ(dims.product(value.dims), 1):
        raise Error(f"{what} must have one element")


def _possible(condition: Value, faults: Mapping[str, str] | None) -> list[str]:
    """The branches that can give the node's outputs."""
    chosen = BRANCHES if condition.const is None else [BRANCHES[not condition.const.item()]]
    return [name for name in chosen if name not in (faults or {})]


def _specialise(condition: Value, *captured: Value, captures: int, **attributes: Any) -> dict[str, Any]:
    check_single(condition, "the condition")
    if len(captured) != captures:
        raise Error("it takes only a condition; its branches read outer values directly")
    branches, faults = {}, {}
    for name in BRANCHES:
        try:
            branches[name] = retype(attributes[name], captured)
        except Error as error:
            faults[name] = f"in its {name}, {error}"
            branches[name] = retype(attributes[name], [shapeless(value.type) for value in captured])
    if not _possible(condition, faults):
        raise Error(faults[_possible(condition, None)[0]])
    return {**branches, "faults": faults or None}


def _infer(condition: Value, *captured: Value, faults: Mapping[str, str] | None, **attributes: Any) -> list[Type]:
    then_types, else_types = ([value.type for value in attributes[name].outputs] for name in BRANCHES)
    if len(then_types) != len(else_types):
        raise Error(f"its branches must return as many values, but return {len(then_types)} and {len(else_types)}")
    merged = list(map(settled, map(merge, then_types, else_types)))
    possible = _possible(condition, faults)
    outputs = merged if len(possible) == 2 else [value.type for value in attributes[possible[0]].outputs]
    return seen_from_outside(outputs, captured)


def _kernel(condition: np.ndarray, *captured: Any, faults: Mapping[str, str] | None, **attributes: Any) -> tuple:
    if condition.size != 1:
        raise Error("the condition must have one element")
    name = BRANCHES[not condition.item()]
    if faults and name in faults:
        raise Error(faults[name])
    return tuple(attributes[name](*captured))


def _gradient(
    b: Builder, node: Node, dys: Sequence[Value | None], wanted: Sequence[bool], sweep: Sweep
) -> list[Value | None]:
    condition, *captured = node.operands
    branches: dict[str, Graph] = {name: node.attrs[name] for name in _possible(condition, node.attrs["faults"])}
    flows = [trace(sweep, branch, wanted[1:], dys, {}) for branch in branches.values()]
    wrt = sorted({position for flow in flows for position in flow.inputs})
    seeded = sorted({position for flow in flows for position in flow.outputs})
    if not wrt or not seeded:
        return [None] * len(node.inputs)
    backward = {name: pullback(sweep, branch, seeded, wrt) for name, branch in branches.items()}
    inputs = [*captured, *(dys[position] for position in seeded)]
    read = sorted(set().union(*map(inputs_read, backward.values())))
    inputs = [inputs[position] for position in read]
    backward = {name: replace(graph, inputs=tuple(graph.inputs[i] for i in read)) for name, graph in backward.items()}
    if len(backward) == 1:
        gradients: Sequence[Value] = call(b, next(iter(backward.values())), inputs)
    else:
        gradients = b.apply(node.op, [condition, *inputs], {**backward, "captures": len(inputs)})
    gradients = [shaped_like(b, gradient, captured[position]) for gradient, position in zip(gradients, wrt)]
    return [None, *by_position(len(captured), wrt, gradients)]


def _export(b: Builder, condition: Value, *captured: Value, **attributes: Any) -> tuple[Value, ...] | None:
    """Other runtimes refuse a model for an ill-typed branch, so leave out one that is never taken."""
    if not attributes["faults"] or condition.const is None:
        return None
    (name,) = _possible(condition, None)
    return tuple(call(b, attributes[name], captured))


def _chosen_branch(b: Builder, node: Node, condition: Value, *captured: Value) -> Graph | None:
    if condition.const is None or condition.const.size != 1 or node.attrs["faults"]:
        return None
    return node.attrs[BRANCHES[not condition.const.item()]]


register(
    "If",
    inputs=(Parameter("cond", tensors("bool")), Parameter("captured", arity="variadic")),
    attributes={"captures": CAPTURES, "faults": DERIVED},
    specialise=_specialise,
    infer=_infer,
    kernel=_kernel,
    export=_export,
    gradient=_gradient,
    kind="branch",
    batch=batch_if,
    simplify=_chosen_branch,
)
