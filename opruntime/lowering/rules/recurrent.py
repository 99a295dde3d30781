"""RNN, GRU and LSTM: one product projects the whole input, and one launch runs every step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opruntime.codegen import lockstep
from opruntime.codegen.kinds.recurrence.forward import Recurrence, RecurrenceArguments
from opruntime.codegen.kinds.recurrence.steps import ACTIVATIONS, PLANES, StepsSchedule, Tape
from opruntime.codegen.kinds.tile import Tile
from opruntime.codegen.language import BOOL, F32, I32, I64
from opruntime.codegen.machine import CACHE_LINE
from opruntime.codegen.recipes import FirstEntries
from opruntime.ir import Node, Value, dims
from opruntime.ir.dims import Dim
from opruntime.lowering.context import Lowering, per_region
from opruntime.lowering.expressions import Expression, Pending, apply, load, scalar
from opruntime.lowering.launch import Launch
from opruntime.lowering.launchers.products import multiply, pack
from opruntime.lowering.registry import lowers
from opruntime.lowering.views import View
from opruntime.ops.recurrent.expansion import is_unrolled
from opruntime.ops.recurrent.gradient import split_inputs, steps_of
from opruntime.ops.recurrent.layer import LAYERS, Inputs, Layer, direction_flags


class Problem(NamedTuple):
    """All that decides a forward pass. A layer and its gradient pose the same one, and so share their launches."""

    layer: Layer
    inputs: Inputs
    backwards: tuple[bool, ...]
    batch_first: bool
    hidden_size: int | None
    activations: tuple[str, ...]
    is_linear: bool

    @property
    def state_axes(self) -> list[int]:
        """From X's or a state's own order to the kernel's, and back."""
        return [1, 0, 2] if self.batch_first else [0, 1, 2]


class Forward(NamedTuple):
    kernel: Recurrence
    arguments: RecurrenceArguments[Any, Any]
    schedule: StepsSchedule


def problem_of(node: Node) -> Problem:
    layer, attributes = _layer(node), node.attrs
    return Problem(
        layer,
        split_inputs(node.inputs)[0],
        direction_flags(attributes),
        bool(attributes["layout"]),
        attributes["hidden_size"],
        _activations(node)[0],
        bool(attributes.get("linear_before_reset")),
    )


def _layer(node: Node) -> Layer:
    return LAYERS[node.attrs.get("layer", node.op.name)]


def _activations(node: Node) -> list[tuple[str, ...]]:
    """The functions' names for each direction."""
    layer = _layer(node)
    names, each = [activation.name for activation in layer.activations(node.attrs)], len(layer.default_activations)
    return [tuple(names[start : start + each]) for start in range(0, len(names), each)]


def why_not(node: Node) -> str | None:
    names, *others = set(_activations(node))
    if split_inputs(node.inputs)[0].P is not None or node.attrs["clip"] is not None or node.attrs.get("input_forget"):
        return "no generated kernel for peepholes, clip or input_forget"
    if others:
        return "its directions have different activations"
    return None if set(names) <= ACTIVATIONS.keys() else f"activations other than {', '.join(ACTIVATIONS)}"


def is_short(node: Node) -> bool:
    return is_unrolled(steps_of(node))


def _expands(node: Node) -> bool:
    """A cell that the kernel lacks runs under a Scan, unless there are lengths, which an expansion does not check."""
    is_unusual = node.output.dtype == F32 and why_not(node) is not None
    return is_short(node) or (is_unusual and split_inputs(node.inputs)[0].sequence_lens is None)


@lowers(*LAYERS, dtypes={F32, I32}, refuses=why_not, expands=_expands)
def _layer_rule(r: Lowering, node: Node) -> tuple[View, ...]:
    problem = problem_of(node)
    gradients = (user for user in r.users[node.operands[0]] if user.op.name == "RecurrentGradient")
    arguments = forward(r, problem, problem in map(problem_of, gradients)).arguments
    y = arguments.y.permute([2, 1, 0, 3] if problem.batch_first else [1, 0, 2, 3])
    return as_outputs(r, [y, *(final.permute(problem.state_axes) for final in arguments.final)], node.outputs)


def as_outputs(r: Lowering, views: Sequence[View], values: Sequence[Value]) -> tuple[View, ...]:
    for view, value in zip(views, values):
        r.require_same(view.dims, value.dims)
    return tuple(view.restride(value.dims, view.strides) for view, value in zip(views, values))


@per_region
def forward(r: Lowering, problem: Problem, keeps_tape: bool) -> Forward:
    layer, given, axes = problem.layer, problem.inputs.map(r.view), problem.state_axes
    x, initial = given.X.permute(axes), [state and state.permute(axes) for state in layer.initial_states(given)]
    (steps, batch, features), count, hidden = x.dims, len(problem.backwards), problem.hidden_size or given.R.dims[2]
    rows = layer.gates * hidden
    for view, sizes in (
        (given.W, (count, rows, features)),
        (given.R, (count, rows, hidden)),
        (given.B, (count, 2 * rows)),
        (given.sequence_lens, (batch,)),
    ):
        r.require_same(sizes if view is None else view.dims, sizes)

    weights = pack(r, given.R.split(1, layer.gates, hidden).permute([0, 1, 3, 2]), batch_rank=2)
    y = r.allocate(F32, (count, steps, batch, hidden), [2, 1, 0, 3] if problem.batch_first else [1, 2, 0, 3])
    finals = [r.allocate(F32, (count, batch, hidden), axes) for _ in initial]
    bias = given.B and _summed_bias(r, given.B, rows, 2 * hidden if problem.is_linear else rows)
    projected = _project(r, x, given.W, bias)
    reset_bias = given.B and given.B.slice(1, 2 * rows - hidden, hidden)
    tape = Tape[Dim, View](gates=projected, hidden=r.allocate(F32, y.dims), inner=r.allocate(F32, y.dims))
    planes, progress = working_memory(r, weights.tile, count, batch, hidden)
    arguments = RecurrenceArguments(
        tile=weights.tile,
        steps=steps,
        batch=batch,
        hidden=hidden,
        backwards_from=problem.backwards.count(False),
        weights=weights.view,
        lengths=given.sequence_lens and r.dense(given.sequence_lens),
        tape=tape if keeps_tape else None,
        planes=planes,
        progress=progress,
        projected=projected,
        y=y,
        initial=[or_zeros(r, state, (count, batch, hidden)) for state in initial],
        final=finals,
        bias=or_zeros(r, reset_bias, (count, hidden)) if problem.is_linear else None,
    )
    cell: Any = "linear_gru" if problem.is_linear else layer.name.lower()
    is_ragged = dims.exact_quotient(hidden, weights.tile.lanes) is None
    kernel = Recurrence(weights.tile, cell, problem.activations, given.sequence_lens is not None, is_ragged, keeps_tape)
    schedule = StepsSchedule(
        tile=weights.tile, gates=layer.gates, directions=count, steps=steps, batch=batch, hidden=hidden
    )
    y.buffer.may_be_constant = False  # a length out of range is a fault, which only a run can report
    launch = Launch(kernel, arguments, schedule, flops=2 * y.size * rows)
    read: list[Any] = [projected, weights.view, *arguments.initial, *filter(None, [arguments.lengths, arguments.bias])]
    r.launch(launch, [y, *finals, planes, progress, *(vars(tape).values() if keeps_tape else ())], [*read, progress])
    return Forward(kernel, arguments, schedule)


def working_memory(r: Lowering, tile: Tile, directions: Dim, batch: Dim, hidden: Dim) -> tuple[View, View]:
    """The `planes` and `progress` of one launch, which writes both and reads the second."""
    pitch = dims.ceil_divide(hidden, tile.width) * tile.width + tile.lanes  # rows should not share their cache sets
    progress = r.allocate(I64, [directions * lockstep.WORDS])
    r.compute(Pending(scalar(0, I64), progress.dims), progress)
    return r.allocate(F32, (directions, PLANES, batch, pitch)), progress


def or_zeros(r: Lowering, view: View | None, sizes: Sequence[Dim]) -> View:
    """An optional input, contiguous along its last axis."""
    if view is None:
        return r.broadcast(r.filled(0, F32, sizes[-1]), sizes)
    r.require_same(view.dims, sizes)
    return r.contiguous_last(view)


def padded_rows(r: Lowering, sizes: Sequence[Dim]) -> View:
    """Gates often fill a whole page, and rows that far apart would all fall on the same cache sets."""
    view = r.allocate(F32, (*sizes[:-1], sizes[-1] + CACHE_LINE // F32.itemsize))
    view.buffer.may_be_constant = False
    return view.slice(len(sizes) - 1, 0, sizes[-1])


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
    projected, expression = padded_rows(r, (count, *x.dims[:2], rows)), Expression("source", F32)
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
