"""Loop and Scan in one form, for what treats them alike."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opruntime.ir import Builder, Dim, Graph, Node, Value, dims, own_operator
from opruntime.ir.registry import as_tuple
from opruntime.ops.control.bodies import close, declare, split_captures
from opruntime.ops.control.containers import loop_body
from opruntime.ops.control.pullback import call
from opruntime.ops.control.scan_layout import Walk, read_walks, split_inputs


class Turns(NamedTuple):
    """A node's inputs by their roles, and how it writes its scan outputs."""

    limit: Value | None
    condition: Value | None
    initial: Sequence[Value]
    scanned: Sequence[tuple[Value, Walk]]
    """A Scan has at least one, and a Loop none."""
    captured: Sequence[Value]
    stacked: Sequence[Walk]

    @property
    def most(self) -> Dim | None:
        """The most turns that it can take, unless only the data can tell."""
        if self.scanned:
            x, walk = self.scanned[0]
            return x.dims[walk.axis] if x.has_rank else None
        return None if self.limit is None or self.limit.items is None else dims.maximum(self.limit.items[0], 0)


def turns_of(node: Node) -> Turns:
    if "num_scan_inputs" not in node.attrs:
        initial, captured = split_captures(list(filter(None, node.inputs[2:])), node.attrs["captures"])
        return Turns(node.input(0), node.input(1), initial, (), captured, [Walk()] * (len(node.outputs) - len(initial)))
    initial, scanned, captured = split_inputs(node.inputs, node.attrs)
    walked = list(zip(scanned, read_walks(node.attrs, "input", len(scanned))))
    return Turns(
        None, None, initial, walked, captured, read_walks(node.attrs, "output", len(node.outputs) - len(initial))
    )


def holds(condition: Value | None) -> bool:
    """Whether a condition is known to be true."""
    return condition is None or (condition.const is not None and bool(condition.const.all()))


def counted_first(b: Builder, body: Graph, turns: Turns, most_rows: int) -> tuple[Value, ...]:
    """A Loop's outputs, from one whose scan outputs have a length that is a size before it starts.

    If it may stop early, another Loop goes first and counts the turns. More than `most_rows` are an error, so that an
    endless loop still ends.
    """
    carried = len(turns.initial)

    def loop(limit: Value, is_counting: bool) -> tuple[Value, ...]:
        inner, turn, _ = loop_body(b)
        true, states = inner.constant(True), [declare(inner, x.type) for x in body.inputs[2 : 2 + carried]]
        condition, *outputs = call(inner, body, [turn, true, *states, *turns.captured])
        if not is_counting:
            return as_tuple(b.Loop(limit, None, *turns.initial, body=close(inner, [true, *outputs])))
        zero = b.constant(np.int64(0))
        counter = close(inner, [condition, *outputs[:carried], inner.Add(declare(inner, zero.type), 1)])
        return as_tuple(b.Loop(limit, turns.condition, *turns.initial, zero, body=counter))

    limit = b.constant(np.int64(dims.LARGEST)) if turns.limit is None else b.Cast(turns.limit, to=np.int64)
    if holds(turns.condition) and holds(body.outputs[0]):
        count = b.Max(limit, 0)
    else:
        count = loop(b.Min(limit, most_rows + 1), is_counting=True)[-1]
        count = own_operator(b, "CheckBounds")(
            count, most_rows, counted="the trip count", bound="opruntime.limits.tensor_bytes"
        )
    return loop(_as_size(b, count), is_counting=False)


def _as_size(b: Builder, count: Value) -> Value:
    """The same number, read from the shape of an empty tensor."""
    return b.Shape(b.Expand(np.zeros((0, 1), np.bool_), b.Reshape(count, [1])), start=1)
