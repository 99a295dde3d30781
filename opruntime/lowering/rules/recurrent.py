"""RNN, GRU and LSTM: one product projects the whole input, and one launch runs every step."""

import functools
from typing import Any

from opruntime.codegen.kinds.recurrence import ACTIVATIONS, Recurrence, RecurrenceArguments, RecurrenceSchedule
from opruntime.codegen.language import BOOL, F32, I32
from opruntime.codegen.recipes import FirstEntries
from opruntime.ir import Node
from opruntime.ir.dims import Dim
from opruntime.lowering.context import Lowering
from opruntime.lowering.expressions import Expression, Pending, apply, load, scalar
from opruntime.lowering.launch import Launch
from opruntime.lowering.launchers.products import multiply, pack
from opruntime.lowering.registry import lowers
from opruntime.lowering.views import View
from opruntime.ops.recurrent.expansion import is_unrolled
from opruntime.ops.recurrent.layer import Inputs, Layer, direction_flags
from opruntime.ops.recurrent.records import LAYERS


def _activations(layer: Layer, node: Node) -> set[tuple[str, ...]]:
    """The functions' names, once for each direction that has its own."""
    names, each = [activation.name for activation in layer.activations(node.attrs)], len(layer.default_activations)
    return {tuple(names[start : start + each]) for start in range(0, len(names), each)}


def _why_not(layer: Layer, node: Node) -> str | None:
    names, *others = _activations(layer, node)
    if Inputs(*node.inputs).P is not None or node.attrs["clip"] is not None or node.attrs.get("input_forget"):
        return "no generated kernel for peepholes, clip or input_forget"
    if others:
        return "its directions have different activations"
    return None if set(names) <= ACTIVATIONS.keys() else f"activations other than {', '.join(ACTIVATIONS)}"


def _is_short(node: Node) -> bool:
    return is_unrolled(node.operands[0].dims[node.attrs["layout"]])


def _lower(layer: Layer, r: Lowering, node: Node) -> tuple[View, ...]:
    given, flags = Inputs(*node.inputs).map(r.view), direction_flags(node.attrs)
    layout = [1, 0, 2] if node.attrs["layout"] else [0, 1, 2]
    x, initial = given.X.permute(layout), [state and state.permute(layout) for state in layer.initial_states(given)]
    (steps, batch, features), count, hidden = x.dims, len(flags), node.attrs["hidden_size"] or given.R.dims[2]
    rows = layer.gates * hidden
    for view, sizes in (
        (given.W, (count, rows, features)),
        (given.R, (count, rows, hidden)),
        (given.B, (count, 2 * rows)),
        (given.sequence_lens, (batch,)),
        *((state, (count, batch, hidden)) for state in initial),
    ):
        r.require_same(sizes if view is None else view.dims, sizes)

    is_linear = bool(node.attrs.get("linear_before_reset"))
    weights = pack(r, given.R.split(1, layer.gates, hidden).permute([0, 1, 3, 2]), batch_rank=2)
    zeros = r.filled(0, F32, hidden)
    y = r.allocate(F32, (count, steps, batch, hidden), [2, 1, 0, 3] if node.attrs["layout"] else [1, 2, 0, 3])
    finals = [r.allocate(F32, (count, batch, hidden), layout) for _ in initial]
    bias = given.B and _summed_bias(r, given.B, rows, 2 * hidden if is_linear else rows)
    projected, reset_bias = _project(r, x, given.W, bias), None
    starts = [r.contiguous_last(state) if state else r.broadcast(zeros, (count, batch, hidden)) for state in initial]
    if is_linear:
        last_gate = given.B and r.contiguous_last(given.B.slice(1, 2 * rows - hidden, hidden))
        reset_bias = last_gate or r.broadcast(zeros, (count, hidden))
    arguments = RecurrenceArguments(
        tile=weights.tile,
        steps=steps,
        batch=batch,
        hidden=hidden,
        backwards_from=flags.count(False),
        projected=projected,
        y=y,
        initial=starts,
        final=finals,
        weights=weights.view,
        bias=reset_bias,
        lengths=given.sequence_lens and r.dense(given.sequence_lens),
    )

    cell: Any = "linear_gru" if is_linear else layer.name.lower()
    kernel = Recurrence(weights.tile, cell, _activations(layer, node).pop(), given.sequence_lens is not None)
    schedule = RecurrenceSchedule(tile=weights.tile, directions=count, steps=steps, batch=batch, hidden=hidden)
    y.buffer.may_be_constant = False  # a length out of range is a fault, which only a run can report
    r.launch(Launch(kernel, arguments, schedule, flops=2 * y.size * rows), [y, *finals])

    outputs = [y.permute([2, 1, 0, 3] if node.attrs["layout"] else [1, 0, 2, 3]), *(f.permute(layout) for f in finals)]
    for view, value in zip(outputs, node.outputs):
        r.require_same(view.dims, value.dims)
    return tuple(view.restride(value.dims, view.strides) for view, value in zip(outputs, node.outputs))


def _summed_bias(r: Lowering, both: View, rows: Dim, shared: Dim) -> View:
    """The input's bias, with the hidden state's added to its first `shared` entries."""
    of_input, of_hidden = both.slice(1, 0, rows), load(both.slice(1, rows, rows))
    if shared != rows:
        is_shared = r.table(BOOL, [rows], FirstEntries(rows, shared))
        of_hidden = apply("where", load(r.broadcast(is_shared, of_input.dims)), of_hidden, scalar(0, F32))
    total = Pending(apply("add", load(of_input), of_hidden), of_input.dims)
    return r.compute(total, r.allocate(F32, of_input.dims))


def _project(r: Lowering, x: View, w: View, bias: View | None) -> View:
    """x . w^T + bias, as [direction, step, batch, gates * hidden]."""
    count, rows, _ = w.dims
    projected, expression = r.allocate(F32, (count, *x.dims[:2], rows)), Expression("source", F32)
    if bias is not None:
        expression = apply(
            "add", expression, load(bias.restride(projected.dims, [bias.strides[0], 0, 0, bias.strides[1]]))
        )
    multiply(
        r,
        r.broadcast(x, (count, *x.dims)),
        pack(r, w.permute([0, 2, 1]), batch_rank=1),
        projected,
        expression=expression,
    )
    return projected


for _layer in LAYERS:
    _refuses = functools.partial(_why_not, _layer)
    lowers(_layer.name, dtypes={F32, I32}, refuses=_refuses, expands=_is_short)(functools.partial(_lower, _layer))
