"""Weighted sums of cells that a table picks for each axis: every mode of Resize, and its adjoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opruntime.codegen.kernel import Task
from opruntime.codegen.kinds.rows import Reader, RowKernel
from opruntime.codegen.language import I32, Expr, Pointer


class TappedAxis(NamedTuple):
    axis: int
    taps: int | None
    """How many cells each result reads, or None if that is the argument `taps<axis>`."""


@dataclass(frozen=True)
class Resample(RowKernel):
    """Arguments: `x` with `x_strides`, and for each tapped axis `sources<axis>` and `weights<axis>`, both as [taps,
    results]. Unless the vector axis is tapped, x is contiguous along it.

    With `has_gaps`, a result whose first source is negative is zero.
    """

    dtype: np.dtype
    tapped: tuple[TappedAxis, ...]
    weighted: bool
    has_gaps: bool

    def reader(self, k: Task, coordinates: Sequence[Expr]) -> Reader:
        strides, last = k.sizes("x_strides", self.rank), self.rank - 1
        plain = [axis for axis in range(last) if axis not in dict(self.tapped)]
        row = k.pointer("x", self.dtype) + k.dot([coordinates[a] for a in plain], [strides[a] for a in plain])

        def entry(name: str, dtype: np.dtype, axis: int, tap: Any, column: Any, mask: Expr | None) -> Expr:
            table = k.pointer(f"{name}{axis}", dtype) + tap * k.size("shape", axis)
            return (table + column).load(self.lanes, mask) if axis == last else table[coordinates[axis]]

        # What stays the same along the row is read before it, since no load moves out of a loop that stores.
        fixed = {
            (name, axis, tap): entry(name, dtype, axis, tap, None, None)
            for name, dtype in [("sources", I32), ("weights", self.dtype)][: 1 + self.weighted]
            for axis, taps in self.tapped
            for tap in range(taps or 0)
            if axis != last
        }

        def read(column: Expr, mask: Expr | None) -> Expr:
            def look_up(name: str, dtype: np.dtype, axis: int, tap: Any) -> Expr:
                known = fixed.get((name, axis, tap))
                return entry(name, dtype, axis, tap, column, mask) if known is None else known

            def total(place: Pointer, tapped: Sequence[TappedAxis]) -> Expr:
                if not tapped:
                    return (place + column).load(self.lanes, mask)
                axis, taps = tapped[0]

                def cell(tap: Any) -> Expr:
                    source = look_up("sources", I32, axis, tap)
                    source = k.at_least(source, 0) if self.has_gaps else source
                    if axis == last:
                        return place.gather(source, mask)
                    return total(place + k.index(source) * strides[axis], tapped[1:])

                if not self.weighted:
                    return cell(0)
                result = k.variable(cell(0) * look_up("weights", self.dtype, axis, 0))

                def add(tap: Any) -> None:
                    result.value = k.fma(cell(tap), look_up("weights", self.dtype, axis, tap), result.value)

                if taps is None:
                    with k.loop(1, k.size(f"taps{axis}")) as tap:
                        add(tap)
                for unrolled_tap in range(1, taps or 0):
                    add(unrolled_tap)
                return (
                    k.select(look_up("sources", I32, axis, 0) < 0, 0, result.value) if self.has_gaps else result.value
                )

            return total(row, self.tapped)

        return read
