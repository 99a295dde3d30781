"""The pass that finds dequantised constants which products and gathers read, and gives those the packed matrix."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.ir import Builder, Graph, Node, Value, dims, own_operator, shapes, types
from opruntime.ir.graph import Metadata
from opruntime.ir.packed import PackedArray
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy
from opruntime.kernels.block_quantisation import Layout, pack_narrow, packed_rows
from opruntime.kernels.casting import bit_width
from opruntime.kernels.quantisation import varying_axis
from opruntime.ops.control.reopening import all_nodes, at_every_depth, outer_values
from opruntime.ops.elementwise.common import scaled

ROUNDED_ACTIVATIONS = "opruntime.accuracy_level_4"
"""A key of the model's metadata: a JSON list of the weights whose products may round their other operand to 8 bits."""

_SMALLEST_UNBLOCKED = 1 << 14  # bytes; a smaller matrix with a scale for each row is as well off in floats


@dataclass(frozen=True)
class _Quantised:
    """A dequantised constant. The scales have its rank, with one entry for each block of `axis`."""

    node: Node
    shape: tuple[int, ...]
    scales: np.ndarray
    axis: int | None
    """None while one scale serves all of it."""
    block_size: int
    by_columns: bool = False
    """Whether it is the transpose of what the constant holds."""

    @property
    def bits(self) -> int:
        return bit_width(self.node.operands[0].dtype)

    def like_scales(self, zeros: np.ndarray) -> np.ndarray:
        """The node's zero points, in the shape of `scales`."""
        return zeros.reshape(self.scales.T.shape).T if self.by_columns else zeros.reshape(self.scales.shape)

    def transposed(self) -> "_Quantised":
        axis = None if self.axis is None else 1 - self.axis
        return _Quantised(self.node, self.shape[::-1], self.scales.T, axis, self.block_size, not self.by_columns)

    def reshaped(self, shape: tuple[int, ...]) -> "_Quantised | None":
        """Possible if its blocks stay whole, and along the last axis."""
        is_whole = (
            self.axis == len(self.shape) - 1 and shape and not math.gcd(shape[-1], self.shape[-1]) % self.block_size
        )
        if self.by_columns or not (self.axis is None or is_whole):
            return None
        blocks, axis = ([1] * len(shape), None) if self.axis is None else ([*shape[:-1], -1], len(shape) - 1)
        return _Quantised(self.node, shape, self.scales.reshape(blocks), axis, self.block_size)


def with_block_weights(graph: Graph, bound: Mapping[Value, np.ndarray]) -> Graph:
    """The graph as a plan takes it: a packed constant that anything else reads is unpacked.

    Its inputs may be any values of a larger graph. They are fed, except for those that `bound` has data for.
    """
    reader = _Reader(graph, bound)
    if not any(map(reader.matrix_read_by, all_nodes(graph))) and not _packed_values(graph):
        return graph
    result, arrays = reader.run(), {}
    for value in _packed_values(result):
        if value.contents not in arrays:
            arrays[value.contents] = np.asarray(value.contents)
        value.contents = arrays[value.contents]
    return result


def rounded_weights(metadata: Metadata) -> list[str]:
    """The list only allows a faster product, so a spoilt one is no reason to refuse a model."""
    try:
        names = json.loads(metadata.fields.get("metadata_props", {}).get(ROUNDED_ACTIVATIONS, "[]"))
    except (ValueError, RecursionError):
        return []
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _packed_values(graph: Graph) -> list[Value]:
    graphs = [graph, *(body for node in all_nodes(graph) for body in node.subgraphs.values())]
    return [x for each in graphs for x in (*each.inputs, *each.constants) if isinstance(x.contents, PackedArray)]


class _Reader:
    """New constants belong to the main graph, so that several subgraphs can share them."""

    def __init__(self, graph: Graph, bound: Mapping[Value, np.ndarray]) -> None:
        self._graph, self._outer = graph, outer_values(graph)
        self._inputs = dict.fromkeys(graph.inputs) | dict(bound)
        self._rounding = set(rounded_weights(graph.metadata))
        self._operands: dict[Any, list[Value]] = {}

    def run(self) -> Graph:
        graph = self._graph
        self._root, copies = start_copy(graph, {x: x.type for x in graph.inputs})
        copy_nodes(self._root, graph.nodes, copies, at_every_depth(self._replace))
        return self._root.finish([copy_of(self._root, value, copies) for value in graph.outputs])

    def _source(self, value: Value) -> Value:
        """The value that this one is, or has captured."""
        return self._outer.get(value, value)

    def _producer(self, value: Value) -> Node | None:
        return None if self._source(value) in self._inputs else self._source(value).producer

    def _data(self, value: Value) -> Any:
        """An array, packed or not, unless a feed could change it."""
        value = self._source(value)
        if value in self._inputs or value.is_constant:
            return self._inputs.get(value, value.contents)
        if value.const is None or value.producer is None:
            return None
        return None if any(self._data(x) is None for x in value.producer.operands) else value.const

    def matrix_read_by(self, node: Node) -> _Quantised | None:
        if node.op.name not in ("MatMul", "Gemm", "Gather"):
            return None
        found = self._quantised(node.operands[node.op.name != "Gather"])
        if found is None or len(found.shape) != 2:
            return None
        if node.op.name == "Gather":
            return found if node.attrs["axis"] in (0, -2) and found.axis != 0 else None
        # Where both operands are dequantised bytes, a plan multiplies the integers.
        other = self._before_moving(node.operands[0])
        is_static = other is not None and other.op.name == "DequantizeLinear" and not found.node.attrs["block_size"]
        return None if is_static and found.bits == 8 else found

    def _before_moving(self, value: Value) -> Node | None:
        node = self._producer(value)
        return self._before_moving(node.operands[0]) if node and node.op.name == "Transpose" else node

    def _quantised(self, value: Value) -> _Quantised | None:
        node = self._producer(value)
        if node is None or node.op.name not in ("DequantizeLinear", "Transpose", "Reshape"):
            return None
        if node.op.name == "DequantizeLinear":
            arrays = list(map(self._data, node.operands))
            return None if any(array is None for array in arrays) else _dequantised_by(node, *arrays)
        if (found := self._quantised(node.operands[0])) is None:
            return None
        if node.op.name == "Transpose":
            is_swap = len(found.shape) == 2 and shapes.axis_indices(node.attrs["perm"] or (1, 0), 2) == (1, 0)
            return found.transposed() if is_swap else None
        sizes = node.output.tensor_type.dims
        if self._data(node.operands[1]) is None or sizes is None or dims.symbols_in(sizes):
            return None
        return found.reshaped(tuple(dims.evaluate_all(sizes, {})))

    def _replace(self, b: Builder, node: Node, inputs: Sequence[Any]) -> Value | None:
        if node.op.name in ("Shape", "Size") and node.output.const is not None and self._quantised(node.operands[0]):
            return b.constant(node.output.const)
        if (found := self.matrix_read_by(node)) is None:
            return None
        if node.op.name == "Gather":
            operands, attributes = self._packed(found)
            return own_operator(b, "BlockQuantizedGather")(inputs[1], *operands, **attributes)
        a, attrs, is_flipped = inputs[0], node.attrs, bool(node.attrs.get("transB"))
        turns = found.axis == 0 or (found.axis is None and not is_flipped)
        operands, attributes = self._packed(found.transposed() if turns else found)
        level = 4 if self._source(found.node.operands[0]).name in self._rounding and not node.is_gradient else 0
        a = b.Transpose(a, perm=[1, 0]) if attrs.get("transA") else a
        y = own_operator(b, "BlockQuantizedMatMul")(
            a, *operands, **attributes, transB=int(turns != is_flipped), accuracy_level=level
        )
        y = scaled(y, attrs.get("alpha", 1))
        return y + scaled(inputs[2], attrs["beta"]) if node.input(2) is not None and attrs["beta"] else y

    def _packed(self, found: _Quantised) -> tuple[list[Value], dict[str, Any]]:
        """The operands and attributes of a matrix whose blocks lie along its rows."""
        block_size = found.shape[1] if found.axis is None else found.block_size
        layout = Layout(found.shape, found.bits, block_size, by_columns=int(found.by_columns))
        sources = [self._source(x) for x in found.node.operands]
        if (key := (*sources, layout)) not in self._operands:
            per_block = found.shape[0], layout.blocks
            zeros = found.like_scales(np.asarray(self._data(sources[2]))) if sources[2:] else None
            if zeros is None and sources[0].dtype.name.startswith("u"):
                zeros = np.zeros((), sources[0].dtype)
            values = packed_rows(self._data(sources[0]), *layout.stored_shape)
            arrays = [values, np.broadcast_to(found.scales, per_block)]
            arrays += [] if zeros is None else [pack_narrow(np.broadcast_to(zeros, per_block))]
            self._operands[key] = [self._root.constant(np.broadcast_to(x, x.shape)) for x in arrays]  # read-only views
        return self._operands[key], vars(layout)


def _dequantised_by(node: Node, values: Any, scales: np.ndarray, zeros: Any = None) -> _Quantised | None:
    bits, block_size = bit_width(values.dtype), node.attrs["block_size"]
    if not types.is_integer(values.dtype) or bits > 8 or scales.dtype != node.output.dtype or not values.size:
        return None
    if (bits == 8 and not block_size and values.size < _SMALLEST_UNBLOCKED) or (
        zeros is not None and zeros.size != scales.size
    ):
        return None
    axis = varying_axis(values.shape, scales.shape, node.attrs["axis"], block_size)
    if axis is None:
        shape = [1] * values.ndim
    elif block_size:
        shape = list(scales.shape)
    elif values.ndim == 2:  # a scale for each row is one block along the other axis
        shape, axis, block_size = [-1, 1] if axis == 0 else [1, -1], 1 - axis, values.shape[1 - axis]
    else:
        return None
    return _Quantised(node, values.shape, scales.reshape(shape), axis, block_size)
