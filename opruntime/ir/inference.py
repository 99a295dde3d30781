"""What the Builder works out about a new node: its outputs' types and, for small tensors, their contents."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import dims, shapes
from opruntime.ir.graph import Node, UnknownRankError, Value
from opruntime.ir.registry import as_tuple, keywords
from opruntime.ir.types import HALVES, STRING, TensorType, Type

if TYPE_CHECKING:
    from opruntime.ir.builder import Builder

SMALL = 64  # the most elements whose values are tracked; shapes, axes and pads are all shorter
MAX_RANK = 64  # NumPy's
_DEEPEST_SIZE, _MOST_TERMS = 16, 32  # a size more involved than this becomes an unknown, so that work stays linear


def output_types(builder: Builder, node: Node, count: int | None) -> list[Type]:
    """The types of the first `count` outputs or, given no count, of those that a caller usually wants."""
    formal = node.op.schema.outputs
    variadic = formal[-1].arity == "variadic"
    if count is None and not variadic:
        count = sum(parameter.arity == "one" for parameter in formal) or len(formal)
    try:
        inferred = _apply_rule(builder, node, count)
    except UnknownRankError:
        inferred = _without_ranks(node, count or 1)
    if count is not None and (count > len(inferred) or count < 1 or (variadic and count < len(inferred))):
        raise Error(f"it has {len(inferred)} outputs, not {count}")
    return [checked(type_) for type_ in inferred[:count]]


def _apply_rule(builder: Builder, node: Node, count: int | None) -> Sequence[Type]:
    op = node.op
    if op.infer is not None:
        result = op.infer(*node.inputs, **keywords(op.infer, node.attrs, count))
        return result if isinstance(result, list | tuple) else [result]
    if op.expand is not None:
        scratch = builder.subgraph()
        inputs = [value and scratch.adopt(value) for value in node.inputs]
        return [value.type for value in as_tuple(op.expand(scratch, *inputs, **keywords(op.expand, node.attrs, count)))]
    return _onnx_rule(node, count or 1)


def _onnx_rule(node: Node, count: int) -> Sequence[Type]:
    from opruntime.ir import onnx_defs  # importing onnx is slow

    return onnx_defs.infer(node.op.name, node.op.domain, node.inputs, node.attrs, count)


def _without_ranks(node: Node, count: int) -> Sequence[Type]:
    first = node.operands[0]
    if node.op.standard and first.type.onnx_name not in node.op.also_takes:
        return _onnx_rule(node, count)
    return [TensorType(first.dtype, None)] * count


def checked(type_: Type) -> Type:
    if not isinstance(type_, TensorType) or type_.dims is None:
        return type_
    if len(type_.dims) > MAX_RANK:
        raise Error(f"its output would have {len(type_.dims)} axes, and the limit is {MAX_RANK}")
    involved = False
    for size in type_.dims:
        if isinstance(size, dims.Size):
            involved = involved or _is_involved(size)
        elif not 0 <= size <= dims.LARGEST:
            raise Error(f"its output would have the impossible shape {shapes.describe(type_.dims)}")
    return TensorType(type_.dtype, [None if _is_involved(s) else s for s in type_.dims]) if involved else type_


def _is_involved(size: Any) -> bool:
    return isinstance(size, dims.Size) and (len(size.terms) > _MOST_TERMS or dims.depth(size) > _DEEPEST_SIZE)


def output_contents(node: Node, types: Sequence[Type]) -> Sequence[np.ndarray | None]:
    """The outputs' values, where they are small and follow from what is known of the inputs."""
    op, unknown = node.op, [None] * len(types)
    if not all(map(is_small, types)):
        return unknown
    operands = node.operands
    if all(value.const is not None and value.const.size <= SMALL for value in operands):
        if op.kernel is None or node.subgraphs or node.is_random:
            return unknown
        if _has_half(types) and _has_half([value.type for value in operands]):
            return unknown  # a plan computes this in float32, where it may not overflow
        with np.errstate(all="ignore"):
            arrays = [value and value.const for value in node.inputs]
            results = as_tuple(op.kernel(*arrays, **keywords(op.kernel, node.attrs, len(types))))
    elif op.contents is not None and all(map(_is_integral, types)):
        try:
            results = as_tuple(op.contents(*node.inputs, **keywords(op.contents, node.attrs, len(types))))
        except UnknownRankError:
            return unknown
    else:
        return unknown
    return unknown if results[0] is None else [_settle(result, type_) for result, type_ in zip(results, types)]


def is_small(type_: Type) -> bool:
    if not isinstance(type_, TensorType) or type_.dims is None or type_.dtype == STRING:
        return False
    short = [size for size in type_.dims if isinstance(size, int) and size <= SMALL]
    return len(short) == len(type_.dims) and math.prod(short) <= SMALL


def _has_half(types: Sequence[Type]) -> bool:
    return any(isinstance(type_, TensorType) and type_.dtype in HALVES for type_ in types)


def _is_integral(type_: Type) -> bool:
    return isinstance(type_, TensorType) and type_.dtype.kind in "ib"


def _settle(result: Any, type_: Any) -> np.ndarray | None:
    """Contents in their own dtype once no entry is symbolic."""
    array = np.asarray(result).reshape(type_.dims)
    if array.dtype != STRING or not any(isinstance(item, dims.Size) for item in array.flat):
        array = array.astype(type_.dtype)
    elif any(map(_is_involved, array.flat)):
        return None
    array.flags.writeable = False
    return array


def symbolic_array(value: Value | None) -> np.ndarray | None:
    """A small integer value's contents as an object array, which `contents` rules can compute on."""
    if value is None or value.contents is None or value.contents.size > SMALL or value.dtype.kind not in "ib":
        return None
    return value.contents.astype(object)
