"""Reading and writing a tensor at indices that only a run knows. An index out of range is a fault."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from opruntime.codegen.formula import ARITHMETIC
from opruntime.codegen.kernel import Kernel, Task, ceil_divide, share_evenly, task_count
from opruntime.codegen.kinds.rows import Reader, RowKernel
from opruntime.codegen.language import I64, Expr, Pointer
from opruntime.codegen.machine import Machine


def _from_front(k: Task, index: Expr, length: Expr) -> Expr:
    """The index counted from the front of its axis, and safe to use even if it was a fault."""
    index = index.to(I64)
    index = k.select(index < 0, index + length, index)
    is_valid = index.within(length)
    k.fault(~is_valid)
    return k.select(is_valid, index, 0)


@dataclass(frozen=True)
class Lookup(RowKernel):
    """Arguments: `x` and `indices` with their `_strides`, and the `length` and `step` of the axis that is indexed."""

    dtype: np.dtype
    index_dtype: np.dtype
    along_vector: Literal["indices", "dense", "strided"]
    """What the vector axis runs along: contiguous indices, or else an axis of x."""
    reads_all = False

    def reader(self, k: Task, coordinates: Sequence[Expr]) -> Reader:
        x = k.pointer("x", self.dtype) + k.dot(coordinates, k.sizes("x_strides", self.rank - 1))
        indices = k.pointer("indices", self.index_dtype) + k.dot(coordinates, k.sizes("indices_strides", self.rank - 1))

        def offsets(index: Expr) -> Expr:
            return _from_front(k, index, k.size("length")) * k.size("step")

        if self.along_vector == "indices":
            return lambda column, mask: x.gather(offsets((indices + column).load(self.lanes, mask)), mask)
        row = x + offsets(indices.load())
        if self.along_vector == "dense":
            return lambda column, mask: (row + column).load(self.lanes, mask)
        stride, lanes = k.size("x_strides", self.rank - 1), k.vector(range(self.lanes), I64)
        return lambda column, mask: (row + column * stride).gather(lanes * stride, mask)


@dataclass(frozen=True)
class Scatter(Kernel):
    """y[outer, indices[i], :] takes in each updates[outer, i, :], in order. All are dense.

    Arguments: those, `count` and `width`, and the `lengths` of the axes that an index names, whose product is `length`.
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
        lanes, length, count, width = k.machine.lanes(self.dtype), *map(k.size, ("length", "count", "width"))
        with k.walk(*k.share(k.size("units"), k.size("block")), [k.index(0), k.size("bands")]) as (_, (outer, band)):
            first, stop = k.share(length, k.size("band"), band)
            origin = outer * length * width
            y = k.pointer("y", self.dtype) + origin

            def start(at: Expr, mask: Expr | None) -> None:
                x = k.pointer("x", self.dtype) + (origin + at) if self.has_start else None
                (y + at).store(k.constant(0, self.dtype, lanes) if x is None else x.load(lanes, mask), mask)

            k.vectors(first * width, stop * width, lanes, start)
            with k.loop(0, count) as i:
                row = k.index(0)
                for component, size in enumerate(k.sizes("lengths", self.components)):
                    index = k.pointer("indices", self.index_dtype)[i * self.components + component]
                    row = row * size + _from_front(k, index, size)
                total, update = y + row * width, k.pointer("updates", self.dtype) + (outer * count + i) * width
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

    def schedule(
        self, machine: Machine, threads: int, outer: int, length: int, count: int, width: int
    ) -> dict[str, Any]:
        cycles = 4 * (
            length * width / machine.lanes(self.dtype) + count * ceil_divide(width, machine.lanes(self.dtype))
        )
        band = ceil_divide(length, min(task_count(cycles, threads), ceil_divide(threads, outer)))
        bands = ceil_divide(length, band)
        return {**share_evenly(machine, threads, outer * bands, cycles / bands), "band": band, "bands": bands}
