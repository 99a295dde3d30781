"""BlockQuantizedMatMul and BlockQuantizedGather, which read one layout, so that tied weights are stored once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import (
    Attribute,
    Builder,
    Dim,
    Node,
    Parameter,
    Schema,
    TensorType,
    Value,
    dims,
    own_operator,
    register,
    shapes,
)
from opruntime.ir.schema import FLOATS, tensors
from opruntime.ir.types import INT64, is_float
from opruntime.kernels.block_quantisation import Layout, Matrix, packed_bytes
from opruntime.ops.batching import leading
from opruntime.ops.common import cast
from opruntime.ops.math.matmul import product_flops
from opruntime.ops.sweep import Sweep

_BYTES = tensors("uint8", "int8")
_MATRIX = (
    "W has the given `shape`, and each of its rows is cut into blocks of `block_size`, the last perhaps shorter. "
    "W = (quantised value - its block's zero point) * its block's scale. `data` holds the rows in turn, each a stream "
    "of `bits` bits for a value, lowest first, and perhaps padding; with `by_columns` it holds the columns so. It is "
    "int8 if the values are signed. Zero points are packed by rows, or are floats; without them they are the middle of "
    "the range. With `levels`, a quantised value is an index into that list, and the zero point is 0 unless given."
)
_LAYOUT = {
    "shape": Attribute("ints", required=True),
    "bits": Attribute("int", 4, choices=(2, 4, 8)),
    "block_size": Attribute("int", required=True),
    "levels": Attribute("floats"),
    "by_columns": Attribute("int", 0, choices=(0, 1)),
}
_DATA, _ZEROS = Parameter("data", _BYTES), Parameter("zero_points", _BYTES | FLOATS, arity="optional")


def layout_of(attributes: Mapping[str, Any]) -> Layout:
    return Layout(**{name: attributes[name] for name in _LAYOUT})


def _size(x: Value | np.ndarray) -> Dim:
    return x.size if isinstance(x, np.ndarray) else dims.product(x.dims) if x.has_rank else dims.unknown()


def check_matrix(layout: Layout, data: Any, scales: Any, zeros: Any) -> None:
    """For values and arrays alike."""
    if len(layout.shape) != 2 or min(layout.shape) < 1 or layout.block_size < 1:
        raise Error(f"the matrix's shape {list(layout.shape)} and block size {layout.block_size} must be positive")
    if layout.levels is not None and (len(layout.levels), layout.bits, data.dtype.kind) != (16, 4, "u"):
        raise Error("levels must list 16 numbers, for 4 unsigned bits")
    rows, (count, length), size = layout.shape[0], layout.stored_shape, _size(data)
    if isinstance(size, int) and (size % count or size // count < packed_bytes(length, layout.bits)):
        raise Error(f"{size} bytes do not hold {count} rows of {length} values of {layout.bits} bits")
    shapes.same_size(_size(scales), rows * layout.blocks, "the numbers of scales and of blocks")
    if zeros is not None and not is_float(zeros.dtype) and zeros.dtype != data.dtype:
        raise Error(f"the zero points are {zeros.dtype}, but the quantised values are {data.dtype}")
    if zeros is not None:
        each = layout.blocks if is_float(zeros.dtype) else packed_bytes(layout.blocks, layout.bits)
        shapes.same_size(_size(zeros), rows * each, "the size of the zero points and what the blocks need")


# The matrix in standard operators. formats/onnx/block_weights writes a constant one in fewer.


def unpacked(b: Builder, packed: Value, bits: int, rows: int, count: int) -> Value:
    """The first `count` values of each row, as int32."""
    values = b.Cast(b.Reshape(packed, [rows, -1, 1]), to=np.int32)
    if bits < 8:
        half = 1 << bits - 1 if packed.dtype.kind == "i" else 0
        shifted = b.Div(values + 256 if half else values, np.int32(2) ** np.arange(0, 8, bits, dtype=np.int32))
        values = b.Mod(shifted + half, 1 << bits) - half if half else b.Mod(shifted, 1 << bits)
    return b.Slice(b.Reshape(values, [rows, -1]), [0], [count], [1])


def dequantised(
    b: Builder, layout: Layout, data: Value, scales: Value, zeros: Value | None, blocks: Value | None = None
) -> Value:
    """`blocks` names each column's block, where they are not in order."""
    (rows, length), dtype = layout.shape, scales.dtype
    blocks = blocks or b.Div(b.Range(0, b.constant(length, dtype=INT64), 1), layout.block_size)

    def spread(per_block: Value) -> Value:
        return b.Gather(b.Reshape(cast(b, per_block, dtype), [rows, -1]), blocks, axis=1)

    values = unpacked(b, data, layout.bits, *layout.stored_shape)
    values = b.Transpose(values, perm=[1, 0]) if layout.by_columns else values
    values = cast(b, values, dtype) if layout.levels is None else b.Gather(np.array(layout.levels, dtype), values)
    if zeros is not None and not is_float(zeros.dtype):
        zeros = unpacked(b, zeros, layout.bits, rows, layout.blocks)
    return (values - (layout.default_zero(data.dtype) if zeros is None else spread(zeros))) * spread(scales)


# BlockQuantizedMatMul


def _product_shape(a: Sequence[Dim], layout: Layout, transB: int) -> tuple[Dim, ...]:
    inner, columns = layout.shape[::-1] if transB else layout.shape
    if not a:
        raise Error("a matrix product takes no scalars")
    shapes.same_size(a[-1], inner, "the inner sizes")
    return (*a[:-1], columns)


def _check_product(data: Any, scales: Any, zeros: Any, attrs: Mapping[str, Any]) -> Layout:
    layout = layout_of(attrs)
    if _size(data) != 0 or len(layout.shape) != 2:
        check_matrix(layout, data, scales, zeros)
    return layout


def _infer_product(a: Value, data: Value, scales: Value, zeros: Value | None = None, **attrs: Any) -> TensorType:
    layout = _check_product(data, scales, zeros, attrs)
    return TensorType(a.dtype, _product_shape(a.dims, layout, attrs["transB"]))


def _product(a: np.ndarray, data: np.ndarray, scales: np.ndarray, zeros: Any = None, **attrs: Any) -> np.ndarray:
    layout = _check_product(data, scales, zeros, attrs)
    shape: Any = _product_shape(a.shape, layout, attrs["transB"])
    return Matrix(layout, data, scales, zeros).product(a, attrs["transB"]) if data.size else np.zeros(shape, a.dtype)


def _export_product(b: Builder, a: Value, data: Value, scales: Value, zeros: Any = None, **attrs: Any) -> Value:
    matrix = dequantised(b, layout_of(attrs), data, scales, zeros)
    return a @ (b.Transpose(matrix, perm=[1, 0]) if attrs["transB"] else matrix)


def _product_gradient(b: Builder, node: Node, dy: Value, wanted: Sequence[bool], sweep: Sweep) -> list[Value | None]:
    """The backward product reads the same packed matrix. Only the gradients of scales need all of it in floats."""
    shares: list[Value | None] = [None] * len(node.inputs)
    if any(wanted[1:]):
        shares = sweep.through_stand_in(
            b, lambda *inputs: _export_product(b, *inputs, **node.attrs), node.inputs, [dy], [False, *wanted[1:]]
        )
    if wanted[0]:
        backward = {**node.attrs, "transB": 1 - node.attrs["transB"], "accuracy_level": 0}
        shares[0] = own_operator(b, "BlockQuantizedMatMul")(dy, *node.inputs[1:], **backward)
    return shares


register(
    "BlockQuantizedMatMul",
    Schema(
        f"Y = A @ W.T, or A @ W if `transB` is 0. {_MATRIX} Empty `data` is a matrix of zeros. With `accuracy_level` "
        "4, a kernel may round A to 8 bits, in blocks no longer than W's.",
        inputs=(Parameter("A", FLOATS, "T"), _DATA, Parameter("scales", FLOATS, "T"), _ZEROS),
        outputs=(Parameter("Y"),),
        attributes={
            **_LAYOUT,
            "transB": Attribute("int", 1, choices=(0, 1)),
            "accuracy_level": Attribute("int", 0, choices=(0, 1, 2, 3, 4)),
        },
    ),
    infer=_infer_product,
    kernel=_product,
    export=_export_product,
    gradient=_product_gradient,
    batch=leading(),
    flops=product_flops,
    settings=(2, 3),
)


# BlockQuantizedGather


def _infer_gather(indices: Value, data: Value, scales: Value, zeros: Value | None = None, **attrs: Any) -> TensorType:
    check_matrix(layout := layout_of(attrs), data, scales, zeros)
    return TensorType(scales.dtype, (*indices.dims, layout.shape[1]) if indices.has_rank else None)


def _gather(indices: np.ndarray, data: np.ndarray, scales: np.ndarray, zeros: Any = None, **attrs: Any) -> np.ndarray:
    check_matrix(layout := layout_of(attrs), data, scales, zeros)
    return Matrix(layout, data, scales, zeros).gather(indices, bool(attrs["fills_outside"]))


def gather_or_zeros(b: Builder, x: Value, indices: Value, count: int, axis: int = 0, after: int = 1) -> Value:
    """Gather along an axis of `count` entries that `after` axes follow, with zeros for an index outside it."""
    inside = (indices >= -count) & (indices < count)
    picked = b.Gather(x, b.Where(inside, indices, 0), axis=axis)
    return b.Where(b.Unsqueeze(inside, list(range(-after, 0))) if after else inside, picked, 0)


def _export_gather(b: Builder, indices: Value, data: Value, scales: Value, zeros: Any = None, **attrs: Any) -> Value:
    matrix = dequantised(b, layout_of(attrs), data, scales, zeros)
    return (
        gather_or_zeros(b, matrix, indices, attrs["shape"][0]) if attrs["fills_outside"] else b.Gather(matrix, indices)
    )


def _gather_gradient(b: Builder, node: Node, dy: Value, wanted: Sequence[bool], sweep: Sweep) -> list[Value | None]:
    return sweep.through_stand_in(
        b, lambda *inputs: _export_gather(b, *inputs, **node.attrs), node.inputs, [dy], wanted
    )


register(
    "BlockQuantizedGather",
    Schema(
        f"Y = W[indices]. {_MATRIX} With `fills_outside`, an index out of range gives a row of zeros.",
        inputs=(Parameter("indices", tensors("int32", "int64")), _DATA, Parameter("scales", FLOATS), _ZEROS),
        outputs=(Parameter("Y"),),
        attributes={**_LAYOUT, "fills_outside": Attribute("int", 0, choices=(0, 1))},
    ),
    infer=_infer_gather,
    kernel=_gather,
    export=_export_gather,
    gradient=_gather_gradient,
    batch=leading(),
    settings=(2, 3),
)
