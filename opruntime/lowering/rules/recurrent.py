"""RNN, GRU and LSTM: one product projects the whole input, and one launch runs every step."""

import functools
from typing import Any

import numpy as np

from opruntime.codegen.kinds.recurrence import ACTIVATIONS, Recurrence
from opruntime.codegen.language import BOOL, F32, I32
from opruntime.ir import Node
from opruntime.ir.dims import Dim
from opruntime.lowering.products import multiply, pack
from opruntime.lowering.registry import lowers
from opruntime.lowering.state import Lowering
from opruntime.lowering.steps import Launch
from opruntime.lowering.terms import Pending, Term, apply, load, size_term
from opruntime.lowering.views import View
from opruntime.ops.recurrent.expansion import is_unrolled
from opruntime.ops.recurrent.layer import Inputs, Layer, direction_flags
from opruntime.ops.recurrent.records import LAYERS


def _activations(layer: Layer, node: Node) -> set[tuple[str, ...]]:
    """The functions' names, once for each direction that has its own."""
    names, each = [activation.name for activation in layer.activations(node.attrs)], len(layer.default_activations)
    return {tuple(names[start : start + each]) for start in range(0, len(names), each)}


def _accepts(layer: Layer, node: Node) -> bool:
    names, *others = _activations(layer, node)
    is_plain = Inputs(*node.inputs).P is None and node.attrs["clip"] is None and not node.attrs.get("input_forget")
    return is_plain and not others and set(names) <= ACTIVATIONS.keys()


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
    tensors = {"projected": _project(r, x, given.W, bias), "weights": weights.view, "y": y}
    for index, (state, final) in enumerate(zip(initial, finals)):
        tensors[f"initial{index}"] = r.contiguous_last(state) if state else r.stretch(zeros, final.dims)
        tensors[f"final{index}"] = final
    if is_linear:
        last_gate = given.B and r.contiguous_last(given.B.slice(1, 2 * rows - hidden, hidden))
        tensors["bias"] = last_gate or r.stretch(zeros, (count, hidden))
    if given.sequence_lens:
        tensors["lengths"] = r.dense(given.sequence_lens)

    cell: Any = "linear_gru" if is_linear else layer.name.lower()
    kernel = Recurrence(weights.tile, cell, _activations(layer, node).pop(), given.sequence_lens is not None)
    arguments: dict[str, Any] = {**tensors, **{f"{name}_strides": view.strides for name, view in tensors.items()}}
    arguments.update(tile=weights.tile, steps=steps, batch=batch, hidden=hidden, backwards_from=flags.count(False))
    y.buffer.may_be_constant = False  # a length out of range is a fault, which only a run can report
    r.launch(Launch(kernel, arguments, kernel.schedule, y.dims, flops=2 * y.size * rows), [y, *finals])

    outputs = [y.permute([2, 1, 0, 3] if node.attrs["layout"] else [1, 0, 2, 3]), *(f.permute(layout) for f in finals)]
    for view, value in zip(outputs, node.outputs):
        r.require_same(view.dims, value.dims)
    return tuple(view.restride(value.dims, view.strides) for view, value in zip(outputs, node.outputs))


def _summed_bias(r: Lowering, both: View, rows: Dim, shared: Dim) -> View:
    """The input's bias, with the hidden state's added to its first `shared` entries."""
    of_input, of_hidden = both.slice(1, 0, rows), load(both.slice(1, rows, rows))
    if shared != rows:
        is_shared = r.table(BOOL, [rows], _first_entries, rows, shared)
        of_hidden = apply("where", load(r.stretch(is_shared, of_input.dims)), of_hidden, size_term(0, F32))
    total = Pending(apply("add", load(of_input), of_hidden), of_input.dims)
    return r.compute(total, r.allocate(F32, of_input.dims))


def _first_entries(length: int, count: int) -> np.ndarray:
    return np.arange(length) < count


def _project(r: Lowering, x: View, w: View, bias: View | None) -> View:
    """x . w^T + bias, as [direction, step, batch, gates * hidden]."""
    count, rows, _ = w.dims
    projected, term = r.allocate(F32, (count, *x.dims[:2], rows)), Term("source", F32)
    if bias is not None:
        term = apply("add", term, load(bias.restride(projected.dims, [bias.strides[0], 0, 0, bias.strides[1]])))
    multiply(r, r.stretch(x, (count, *x.dims)), pack(r, w.permute([0, 2, 1]), batch_rank=1), projected, term=term)
    return projected


for _layer in LAYERS:
    _accepted = functools.partial(_accepts, _layer)
    lowers(_layer.name, dtypes={F32, I32}, accepts=_accepted, expands=_is_short)(functools.partial(_lower, _layer))
