"""The reverse sweep: from the seeds back to the sources, one gradient maker at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

from opruntime.autodiff.activity import casts_quantised, dependents, obstacle, takes_floats
from opruntime.errors import Error
from opruntime.ir import types
from opruntime.ir.builder import KERNEL_FAULTS, Builder
from opruntime.ir.graph import Node, Value
from opruntime.ir.registry import NoGradient, as_tuple, keywords, takes_keyword
from opruntime.ops.sweep import Sweep


def backpropagate(
    b: Builder, nodes: Sequence[Node], seeds: Iterable[tuple[Value, Value]], wrt: Sequence[Value]
) -> list[Value | None]:
    """Add to `b` the gradient of each of `wrt`, given (value, its gradient) seeds. None stands for zero.

    `nodes` are the forward nodes in order; they belong to `b` or to a Builder around it.
    """
    active, quantised = dependents(nodes, wrt)
    gradients: dict[Value, Value] = {}
    outer_name, outer_gradient, b.makes_gradient = b.node_name, b.makes_gradient, True
    for target, seed in seeds:
        _accumulate(b, gradients, target, _cast(b, seed, types.FLOAT32) if target in quantised else seed)
    for node in reversed(nodes):
        wanted = [value in active for value in node.inputs]
        if any(wanted) and any(value in gradients for value in node.outputs):
            b.node_name = node.name and f"{node.name}_grad"
            for value, share in zip(node.inputs, _input_gradients(b, node, gradients, wanted, quantised)):
                if value is not None and share is not None:
                    _accumulate(b, gradients, value, share)
    b.node_name, b.makes_gradient = outer_name, outer_gradient
    return [gradients.get(value) for value in wrt]


def _accumulate(b: Builder, gradients: dict[Value, Value], value: Value, share: Value) -> None:
    if value not in gradients:
        gradients[value] = share
    elif isinstance(value.type, types.TensorType):
        gradients[value] = b.Add(gradients[value], share)
    else:
        gradients[value] = b.AddContainers(gradients[value], share)


def _input_gradients(
    b: Builder, node: Node, gradients: Mapping[Value, Value], wanted: Sequence[bool], quantised: Set[Value]
) -> list[Value | None]:
    maker, reason = node.op.gradient, obstacle(node, quantised)
    if isinstance(maker, NoGradient) and maker.zero and reason is None:
        return []
    incoming = [gradients.get(value) for value in node.outputs]
    try:
        if reason is not None:
            raise Error(reason)
        if node.op.quantised or not quantised.isdisjoint(node.inputs):
            return _through_quantised(b, node, incoming, wanted, quantised)
        if callable(maker):
            shares = _call_maker(b, node, incoming, wanted)
        elif maker is None and node.op.expand is not None:
            shares = _through_expansion(b, node, incoming, wanted)
        else:
            raise Error(maker.reason if maker else "it has no gradient maker")
        for position in range(len(shares), len(wanted)):
            if wanted[position]:
                raise Error(f"it has no gradient for its input {node.op.schema.parameter(position).name}")
        return [
            _unbroadcast(b, node, x, share) if want else None for x, share, want in zip(node.inputs, shares, wanted)
        ]
    except KERNEL_FAULTS as error:
        raise node.error(f"cannot be differentiated: {error}") from (None if isinstance(error, Error) else error)


def _call_maker(b: Builder, node: Node, incoming: list[Value | None], wanted: Sequence[bool]) -> list[Value | None]:
    maker, formal = node.op.gradient, node.op.schema.outputs
    assert callable(maker)
    several = len(formal) > 1 or formal[0].arity == "variadic"
    dy = (*incoming, *[None] * (len(formal) - len(incoming))) if several else incoming[0]
    offered = {"wanted": wanted, "sweep": _SWEEP}
    result = maker(b, node, dy, **{name: value for name, value in offered.items() if takes_keyword(maker, name)})
    return result if isinstance(result, list) else list(as_tuple(result))


def _through_expansion(
    b: Builder, node: Node, incoming: Sequence[Value | None], wanted: Sequence[bool]
) -> list[Value | None]:
    """Build the node's parts and sweep them. A plan later merges them with the forward pass's own."""
    expand = node.op.expand
    assert expand is not None
    attributes = keywords(expand, node.attrs, len(node.outputs))
    return through_stand_in(b, lambda *inputs: expand(b, *inputs, **attributes), node.inputs, incoming, wanted)


def through_stand_in(
    b: Builder,
    build: Callable[..., Any],
    inputs: Sequence[Value | None],
    incoming: Sequence[Value | None],
    wanted: Sequence[bool],
) -> list[Value | None]:
    """The gradients of the wanted inputs, had `build(*inputs)` made the outputs whose gradients are `incoming`."""
    first = len(b.nodes)
    # One copy for each position, so that a value given twice does not get both shares twice.
    copies = [b.Identity(value) if want else value and b.adopt(value) for value, want in zip(inputs, wanted)]
    seeds = [(output, dy) for output, dy in zip(as_tuple(build(*copies)), incoming) if dy is not None]
    found = iter(backpropagate(b, b.nodes[first:], seeds, [x for x, want in zip(copies, wanted) if x and want]))
    return [next(found) if want else None for want in wanted]


def _through_quantised(
    b: Builder, node: Node, incoming: list[Value | None], wanted: Sequence[bool], quantised: Set[Value]
) -> list[Value | None]:
    """An operator that knows nothing of quantisation is differentiated as if it had run on float32 values."""
    if node.op.quantised:
        shares = _call_maker(b, node, incoming, wanted)
    elif casts_quantised(node, quantised):
        shares = [incoming[0]]
    else:
        dtypes = {value.dtype for value in node.operands if value in quantised}
        inputs = [
            _cast(b, x, types.FLOAT32) if x and x.dtype in dtypes and takes_floats(node, position) else x
            for position, x in enumerate(node.inputs)
        ]
        shares = through_stand_in(
            b, lambda *floats: b.add_node(node.op, floats, node.attrs, len(node.outputs)), inputs, incoming, wanted
        )
    return [
        _cast(b, share, types.FLOAT32 if x in quantised else x.dtype) if x and share and want else None
        for x, share, want in zip(node.inputs, shares, wanted)
    ]


def _cast(b: Builder, x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else b.Cast(x, to=dtype)


def _unbroadcast(b: Builder, node: Node, x: Value | None, share: Value | None) -> Value | None:
    if x is None or share is None or not node.op.broadcasts:
        return share
    if x.has_rank and share.has_rank and x.dims == share.dims:
        return share
    static = x.has_rank and all(isinstance(size, int) for size in x.dims)
    return b.SumToShape(share, list(x.dims) if static else b.Shape(x))


class _Sweep:
    backpropagate = staticmethod(backpropagate)
    through_stand_in = staticmethod(through_stand_in)

    def active(self, nodes: Sequence[Node], sources: Iterable[Value]) -> set[Value]:
        return dependents(nodes, sources)[0]


_SWEEP: Sweep = _Sweep()
