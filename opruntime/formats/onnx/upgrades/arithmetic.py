"""Old elementwise operators, reductions and Softmax."""

import numpy as np
import onnx

from opruntime.errors import Error
from opruntime.formats.onnx.upgrades.table import Call, upgrade
from opruntime.ir import Builder, Value, shapes, types
from opruntime.ops.common import cast

AXES_BECAME_AN_INPUT_IN_18 = tuple(
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
)
FIRST_HAMMING_COEFFICIENTS = {"alpha": 25 / 46, "beta": 21 / 46}


def _with_trailing_ones(b: Builder, x: Value, count: int) -> Value:
    return b.Unsqueeze(x, list(range(-count, 0))) if count > 0 else x


@upgrade("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less", before=7)
def _broadcast_from_axis(b: Builder, call: Call) -> None:
    """The second input's shape was matched to the first's from `axis` on, not from the end."""
    broadcast, axis = call.attrs.pop("broadcast", 0), call.attrs.pop("axis", None)
    if broadcast and axis is not None:
        left, right = call.inputs
        call.inputs[1] = _with_trailing_ones(b, right, left.rank - shapes.axis_index(axis, left.rank) - right.rank)


@upgrade("Gemm", before=7)
def _gemm_always_broadcasts(b: Builder, call: Call) -> None:
    call.attrs.pop("broadcast", None)


@upgrade("PRelu", before=7)
def _slope_for_each_channel(b: Builder, call: Call) -> None:
    x, slope = call.inputs
    if slope.rank == 1 and slope.dims != (1,):
        call.inputs[1] = _with_trailing_ones(b, slope, x.rank - 2)


@upgrade("Cast", before=6)
def _type_by_name(b: Builder, call: Call) -> None:
    call.attrs["to"] = onnx.TensorProto.DataType.Value(call.take("to").upper())


@upgrade("Clip", before=11)
def _clip_bounds(b: Builder, call: Call) -> None:
    call.move_to_input("min", 1, call.inputs[0].dtype)
    call.move_to_input("max", 2, call.inputs[0].dtype)


@upgrade(*AXES_BECAME_AN_INPUT_IN_18, before=18)
@upgrade("ReduceSum", before=13)
def _reduction_axes(b: Builder, call: Call) -> None:
    if call.attrs.get("axes") == ():
        del call.attrs["axes"]
    call.move_to_input("axes", 1)


@upgrade("Erf", before=13)
@upgrade("ReduceLogSum", "ReduceLogSumExp", before=28)
def _integers_through_floats(b: Builder, call: Call) -> Value | None:
    dtype = call.inputs[0].dtype
    if not types.is_integer(dtype):
        return None
    call.inputs[0] = cast(b, call.inputs[0], np.float64)
    return cast(b, call.build(b)[0], dtype)


@upgrade("Softmax", "LogSoftmax", "Hardmax", before=13)
def _over_all_later_axes(b: Builder, call: Call) -> Value | None:
    x, axis = call.inputs[0], call.attrs["axis"]
    if axis == -1 or (x.has_rank and all(size == 1 for size in x.dims[shapes.axis_index(axis, x.rank) + 1 :])):
        return None
    call.inputs[0], call.attrs["axis"] = b.Flatten(x, axis=axis), -1
    return b.Reshape(call.build(b)[0], b.Shape(x), allowzero=1)


@upgrade("LpPool", "GlobalLpPool", before=2)
def _integer_power(b: Builder, call: Call) -> None:
    if not (power := float(call.take("p"))).is_integer():
        raise Error(f"p must be a whole number, not {power}")
    call.attrs["p"] = int(power)


@upgrade("DFT", before=20)
def _transform_axis(b: Builder, call: Call) -> None:
    call.move_to_input("axis", 2)


@upgrade("HammingWindow", before=29)
def _exact_hamming_coefficients(b: Builder, call: Call) -> None:
    call.attrs.update(FIRST_HAMMING_COEFFICIENTS)
