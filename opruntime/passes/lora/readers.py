"""Finding the weights that products read, however they are turned or cast on the way."""

import math
from typing import Any, NamedTuple

import numpy as np

from opruntime.ir import Graph, Node, Value, types
from opruntime.ops.control.reopening import all_nodes, outer_values

SUFFIXES = ".lora_A", ".lora_B"
_BLOCK_READERS = "BlockQuantizedMatMul", "BlockQuantizedGather"


class View(NamedTuple):
    """A value that holds a weight's numbers, as `weight.transpose(axes)` does."""

    weight: Value
    axes: tuple[int, ...]


class Layer(NamedTuple):
    """A weight as its first product sees it."""

    node: Node
    axes: tuple[int, ...]
    """The weight's axes with that of the outputs first."""
    shape: tuple[int, ...]
    """Its sizes in that order."""

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of outputs and of inputs."""
        return self.shape[0], math.prod(self.shape[1:])

    def as_seen(self, axes: tuple[int, ...]) -> list[int]:
        """The permutation from the layer's order to that of a view."""
        return [self.axes.index(axis) for axis in axes]


class Readers:
    def __init__(self, graph: Graph) -> None:
        self.outer = outer_values(graph)
        self._views = {
            value: View(value, tuple(range(value.rank)))
            for value in graph.inputs
            if value.name in graph.defaults and value.has_rank and all(isinstance(size, int) for size in value.dims)
        }
        self._matrices: dict[Value, Any] = {}
        """The sizes of the weights that are stored in blocks, and reshaped once they are dequantised."""
        self.layers: dict[Value, Layer] = {}
        self._changes = {value for value in graph.constants if value.name.endswith(SUFFIXES)}
        """The values that follow from adapters alone."""
        for node in all_nodes(graph):
            sources = [self.outer.get(x, x) for x in node.operands]
            if not self._changes.isdisjoint(sources) and all(x in self._changes or x.is_constant for x in sources):
                self._changes.update(node.outputs)
            if (view := self.passed_on(node)) is not None:
                self._views[node.output] = view
            for position in range(min(2, len(node.inputs))):
                if (found := self.product(node, position)) is not None and not found[0].name.endswith(SUFFIXES):
                    weight, axes = found
                    sizes: Any = node.attrs["shape"] if node.op.name in _BLOCK_READERS else None
                    sizes = sizes or self._matrices.get(weight, weight.dims)
                    self.layers.setdefault(weight, Layer(node, axes, tuple(sizes[axis] for axis in axes)))

    def view(self, node: Node, position: int) -> View | None:
        if (value := node.input(position)) is None:
            return None
        value = self.outer.get(value, value)
        view = View(value, tuple(range(value.rank))) if value.is_weight else self._views.get(value)
        return View(view.weight, (0, 1)) if view and node.op.name in _BLOCK_READERS and position == 1 else view

    def passed_on(self, node: Node) -> View | None:
        """The node's output, if that is still a weight."""
        if node.op.name == "Reshape":
            return self._as_matrix(node)
        is_cast = node.op.kind == "cast" and types.is_float(node.output.dtype)
        is_adapted = node.op.name == "Add" and node.operands[1] in self._changes
        if not (is_cast or is_adapted) and node.op.name not in ("Transpose", "Identity", "DequantizeLinear"):
            return None
        view = self.view(node, 0)
        if view is None or node.op.name != "Transpose":
            return view
        order = node.attrs["perm"] or range(len(view.axes))[::-1]
        return View(view.weight, tuple(view.axes[axis] for axis in order))

    def _as_matrix(self, node: Node) -> View | None:
        view, sizes = self.view(node, 0), node.output.shape or ()
        if view is None or not types.is_integer(view.weight.dtype) or view.axes != (0, 1, 2):
            return None
        if len(sizes) != 2 or not all(isinstance(size, int) for size in sizes):
            return None
        return View(view.weight, (0, 1)) if self._matrices.setdefault(view.weight, sizes) == sizes else None

    def product(self, node: Node, position: int) -> View | None:
        """The weight that the node multiplies by at this input, with the axis of its outputs first."""
        name = node.op.name
        if name not in ("MatMul", "Gemm", "Conv", "BlockQuantizedMatMul") or not types.is_float(node.output.dtype):
            return None
        if position > 1 or (view := self.view(node, position)) is None:
            return None
        if name == "Conv":
            return view if position == 1 else None
        if len(view.axes) != 2 or (name == "BlockQuantizedMatMul" and position == 0):
            return None
        is_transposed = bool(node.attrs.get("transB" if position else "transA"))
        return view if is_transposed == bool(position) else View(view.weight, view.axes[::-1])


def data_of(graph: Graph, weight: Value) -> np.ndarray:
    return graph.defaults[weight.name] if weight.const is None else weight.const
