"""Leaving large 2-bit and 4-bit initializers packed during import, since NumPy takes a byte for each value."""

import collections
from collections.abc import Iterator

import numpy as np
import onnx

from opruntime.formats.onnx import structure
from opruntime.formats.onnx.tensors import TensorReader
from opruntime.ir import types

_NARROW = ("INT4", "UINT4", "INT2", "UINT2")
_SMALLEST = 1 << 12  # bytes


def packed_initializers(graph: onnx.GraphProto, tensors: TensorReader) -> dict[str, np.ndarray]:
    """The bytes of those that only DequantizeLinear reads, which builds its node without looking at their values."""
    codes = {code for name, code in onnx.TensorProto.DataType.items() if name in _NARROW}
    narrow = [tensor for tensor in graph.initializer if tensor.data_type in codes]
    if not narrow:
        return {}
    others = collections.Counter(_other_mentions(graph))
    found = {tensor.name: tensors.packed(tensor) for tensor in narrow if others[tensor.name] == 1}
    return {name: data for name, data in found.items() if data is not None and data.size >= _SMALLEST}


def _other_mentions(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (entry.name for entry in (*graph.initializer, *graph.input, *graph.output))
    for node in graph.node:
        yield from (*node.input[node.op_type == "DequantizeLinear" and not node.domain :], *node.output)
        for body in structure.subgraphs(node):
            yield from _other_mentions(body)


def stand_in(tensor: onnx.TensorProto) -> np.ndarray:
    """It has the tensor's type and shape, but not its values, and so must not be left in the finished graph."""
    return np.broadcast_to(np.zeros((), types.as_dtype(tensor.data_type)), tuple(tensor.dims))
