"""Converting a graph to float64, in which finite differences can tell a right gradient from a wrong one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.ir import Builder, Graph, Node, TensorType, Type, Value, types
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy
from opruntime.ir.types import FLOAT64
from opruntime.ops.common import cast

_DTYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "stash_type", "softmax_precision")


def to_float64(graph: Graph) -> Graph:
    """The graph with float64 in place of every float of 16 or 32 bits, and with the same names.

    An operator that takes no float64, such as QuantizeLinear, keeps its own precision between two Casts.
    """
    b, copies = start_copy(graph, {value: _wide_type(value.type) for value in graph.inputs})
    b.metadata = dataclasses.replace(graph.metadata, declared={})
    b.defaults.update({name: widen_array(array) for name, array in graph.defaults.items()})
    for value in graph.constants:
        copies[value] = b.constant(value.contents, value.name, FLOAT64 if _is_widened(value.dtype) else None)
        copies[value].is_weight = value.is_weight
    copy_nodes(b, graph.nodes, copies, _widen_node)
    named = {value: b.rename(copy_of(b, value, copies), value.name) for value in dict.fromkeys(graph.outputs)}
    return b.finish([named[value] for value in graph.outputs], prune=False)


def widen_array(data: Any) -> np.ndarray:
    array = np.asarray(data)
    return array.astype(FLOAT64) if _is_widened(array.dtype) else array


def _is_widened(dtype: np.dtype) -> bool:
    """Floats of 8 bits and fewer are quantised values, which mean something only in their own type."""
    return types.is_float(dtype) and dtype.itemsize in (2, 4)


def _wide_type(type_: Type) -> Type:
    if isinstance(type_, TensorType):
        return TensorType(FLOAT64, type_.dims) if _is_widened(type_.dtype) else type_
    return dataclasses.replace(type_, element=_wide_type(type_.element))


def _widen_node(b: Builder, node: Node, inputs: Sequence[Value | None]) -> list[Value]:
    is_bit_cast = node.op.kind == "bitcast"
    operands = list(inputs)
    for position, (old, new) in enumerate(zip(node.inputs, inputs)):
        if old is not None and new is not None and isinstance(old.type, TensorType):
            allowed = node.op.schema.parameter(position).allowed
            if is_bit_cast or (allowed is not None and new.type.onnx_name not in allowed):
                operands[position] = cast(b, new, old.dtype)
    attrs = {name: _wide_attribute(node, name, value) for name, value in node.attrs.items()}
    outputs = b.add_node(node.op, operands, node.attrs if is_bit_cast else attrs, len(node.outputs))
    return [cast(b, y, FLOAT64) if isinstance(y.type, TensorType) and _is_widened(y.dtype) else y for y in outputs]


def _wide_attribute(node: Node, name: str, value: Any) -> Any:
    if isinstance(value, Graph):
        return to_float64(value)
    if isinstance(value, Type):
        return _wide_type(value)
    if node.op.standard and name in _DTYPE_ATTRIBUTES and value and _is_widened(types.as_dtype(value)):
        return types.onnx_code(FLOAT64)
    return value
