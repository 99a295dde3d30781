"""Reading and writing a tensor at indices that only a run knows. An index out of range is a fault."""

from collections.abc import Sequence

import numpy as np

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.fusion import ARITHMETIC, Access
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.kinds.rows import Reader, RowArguments, RowKernel
from opruntime.codegen.language import I64, Expr, Pointer
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import (
    BoundCut,
    Count,
    Schedule,
    UnitCut,
    ceil_divide,
    own_units,
    share_evenly,
    task_count,
)


def from_front(k: Task, index: Expr, length: Expr) -> Expr:
    """The index counted from the front of its axis, and safe to use even if it was a fault."""
    index = index.to(I64)
    index = k.select(index < 0, index + length, index)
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

        return read


class ScatterArguments(Arguments[S, P]):
    y: P
    indices: P
    updates: P
    x: P | None
    lengths: Sequence[S]
    """Of the axes that an index names. Their product is `length`."""
    length: S
    count: S
    width: S


class ScatterCut(UnitCut[S, P]):
    band: S
    bands: S


class Scatter(Kernel):
    """y[outer, indices[i], :] takes in each updates[outer, i, :], in order. All are dense.

    A unit owns a `band` of y's rows, and skips other indices.
    """

    dtype: np.dtype
    index_dtype: np.dtype
    operation: str | None
    """A key of ARITHMETIC. With None, an update replaces what was there."""
    components: int = 1
    has_start: bool = False
    """Whether y starts as the argument `x`, rather than as zeros."""

    def emit(self, k: Task) -> None:
        args, cut = k.arguments(ScatterArguments), k.cut(ScatterCut)
        lanes, length, count, width = k.machine.lanes(self.dtype), args.length, args.count, args.width
        with k.walk(*own_units(k), [k.index(0), cut.bands]) as (_, (outer, band)):
            first, stop = k.share(length, cut.band, band)
            origin = outer * length * width
            y = args.y.of(self.dtype) + origin

            def start(at: Expr, mask: Expr | None) -> None:
                x = args.x.of(self.dtype) + (origin + at) if self.has_start and args.x else None
                (y + at).store(k.constant(0, self.dtype, lanes) if x is None else x.load(lanes, mask), mask)

            k.vectors(first * width, stop * width, lanes, start)
            with k.loop(0, count) as i:
                row = k.index(0)
                for component, size in enumerate(args.lengths[: self.components]):
                    index = args.indices.of(self.index_dtype)[i * self.components + component]
                    row = row * size + from_front(k, index, size)
                total, update = y + row * width, args.updates.of(self.dtype) + (outer * count + i) * width
                with k.when((row >= first) & (row < stop)):
                    k.either(
                        width.equals(1),  # masked vectors would stall on their neighbours
                        lambda: self._take_in(total, update, 0, None),
                        lambda: k.vectors(
                            0, width, lanes, lambda at, mask: self._take_in(total + at, update + at, lanes, mask)
                        ),
                    )

    def _take_in(self, total: Pointer, update: Pointer, lanes: int, mask: Expr | None) -> None:
        value = update.load(lanes, mask)
        total.store(ARITHMETIC[self.operation](total.load(lanes, mask), value) if self.operation else value, mask)


class ScatterSchedule(Schedule):
    lanes: int
    outer: Count
    length: Count
    count: Count
    width: Count

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        cycles = 4 * (self.length * self.width / self.lanes + self.count * ceil_divide(self.width, self.lanes))
        band = ceil_divide(self.length, min(task_count(cycles, threads), ceil_divide(threads, self.outer)))
        bands = ceil_divide(self.length, band)
        return ScatterCut(**vars(share_evenly(threads, self.outer * bands, cycles / bands)), band=band, bands=bands)
