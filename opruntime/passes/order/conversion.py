"""`to_order`: the same graph with its images in NCHW or NHWC.

Transposes are lazy here. Each old value is held in whichever permutation its node computed, and another is made only
when a node that is not layout-agnostic asks for it. An old Transpose of an image just relabels what is held.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Graph, Node, TensorType, Type, Value
from opruntime.ir.rewriting import copy_of, start_copy
from opruntime.kernels.geometry import with_lengths
from opruntime.ops.axes import Axes, Move, Permutation, moved, pick, without
from opruntime.ops.common import int_vector, size_of
from opruntime.passes.order.images import (
    Layout,
    declared_layout,
    find_images,
    fits_padding,
    record,
    shared_axes,
    suggests_order,
    transposition,
)


def to_order(graph: Graph, order: str) -> Graph:
    """The same graph with its image inputs and outputs in `order`, "NCHW" or "NHWC", and under the same names.

    An image is a value of rank 3 to 5 that reaches, or comes from, an operator with a channel axis. In a graph with
    no such operator, inputs and outputs of rank 4 are images. Weights keep their layout.
    """
    if not isinstance(graph, Graph):
        raise Error(f"to_order takes a Graph, not {type(graph).__name__}; use opruntime.load or Builder.build")
    if order not in ("NCHW", "NHWC"):
        raise Error(f"order must be 'NCHW' or 'NHWC', not {order!r}")
    images = find_images(graph)
    edges = {value: images[value] for value in (*graph.inputs, *graph.outputs) if value in images}
    if all(layout.order == order for layout in edges.values()):
        return graph
    converted = _Conversion(graph, images, order).finish()
    declared = dict(graph.metadata.declared)
    for value, layout in edges.items():
        if value.name in declared:
            declared[value.name] = _permuted_type(declared[value.name], layout.permutation_to(order))
    metadata = dataclasses.replace(record(graph.metadata, edges, order), declared=declared)
    return dataclasses.replace(converted, metadata=metadata)


def _permuted_type(type_: Type, perm: Permutation) -> Type:
    if not isinstance(type_, TensorType) or type_.dims is None or len(type_.dims) != len(perm):
        return type_
    return TensorType(type_.dtype, [type_.dims[axis] for axis in perm])


def _identity(value: Value) -> Permutation:
    return tuple(range(value.rank)) if value.has_rank else ()


def _keeps_memory_order(sizes: Sequence[Any], perm: Permutation) -> bool:
    """Whether only axes of length 1 move, so that a Reshape does the Transpose's work."""
    moving = [axis for axis in perm if sizes[axis] != 1]
    return moving == sorted(moving)


def _are_static(sizes: Sequence[Any]) -> bool:
    """Whether Reshape can be given these sizes as constants. It reads 0 as "copy the input's"."""
    return all(isinstance(size, int) and size != 0 for size in sizes)


def _swapping(axis: int, rank: int) -> Permutation:
    return (*range(axis), axis + 1, axis, *range(axis + 2, rank))


class _Conversion:
    def __init__(self, graph: Graph, images: dict[Value, Layout], order: str) -> None:
        self._graph, self._images, self._order = graph, images, order
        retyped = {x: _permuted_type(x.type, self._wanted(x)) for x in graph.inputs if x in images}
        self._b, self._copies = start_copy(graph, retyped)
        self._forms = {x: {self._wanted(x): self._copies[x]} for x in graph.inputs}
        """For each old value, its new ones by permutation. The first is the one that was computed."""
        self._aliases: dict[Value, tuple[Value, Permutation]] = {}
        """For each Transpose's output, the old value that it is a permutation of."""

    def finish(self) -> Graph:
        b = self._b
        for node in self._graph.nodes:
            b.node_name, b.makes_gradient = node.name, node.is_gradient
            self._convert(node)
        b.node_name, b.makes_gradient = "", False
        named = {y: b.rename(self._get(y, self._wanted(y)), y.name) for y in dict.fromkeys(self._graph.outputs)}
        for node in self._graph.nodes:
            for old in node.outputs:
                held = self._held(old)
                new = held.get(self._wanted(old)) or next(iter(held.values()))
                if not new.name_is_final and not b.has_name(old.name):
                    b.rename(new, old.name)
        return b.finish([named[y] for y in self._graph.outputs])

    # The permutations in which old values are held

    def _wanted(self, old: Value) -> Permutation:
        return self._images[old].permutation_to(self._order) if old in self._images else _identity(old)

    def _held(self, old: Value) -> dict[Permutation, Value]:
        if old in self._aliases:
            source, base = self._aliases[old]
            return {tuple(map(base.index, perm)): new for perm, new in self._held(source).items()}
        if old not in self._forms:
            self._forms[old] = {_identity(old): copy_of(self._b, old, self._copies)}
        return self._forms[old]

    def _get(self, old: Value, perm: Permutation | None = None) -> Value:
        """The old value under this permutation, by default none."""
        perm = _identity(old) if perm is None else perm
        if old in self._aliases:
            source, base = self._aliases[old]
            return self._get(source, tuple(base[axis] for axis in perm))
        held = self._held(old)
        if perm not in held:
            have, new = next(iter(held.items()))
            held[perm] = self._transposed(new, tuple(map(have.index, perm)))
        return held[perm]

    def _transposed(self, new: Value, perm: Permutation) -> Value:
        """`new` broadcast to the permutation's rank and permuted. Weights stay whole, so that they can be trained."""
        missing = len(perm) - new.rank
        sizes = (1,) * missing + new.dims
        shape = [sizes[axis] for axis in perm]
        while missing and shape and shape[0] == 1:  # it broadcasts as it did before
            shape.pop(0)
        if new.is_constant and not new.is_weight:
            data: Any = new.contents
            return self._b.constant(data.reshape(sizes).transpose(perm).reshape(shape))
        if _keeps_memory_order(sizes, perm) and _are_static(sizes):
            return self._reshaped(new, shape)
        return self._b.Transpose(self._b.Unsqueeze(new, list(range(missing))) if missing else new, perm=perm)

    def _reshaped(self, new: Value, shape: Sequence[Any]) -> Value:
        if new.producer is not None and new.producer.op.name == "Reshape":
            new = new.producer.operands[0]
        return new if new.has_rank and new.dims == tuple(shape) else self._b.Reshape(new, np.array(shape, np.int64))

    # Nodes

    def _convert(self, node: Node) -> None:
        special = self._SPECIAL.get(node.op.name)
        if special and all(value.has_rank for value in (*node.operands, node.output)) and special(self, node):
            return
        axes = shared_axes(node)
        perm = self._choose(node, axes) if axes and axes.permutes else None
        if axes is None or perm is None or perm == tuple(range(axes.rank)):
            self._emit(node, [x and self._get(x) for x in node.inputs], node.attrs, {})
            return
        inputs = [
            x and (self._broadcast(x, perm) if position in axes.inputs else self._get(x))
            for position, x in enumerate(node.inputs)
        ]
        attrs = dict(node.attrs)
        axes.adapt(Move(self._b, perm), inputs, attrs)
        self._emit(node, inputs, attrs, dict.fromkeys(axes.outputs, without(perm, axes.dropped)))

    def _emit(
        self, node: Node, inputs: Sequence[Value | None], attrs: Mapping[str, Any], perms: dict[int, Permutation]
    ) -> None:
        outputs = self._b.add_node(node.op, inputs, attrs, len(node.outputs))
        for position, (old, new) in enumerate(zip(node.outputs, outputs)):
            self._forms[old] = {perms.get(position, _identity(old)): new}

    def _broadcast(self, old: Value, perm: Permutation) -> Value:
        if old.rank == len(perm):
            return self._get(old, perm)
        return self._get(old) if all(size == 1 for size in old.dims) else self._transposed(self._get(old), perm)

    def _choose(self, node: Node, axes: Axes) -> Permutation:
        """The permutation in which a node computes: the target order, unless that costs a Transpose for nothing."""
        identity = tuple(range(axes.rank))
        if "order" in node.attrs:
            layout, found = declared_layout(node), self._images.get(node.output)
            if suggests_order(node) and found and fits_padding(node, found):
                layout = found
            return layout.permutation_to(self._order) if 3 <= layout.rank <= 5 else identity
        operands = [x for x in map(node.input, axes.inputs) if x and x.rank == axes.rank]
        held = [self._held(x) for x in operands if not x.is_constant and x.name not in self._graph.defaults]
        wanted = self._wanted(node.output) if node.output.rank == axes.rank else None
        if wanted is not None and (not held or any(wanted in forms for forms in held)):
            return wanted
        return next(iter(held[0])) if held else identity

    # Operators that only describe or relabel their input. Each says whether it took the node.

    def _transpose(self, node: Node) -> bool:
        x = node.operands[0]
        if x not in self._images and node.output not in self._images:
            return False
        source, base = self._aliases.get(x, (x, _identity(x)))
        self._aliases[node.output] = source, tuple(base[axis] for axis in transposition(node))
        return True

    def _shape(self, node: Node) -> bool:
        perm, new = next(iter(self._held(node.operands[0]).items()))
        if node.op.name == "Size" or perm == _identity(new):
            self._emit(node, [new], node.attrs, {})
        else:
            axes = range(new.rank)[node.attrs["start"] : node.attrs["end"]]
            self._forms[node.output] = {(0,): pick(self._b, self._b.Shape(new), moved(axes, perm))}
        return True

    def _same_cells(self, old: Value) -> Value | None:
        """The value as it was computed, if it has the old one's first axis and order of cells."""
        perm, new = next(iter(self._held(old).items()))
        return new if perm[:1] in ((), (0,)) and _keeps_memory_order(old.dims, perm) else None

    def _flatten(self, node: Node) -> bool:
        if node.attrs["axis"] != 1 or (new := self._same_cells(node.operands[0])) is None:
            return False
        self._emit(node, [new], node.attrs, {})
        return True

    def _shuffle_channels(self, node: Node) -> bool:
        """A Reshape that ends a channel shuffle: split the channels in two axes, swap those, and merge them again."""
        swap = node.operands[0].producer
        split = swap.operands[0].producer if swap and swap.op.name == "Transpose" else None
        if swap is None or split is None or split.op.name != "Reshape" or not split.output.has_rank:
            return False
        x, perm, parts = split.operands[0], self._wanted(node.output), split.output.dims
        if node.output not in self._images or x.type != node.output.type or perm not in self._held(x):
            return False
        axis = self._images[node.output].channel_axis
        factors: Any = parts[axis : axis + 2]
        if parts != (*x.dims[:axis], *factors, *x.dims[axis + 1 :]) or len(factors) != 2:
            return False
        if transposition(swap) != _swapping(axis, len(parts)) or not _are_static(factors):
            return False
        b, new, axis = self._b, self._get(x, perm), perm.index(axis)
        sizes = [size_of(b, new, other) for other in range(new.rank)]
        halves = b.Reshape(new, int_vector(b, with_lengths(sizes, [axis], factors)), allowzero=1)
        shuffled = b.Reshape(b.Transpose(halves, perm=_swapping(axis, len(parts))), int_vector(b, sizes), allowzero=1)
        self._forms[node.output] = {perm: shuffled}
        return True

    def _reshape(self, node: Node) -> bool:
        if self._shuffle_channels(node):
            return True
        x, shape = node.operands
        copies_sizes = shape.items is None or not _are_static(shape.items[1:])
        if (copies_sizes and not node.attrs["allowzero"]) or (new := self._same_cells(x)) is None:
            return False
        perm = self._wanted(node.output)
        if perm[:1] != (0,) or not _keeps_memory_order(node.output.dims, perm):
            perm = _identity(node.output)
        self._emit(node, [new, pick(self._b, self._get(shape), perm)], node.attrs, {0: perm})
        return True

    def _unsqueeze(self, node: Node) -> bool:
        (x, listed), perm = node.operands, self._wanted(node.output)
        if listed.const is None or node.output not in self._images:
            return False
        axes = [axis % len(perm) for axis in listed.const.ravel().tolist()]
        if (new := self._held(x).get(without(perm, axes))) is None:
            return False
        self._emit(node, [new, self._b.constant(np.array(moved(axes, perm), np.int64))], node.attrs, {0: perm})
        return True

    def _sum_to_fewer_axes(self, node: Node) -> bool:
        """The gradient of a bias, say, which broadcast with a lower rank than its image."""
        (x, shape), (perm, new) = node.operands, next(iter(self._held(node.operands[0]).items()))
        if shape.const is None or node.output.rank == x.rank or perm == _identity(x):
            return False
        sizes = (1,) * (x.rank - node.output.rank) + node.output.dims
        if not _keeps_memory_order(sizes, perm):
            return False
        sums = self._b.SumToShape(new, [sizes[axis] for axis in perm])
        self._forms[node.output] = {_identity(node.output): self._b.Reshape(sums, shape.const, allowzero=1)}
        return True

    _SPECIAL: ClassVar[dict[str, Callable[["_Conversion", Node], bool]]] = {
        "Transpose": _transpose,
        "Shape": _shape,
        "Size": _shape,
        "Flatten": _flatten,
        "Reshape": _reshape,
        "Unsqueeze": _unsqueeze,
        "SumToShape": _sum_to_fewer_axes,
    }
