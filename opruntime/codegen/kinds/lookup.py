"""Reading a tensor at indices that only a run knows. An index out of range is a fault."""

from collections.abc import Sequence

import numpy as np

from opruntime.codegen.arguments import P, S
from opruntime.codegen.fusion import Access
from opruntime.codegen.kernel import Task
from opruntime.codegen.kinds.rows import Reader, RowArguments, RowKernel
from opruntime.codegen.language import I64, Expr, Pointer, type_text


def from_front(k: Task, index: Expr, length: Expr, wraps: bool = True) -> Expr:
    """The index counted from the front of its axis, and safe to use even if it was a fault."""
    index = index.to(I64)
    index = k.select(index < 0, index + length, index) if wraps else index
    is_valid = index.within(length)
    k.fault(~is_valid)
    return k.select(is_valid, index, 0)


def _along_row(
    k: Task, row: Pointer, access: Access, stride: Expr, column: Expr, mask: Expr | None, lanes: int
) -> Expr:
    if access == "dense":
        return (row + column).load(lanes, mask)
    return (row + column * stride).gather(k.vector(range(lanes), I64) * stride, mask)


class LookupArguments(RowArguments[S, P]):
    x: P
    indices: Sequence[P]
    """One for each axis of x that is indexed. These and x have strides over the result's axes."""
    lengths: Sequence[S]
    steps: Sequence[S]
    """Both are of the axes of x that are indexed."""


class Lookup(RowKernel):
    dtype: np.dtype
    index_dtype: np.dtype
    components: int
    x_access: Access
    index_access: Access
    """How each moves along the vector axis."""
    reads_all = False

    def reader(self, k: Task, coordinates: Sequence[Expr]) -> Reader:
        args, last, lanes = k.arguments(LookupArguments), self.rank - 1, self.lanes
        x = args.x.of(self.dtype) + k.dot(coordinates, args.x.strides[:last])
        views = args.indices[: self.components]
        rows = [view.of(self.index_dtype) + k.dot(coordinates, view.strides[:last]) for view in views]

        def offset(indices: Sequence[Expr]) -> Expr:
            return k.dot(
                [from_front(k, index, args.lengths[i]) for i, index in enumerate(indices)], args.steps[: len(views)]
            )

        if self.index_access == "fixed":
            row = x + offset([row.load() for row in rows])
            return lambda column, mask: _along_row(k, row, self.x_access, args.x.strides[last], column, mask, lanes)

        def read(column: Expr, mask: Expr | None) -> Expr:
            indices = [
                _along_row(k, row, self.index_access, view.strides[last], column, mask, lanes)
                for row, view in zip(rows, views)
            ]
            if self.x_access == "fixed":
                return x.gather(offset(indices), mask)
            stride = args.x.strides[last]
            return (x + column * stride).gather(offset(indices) + k.vector(range(lanes), I64) * stride, mask)

        def read_directly(column: Expr, mask: Expr | None) -> Expr:
            """Where all indices count from the front, single loads beat taking vectors of addresses apart."""
            if mask is not None:
                return read(column, mask)
            result, stride = k.variable(k.constant(0, self.dtype, lanes)), args.x.strides[last]

            def singly() -> None:
                first = x if self.x_access == "fixed" else x + column * stride
                value = result.value
                for lane in range(lanes):
                    index = k.compute(
                        f"load volatile {type_text(self.index_dtype)}, {(rows[0] + (column + lane)).typed}",
                        self.index_dtype,
                    )
                    cell = first[index.to(I64) * args.steps[0] + (0 if self.x_access == "fixed" else lane * stride)]
                    value = k.compute(f"insertelement {value.typed}, {cell.typed}, i32 {lane}", self.dtype, lanes)
                result.value = value

            are_plain = ~(~(rows[0] + column).load(lanes).to(I64).within(args.lengths[0])).any()
            k.either(are_plain, singly, lambda: setattr(result, "value", read(column, None)), likely=True)
            return result.value

        return read_directly if self.index_access == "dense" and self.components == 1 else read
