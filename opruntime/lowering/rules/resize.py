"""Resize and its adjoint, in whatever layout the input has. Tap tables come from the NumPy tier's own functions."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.codegen.kinds.resample import Resample, TappedAxis
from opruntime.codegen.language import I32
from opruntime.codegen.machine import Machine
from opruntime.ir import Node, Value
from opruntime.ir.dims import Dim
from opruntime.kernels import resampling
from opruntime.kernels.resampling import Method, Stretch
from opruntime.lowering.registry import ELEMENTS, FLOATS, lowers
from opruntime.lowering.rows import long_axes, produce_rows
from opruntime.lowering.state import Lowering
from opruntime.lowering.views import View
from opruntime.ops.images.resize import present

_GATHER_CYCLES = 10  # for one vector, where a plain load takes one
_PASS_CYCLES = 6  # to write a vector and read it back
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


@dataclass(frozen=True)
class _Map:
    """The linear map along one axis, whatever its lengths. Without a `scale`, their ratio is the scale."""

    method: Method
    scale: float | None
    is_adjoint: bool

    @property
    def fixed_taps(self) -> int | None:
        if self.is_adjoint or (self.method.antialias and self.method.mode != "nearest"):
            return None
        return _TAPS[self.method.mode]

    def tables(self, read: int, written: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """The sources and weights, as [taps, written]."""
        length, new_length = (written, read) if self.is_adjoint else (read, written)
        stretch = Stretch(0, length, new_length, self.scale or new_length / length)
        if stretch == Stretch(0, length, length, 1.0):  # symbolic sizes turned out equal, and the axis is left alone
            count = self.fixed_taps or 1
            return np.tile(np.arange(length, dtype=I32), (count, 1)), np.full((count, length), 1 / count, dtype)
        taps = (resampling.adjoint_taps if self.is_adjoint else resampling.axis_taps)(stretch, self.method)
        sources = taps.sources.T.astype(I32, order="C")
        sources[:, taps.outside] = -1
        weights = np.ones(taps.sources.shape) if taps.weights is None else taps.weights
        return sources, weights.T.astype(dtype, order="C")


def _scales_and_sizes(node: Node) -> tuple[Value | None, Value | None]:
    first = 3 if node.op.name == "ResizeGradient" else 2
    return present(node.input(first)), present(node.input(first + 1))


def _accepts(node: Node) -> bool:
    scales, sizes = _scales_and_sizes(node)
    if node.attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
        return False
    if node.attrs["mode"] != "nearest" and node.output.dtype not in FLOATS:
        return False
    if scales is not None:
        return sizes is None and scales.const is not None
    return sizes is not None and sizes.items is not None and node.attrs["keep_aspect_ratio_policy"] == "stretch"


def _maps(r: Lowering, node: Node, lengths: Sequence[Dim], new_lengths: Sequence[Dim]) -> dict[int, _Map]:
    """What happens to each axis that changes."""
    scales, sizes = _scales_and_sizes(node)
    targets: Any = sizes.items if sizes else scales.const.ravel().tolist()  # type: ignore[union-attr]
    expected: list[Any] = list(lengths)
    maps = {}
    for axis, target in zip(resampling.resized_axes(len(lengths), node.attrs["axes"], len(targets)), targets):
        expected[axis] = target if sizes else resampling.scaled_length(lengths[axis], target)
        if target != (lengths[axis] if sizes else 1):
            maps[axis] = _Map(Method.of(node.attrs), None if sizes else target, node.op.name == "ResizeGradient")
            r.require(r.bets.at_least(np.iinfo(np.int32).max, lengths[axis]))
            r.require(r.bets.at_least(np.iinfo(np.int32).max, new_lengths[axis]))
    r.require(None not in expected)
    r.require_same(expected, new_lengths)
    return maps


@lowers("Resize", dtypes=ELEMENTS, data_inputs=1, accepts=_accepts)
@lowers("ResizeGradient", data_inputs=1, accepts=_accepts)
def _resize(r: Lowering, node: Node) -> View:
    x, sizes = r.view(node.operands[0]), node.output.dims
    maps = _maps(r, node, *((sizes, x.dims) if node.op.name == "ResizeGradient" else (x.dims, sizes)))
    for axes in _passes(r, x, sizes, maps):
        target = r.allocate(x.dtype, _after(x.dims, axes, sizes), x.order)
        _resample(r, x, target, {axis: maps[axis] for axis in axes})
        x = target
    return x.restride(sizes, x.strides)


def _after(lengths: Sequence[Dim], axes: Sequence[int], sizes: Sequence[Dim]) -> list[Dim]:
    return [sizes[axis] if axis in axes else length for axis, length in enumerate(lengths)]


def _passes(r: Lowering, x: View, sizes: Sequence[Dim], maps: dict[int, _Map]) -> list[list[int]]:
    """All axes at once, or one after another where that saves more reads than the extra passes cost."""
    ratios = {axis: r.estimate(x.dims[axis]) / r.estimate(sizes[axis]) for axis in maps}

    def cycles(passes: list[list[int]]) -> float:
        total, volume = 0.0, 1.0
        for axes in passes:
            taps = (maps[a].fixed_taps or _TAPS[maps[a].method.mode] * max(ratios[a], 1) for a in axes)
            volume /= math.prod(ratios[axis] for axis in axes)
            total += volume * (math.prod(taps) * (_GATHER_CYCLES if long_axes(x)[-1] in axes else 1) + _PASS_CYCLES)
        return total

    axes = [axis for axis in x.order if axis in maps]
    shrinking = [
        axis for axis in axes if ratios[axis] > 1
    ]  # these first, and the innermost where the tensor is smallest
    one_by_one = [[axis] for axis in shrinking + [axis for axis in reversed(axes) if axis not in shrinking]]
    return min([axes], one_by_one, key=cycles) if axes else []


def _resample(r: Lowering, x: View, target: View, maps: dict[int, _Map]) -> None:
    long = long_axes(target)
    axes = [axis for axis in maps if axis not in long] + long
    x, target = r.contiguous_last(x.permute(axes)), target.permute(axes)
    placed = tuple((position, maps[axis]) for position, axis in enumerate(axes) if axis in maps)
    first = placed[0][1]
    kernel = functools.partial(
        Resample,
        lanes=r.machine.lanes(x.dtype),
        dtype=x.dtype,
        tapped=tuple(TappedAxis(position, each.fixed_taps) for position, each in placed),
        weighted=first.fixed_taps != 1,
        has_gaps=first.is_adjoint,
    )
    lengths = [view.dims[position] for position, _ in placed for view in (x, target)]
    produce_rows(r, kernel, {"x": x, "x_strides": x.strides}, target, placed, *lengths, schedule=_schedule)


def _schedule(
    machine: Machine, threads: int, rows: int, length: int, maps: Sequence[tuple[int, _Map]], *rest: Any
) -> dict[str, Any]:
    """The tables belong to the schedule, since even their number of taps may depend on the sizes."""
    *lengths, kernel = rest
    arguments: dict[str, Any] = {}
    cycles = 1
    for (axis, each), read, written in zip(maps, lengths[::2], lengths[1::2]):
        sources, weights = each.tables(read, written, kernel.dtype)
        arguments.update({f"sources{axis}": sources, f"weights{axis}": weights, f"taps{axis}": len(sources)})
        cycles *= len(sources) * (_GATHER_CYCLES if axis == kernel.rank - 1 else 1)
    return {**arguments, **kernel.schedule(machine, threads, rows, length, cycles)}
