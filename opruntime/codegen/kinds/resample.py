"""Weighted sums of cells that a table picks for each axis: every mode of Resize, and its adjoint."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Task
from opruntime.codegen.kinds.rows import Reader, RowArguments, RowKernel, RowSchedule
from opruntime.codegen.language import I32, Expr, Pointer
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import (
    BoundCut,
    Count,
    Schedule,
    UnitCut,
)
from opruntime.codegen.structs import Struct
from opruntime.kernels import resampling
from opruntime.kernels.resampling import AxisChange, Method

GATHER_CYCLES = 10  # for one vector, where a plain load takes one
TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


class TappedAxis(NamedTuple):
    axis: int
    taps: int | None
    """How many cells each result reads, or None if only its table can tell."""


class ResampleArguments(RowArguments[S, P]):
    x: P
    """Unless the vector axis is tapped, it is contiguous along that."""


class TapTable(Arguments[S, P]):
    sources: P
    weights: P
    """Both are [taps, results]."""
    taps: S


class ResampleCut(UnitCut[S, P]):
    tables: Mapping[int, TapTable[S, P]]
    """For each tapped axis."""


class Resample(RowKernel):
    """With `has_gaps`, a result whose first source is negative is zero."""

    dtype: np.dtype
    x_dtype: np.dtype
    """Each cell is converted from this as it is read."""
    tapped: tuple[TappedAxis, ...]
    weighted: bool
    has_gaps: bool

    def reader(self, k: Task, coordinates: Sequence[Expr]) -> Reader:
        args, cut = k.arguments(ResampleArguments), k.cut(ResampleCut)
        strides, last = args.x.strides[: self.rank], self.rank - 1
        plain = [axis for axis in range(last) if axis not in dict(self.tapped)]
        row = args.x.of(self.x_dtype) + k.dot([coordinates[a] for a in plain], [strides[a] for a in plain])

        def entry(name: str, dtype: np.dtype, axis: int, tap: Any, column: Any, mask: Expr | None) -> Expr:
            table = getattr(cut.tables[axis], name).of(dtype) + tap * args.shape[axis]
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
                    return (place + column).load(self.lanes, mask).to(self.dtype)
                axis, taps = tapped[0]

                def cell(tap: Any) -> Expr:
                    source = look_up("sources", I32, axis, tap)
                    source = k.at_least(source, 0) if self.has_gaps else source
                    if axis == last:
                        return place.gather(source, mask).to(self.dtype)
                    return total(place + k.index(source) * strides[axis], tapped[1:])

                if not self.weighted:
                    return cell(0)
                result = k.variable(cell(0) * look_up("weights", self.dtype, axis, 0))

                def add(tap: Any) -> None:
                    result.value = k.fma(cell(tap), look_up("weights", self.dtype, axis, tap), result.value)

                if taps is None:
                    with k.loop(1, cut.tables[axis].taps) as tap:
                        add(tap)
                for unrolled_tap in range(1, taps or 0):
                    add(unrolled_tap)
                return (
                    k.select(look_up("sources", I32, axis, 0) < 0, 0, result.value) if self.has_gaps else result.value
                )

            return total(row, self.tapped)

        return read


class LinearMap(Struct):
    """The linear map along one axis, whatever its lengths. Without a `scale`, their ratio is the scale."""

    method: Method
    scale: float | None
    is_adjoint: bool

    @property
    def fixed_taps(self) -> int | None:
        if self.is_adjoint or (self.method.antialias and self.method.mode != "nearest"):
            return None
        return TAPS[self.method.mode]

    def tables(self, read: int, written: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """The sources and weights, as [taps, written]."""
        length, new_length = (written, read) if self.is_adjoint else (read, written)
        change = AxisChange(0, length, new_length, self.scale or new_length / length)
        if change == AxisChange(0, length, length, 1.0):  # symbolic sizes turned out equal, and the axis is left alone
            count = self.fixed_taps or 1
            return np.tile(np.arange(length, dtype=I32), (count, 1)), np.full((count, length), 1 / count, dtype)
        taps = (resampling.adjoint_taps if self.is_adjoint else resampling.axis_taps)(change, self.method)
        sources = taps.sources.T.astype(I32, order="C")
        sources[:, taps.outside] = -1
        weights = np.ones(taps.sources.shape) if taps.weights is None else taps.weights
        return sources, weights.T.astype(dtype, order="C")


class MappedAxis(Struct):
    axis: int
    map: LinearMap
    read: Count
    written: Count


class ResampleSchedule(Schedule):
    """The tables belong to the schedule, since even their number of taps may depend on the sizes."""

    rows: RowSchedule
    dtype: np.dtype
    axes: tuple[MappedAxis, ...]

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        tables, cycles = {}, 1
        for each in self.axes:
            sources, weights = each.map.tables(each.read, each.written, self.dtype)
            tables[each.axis] = TapTable(sources=sources, weights=weights, taps=len(sources))
            cycles *= len(sources) * (GATHER_CYCLES if each.axis == self.rows.kernel.rank - 1 else 1)
        units = dataclasses.replace(self.rows, read_cycles=cycles).cut(machine, threads)
        return ResampleCut(**vars(units), tables=tables)
