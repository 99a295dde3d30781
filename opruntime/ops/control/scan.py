"""Scan. Its inputs are the states, then the scanned tensors, then the captures, as are its body's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.ir import Builder, Dim, Graph, Parameter, Type, Value, dims, register, shapes
from opruntime.ir.registry import lookup
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy
from opruntime.kernels import memory
from opruntime.ops.control.batching import batch_scan
from opruntime.ops.control.bodies import CAPTURES, DERIVED, retype_iterated, split_at
from opruntime.ops.control.merging import seen_from_outside
from opruntime.ops.control.scan_gradient import scan_gradient
from opruntime.ops.control.scan_layout import read_walks, row_type, split_inputs
from opruntime.ops.control.stacking import Rows, Stack
from opruntime.ops.control.turns import turns_of


def _common_length(lengths: Sequence[Dim]) -> Dim:
    same = functools.partial(shapes.same_size, what="the lengths of the scan inputs")
    return functools.reduce(same, lengths) if lengths else dims.unknown()


def _specialise(*inputs: Value, body: Graph, **attributes: Any) -> dict[str, Any]:
    states, scanned, captured = split_inputs(inputs, attributes)
    row_types = [row_type(x, walk.axis) for x, walk in zip(scanned, read_walks(attributes, "input", len(scanned)))]
    body = retype_iterated(body, [], states, [*row_types, *captured], first=0)
    return {"body": body, "rows": Rows(body.outputs[len(states) :], inputs, attributes["rows"])}


def _infer(*inputs: Value, body: Graph, rows: Rows, **attributes: Any) -> list[Type]:
    states, scanned, _ = split_inputs(inputs, attributes)
    walks = read_walks(attributes, "input", len(scanned))
    length = _common_length([x.dims[walk.axis] for x, walk in zip(scanned, walks) if x.has_rank])
    stacked = rows.stacked_types(length, [walk.axis for walk in read_walks(attributes, "output", len(rows.types))])
    return [*seen_from_outside([state.tensor_type for state in body.inputs[: len(states)]], inputs), *stacked]


def _kernel(*inputs: Any, body: Callable[..., Sequence[Any]], rows: Rows, **attributes: Any) -> tuple[Any, ...]:
    states, scanned, captured = split_inputs(inputs, attributes)
    walks = read_walks(attributes, "input", len(scanned))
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
    walks = read_walks(attributes, "output", len(stacked))
    outputs = [np.moveaxis(y[::-1] if walk.backwards else y, 0, walk.axis) for y, walk in zip(stacked, walks)]
    return (*states, *outputs)


def _export(b: Builder, *inputs: Value, body: Graph, **attributes: Any) -> tuple[Value, ...] | None:
    """ONNX Runtime goes wrong when a Scan's body returns one of its inputs directly."""
    if set(body.inputs).isdisjoint(body.outputs):
        return None
    copy, copies = start_copy(body)
    copy_nodes(copy, body.nodes, copies)
    outputs = [copy.Identity(copies[y]) if y in body.inputs else copy_of(copy, y, copies) for y in body.outputs]
    return b.apply(lookup("Scan"), inputs, {**attributes, "body": copy.finish(outputs)})


register(
    "Scan",
    inputs=(Parameter("initial_state_and_scan_inputs", arity="variadic"),),
    attributes={"captures": CAPTURES, "rows": DERIVED},
    specialise=_specialise,
    infer=_infer,
    kernel=_kernel,
    export=_export,
    gradient=scan_gradient,
    kind="loop",
    turns=lambda node: turns_of(node).most,
    batch=batch_scan,
)
