"""What a record's `batch` rule works with, and the rules that many records share. `autodiff/batching` applies them.

A value is *mapped* if it differs between examples, and then it has them on a new first axis. Otherwise it is *shared*.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opruntime.ir import Builder, Graph, Node, SequenceType, TensorType, Value
from opruntime.ops.common import int_vector, reshape, size_of, sizes_of


class Operand(NamedTuple):
    value: Value
    is_mapped: bool


@dataclass(frozen=True)
class Batch:
    """One node on its way to serving all examples. Its inputs have ranks, and one is mapped or it is random.

    A rule gives the node's outputs, which are mapped unless an `Operand` says otherwise, or None to decline.
    """

    b: Builder
    node: Node
    """The node as one example sees it. Its values tell ranks, sizes and constants, and are not `b`'s."""
    inputs: Sequence[Any]
    mapped: Sequence[bool]
    size: Value
    """The number of examples, as an int64 vector of one entry."""
    call: Callable[[Builder, Graph, Sequence[Operand]], list[Operand]]
    """Computes a graph for all examples, in `b` or in a subgraph of it."""
    through: Callable[[Callable[..., Any]], list[Operand] | None]
    """Builds the node by a function that is written for one example, as `expand` is."""

    def only(self, *positions: int) -> bool:
        """Whether every input but these is shared."""
        return all(position in positions for position, is_mapped in enumerate(self.mapped) if is_mapped)

    def full(self, position: int) -> Any:
        """The input with the examples' axis, whether it is mapped or not. None if it was left out."""
        if self.node.input(position) is None:
            return None
        return for_each_example(self.b, Operand(self.inputs[position], self.mapped[position]), self.size)

    def aligned(self, position: int, rank: int) -> Value:
        """`full`, with axes of size 1 after the first, so that each example has this rank."""
        x = self.full(position)
        return self.b.Unsqueeze(x, list(range(1, rank + 2 - x.rank))) if x.rank <= rank else x

    def apply(self, inputs: Mapping[int, Any], **attributes: Any) -> tuple[Value, ...]:
        """The node's own operator, with these inputs and attributes changed."""
        count = max(len(self.inputs), max(inputs, default=0) + 1)
        given = dict(enumerate(self.inputs)) | dict(inputs)
        operands = [given.get(position) for position in range(count)]
        return self.b.apply(self.node.op, operands, {**self.node.attrs, **attributes}, len(self.node.outputs))

    def shape(self, *parts: int | Value) -> Value:
        """An example's shape, given as for `int_vector`, with the number of examples before it."""
        return int_vector(self.b, [self.size, *parts])

    def merged(self, x: Value, axis: int = 0) -> Value:
        """x with the examples folded into this axis of each."""
        x = moved_axis(self.b, x, 0, axis)
        sizes = sizes_of(self.b, x)
        return reshape(self.b, x, *sizes[:axis], self.size * sizes[axis + 1], *sizes[axis + 2 :])

    def split(self, y: Value, length: int | Value, axis: int = 0) -> Value:
        """Undoes `merged` on an axis that has this length in each example."""
        sizes = sizes_of(self.b, y)
        return moved_axis(self.b, reshape(self.b, y, *sizes[:axis], self.size, length, *sizes[axis + 1 :]), axis, 0)


Rule: TypeAlias = Callable[[Batch], Any]


def for_each_example(b: Builder, operand: Operand, size: Value) -> Value:
    """The operand with the examples' axis."""
    x = operand.value
    if operand.is_mapped:
        return x
    if isinstance(x.type, SequenceType):
        inner = b.subgraph("item")
        item = Operand(inner.input("item", x.type.element), False)
        return b.SequenceMap(x, body=inner.build(for_each_example(inner, item, size)))
    return b.Expand(b.Unsqueeze(x, [0]), int_vector(b, [size, *([1] * x.rank if x.has_rank else [b.Shape(x)])]))


def with_examples(type_: Any, size: Value) -> TensorType:
    """One example's type as that of all."""
    return TensorType(type_.dtype, None if type_.dims is None else [size.items[0] if size.items else None, *type_.dims])


def moved_axis(b: Builder, x: Value, source: int, target: int) -> Value:
    perm = [axis for axis in range(x.rank) if axis != source]
    perm.insert(target, source)
    return x if source == target else b.Transpose(x, perm=perm)


def shifted(axis: Any) -> Any:
    """An axis of one example, or a value that holds some, as an axis of all of them."""
    if not isinstance(axis, Value):
        return axis + (axis >= 0)
    if axis.const is not None:
        return axis.builder.constant(np.asarray(shifted(axis.const)))
    return axis + axis.builder.Cast(axis >= 0, to=axis.dtype)


def leading(data: Sequence[int] = (0,), axis: str | int | None = None) -> Rule:
    """The rule of an operator that takes any leading axes on its `data` inputs, and passes them to its outputs.

    `axis` is the attribute, or the position of the input, that says which axes it works along.
    """

    def rule(batch: Batch) -> Any:
        if not batch.only(*data):
            return None
        inputs = {position: batch.full(position) for position in data}
        if isinstance(axis, str):
            return batch.apply(inputs, **{axis: shifted(batch.node.attrs[axis])})
        if axis is not None and batch.node.input(axis) is not None:
            inputs[axis] = shifted(batch.inputs[axis])
        return batch.apply(inputs)

    return rule


def with_listed_axes(position: int) -> Rule:
    """`leading`, for a node that has the optional input that lists its axes, though only a run may tell them."""
    return lambda batch: leading(axis=position)(batch) if batch.node.input(position) else None


def folded(data: Sequence[int] = (0,), shape: int | None = None) -> Rule:
    """The rule of an operator whose `data` inputs and outputs begin with a batch axis, into which the examples fold.

    `shape` is the position of an input that holds the output's shape.
    """

    def rule(batch: Batch) -> Any:
        if not batch.only(*data):
            return None
        b, full = batch.b, {position: batch.full(position) for position in data if batch.node.input(position)}
        inputs = {position: batch.merged(x) for position, x in full.items()}
        if shape is not None:
            inputs[shape] = b.Concat(batch.size * batch.inputs[shape][:1], batch.inputs[shape][1:], axis=0)
        length = size_of(b, full[data[0]], 1)
        return tuple(batch.split(y, length) for y in batch.apply(inputs))

    return rule


def expanded(batch: Batch) -> Any:
    """The rule of an operator that is best batched in parts, though it has an axes mapping."""
    assert batch.node.op.expand is not None
    return batch.through(batch.node.op.expand)
