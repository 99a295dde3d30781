"""Gathering rows of a block-quantised matrix."""

from collections.abc import Sequence

import numpy as np

from opruntime.codegen.arguments import P, S
from opruntime.codegen.kernel import Task
from opruntime.codegen.kinds.blocks.matrix import Format, MatrixArguments, Rows
from opruntime.codegen.kinds.rows import Reader, RowArguments, RowKernel
from opruntime.codegen.language import I64, Expr


class BlockLookupArguments(RowArguments[S, P]):
    matrix: MatrixArguments[S, P]
    indices: P
    """Dense."""
    count: S
    """The matrix's rows."""


class BlockLookup(RowKernel):
    """Its space is (indices, positions). An index out of range is a fault, or with `fills_outside` a row of zeros."""

    format: Format
    index_dtype: np.dtype
    fills_outside: bool
    reads_all = False

    def reader(self, k: Task, coordinates: Sequence[Expr]) -> Reader:
        args = k.arguments(BlockLookupArguments)
        index = args.indices.of(self.index_dtype)[coordinates[0]].to(I64)
        index = k.select(index < 0, index + args.count, index)
        is_valid = index.within(args.count)
        if not self.fills_outside:
            k.fault(~is_valid)
        index, width = k.select(is_valid, index, 0), self.format.width
        row = Rows.of(self.format, args.matrix, index // width).select(index % width)
        return lambda column, _: k.select(is_valid, row.along(column, args.matrix.length, self.lanes), 0)
