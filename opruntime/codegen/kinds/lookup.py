"""Reading a tensor at indices that only a run knows, and the adjoint. An index out of range is a fault."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from opruntime.codegen.kernel import Kernel, Task, ceil_divide, share_evenly, task_count
from opruntime.codegen.kinds.rows import Reader, RowKernel
from opruntime.codegen.language import I64, Expr
from opruntime.codegen.machine import Machine


def _from_front(k: Task, index: Expr) -> Expr:
    """The index counted from the front of an axis of `length`, and safe to use even if it was a fault."""
    index, length = index.to(I64), k.size("length")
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
            return _from_front(k, index) * k.size("step")

        if self.along_vector == "indices":
            return lambda column, mask: x.gather(offsets((indices + column).load(self.lanes, mask)), mask)
        row = x + offsets(indices.load())
        if self.along_vector == "dense":
            return lambda column, mask: (row + column).load(self.lanes, mask)
        stride, lanes = k.size("x_strides", self.rank - 1), k.vector(range(self.lanes), I64)
        return lambda column, mask: (row + column * stride).gather(lanes * stride, mask)


@dataclass(frozen=True)
class AddAtIndices(Kernel):
    """dx[outer, indices[i], :] = the sum of those dy[outer, i, :], in order. All three are dense.

    Arguments: those, with `length`, `count` and `width`. A unit owns a `band` of dx's rows, and skips other indices.
    """

    dtype: np.dtype
    index_dtype: np.dtype

    def emit(self, k: Task) -> None:
        lanes, length, count, width = k.machine.lanes(self.dtype), *map(k.size, ("length", "count", "width"))
        with k.walk(*k.share(k.size("units"), k.size("block")), [k.index(0), k.size("bands")]) as (_, (outer, band)):
            first, stop = k.share(length, k.size("band"), band)
            dx = k.pointer("dx", self.dtype) + outer * length * width
            zero = k.constant(0, self.dtype, lanes)
            k.vectors(first * width, stop * width, lanes, lambda at, mask: (dx + at).store(zero, mask))
            with k.loop(0, count) as i:
                row = _from_front(k, k.pointer("indices", self.index_dtype)[i])
                total, term = dx + row * width, k.pointer("dy", self.dtype) + (outer * count + i) * width

                def add(at: Expr, mask: Expr | None) -> None:
                    (total + at).store((total + at).load(lanes, mask) + (term + at).load(lanes, mask), mask)

                with k.when((row >= first) & (row < stop)):
                    k.vectors(0, width, lanes, add)

    def schedule(
        self, machine: Machine, threads: int, outer: int, length: int, count: int, width: int
    ) -> dict[str, Any]:
        cycles = 4 * (
            length * width / machine.lanes(self.dtype) + count * ceil_divide(width, machine.lanes(self.dtype))
        )
        band = ceil_divide(length, min(task_count(cycles, threads), ceil_divide(threads, outer)))
        bands = ceil_divide(length, band)
        return {**share_evenly(machine, threads, outer * bands, cycles / bands), "band": band, "bands": bands}
