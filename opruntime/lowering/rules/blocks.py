"""BlockQuantizedMatMul and BlockQuantizedGather. All that read one matrix share one packed copy of it."""

import functools
from collections.abc import Sequence

import numpy as np

from opruntime.codegen.kinds.blocks import tiles
from opruntime.codegen.kinds.blocks.activations import QuantiseArguments, QuantiseRows, words_in_group
from opruntime.codegen.kinds.blocks.lookup import BlockLookup, BlockLookupArguments
from opruntime.codegen.kinds.blocks.matrix import ONE_BLOCK, Format, MatrixArguments
from opruntime.codegen.kinds.blocks.product import BlockProduct, BlockProductArguments, BlockProductSchedule, Dequantise
from opruntime.codegen.kinds.blocks.words import ColumnsArguments, Words, WordsArguments, WordsOfColumns
from opruntime.codegen.language import F32, I32
from opruntime.codegen.schedules import Evenly, ceil_divide, parts_of
from opruntime.ir import Node, Value, dims
from opruntime.ir.dims import Dim
from opruntime.ir.types import is_float
from opruntime.kernels.block_quantisation import packed_bytes
from opruntime.lowering.context import Lowering, per_region
from opruntime.lowering.drafts import FusedDraft
from opruntime.lowering.expressions import Expression, write_fusion
from opruntime.lowering.halves import as_stored
from opruntime.lowering.launch import Launch
from opruntime.lowering.launchers.products import pack
from opruntime.lowering.launchers.rows import produce_rows
from opruntime.lowering.registry import lowers
from opruntime.lowering.rules.movement import reshape
from opruntime.lowering.views import View, merge_axes
from opruntime.ops.quantised.blocks import layout_of

_DTYPES = frozenset(map(np.dtype, ("float32", "uint8", "int8", "int32", "int64")))
_CYCLES_TO_QUANTISE_A_GROUP = 30
_CYCLES_TO_DEQUANTISE_A_VECTOR = 6


def _matrix(r: Lowering, node: Node, in_panels: bool) -> tuple[Format, MatrixArguments[Dim, View]]:
    layout, (data, scales), points = layout_of(node.attrs), node.operands[1:3], node.input(3)
    (count, length), tile = layout.shape, tiles.panel_tile(r.machine)

    def rows(value: Value, entries: int) -> View:
        return reshape(r, r.view(value), (count, entries))

    def placed(view: View) -> View:
        if in_panels:
            return pack(r, view.permute([1, 0]), 0, tile).view
        return r.contiguous_last(view).split(1, view.dims[1], 1)

    scale_rows = as_stored(r, rows(scales, layout.blocks)) if in_panels else rows(scales, layout.blocks)
    format_ = Format(
        bits=layout.bits,
        block_size=layout.block_size if layout.blocks > 1 else ONE_BLOCK,
        signed=data.dtype.kind == "i",
        zeros="none" if points is None else "float" if is_float(points.dtype) else "packed",
        levels=layout.levels,
        scale_dtype=scale_rows.dtype,
        width=tile.width if in_panels else 1,
    )
    lines, each = layout.stored_shape
    line_bytes, group = r.estimate(dims.product(data.dims)) // lines, format_.group or 1
    r.require(line_bytes >= packed_bytes(each, layout.bits), "a matrix whose rows are not known to be long enough")
    stored, least_bytes = (
        reshape(r, r.view(data), (lines, line_bytes)),
        packed_bytes(-(-length // group) * group, layout.bits),
    )
    words = (
        _from_columns(r, stored, count, least_bytes, layout.bits)
        if layout.by_columns
        else _words(r, stored, least_bytes)
    )
    zeros = None
    if points is not None and is_float(points.dtype):
        zeros = placed(reshape(r, r.view(points), (count, layout.blocks)))
    elif points is not None:
        zero_bytes = packed_bytes(layout.blocks, layout.bits)
        zeros = placed(_words(r, rows(points, zero_bytes), zero_bytes))
    return format_, MatrixArguments(words=placed(words), scales=placed(scale_rows), zeros=zeros, length=length)  # type: ignore[arg-type]


@per_region
def _words(r: Lowering, rows: View, least_bytes: int) -> View:
    """Rows of bytes as rows of words."""
    (count, used), words = dims.evaluate_all(rows.dims, {}), rows.reinterpret(I32)
    if words is not None and used >= least_bytes:
        return words
    padded = ceil_divide(max(used, least_bytes), 4) * 4
    words = r.allocate(I32, [count, padded // 4])
    arguments = WordsArguments(source=rows, target=words, used=used, padded=padded)
    r.launch(Launch(Words(), arguments, Evenly(units=count, cycles_each=padded)), [words])
    return words


@per_region
def _from_columns(r: Lowering, columns: View, count: int, least_bytes: int, bits: int) -> View:
    """`count` rows of words, from the bytes of each column."""
    words = r.allocate(I32, [count, ceil_divide(least_bytes, 4)], [1, 0])
    arguments = ColumnsArguments(source=r.contiguous_last(columns), target=words, rows=count, length=columns.dims[0])
    r.launch(
        Launch(WordsOfColumns(bits), arguments, Evenly(units=words.dims[1], cycles_each=count * 8 // bits)), [words]
    )
    return words


@per_region
def _quantised_rows(r: Lowering, a: View, group: int, per_byte: int) -> View:
    """Products that read the same rows round them once."""
    count, length = a.dims
    groups = dims.ceil_divide(length, group)
    y = r.allocate(I32, [count, groups * words_in_group(group)])
    y.buffer.may_be_constant = False  # only a run can report a fault
    schedule = Evenly(units=count, cycles_each=groups * _CYCLES_TO_QUANTISE_A_GROUP)
    r.launch(Launch(QuantiseRows(group, per_byte), QuantiseArguments(x=a, y=y, length=length), schedule), [y])
    return y


@lowers("BlockQuantizedMatMul", dtypes=_DTYPES)
def _product(r: Lowering, node: Node) -> View:
    x, transposed = r.view(node.operands[0]), bool(node.attrs["transB"])
    depth, columns = node.attrs["shape"][::-1] if transposed else node.attrs["shape"]
    r.require_same(x.dims[-1:], [depth])
    count, (format_, matrix) = dims.product(x.dims[:-1]), _matrix(r, node, in_panels=True)
    a = r.contiguous_last(reshape(r, x, (count, x.dims[-1])))
    tile, row_tile = tiles.panel_tile(r.machine), tiles.row_tile(r.machine, format_) if transposed else None
    if transposed and node.attrs["accuracy_level"] == 4 and (byte_tile := tiles.byte_tile(r.machine, format_)):
        a, tile = _quantised_rows(r, a, byte_tile.group, format_.per_byte), byte_tile
    target = r.allocate(F32, (*(x.dims[:-1] or [1]), columns))

    def launch(draft: FusedDraft) -> Launch:
        result_shape, axes = merge_axes(target.dims, draft.operands, range(target.rank - 1))
        result_axes: Sequence[int | None] = axes or (None,)
        epilogue, bound = write_fusion(draft.stores, [None, *result_axes, target.rank - 1])
        kernel = BlockProduct(tile, epilogue, 1, 1, 1, len(result_axes), format=format_, transposed=transposed)
        arguments = BlockProductArguments(
            fusion=bound,
            tile=tile,
            row_tile=row_tile,
            dequantise=Dequantise(format_),
            matrix=matrix,
            a=a,
            a_batch=[0],
            a_rows=a.strides[:1],
            a_taps=[0],
            a_step=1,
            b=matrix.words,
            b_batch=[0],
            windows=(),
            zeros=None,
            batch_shape=[1],
            row_shape=[count],
            tap_shape=[1],
            result_shape=result_shape or [1],
            depth=depth,
            columns=columns,
        )
        schedule = BlockProductSchedule(
            tile=tile,
            epilogue_cycles=epilogue.cycles,
            batch=1,
            rows=count,
            taps=1,
            depth=depth,
            columns=columns,
            a_step=1,
            bits=format_.bits,
            has_row_tile=row_tile is not None,
        )
        return Launch(kernel.shared(), arguments, schedule, flops=2 * target.size * depth)

    r.produce(launch, [a, *parts_of(matrix, View)], target, Expression("source", F32))
    return reshape(r, target, node.output.dims)


@lowers("BlockQuantizedGather", dtypes=_DTYPES)
def _gather(r: Lowering, node: Node) -> View:
    """A table that no product reads stays as it is, so that only the rows in use are ever loaded from its file."""
    indices, (count, length) = r.dense(r.view(node.operands[0])), node.attrs["shape"]
    is_tied = any(user.op.name == "BlockQuantizedMatMul" for user in r.users[node.operands[1]])
    format_, matrix = _matrix(r, node, in_panels=is_tied)
    target = r.allocate(F32, [indices.size, length])
    target.buffer.may_be_constant = False  # only a run can report a fault
    kernel = functools.partial(
        BlockLookup,
        lanes=r.machine.lanes(F32),
        format=format_,
        index_dtype=indices.dtype,
        fills_outside=bool(node.attrs["fills_outside"]),
    )
    arguments = BlockLookupArguments(matrix=matrix, indices=indices, count=count)
    produce_rows(r, kernel, arguments, target, _CYCLES_TO_DEQUANTISE_A_VECTOR)
    return reshape(r, target, node.output.dims)
