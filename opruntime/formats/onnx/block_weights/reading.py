"""Finding dequantised constants that products and gathers read, and giving those the packed matrix instead."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.formats.onnx.block_weights.replacing import ROUNDED_ACTIVATIONS, Replacer, all_nodes
from opruntime.ir import Builder, Graph, Node, Value, dims, shapes, types
from opruntime.kernels.block_quantisation import Layout, pack, pack_narrow, unpack
from opruntime.kernels.casting import bit_width
from opruntime.kernels.quantisation import varying_axis
from opruntime.ops.elementwise.common import scaled

_SMALLEST_UNBLOCKED = 1 << 14  # bytes; a smaller matrix with a scale for each row is as well off in floats


@dataclass(frozen=True)
class _Quantised:
    """A dequantised constant. The scales and zero points have its rank, with one entry for each block of `axis`."""

    node: Node
    shape: tuple[int, ...]
    scales: np.ndarray
    zeros: np.ndarray | None
    axis: int | None
    """None while one scale serves all of it."""
    block_size: int
    by_columns: bool = False
    """Whether it is the transpose of what the constant holds."""

    @property
    def bits(self) -> int:
        return bit_width(self.node.operands[0].dtype)

    def transposed(self) -> "_Quantised":
        zeros, axis = None if self.zeros is None else self.zeros.T, None if self.axis is None else 1 - self.axis
        return _Quantised(self.node, self.shape[::-1], self.scales.T, zeros, axis, self.block_size, not self.by_columns)

    def reshaped(self, shape: tuple[int, ...]) -> "_Quantised | None":
        """Possible if its blocks stay whole, and along the last axis."""
        is_whole = (
            self.axis == len(self.shape) - 1 and shape and not math.gcd(shape[-1], self.shape[-1]) % self.block_size
        )
        if self.by_columns or not (self.axis is None or is_whole):
            return None
        blocks, axis = ([1] * len(shape), None) if self.axis is None else ([*shape[:-1], -1], len(shape) - 1)
        zeros = None if self.zeros is None else self.zeros.reshape(blocks)
        return _Quantised(self.node, shape, self.scales.reshape(blocks), zeros, axis, self.block_size)


def read_block_weights(graph: Graph, deferred: Mapping[str, np.ndarray]) -> Graph:
    """`deferred` has the bytes of the constants that are only stand-ins."""
    if not any(node.op.name == "DequantizeLinear" for node in all_nodes(graph)):
        return graph
    reader = _Reader(graph, deferred)
    return reader.run() if any(map(reader.matrix_read_by, all_nodes(graph))) else graph


class _Reader(Replacer):
    def __init__(self, graph: Graph, deferred: Mapping[str, np.ndarray]) -> None:
        super().__init__(graph)
        self._deferred = {value: deferred[value.name] for value in graph.constants if value.name in deferred}
        properties = dict(graph.metadata.fields.get("metadata_props", {}))
        self._rounding = _listed(properties.pop(ROUNDED_ACTIVATIONS, "[]"))
        fields = {**graph.metadata.fields, "metadata_props": properties}
        self.root.metadata = dataclasses.replace(graph.metadata, fields={k: v for k, v in fields.items() if v})
        self._operands: dict[Any, list[Value | None]] = {}

    def matrix_read_by(self, node: Node) -> _Quantised | None:
        if node.op.name not in ("MatMul", "Gemm", "Gather"):
            return None
        found = self._quantised(node.operands[node.op.name != "Gather"])
        if found is None or len(found.shape) != 2:
            return None
        if node.op.name == "Gather":
            return found if node.attrs["axis"] in (0, -2) and found.axis != 0 else None
        # Where both operands are dequantised bytes, a plan multiplies the integers.
        other = self._before_moving(node.operands[0]).producer
        is_static = other is not None and other.op.name == "DequantizeLinear" and not found.node.attrs["block_size"]
        return None if is_static and found.bits == 8 else found

    def _before_moving(self, value: Value) -> Value:
        node = self.source(value).producer
        return self._before_moving(node.operands[0]) if node and node.op.name == "Transpose" else self.source(value)

    def _quantised(self, value: Value) -> _Quantised | None:
        node = self.source(value).producer
        if node is None or node.op.name not in ("DequantizeLinear", "Transpose", "Reshape"):
            return None
        if node.op.name == "DequantizeLinear":
            return _dequantised_by(node)
        if (found := self._quantised(node.operands[0])) is None:
            return None
        if node.op.name == "Transpose":
            is_swap = len(found.shape) == 2 and shapes.axis_indices(node.attrs["perm"] or (1, 0), 2) == (1, 0)
            return found.transposed() if is_swap else None
        return (
            None if node.operands[1].const is None else found.reshaped(tuple(dims.evaluate_all(node.output.dims, {})))
        )

    def replace(self, b: Builder, node: Node, inputs: Sequence[Any]) -> Value | None:
        if (found := self.matrix_read_by(node)) is None:
            return None
        if node.op.name == "Gather":
            operands, attributes = self._packed(found)
            return b.BlockQuantizedGather(inputs[1], *operands, **attributes)
        a, attrs, is_flipped = inputs[0], node.attrs, bool(node.attrs.get("transB"))
        turns = found.axis == 0 or (found.axis is None and not is_flipped)
        operands, attributes = self._packed(found.transposed() if turns else found)
        level = 4 if self.source(found.node.operands[0]).name in self._rounding and not node.is_gradient else 0
        a = b.Transpose(a, perm=[1, 0]) if attrs.get("transA") else a
        y = b.BlockQuantizedMatMul(a, *operands, **attributes, transB=int(turns != is_flipped), accuracy_level=level)
        y = scaled(y, attrs.get("alpha", 1))
        return y + scaled(inputs[2], attrs["beta"]) if node.input(2) is not None and attrs["beta"] else y

    def _packed(self, found: _Quantised) -> tuple[list[Value | None], dict[str, Any]]:
        """The operands and attributes of a matrix whose blocks lie along its rows."""
        block_size = found.shape[1] if found.axis is None else found.block_size
        layout = Layout(found.shape, found.bits, block_size, by_columns=int(found.by_columns))
        sources = [self.source(x) for x in found.node.operands]
        if (key := (*sources, layout)) not in self._operands:
            zeros, per_block = found.zeros, (found.shape[0], layout.blocks)
            if zeros is None and sources[0].dtype.name.startswith("u"):
                zeros = np.zeros((), sources[0].dtype)
            arrays = [self._bytes(sources[0], layout), np.broadcast_to(found.scales, per_block)]
            arrays += [] if zeros is None else [pack_narrow(np.broadcast_to(zeros, per_block))]
            names = [*(x.name for x in sources), f"{sources[0].name}_zero_points"]
            self._operands[key] = [self.weight(array, name) for array, name in zip(arrays, names)]
        return self._operands[key], vars(layout)

    def _bytes(self, values: Value, layout: Layout) -> np.ndarray:
        """The file's own, unless its rows begin in the middle of bytes."""
        assert values.const is not None
        if values not in self._deferred:
            return pack_narrow(values.const.reshape(layout.stored_shape))
        data, (count, length) = self._deferred[values], layout.stored_shape
        if length * layout.bits % 8:
            data = pack(unpack(data[None], layout.bits, count * length).reshape(count, length), layout.bits)
        return data.reshape(count, -1).view(np.uint8 if values.dtype.name.startswith("u") else np.int8)


def _dequantised_by(node: Node) -> _Quantised | None:
    values, scales, zeros = (None if x is None else x.const for x in map(node.input, range(3)))
    if values is None or scales is None or (zeros is None and node.input(2) is not None):
        return None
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
    return _Quantised(
        node, values.shape, scales.reshape(shape), None if zeros is None else zeros.reshape(shape), axis, block_size
    )


def _listed(text: str) -> list[Any]:
    """The list only allows a faster product, so a spoilt one is no reason to refuse a model."""
    try:
        names = json.loads(text)
    except (ValueError, RecursionError):
        return []
    return names if isinstance(names, list) else []
