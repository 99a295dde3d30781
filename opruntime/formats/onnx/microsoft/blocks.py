"""Products and gathers on weights that are quantised in blocks."""

import math
from typing import Literal

import numpy as np

from opruntime.errors import Error
from opruntime.formats.onnx.microsoft.signature import translation
from opruntime.ir import Builder, Value, dims, own_operator, shapes, types
from opruntime.kernels import block_quantisation
from opruntime.kernels.block_quantisation import Layout
from opruntime.kernels.casting import bit_width
from opruntime.ops.common import cast, check_broadcasts, shape_of
from opruntime.ops.quantised.blocks import check_matrix, dequantised, gather_or_zeros, unpacked

_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_LEVELS = ((*_FP4, *(-level for level in _FP4)), _NF4)


def _weight(b: Builder, array: np.ndarray, like: Value) -> Value:
    """A constant that stands in for one of the file's."""
    array.flags.writeable = False
    return b.constant(array, b.unique_name(like.name))


def _before_reshaping(x: Value) -> Value:
    """Exporters reshape a tied weight for one of its readers. The records read any shape, and so can share it."""
    return _before_reshaping(x.producer.operands[0]) if x.producer and x.producer.op.name == "Reshape" else x


@translation("MatMulNBits")
def _matmul_n_bits(
    b: Builder,
    a: Value,
    data: Value,
    scales: Value,
    zero_points: Value | None,
    g_idx: Value | None,
    bias: Value | None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    layout = Layout((N, K), bits, block_size)
    if data.const is not None and data.const.size == 0:  # a projection that is left out
        y = b.Expand(b.constant(0, dtype=a.dtype), b.Concat(b.Shape(a, end=-1), np.array([N]), axis=0))
    elif g_idx is None:
        y = own_operator(b, "BlockQuantizedMatMul")(
            a, data, scales, zero_points, **vars(layout), accuracy_level=accuracy_level
        )
    else:
        y = _by_group(b, layout, a, data, scales, zero_points, g_idx)
    if bias is not None and bias.has_rank:
        check_broadcasts(bias.dims, [N], "a bias")
    return y if bias is None else y + bias


def _by_group(
    b: Builder, layout: Layout, a: Value, data: Value, scales: Value, zeros: Value | None, g_idx: Value
) -> Value:
    """The columns are sorted by group, and a group is padded to whole blocks with columns that meet only zeros."""
    check_matrix(layout, data, scales, zeros)
    (rows, length), size = layout.shape, min(layout.block_size, layout.shape[1])
    if g_idx.const is None or data.const is None or (zeros is not None and zeros.const is None):
        groups = b.Slice(b.Reshape(g_idx, [-1]), [0], [length])
        return a @ b.Transpose(dequantised(b, layout, data, scales, zeros, groups), perm=[1, 0])
    group_of = g_idx.const.ravel()[:length]
    if group_of.size < length or group_of.min() < 0 or group_of.max() >= layout.blocks:
        raise Error(f"g_idx must give each of the {length} columns a group below {layout.blocks}")
    if a.has_rank and a.rank:
        shapes.same_size(a.dims[-1], length, "the inner sizes")
    members = [np.flatnonzero(group_of == group) for group in range(layout.blocks)]
    columns = np.concatenate([np.pad(own, (0, -own.size % size), constant_values=length) for own in members])
    sources = group_of[columns[::size]]

    def reordered(x: Value, count: int, picks: np.ndarray) -> Value:
        assert x.const is not None
        if x.dtype.itemsize > 1:
            return _weight(b, x.const.reshape(rows, count)[:, picks], x)
        values = block_quantisation.unpack(x.const.reshape(rows, -1), layout.bits, count)
        return _weight(b, block_quantisation.pack(values.take(picks, 1, mode="clip"), layout.bits), x)

    if not np.array_equal(sources, range(layout.blocks)):
        scales = b.Gather(b.Reshape(scales, [rows, -1]), sources, axis=1)
        zeros = zeros and reordered(zeros, layout.blocks, sources)
    a = b.CheckShape(a, b.Concat(b.Shape(a, end=-1), np.array([length]), axis=0))
    a = b.Gather(b.Pad(a, [0, 1], None, [-1]) if columns.size > length else a, columns, axis=-1)
    attributes = {**vars(layout), "shape": (rows, columns.size), "block_size": size}
    return own_operator(b, "BlockQuantizedMatMul")(a, reordered(data, length, columns), scales, zeros, **attributes)


@translation("MatMulBnb4")
def _matmul_bnb4(
    b: Builder,
    a: Value,
    data: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    transB: Literal[0, 1] = 1,
    training_mode: Literal[0, 1] = 0,
) -> Value:
    """Its blocks run on from row to row, and the first value of a byte is the high one."""
    flat = Layout((1, N * K), 4, block_size, _LEVELS[quant_type])
    check_matrix(flat, data, absmax, None)
    if data.const is None:
        wide = b.Cast(data, to=np.int32)
        swapped = b.Cast(b.Mod(wide, 16) * 16 + b.Div(wide, 16), to=np.uint8)
        matrix = b.Reshape(dequantised(b, flat, swapped, absmax, None), [N, K])
        return a @ (b.Transpose(matrix, perm=[1, 0]) if transB else matrix)
    values = block_quantisation.unpack((data.const << 4 | data.const >> 4).reshape(1, -1), 4, N * K)
    packed, size = _weight(b, block_quantisation.pack(values.reshape(N, K), 4), data), math.gcd(K, block_size)
    if size != block_size:
        absmax = b.Gather(b.Reshape(absmax, [-1]), b.Div(b.Range(0, N * K, size), block_size))
    return own_operator(b, "BlockQuantizedMatMul")(
        a, packed, absmax, shape=(N, K), block_size=size, levels=flat.levels, transB=transB
    )


@translation("GatherBlockQuantized")
def _gather_block_quantized(
    b: Builder,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    if not all(isinstance(size, int) for size in data.dims):
        raise Error("its data must have a fixed shape")
    axis, along = (shapes.axis_index(axis, data.rank) for axis in (gather_axis, quantize_axis))
    shape, is_packed = list(dims.evaluate_all(data.dims, {})), data.dtype == np.uint8
    bits = bits if is_packed else bit_width(data.dtype)  # type: ignore[assignment]
    shape[-1] *= 8 // bits if is_packed else 1
    block_size = block_size or shape[along]
    by_rows = (axis, along) == (0, data.rank - 1) and data.rank > 1 and types.is_integer(data.dtype)
    is_constant = data.is_constant and (zero_points is None or zero_points.is_constant)
    is_whole = data.rank == 2 or (zero_points is None and shape[-1] % block_size == 0)
    if not (by_rows and is_whole and (is_packed or is_constant)):
        table = _dequantised_table(b, data, scales, zero_points, shape, along, bits, block_size)
        return gather_or_zeros(b, table, indices, shape[axis], axis, len(shape) - axis - 1)
    if not is_packed:  # its default zero point is 0, which is the middle of the range only if it is signed
        zero_points = zero_points and _repacked(b, zero_points)
        if zero_points is None and data.dtype.name.startswith("u"):
            count = block_quantisation.packed_bytes(-(-math.prod(shape[1:]) // block_size), bits)
            zero_points = b.constant(np.zeros((shape[0], count), np.uint8))
        data = _repacked(b, data)
    layout = Layout((shape[0], math.prod(shape[1:])), bits, block_size)
    y = own_operator(b, "BlockQuantizedGather")(
        indices, _before_reshaping(data), scales, zero_points, **vars(layout), fills_outside=1
    )
    return y if len(shape) == 2 else b.Reshape(y, b.Concat(shape_of(b, indices), np.array(shape[1:]), axis=0))


def _repacked(b: Builder, x: Value) -> Value:
    assert x.contents is not None
    count = x.contents.shape[0]
    return _weight(b, block_quantisation.packed_rows(x.contents, count, x.contents.size // max(count, 1)), x)


def _dequantised_table(
    b: Builder, data: Value, scales: Value, zeros: Value | None, shape: list[int], axis: int, bits: int, block_size: int
) -> Value:
    """For the layouts that no record has."""
    is_packed, per_block = data.dtype == np.uint8, [*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :]]

    def numbers(x: Value, sizes: list[int]) -> Value:
        x = b.Reshape(unpacked(b, x, bits, math.prod(sizes[:-1]), sizes[-1]), sizes) if is_packed else x
        return cast(b, x, scales.dtype)

    def spread(x: Value) -> Value:
        return b.Gather(x, np.arange(shape[axis]) // block_size, axis=axis)

    check_broadcasts(scales.dims, per_block, "its scales' shape")
    zero = spread(numbers(zeros, per_block)) if zeros is not None else 1 << bits - 1 if is_packed else 0
    return (numbers(data, shape) - zero) * spread(scales)
