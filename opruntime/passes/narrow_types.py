"""What a plan for generated code does about 8-bit tensors, on top of simplifying.

A product of two dequantised tensors is made a product of their quantised values, which is quicker and rounds less. A
MaxPool, whose kernel takes only wider types, runs in float32 between two casts, which then fuse with their neighbours.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.ir import Builder, Node, Value, dims
from opruntime.ir.rewriting import expand_node
from opruntime.ir.types import FLOAT32
from opruntime.kernels.quantisation import varying_axis
from opruntime.ops.common import cast
from opruntime.passes.simplify import Inputs, Simplifier

_BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
_DEEPEST_SUM = 2**31 // 255**2  # more products than this could overflow an int32


@dataclass(frozen=True)
class _Quantised:
    """A tensor that equals (values - zero) * scale. The two constants have its rank, and broadcast against it."""

    values: Value
    scale: np.ndarray
    zero: np.ndarray

    def varies_only_along(self, axis: int | None) -> bool:
        return all(p.size == (1 if axis is None else p.shape[axis]) for p in (self.scale, self.zero))


class NarrowTypeSimplifier(Simplifier):
    def __init__(self, expands: Callable[[Node, Inputs], bool]) -> None:
        super().__init__(expands)
        self._quantised: dict[Value | None, _Quantised] = {}

    def _simplify(self, b: Builder, node: Node, inputs: Inputs) -> list[Value]:
        name = node.op.name
        if name == "MaxPool" and node.output.dtype in _BYTES:
            return self._build(b, node, inputs, lambda b, x: _in_float32(b, node, x))
        x, w = (self._quantised.get(value) for value in (*inputs, None, None)[:2])
        if x and w and name == "MatMul" and _suit_matmul(x, w):
            return self._build(b, node, [x.values, w.values], lambda b, *values: _integer_matmul(b, x, w, *values))
        if x and w and name == "Conv" and _suit_conv(x, w, node):
            operands = [x.values, w.values, *inputs[2:]]
            b.add_node(node.op, inputs, node.attrs, 1)  # never run, but it checks the bias
            return self._build(b, node, operands, lambda b, *values: _integer_conv(b, node, x, w, *values))
        outputs = super()._simplify(b, node, inputs)
        if name == "DequantizeLinear" and outputs[0].dtype == FLOAT32 and (found := _dequantised(node, *inputs)):
            self._quantised[outputs[0]] = found
        elif name == "Transpose" and x:  # as Gemm does to its weights
            scale, zero = (np.transpose(p, node.attrs["perm"] or None) for p in (x.scale, x.zero))
            self._quantised[outputs[0]] = _Quantised(self(b, node, [x.values])[0], scale, zero)
        return outputs

    def _build(self, b: Builder, node: Node, inputs: Inputs, how: Callable[..., Any]) -> list[Value]:
        outputs = expand_node(b, node, inputs, lambda b, *values, **_: how(b, *values), rule=self)
        assert outputs is not None
        return outputs


def _in_float32(b: Builder, node: Node, x: Value) -> tuple[Value, ...]:
    outputs = b.add_node(node.op, [cast(b, x, FLOAT32)], node.attrs, len(node.outputs))
    return tuple(cast(b, new, old.dtype) for new, old in zip(outputs, node.outputs))


def _dequantised(node: Node, values: Any, scale: Any, zero: Any = None) -> _Quantised | None:
    arrays = [scale.const, np.zeros((), values.dtype) if zero is None else zero.const]
    if values.dtype not in _BYTES or not values.has_rank or node.attrs["block_size"] or any(a is None for a in arrays):
        return None
    if scale.dtype != FLOAT32 or not np.isfinite(scale.const).all():
        return None
    aligned = []
    for array in arrays:
        axis = varying_axis(values.dims, array.shape, node.attrs["axis"], 0)
        if axis is not None and values.dims[axis] != array.size:
            return None
        aligned.append(array.reshape([-1 if other == axis else 1 for other in range(values.rank)]))
    return _Quantised(values, *aligned)


def _suit_matmul(x: _Quantised, w: _Quantised) -> bool:
    if x.values.rank < 2 or w.values.rank < 2 or not dims.at_least(_DEEPEST_SUM, w.values.dims[-2]):
        return False
    return x.varies_only_along(None) and w.varies_only_along(-1)


def _integer_matmul(b: Builder, x: _Quantised, w: _Quantised, left: Value, right: Value) -> Value:
    sums = b.MatMulInteger(left, right, x.zero.ravel(), w.zero.ravel())
    return b.Cast(sums, to=FLOAT32) * (x.scale.ravel() * w.scale.ravel())


def _suit_conv(x: _Quantised, w: _Quantised, node: Node) -> bool:
    if node.attrs["order"] != "NCHW" or not dims.at_least(_DEEPEST_SUM, dims.product(w.values.dims[1:])):
        return False
    return x.varies_only_along(None) and w.varies_only_along(0)


def _integer_conv(
    b: Builder, node: Node, x: _Quantised, w: _Quantised, images: Value, filters: Value, bias: Value | None = None
) -> Value:
    attributes = {name: value for name, value in node.attrs.items() if name != "order"}
    sums = b.ConvInteger(images, filters, x.zero.ravel(), w.zero.ravel(), **attributes)
    along_channels = [-1, *[1] * (filters.rank - 2)]
    y = b.Cast(sums, to=FLOAT32) * (x.scale * w.scale).reshape(along_channels)
    return y if bias is None else y + b.Reshape(bias, along_channels)
