"""Nodes that bend ONNX's rules, that ONNX Runtime runs, and whose meaning is plain. The Builder refuses them all."""

import math
from collections.abc import Sequence

import numpy as np

from opruntime.formats.onnx.upgrades.arithmetic import AXES_BECAME_AN_INPUT_IN_18
from opruntime.formats.onnx.upgrades.table import Call, upgrade
from opruntime.ir import Builder, Value, dims, types
from opruntime.kernels import geometry


def _distinct(axes: Sequence[int], x: Value) -> list[int]:
    from_front = [axis + x.rank if x.has_rank and -x.rank <= axis < 0 else axis for axis in axes]
    return list(axes if len(set(from_front)) == len(axes) else dict.fromkeys(from_front))


@upgrade(*AXES_BECAME_AN_INPUT_IN_18, "ReduceSum", "Squeeze")
def _repeated_axes(b: Builder, call: Call) -> None:
    x, axes = call.inputs[0], call.input(1)
    if (known := axes.const if isinstance(axes, Value) else axes) is not None:
        if len(distinct := _distinct(known.ravel().tolist(), x)) < known.size:
            call.inputs[1] = np.array(distinct, known.dtype)
    elif axes is not None and _may_repeat(axes, keeps_rank=call.attrs.get("keepdims", 0)):
        rank = np.int64(x.rank) if x.has_rank else b.Size(b.Shape(x))
        call.inputs[1] = b.Unique(b.Where((axes < 0) & (axes + rank >= 0), axes + rank, axes), outputs=1)


def _may_repeat(axes: Value, keeps_rank: bool) -> bool:
    """Where the number of computed axes gives the result's rank, later nodes need that, so they must be distinct."""
    if axes.producer is not None and axes.producer.op.name == "Unique":
        return False
    count = dims.product(axes.dims) if axes.has_rank else None
    return not isinstance(count, int) or (count > 1 and keeps_rank)


@upgrade("MeanVarianceNormalization")
def _repeated_axes_in_attribute(b: Builder, call: Call) -> None:
    if axes := call.attrs.get("axes"):
        call.attrs["axes"] = _distinct(axes, call.inputs[0])


@upgrade("Concat")
def _empty_inputs_of_other_sizes(b: Builder, call: Call) -> None:
    """An input with no cells along the axis adds nothing, whatever its other sizes are."""
    axis, parts = call.attrs["axis"], call.inputs

    def has_axis(x: Value) -> bool:
        return x.has_rank and -x.rank <= axis < x.rank

    def beside(x: Value) -> tuple[dims.Dim, ...]:
        return x.dims[: axis % x.rank] + x.dims[axis % x.rank + 1 :]

    def agree(some: Sequence[Value]) -> bool:
        return all(map(has_axis, some)) and len(set(map(beside, some))) == 1

    if agree(parts):
        return
    # PyTorch also takes a vector of no entries along any axis.
    filled = [x for x in parts if not (x.has_rank and x.dims == (0,)) and not (has_axis(x) and x.dims[axis] == 0)]
    call.inputs = parts = filled or parts
    if agree(parts):
        return
    # The result's type takes each fixed size from whichever input has it, so one such input must always count.
    ranked = {position: set(enumerate(beside(x))) for position, x in enumerate(parts) if has_axis(x)}
    vouched, optional = set.intersection(*ranked.values()) if len(ranked) == len(parts) else set(), []
    for position, x in enumerate(parts):
        fixed = {entry for entry in ranked.get(position, ()) if isinstance(entry[1], int)}
        if fixed <= vouched and not (has_axis(x) and dims.at_least(x.dims[axis], 1)):
            optional.append(position)
        vouched |= fixed
    if optional:
        call.attrs["skip_if_empty"] = optional


@upgrade("PRelu")
def _slope_larger_than_input(b: Builder, call: Call) -> None:
    x, slope = call.inputs
    if x.has_rank and slope.has_rank:
        pairs = zip(reversed(x.dims), reversed(slope.dims))
        if slope.rank > x.rank or any(size == 1 and other != 1 for size, other in pairs):
            call.inputs[0] = b.Expand(x, b.Shape(slope))


@upgrade("LayerNormalization", "RMSNormalization", "GroupNormalization")
def _stash_type_left_undefined(b: Builder, call: Call) -> None:
    if call.attrs.get("stash_type") == 0:
        call.attrs["stash_type"] = types.onnx_code(types.FLOAT32)


@upgrade("AveragePool", "MaxPool", "LpPool")
def _window_larger_than_input(b: Builder, call: Call) -> None:
    x, count = call.inputs[0], len(call.attrs["kernel_shape"])
    lengths = x.dims[-count:] if x.has_rank else [dims.unknown() for _ in range(count)]
    if len(lengths) == count and geometry.may_overhang(lengths, **call.attrs):
        call.attrs["overhang"] = 1
        if call.attrs.get("count_include_pad") and call.opset < 19:  # there ONNX Runtime counts the overhang too
            call.attrs["divisor_override"] = math.prod(call.attrs["kernel_shape"])
