"""Writing block-quantised products and gathers in standard ONNX, with each matrix at its size and under its name."""

import collections
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.ir import Builder, Graph, Node, Value, types
from opruntime.ir.packed import FEWEST_PACKED, PackedArray
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy
from opruntime.kernels.block_quantisation import Layout, pack_narrow, unpack
from opruntime.kernels.casting import bit_width
from opruntime.ops.common import int_vector
from opruntime.ops.control.reopening import all_nodes, at_every_depth, outer_values
from opruntime.ops.quantised.blocks import gather_or_zeros, layout_of
from opruntime.passes.block_weights import ROUNDED_ACTIVATIONS, rounded_weights

_OPSET_FOR_BITS = {2: 25, 4: 21, 8: 21}


def write_block_weights(graph: Graph, newest_opset: int) -> Graph:
    """What it leaves, such as a matrix that is an input, the records' own exports unpack with integer operators."""
    writer = _Writer(graph, newest_opset)
    return writer.run() if writer.readers else graph


class _Writer:
    """New weights belong to the main graph, so that several subgraphs can share them."""

    def __init__(self, graph: Graph, newest_opset: int) -> None:
        self._graph, self._outer = graph, outer_values(graph)
        self._names: dict[str, str] = {}
        self._matrices: dict[Any, tuple[Any, Any]] = {}
        self._keys = {node: self._key(node) for node in all_nodes(graph) if self._suits(node, newest_opset)}
        self.readers: dict[Any, list[Node]] = collections.defaultdict(list)
        for node, key in self._keys.items():
            self.readers[key].append(node)

    def run(self) -> Graph:
        graph = self._graph
        b, copies = start_copy(graph)
        self._root = b
        if rounding := {key[0].name for node, key in self._keys.items() if _rounds(node)}:
            fields, listed = graph.metadata.fields, json.dumps(sorted(rounding.union(rounded_weights(graph.metadata))))
            properties = {**fields.get("metadata_props", {}), ROUNDED_ACTIVATIONS: listed}
            b.metadata = dataclasses.replace(graph.metadata, fields={**fields, "metadata_props": properties})
        copy_nodes(b, graph.nodes, copies, at_every_depth(self._replace))
        named = {value: b.rename(copy_of(b, value, copies), value.name) for value in dict.fromkeys(graph.outputs)}
        result = b.finish([named[value] for value in graph.outputs])
        taken = set(result.values)
        for value in result.constants:
            if (name := self._names.get(value.name)) and name not in taken:
                taken.add(name)
                value.name = name
        return dataclasses.replace(result)  # which has not indexed the old names

    def _weight(self, array: np.ndarray, name: str) -> Value:
        """It gets this name if the old value of that name is no longer needed."""
        data: Any = np.broadcast_to(array, array.shape)  # a read-only view
        if (bits := bit_width(array.dtype)) < 8 and array.size >= FEWEST_PACKED:
            data = PackedArray(pack_narrow(array.reshape(1, -1))[0].view(np.uint8), array.dtype, array.shape, bits)
        value = self._root.constant(data, self._root.unique_name(name))
        self._names[value.name] = name
        return value

    def _suits(self, node: Node, opset: int) -> bool:
        if node.op.name not in ("BlockQuantizedMatMul", "BlockQuantizedGather") or node.attrs["levels"]:
            return False
        is_constant = all(x.const is not None and x.const.size for x in node.operands[1:])
        return is_constant and node.output.dtype != types.FLOAT64 and opset >= _OPSET_FOR_BITS[node.attrs["bits"]]

    def _key(self, node: Node) -> tuple[Any, ...]:
        return *(x and self._outer.get(x, x) for x in map(node.input, (1, 2, 3))), layout_of(node.attrs)

    def _replace(self, b: Builder, node: Node, inputs: Sequence[Any]) -> Value | None:
        if (key := self._keys.get(node)) is None:
            return None
        x, (data, scales, zeros, layout) = inputs[0], key
        # A matrix that came by columns stays so. Others become so only if their products may round their activations,
        # which ONNX Runtime does to every product that it finds in this form.
        may_round = all(_rounds(reader) and reader.attrs["transB"] for reader in self.readers[key])
        by_columns = bool(layout.by_columns) or may_round
        if key not in self._matrices:
            matrix = self._dequantised(data, scales, zeros, layout, by_columns)
            self._matrices[key] = matrix, self._offsets(data, scales, zeros, layout)
        matrix, offsets = (value and b.adopt(value) for value in self._matrices[key])
        if node.op.name == "BlockQuantizedMatMul":
            y = x @ (b.Transpose(matrix, perm=[1, 0]) if node.attrs["transB"] != by_columns else matrix)
            return y if offsets is None else y - _times_offsets(b, x, offsets, layout, node.attrs["transB"])
        table = b.Transpose(matrix, perm=[1, 0]) if by_columns else matrix
        if offsets is not None:
            table = table - b.Gather(offsets, np.arange(layout.shape[1]) // layout.block_size, axis=1)
        return gather_or_zeros(b, table, x, layout.shape[0]) if node.attrs["fills_outside"] else b.Gather(table, x)

    def _offsets(self, data: Value, scales: Any, zeros: Any, layout: Layout) -> Value | None:
        """What float zero points, which DequantizeLinear lacks, take from each block of signed values."""
        if zeros is None or not types.is_float(zeros.dtype):
            return None
        centred = zeros.const.astype(np.float32).ravel() - layout.default_zero(data.dtype)
        return self._weight(
            (centred * scales.const.ravel()).astype(scales.dtype).reshape(layout.shape[0], -1), zeros.name
        )

    def _dequantised(self, data: Any, scales: Any, zeros: Any, layout: Layout, by_columns: bool) -> Value:
        """Values without integer zero points are written as signed, which needs none."""
        rows, bits = layout.shape[0], layout.bits
        has_zeros = zeros is not None and not types.is_float(zeros.dtype)

        def integers(packed: Any, count: int, length: int) -> np.ndarray:
            values = unpack(packed.const.reshape(count, -1), bits, length).view(np.uint8) & (1 << bits) - 1
            if has_zeros and packed.dtype == np.uint8:
                return values.view(f"uint{bits}")
            return (values ^ layout.default_zero(packed.dtype)).view(f"int{bits}")

        values = integers(data, *layout.stored_shape)
        arrays = {data: values.T if layout.by_columns else values, scales: scales.const.reshape(rows, -1)}
        arrays |= {zeros: integers(zeros, rows, layout.blocks)} if has_zeros else {}
        operands = [self._weight(array.T if by_columns else array, x.name) for x, array in arrays.items()]
        return self._root.DequantizeLinear(*operands, axis=0 if by_columns else 1, block_size=layout.block_size)


def _rounds(node: Node) -> bool:
    return node.attrs.get("accuracy_level") == 4


def _times_offsets(b: Builder, a: Value, offsets: Value, layout: Layout, transposed: int) -> Value:
    """The product with a matrix that is constant within each block, without that matrix."""
    length, size = layout.shape[1], layout.block_size
    if not transposed:
        return b.Gather(a @ offsets, np.arange(length) // size, axis=-1)
    whole = b.Pad(a, [0, -length % size], None, [-1]) if length % size else a
    blocks = b.Reshape(whole, int_vector(b, [b.Shape(a, end=-1), layout.blocks, size]), allowzero=1)
    return b.ReduceSum(blocks, [-1], keepdims=0) @ b.Transpose(offsets, perm=[1, 0])
