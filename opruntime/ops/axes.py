"""Axes mappings: how a node's tensors share their axes, and what else in the node refers to those axes.

One mapping serves both `to_order`, which permutes the axes, and `vmap`, which puts a new one in front. A permutation
is read as Transpose's: axis i of the permuted tensor is axis perm[i] of the original.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opruntime.ir import Builder, Node, Value
from opruntime.ops.common import int_vector

Permutation: TypeAlias = tuple[int, ...]

_IMAGE_PARAMETERS = ("X", "input", "dY", "Y", "output", "dX", "Indices")


@dataclass(frozen=True)
class Move:
    """The old axes in their new order. With `size`, an int64 vector of one entry, a new axis that long comes first."""

    b: Builder
    perm: Permutation
    size: Value | None = None

    def axes(self, axes: Sequence[Any]) -> list[int]:
        """Where these axes now lie."""
        return [axis + (self.size is not None) for axis in moved(axes, self.perm)]

    def entries(self, vector: Value, *new: int | Value | None) -> Value:
        """A vector that has a run of entries, one for each axis, for each of `new`, which is the new axis's entry."""
        rank = len(self.perm)
        if self.size is None:
            return pick(self.b, vector, [run * rank + axis for run in range(len(new)) for axis in self.perm])
        runs = [pick(self.b, vector, [run * rank + axis for axis in self.perm]) for run in range(len(new))]
        joined = int_vector(self.b, [part for pair in zip(new, runs) for part in pair if part is not None])
        return joined if joined.const is None else self.b.constant(joined.const)


Adapt: TypeAlias = Callable[[Move, list[Any], dict[str, Any]], None]
"""(move, inputs, attributes): changes, in place, whatever refers to the axes."""


@dataclass(frozen=True)
class Axes:
    """The axes that some of a node's inputs and outputs have in common."""

    rank: int
    inputs: Sequence[int]
    """The positions of the inputs that have them. One of a lower rank has the last of them."""
    outputs: Sequence[int]
    adapt: Adapt = lambda *_: None
    dropped: Sequence[int] = ()
    """The axes that the outputs lack."""
    broadcasts: bool = False
    """Whether each of those inputs may have size 1 where the others do not."""
    permutes: bool = True
    """Whether every order of the axes is as good as the present one."""
    resamples: bool = False
    """Whether the axes that change their size are likely an image's spatial ones."""


def axes_of(node: Node) -> Axes | None:
    """The node's mapping, if it has one and all its ranks are known."""
    if node.op.axes is None or not all(value.has_rank for value in (*node.operands, *node.outputs)):
        return None
    return node.op.axes(node)


# Mappings that many records share


def elementwise(node: Node) -> Axes:
    """Each output cell follows from the inputs' cells at its place, after broadcasting."""
    return Axes(node.output.rank, [i for i, x in enumerate(node.inputs) if x], [0], broadcasts=True)


def of_first_input(node: Node, adapt: Adapt = lambda *_: None, dropped: Sequence[int] = (), **facts: bool) -> Axes:
    """Every output has the axes of the first input, and the other inputs are settings."""
    return Axes(node.operands[0].rank, [0], range(len(node.outputs)), adapt, dropped, **facts)


def move_axis(move: Move, inputs: list[Any], attrs: dict[str, Any]) -> None:
    (attrs["axis"],) = move.axes([attrs["axis"]])


def along_an_axis(node: Node) -> Axes:
    """It works along its `axis`, which the outputs lack if `keepdims` is 0."""
    dropped = () if node.attrs.get("keepdims", 1) else [node.attrs["axis"] % node.operands[0].rank]
    return of_first_input(node, move_axis, dropped)


def listed_axes(
    node: Node, position: int, default: Any = None, dropped: Sequence[int] = (), dtype: Any = np.int64
) -> Axes | None:
    """The input at `position` lists the axes that it works along. `default` is what leaving that out means."""
    given = node.input(position)
    axes = default if given is None else given.items
    if axes is None or not all(isinstance(axis, int) for axis in axes):
        return None

    def adapt(move: Move, inputs: list[Any], attrs: dict[str, Any]) -> None:
        inputs += [None] * (position + 1 - len(inputs))
        inputs[position] = move.b.constant(np.array(move.axes(axes), dtype))

    return of_first_input(node, adapt, dropped)


def reduction(node: Node) -> Axes | None:
    """It removes the axes that its second input lists, or with `keepdims` leaves them with size 1."""
    rank, axes = node.operands[0].rank, node.input(1)
    if axes is not None and axes.const is None:
        return None
    if axes is None or axes.const is None or not axes.items:
        return of_first_input(node, dropped=range(rank - node.output.rank))
    return listed_axes(node, 1, dropped=[] if node.attrs.get("keepdims") else (axes.const.ravel() % rank).tolist())


def to_a_shape(new: int | None = None) -> Callable[[Node], Axes | None]:
    """Its second input has an entry for each axis. `new` is the entry for a new axis, by default that axis's size."""

    def adapt(move: Move, inputs: list[Any], attrs: dict[str, Any]) -> None:
        inputs[1] = move.entries(inputs[1], move.size if new is None else new)

    def axes(node: Node) -> Axes | None:
        rank = node.output.rank
        fits = node.operands[1].dims == (rank,) and node.operands[0].rank <= rank
        return Axes(rank, [0], [0], adapt) if fits else None

    return axes


def image_inputs(node: Node) -> list[int]:
    """Which inputs of an operator with an `order` attribute are images."""
    return [i for i, x in enumerate(node.inputs) if x and node.op.schema.parameter(i).name in _IMAGE_PARAMETERS]


def between_orders(node: Node) -> Axes:
    """The mapping of an operator with an `order` attribute. Its only move is the one between the two orders."""

    def adapt(move: Move, inputs: list[Any], attrs: dict[str, Any]) -> None:
        attrs["order"] = "NHWC" if attrs["order"] == "NCHW" else "NCHW"
        for position in range(len(inputs)):
            if node.op.schema.parameter(position).name == "input_shape":
                inputs[position] = pick(move.b, inputs[position], move.perm)

    outputs = [i for i in range(len(node.outputs)) if node.op.schema.outputs[i].name in _IMAGE_PARAMETERS]
    return Axes(node.operands[0].rank, image_inputs(node), outputs, adapt)


# Arithmetic on permutations


def pick(b: Builder, vector: Value, indices: Sequence[int]) -> Value:
    """These entries of a vector. Picks of picks merge, so that converting back and forth leaves nothing behind."""
    source = vector.producer
    if source and source.op.name == "Gather" and (earlier := source.operands[1].const) is not None:
        table = source.operands[0]
        if earlier.ndim == 1 and table.has_rank and table.rank == 1:
            vector, indices = table, earlier[list(indices)].tolist()
    if vector.has_rank and vector.dims == (len(indices),) and list(indices) == list(range(len(indices))):
        return vector
    if vector.const is not None:
        return b.constant(vector.const[list(indices)])
    return b.Gather(vector, np.array(indices, np.int64))


def moved(axes: Sequence[Any], perm: Permutation) -> list[int]:
    """Where these axes lie after the permutation."""
    return [perm.index(axis % len(perm)) for axis in axes]


def without(perm: Permutation, axes: Sequence[int]) -> Permutation:
    """What the permutation does to the axes that remain."""
    kept = [axis for axis in perm if axis not in axes]
    return tuple(map(sorted(kept).index, kept))
