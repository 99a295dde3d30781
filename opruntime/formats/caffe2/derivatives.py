"""Caffe2's gradient operators, all derived from the gradients that our own operators have."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from opruntime.autodiff.sweep import through_stand_in
from opruntime.errors import Error
from opruntime.formats.caffe2.table import Call, Gradient, registered, translates
from opruntime.ir import Builder, Node, Value, registry, types
from opruntime.ops.common import int_vector, scalar, shape_of, size_of, zeros_like


def shaped_like(b: Builder, x: Value, like: Value) -> Value:
    """x, which a run refuses unless it has `like`'s shape. Arithmetic would broadcast a wrong one silently."""
    if x.has_rank and like.has_rank and x.dims == like.dims:
        return x
    return b.CheckShape(x, shape_of(b, like))


def as_outputs(result: Any) -> tuple[Value, ...]:
    return (result,) if isinstance(result, Value) else tuple(result)


def swept_gradients(call: Call, forward: str, gradient: Gradient, given: Sequence[Value]) -> list[Value]:
    """Translate the forward operator again and sweep it. A plan merges that copy with the forward pass's own."""
    b, sources = call.b, dict(zip(gradient.sources, given))
    ((output, dy),) = [(index, value) for (kind, index), value in sources.items() if kind == "dy"]
    known = {index: value for (kind, index), value in sources.items() if kind == "x"}
    writes = [index for index in gradient.writes if index is not None]
    if call.output_count > len(writes):
        raise Error(f"with these arguments it has at most {len(writes)} outputs, not {call.output_count}")
    writes = writes[: call.output_count]
    inputs = [known.get(index) or _zero_bias(call, forward, dy) for index in range(max(*known, *writes) + 1)]
    forward_call = dataclasses.replace(call, type=call.type.removesuffix("Gradient"), output_count=output + 1)

    def build(*values: Value) -> Value:
        return as_outputs(registered()[forward].build(forward_call, *values))[output]

    wanted = [index in writes and types.is_float(x.dtype) for index, x in enumerate(inputs)]
    found = through_stand_in(b, build, inputs, [shaped_like(b, dy, build(*inputs))], wanted)
    return [found[index] or zeros_like(b, inputs[index]) for index in writes]


def _zero_bias(call: Call, forward: str, dy: Value) -> Value:
    """A bias is the one input that gradient operators go without, as no gradient depends on its value."""
    b, axis = call.b, -1 if forward == "FC" or call.args.order == "NHWC" else 1
    channels = size_of(b, dy, axis) if dy.has_rank else b.Gather(b.Shape(dy), [axis])
    return b.Expand(scalar(b, 0, dy), int_vector(b, [channels]))


def translates_with_gradient(
    *names: str, reads: str, writes: Sequence[int] = (0,), spare_inputs: int = 0, **fields: Any
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Like `translates`, and also registers `<name>Gradient`, which reads the forward inputs among other things."""

    def register(build: Callable[..., Any]) -> Callable[..., Any]:
        for name in names:
            gradient, count = Gradient(f"{name}Gradient", reads, writes), len(reads.split())
            translates(name, **{"gradient": gradient, **fields})(build)
            translates(gradient.type, inputs=(count, count + spare_inputs), outputs=(1, len(writes)))(
                lambda call, *given, name=name, gradient=gradient: swept_gradients(call, name, gradient, given)
            )
        return build

    return register


def gradient_from_output(b: Builder, name: str, y: Value, dy: Value, **attributes: Any) -> Value:
    """The gradient of one of our operators whose maker needs only Y, or only the sign that X shares with Y."""
    op = registry.lookup(name)
    assert callable(op.gradient)
    node = Node(op, (y,), op.schema.complete(attributes), outputs=(y,))
    return as_outputs(op.gradient(b, node, shaped_like(b, dy, y)))[0]
