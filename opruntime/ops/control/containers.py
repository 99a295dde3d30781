"""The arithmetic of gradients that pass through sequences and optionals.

A sequence's gradient is a sequence of like items. An optional's is its content's, or an empty stand-in if it has none.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, NoGradient, OptionalType, Parameter, Schema, TensorType, Type, Value, register, types
from opruntime.ops.common import same_type, shape_of, zeros_like
from opruntime.ops.control.bodies import close, declare
from opruntime.ops.control.merging import content_type, item_type


def loop_body(b: Builder) -> tuple[Builder, Value, Value]:
    """A Builder for a Loop's body, with its first two inputs: the iteration's number and the condition."""
    body = b.subgraph()
    return body, body.input("iteration", np.int64, []), body.input("condition", np.bool_, [])


def empty_sequence(b: Builder, like: Value) -> Value:
    return b.SequenceEmpty(dtype=types.innermost(like.type).dtype)


def zero_gradient(b: Builder, x: Value) -> Value:
    """The zero gradient of a value of any type."""
    if isinstance(x.type, TensorType):
        return zeros_like(b, x)
    if not isinstance(x.type, OptionalType):
        return b.ZeroSequence(x)
    present, absent = b.subgraph("present"), b.subgraph("absent")
    return b.If(
        b.OptionalHasElement(x),
        then_branch=present.build(zero_gradient(present, present.OptionalGetElement(x))),
        else_branch=absent.build(_stand_in(absent, x.type.element)),
    )


def _stand_in(b: Builder, type_: Type) -> Value:
    if not isinstance(type_, TensorType):
        return b.SequenceEmpty(dtype=types.innermost(type_).dtype)
    shape = [size if isinstance(size, int) else 0 for size in type_.dims or ()]
    return b.Expand(np.zeros((), type_.dtype), b.constant(shape, dtype=np.int64))


def add_gradients(b: Builder, left: Value, right: Value) -> Value:
    return b.Add(left, right) if isinstance(left.type, TensorType) else b.AddContainers(left, right)


def shaped_like(b: Builder, gradient: Value, x: Value) -> Value:
    """x's gradient, with the sizes that its type lost on the way through a container or a body."""
    if not isinstance(x.type, TensorType) or gradient.type == x.type:
        return gradient
    return b.Reshape(gradient, shape_of(b, x), allowzero=1)


def gradient_type(x: Value) -> Type:
    return content_type(x.type)


def _map_items(b: Builder, function: Callable[..., Value], *sequences: Value) -> Value:
    """A Loop over the items. More runtimes run that inside a subgraph than a SequenceMap."""
    body, position, condition = loop_body(b)
    start = empty_sequence(b, sequences[0])
    item = function(body, *(body.SequenceAt(sequence, position) for sequence in sequences))
    grown = body.SequenceInsert(declare(body, start.type), item)
    return b.Loop(b.SequenceLength(sequences[0]), True, start, body=close(body, [condition, grown]))


def _add(left: Any, right: Any) -> Any:
    if isinstance(left, list):
        if len(left) != len(right):
            raise Error(f"the sequences have {len(left)} and {len(right)} items")
        return list(map(_add, left, right))
    # Reading one item leaves every other one's gradient zero, so most of these sums are free.
    if left.shape == right.shape and (_is_blank(left) or _is_blank(right)):
        return right if _is_blank(left) else left
    return np.asarray(left + right)


def _is_blank(x: np.ndarray) -> bool:
    return x.size > 1 and not any(x.strides) and x.flat[0] == 0


def _export_add(b: Builder, left: Value, right: Value) -> Value:
    return b.Add(left, right) if isinstance(left.type, TensorType) else _map_items(b, add_gradients, left, right)


register(
    "AddContainers",
    Schema(
        "Adds two gradients of a sequence or an optional, item by item.",
        inputs=(Parameter("A", group="T"), Parameter("B", group="T")),
        outputs=(Parameter("C"),),
    ),
    infer=same_type,
    kernel=_add,
    export=_export_add,
    gradient=lambda b, node, dy: (dy, dy),
)


def _infer_zero_sequence(sequence: Value) -> Type:
    item_type(sequence)
    return sequence.type


register(
    "ZeroSequence",
    Schema("A sequence of zeros, shaped like the items of X.", inputs=(Parameter("X"),), outputs=(Parameter("Y"),)),
    infer=_infer_zero_sequence,
    kernel=lambda items: [np.broadcast_to(np.zeros((), item.dtype), item.shape) for item in items],
    export=lambda b, sequence: _map_items(b, zeros_like, sequence),
    gradient=NoGradient("its output does not depend on the items' values", zero=True),
)
