"""The reverse sweep. It lives beside the Builder because the gradient makers of If, Loop and Scan run it on bodies."""

from collections.abc import Iterable, Mapping, Sequence

from opruntime.errors import Error
from opruntime.ir import types
from opruntime.ir.builder import KERNEL_FAULTS, Builder
from opruntime.ir.graph import Node, Value
from opruntime.ir.registry import NoGradient, as_tuple, keywords, takes_keyword


def carries_gradient(value: Value) -> bool:
    """Whether a gradient can flow through the value: floats and complex numbers, alone or in a container."""
    dtype = types.innermost(value.type).dtype
    return types.is_float(dtype) or dtype.kind == "c"


def backpropagate(
    b: Builder, nodes: Sequence[Node], seeds: Iterable[tuple[Value, Value]], wrt: Sequence[Value]
) -> list[Value | None]:
    """Add to `b` the gradient of each of `wrt`, given (value, its gradient) seeds. None stands for zero.

    `nodes` are the forward nodes in order; they belong to `b` or to a Builder around it.
    """
    active = _dependents(nodes, wrt)
    gradients: dict[Value, Value] = {}
    outer_name, outer_gradient, b.makes_gradient = b.node_name, b.makes_gradient, True
    for value, seed in seeds:
        _accumulate(b, gradients, value, seed)
    for node in reversed(nodes):
        wanted = [value in active for value in node.inputs]
        if any(wanted) and any(value in gradients for value in node.outputs):
            b.node_name = node.name and f"{node.name}_grad"
            for value, share in zip(node.inputs, _input_gradients(b, node, gradients, wanted)):
                if value is not None and share is not None:
                    _accumulate(b, gradients, value, share)
    b.node_name, b.makes_gradient = outer_name, outer_gradient
    return [gradients.get(value) for value in wrt]


def _dependents(nodes: Sequence[Node], sources: Iterable[Value]) -> set[Value]:
    """The values that change smoothly with the sources."""
    active = set(sources)
    for node in nodes:
        blocks = isinstance(node.op.gradient, NoGradient) and node.op.gradient.zero
        if not blocks and not active.isdisjoint(node.inputs):
            active.update(value for value in node.outputs if carries_gradient(value))
    return active


def _accumulate(b: Builder, gradients: dict[Value, Value], value: Value, share: Value) -> None:
    if value not in gradients:
        gradients[value] = share
    elif isinstance(value.type, types.TensorType):
        gradients[value] = b.Add(gradients[value], share)
    else:
        gradients[value] = b.AddContainers(gradients[value], share)


def _input_gradients(
    b: Builder, node: Node, gradients: Mapping[Value, Value], wanted: Sequence[bool]
) -> list[Value | None]:
    maker = node.op.gradient
    if isinstance(maker, NoGradient) and maker.zero:
        return []
    incoming = [gradients.get(value) for value in node.outputs]
    try:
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
    result = maker(b, node, dy, wanted=wanted) if takes_keyword(maker, "wanted") else maker(b, node, dy)
    return result if isinstance(result, list) else list(as_tuple(result))


def _through_expansion(
    b: Builder, node: Node, incoming: Sequence[Value | None], wanted: Sequence[bool]
) -> list[Value | None]:
    """Build the node's parts and sweep them. A plan later merges them with the forward pass's own."""
    expand, first = node.op.expand, len(b.nodes)
    assert expand is not None
    # One stand-in for each position, so that a value given twice does not get both shares twice.
    inputs = [b.Identity(value) if want else value and b.adopt(value) for value, want in zip(node.inputs, wanted)]
    outputs = as_tuple(expand(b, *inputs, **keywords(expand, node.attrs, len(node.outputs))))
    seeds = [(output, dy) for output, dy in zip(outputs, incoming) if dy is not None]
    found = iter(backpropagate(b, b.nodes[first:], seeds, [x for x, want in zip(inputs, wanted) if x and want]))
    return [next(found) if want else None for want in wanted]


def _unbroadcast(b: Builder, node: Node, x: Value | None, share: Value | None) -> Value | None:
    if x is None or share is None or not node.op.broadcasts:
        return share
    if x.has_rank and share.has_rank and x.dims == share.dims:
        return share
    static = x.has_rank and all(isinstance(size, int) for size in x.dims)
    return b.SumToShape(share, list(x.dims) if static else b.Shape(x))
