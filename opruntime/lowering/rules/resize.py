"""Resize and its adjoint, in whatever layout the input has. Tap tables come from the NumPy tier's own functions."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.codegen.kinds.resample import (
    GATHER_CYCLES,
    TAPS,
    LinearMap,
    MappedAxis,
    Resample,
    ResampleArguments,
    ResampleSchedule,
    TappedAxis,
)
from opruntime.ir import Node, Value, dims
from opruntime.ir.dims import Dim
from opruntime.kernels import resampling
from opruntime.kernels.resampling import Method
from opruntime.lowering.context import Lowering
from opruntime.lowering.expressions import Pending, load
from opruntime.lowering.launchers.rows import long_axes, produce_rows
from opruntime.lowering.registry import ELEMENTS, FLOATS, lowers
from opruntime.lowering.views import View
from opruntime.ops.images.resize import present

_PASS_CYCLES = 6  # to write a vector and read it back


def _scales_and_sizes(node: Node) -> tuple[Value | None, Value | None]:
    first = 3 if node.op.name == "ResizeGradient" else 2
    return present(node.input(first)), present(node.input(first + 1))


def _why_not(node: Node) -> str | None:
    scales, sizes = _scales_and_sizes(node)
    if node.attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
        return "no generated kernel for tf_crop_and_resize"
    if node.attrs["mode"] != "nearest" and node.output.dtype not in FLOATS:
        return f"no generated kernel interpolates {node.output.dtype}"
    if scales is not None:
        return None if sizes is None and scales.const is not None else "its scales are only known in a run"
    if sizes is None or sizes.items is None:
        return "its sizes are only known in a run"
    return None if node.attrs["keep_aspect_ratio_policy"] == "stretch" else "it keeps the aspect ratio"


def _maps(r: Lowering, node: Node, lengths: Sequence[Dim], new_lengths: Sequence[Dim]) -> dict[int, LinearMap]:
    """What happens to each axis that changes."""
    scales, sizes = _scales_and_sizes(node)
    targets: Any = sizes.items if sizes else scales.const.ravel().tolist()  # type: ignore[union-attr]
    expected: list[Any] = list(lengths)
    maps = {}
    for axis, target in zip(resampling.resized_axes(len(lengths), node.attrs["axes"], len(targets)), targets):
        expected[axis] = target if sizes else resampling.scaled_length(lengths[axis], target)
        if target != (lengths[axis] if sizes else 1):
            maps[axis] = LinearMap(Method.of(node.attrs), None if sizes else target, node.op.name == "ResizeGradient")
            r.require(r.assumptions.at_least(np.iinfo(np.int32).max, lengths[axis]), "an axis of more than 2**31 cells")
            r.require(
                r.assumptions.at_least(np.iinfo(np.int32).max, new_lengths[axis]), "an axis of more than 2**31 cells"
            )
    r.require(None not in expected, "a scale whose result only a run's rounding can tell")
    r.require_same(expected, new_lengths)
    return maps


@lowers("Resize", dtypes=ELEMENTS, data_inputs=1, refuses=_why_not)
@lowers("ResizeGradient", data_inputs=1, refuses=_why_not)
def _resize(r: Lowering, node: Node) -> View:
    source, sizes, dtype = node.operands[0], node.output.dims, node.output.dtype
    maps = _maps(r, node, *((sizes, source.dims) if node.op.name == "ResizeGradient" else (source.dims, sizes)))
    if any(
        not each.is_adjoint and _shrinks_long_axis(r, source.dims[axis], sizes[axis]) for axis, each in maps.items()
    ):
        # Nothing may be as long as that axis: no antialiasing table, no converted copy, no result of an earlier pass.
        r.require(
            all(each.fixed_taps for each in maps.values()), f"antialiasing more than {resampling.LONG_AXIS} cells"
        )
        x = r.before_cast(source) if source.dtype in FLOATS else r.view(source)
        passes = [[axis for axis in x.order if axis in maps]]
    else:
        x = r.view(source)
        x = x if x.dtype == dtype else r.compute(Pending(load(x).cast(dtype), x.dims))
        passes = _passes(r, x, sizes, maps)
    for axes in passes:
        target = r.allocate(dtype, _after(x.dims, axes, sizes), x.order)
        _resample(r, x, target, {axis: maps[axis] for axis in axes})
        x = target
    return x.restride(sizes, x.strides)


def _shrinks_long_axis(r: Lowering, length: Dim, new_length: Dim) -> bool:
    is_short = dims.at_least(2 * new_length, length) or r.assumptions.at_least(resampling.LONG_AXIS, length)
    return not is_short and r.estimate(length) > 2 * r.estimate(new_length)


def _after(lengths: Sequence[Dim], axes: Sequence[int], sizes: Sequence[Dim]) -> list[Dim]:
    return [sizes[axis] if axis in axes else length for axis, length in enumerate(lengths)]


def _passes(r: Lowering, x: View, sizes: Sequence[Dim], maps: dict[int, LinearMap]) -> list[list[int]]:
    """All axes at once, or one after another where that saves more reads than the extra passes cost."""
    ratios = {axis: r.estimate(x.dims[axis]) / r.estimate(sizes[axis]) for axis in maps}

    def cycles(passes: list[list[int]]) -> float:
        total, volume = 0.0, 1.0
        for axes in passes:
            taps = (maps[a].fixed_taps or TAPS[maps[a].method.mode] * max(ratios[a], 1) for a in axes)
            volume /= math.prod(ratios[axis] for axis in axes)
            total += volume * (math.prod(taps) * (GATHER_CYCLES if long_axes(x)[-1] in axes else 1) + _PASS_CYCLES)
        return total

    axes = [axis for axis in x.order if axis in maps]
    shrinking = [
        axis for axis in axes if ratios[axis] > 1
    ]  # these first, and the innermost where the tensor is smallest
    one_by_one = [[axis] for axis in shrinking + [axis for axis in reversed(axes) if axis not in shrinking]]
    return min([axes], one_by_one, key=cycles) if axes else []


def _resample(r: Lowering, x: View, target: View, maps: dict[int, LinearMap]) -> None:
    long = long_axes(target)
    axes = [axis for axis in maps if axis not in long] + long
    x, target = r.contiguous_last(x.permute(axes)), target.permute(axes)
    placed = tuple((position, maps[axis]) for position, axis in enumerate(axes) if axis in maps)
    first = placed[0][1]
    kernel = functools.partial(
        Resample,
        lanes=r.machine.lanes(target.dtype),
        dtype=target.dtype,
        x_dtype=x.dtype,
        tapped=tuple(TappedAxis(position, each.fixed_taps) for position, each in placed),
        weighted=first.fixed_taps != 1,
        has_gaps=first.is_adjoint,
    )
    mapped = tuple(MappedAxis(position, each, x.dims[position], target.dims[position]) for position, each in placed)
    arguments = ResampleArguments[Dim, View](x=x)
    produce_rows(
        r, kernel, arguments, target, 0, lambda rows: ResampleSchedule(rows=rows, dtype=target.dtype, axes=mapped)
    )
