"""The reverse sweep: from the seeds back to the sources, one gradient maker at a time."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

from opruntime.autodiff.activity import casts_quantised, dependents, obstacle, takes_floats
from opruntime.autodiff.probing import transpose_by_probing
from opruntime.autodiff.stable_forms import Form, Forms
from opruntime.errors import Error
from opruntime.ir import Builder, Node, NoGradient, Operator, TensorType, Type, Value, own_operator, types
from opruntime.ir.builder import KERNEL_FAULTS
from opruntime.ir.graph import UnknownRankError
from opruntime.ir.registry import as_tuple, keywords, takes_keyword
from opruntime.ops.common import cast
from opruntime.ops.control.containers import add_gradients, gradient_type, zero_gradient

Gradients = Sequence[Value | None]
"""None stands for zero."""


class Share(NamedTuple):
    """A part of a value's gradient."""

    value: Value
    gradient: Value
    flows_on: bool = True
    """False for a source inside a stable form, which has already carried this part further back."""


@dataclasses.dataclass(frozen=True)
class ReverseSweep:
    finds_forms: bool = True
    """Whether functions that are written as several nodes are differentiated in their stable forms."""
    is_linear: bool = False
    """Whether the nodes are known to be linear in the sources, as a backward pass is in its seeds."""

    def active(self, nodes: Sequence[Node], sources: Iterable[Value]) -> set[Value]:
        return dependents(nodes, sources)[0]

    def backpropagate(
        self, b: Builder, nodes: Sequence[Node], seeds: Iterable[tuple[Value, Value]], wrt: Sequence[Value]
    ) -> list[Value | None]:
        """Add to `b` the gradient of each of `wrt`, given (value, its gradient) seeds.

        `nodes` are the forward nodes in order; they belong to `b` or to a Builder around it.
        """
        chain = ChainRule(self, nodes, wrt)
        gradients: dict[Value, Value] = {}
        aside = list[Share]()
        with making_gradients(b):
            for target, seed in seeds:
                accumulate(b, gradients, target, cast(b, seed, types.FLOAT32) if target in chain.quantised else seed)
            for node in reversed(nodes):
                incoming = [gradients.get(value) for value in node.outputs]
                for share in chain.shares(b, node, incoming) if any(incoming) else ():
                    if share.flows_on:
                        accumulate(b, gradients, share.value, share.gradient)
                    else:
                        aside.append(share)
            for share in aside:
                accumulate(b, gradients, share.value, share.gradient)
        return [gradients.get(value) for value in wrt]

    def through_stand_in(
        self,
        b: Builder,
        build: Callable[..., Any],
        inputs: Sequence[Value | None],
        incoming: Gradients,
        wanted: Sequence[bool],
    ) -> list[Value | None]:
        """The gradients of the wanted inputs, had `build(*inputs)` made the outputs whose gradients are `incoming`."""
        first = len(b.nodes)
        # One copy for each position, so that a value given twice does not get both shares twice.
        copies = [b.Identity(value) if want else value and b.adopt(value) for value, want in zip(inputs, wanted)]
        seeds = [(output, dy) for output, dy in zip(as_tuple(build(*copies)), incoming) if dy is not None]
        found = iter(
            self.backpropagate(b, b.nodes[first:], seeds, [x for x, want in zip(copies, wanted) if x and want])
        )
        return [next(found) if want else None for want in wanted]


backpropagate = ReverseSweep().backpropagate
through_stand_in = ReverseSweep().through_stand_in
_AS_WRITTEN = ReverseSweep(finds_forms=False)


class ChainRule:
    """The step from a node's outputs back to its inputs, for the nodes and sources of one sweep in either direction."""

    def __init__(self, sweep: ReverseSweep, nodes: Sequence[Node], sources: Sequence[Value]) -> None:
        self._sweep, self._nodes, self._sources = sweep, nodes, dict.fromkeys(sources)
        self.active, self.quantised = dependents(nodes, sources)
        self._forms = Forms(nodes, self.active)

    def shares(self, b: Builder, node: Node, incoming: Gradients) -> list[Share]:
        wanted = [value in self.active for value in node.inputs]
        if not any(wanted):
            return []
        b.node_name = node.name and f"{node.name}_grad"
        form = self._forms.ending_at(node) if self._sweep.finds_forms else None
        if form is not None and self.quantised.isdisjoint(form.inputs):
            return self._through_form(b, node, form, incoming)
        return _paired(node.inputs, _input_gradients(b, node, self._sweep, list(incoming), wanted, self.quantised))

    def _through_form(self, b: Builder, node: Node, form: Form, incoming: Gradients) -> list[Share]:
        inputs, dy = form.inputs, incoming[0]
        wanted = [value in self.active for value in inputs]
        shares = _paired(inputs, _AS_WRITTEN.through_stand_in(b, lambda *xs: form.build(b, *xs), inputs, [dy], wanted))
        if inside := [value for value in self._sources if value in form.skipped]:
            parts = [part for part in self._nodes if part is node or not form.skipped.isdisjoint(part.outputs)]
            seed: Any = b.Where(b.Equal(node.output, 0), dy, 0) if form.is_root else dy
            found = _AS_WRITTEN.backpropagate(b, parts, [(node.output, seed)], inside)
            shares += [share._replace(flows_on=False) for share in _paired(inside, found)]
        return shares


@contextlib.contextmanager
def making_gradients(b: Builder) -> Iterator[None]:
    outer = b.node_name, b.makes_gradient
    b.makes_gradient = True
    try:
        yield
    finally:
        b.node_name, b.makes_gradient = outer


def accumulate(b: Builder, totals: dict[Value, Value], value: Value, share: Value) -> None:
    totals[value] = add_gradients(b, totals[value], share) if value in totals else share


def _paired(values: Sequence[Value | None], gradients: Gradients) -> list[Share]:
    return [Share(value, gradient) for value, gradient in zip(values, gradients) if value and gradient]


def _input_gradients(
    b: Builder, node: Node, sweep: ReverseSweep, incoming: Gradients, wanted: Sequence[bool], quantised: Set[Value]
) -> list[Value | None]:
    maker, reason = node.op.gradient, obstacle(node, quantised)
    if isinstance(maker, NoGradient) and maker.zero and reason is None:
        return []
    try:
        if reason is not None:
            raise Error(reason)
        try:
            return _apply_rule(b, node, sweep, incoming, wanted, quantised)
        except UnknownRankError:
            if node.is_random:  # it would draw again
                raise
            return _defer(b, node, sweep, incoming, wanted, quantised)
    except KERNEL_FAULTS as error:
        raise node.error(f"cannot be differentiated: {error}") from (None if isinstance(error, Error) else error)


def _apply_rule(
    b: Builder, node: Node, sweep: ReverseSweep, incoming: Gradients, wanted: Sequence[bool], quantised: Set[Value]
) -> list[Value | None]:
    maker, expand = node.op.gradient, node.op.expand
    if node.op.quantised or not quantised.isdisjoint(node.inputs):
        return _through_quantised(b, node, sweep, incoming, wanted, quantised)
    if callable(maker):
        shares = _call_maker(b, node, sweep, incoming, wanted)
    elif maker is None and expand is not None:
        # A plan later merges these parts with the forward pass's own.
        attributes = keywords(expand, node.attrs, len(node.outputs))
        shares = sweep.through_stand_in(b, lambda *xs: expand(b, *xs, **attributes), node.inputs, incoming, wanted)
    elif sweep.is_linear:
        return transpose_by_probing(b, node, incoming, wanted)
    else:
        raise Error(maker.reason if maker else "it has no gradient maker")
    for position in range(len(shares), len(wanted)):
        if wanted[position]:
            raise Error(f"it has no gradient for its input {node.op.schema.parameter(position).name}")
    return [_unbroadcast(b, node, x, share) if want else None for x, share, want in zip(node.inputs, shares, wanted)]


def _call_maker(
    b: Builder, node: Node, sweep: ReverseSweep, incoming: Gradients, wanted: Sequence[bool]
) -> list[Value | None]:
    maker, formal = node.op.gradient, node.op.schema.outputs
    assert callable(maker)
    several = len(formal) > 1 or formal[0].arity == "variadic"
    dy = (*incoming, *[None] * (len(formal) - len(incoming))) if several else incoming[0]
    offered = {"wanted": wanted, "sweep": sweep}
    result = maker(b, node, dy, **{name: value for name, value in offered.items() if takes_keyword(maker, name)})
    return result if isinstance(result, list) else list(as_tuple(result))


def _through_quantised(
    b: Builder, node: Node, sweep: ReverseSweep, incoming: Gradients, wanted: Sequence[bool], quantised: Set[Value]
) -> list[Value | None]:
    """An operator that knows nothing of quantisation is differentiated as if it had run on float32 values."""
    if node.op.quantised:
        shares = _call_maker(b, node, sweep, incoming, wanted)
    elif casts_quantised(node, quantised):
        shares = [incoming[0]]
    else:
        dtypes = {value.dtype for value in node.operands if value in quantised}
        inputs = [
            cast(b, x, types.FLOAT32) if x and x.dtype in dtypes and takes_floats(node, position) else x
            for position, x in enumerate(node.inputs)
        ]
        shares = sweep.through_stand_in(
            b, lambda *floats: b.add_node(node.op, floats, node.attrs, len(node.outputs)), inputs, incoming, wanted
        )
    return [
        cast(b, share, types.FLOAT32 if x in quantised else x.dtype) if x and share and want else None
        for x, share, want in zip(node.inputs, shares, wanted)
    ]


def _unbroadcast(b: Builder, node: Node, x: Value | None, share: Value | None) -> Value | None:
    if x is None or share is None or not node.op.broadcasts:
        return share
    if x.has_rank and share.has_rank and x.dims == share.dims:
        return share
    static = x.has_rank and all(isinstance(size, int) for size in x.dims)
    return b.SumToShape(share, list(x.dims) if static else b.Shape(x))


# Rules that need a rank which only a run can tell


def _defer(
    b: Builder, node: Node, sweep: ReverseSweep, incoming: Gradients, wanted: Sequence[bool], quantised: Set[Value]
) -> list[Value | None]:
    operands = [*node.inputs, *incoming]
    present, marked = tuple(x is not None for x in operands), tuple(x in quantised for x in node.inputs)
    recipe = DeferredGradient(sweep, node.op, dict(node.attrs), present, tuple(wanted), marked)
    found = iter(as_tuple(own_operator(b, "Deferred")(*filter(None, operands), recipe=recipe)))
    return [next(found) if want else None for want in wanted]


@dataclasses.dataclass(frozen=True, eq=False)
class DeferredGradient:
    """The recipe of a Deferred node that takes a node's inputs, then its outputs' gradients. Pickles name it."""

    sweep: ReverseSweep
    op: Operator
    attrs: dict[str, Any]
    present: tuple[bool, ...]
    wanted: tuple[bool, ...]
    quantised: tuple[bool, ...]

    def types(self, *operands: Value) -> list[Type]:
        inputs, _ = self._split(operands)
        return [
            TensorType(types.FLOAT32, x.tensor_type.dims) if is_quantised else gradient_type(x)
            for x, want, is_quantised in zip(inputs, self.wanted, self.quantised)
            if want
        ]

    def build(self, b: Builder, *operands: Value) -> tuple[Value, ...]:
        inputs, incoming = self._split(operands)
        b.add_node(self.op, inputs, self.attrs, len(incoming))
        node, quantised = b.nodes[-1], {x for x, is_quantised in zip(inputs, self.quantised) if is_quantised}
        with making_gradients(b):
            shares = _apply_rule(b, node, self.sweep, incoming, self.wanted, quantised)
            return tuple(
                share or zero_gradient(b, cast(b, x, types.FLOAT32) if x in quantised else x)
                for x, share, want in zip(inputs, shares, self.wanted)
                if want
            )

    def _split(self, operands: Iterable[Value]) -> tuple[list[Any], list[Any]]:
        given = iter(operands)
        values = [next(given) if is_present else None for is_present in self.present]
        return values[: len(self.wanted)], values[len(self.wanted) :]

    def __repr__(self) -> str:
        return f"<gradient of {self.op.name}>"
