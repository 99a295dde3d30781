"""Constants, and old operators that move elements."""

import numpy as np

from opruntime.errors import Error
from opruntime.formats.onnx.upgrades.table import Call, translate, upgrade
from opruntime.ir import Builder, Value
from opruntime.ops.common import cast

_CONSTANT_DTYPES = {"value": None, "sparse_value": None} | {
    f"value_{kind}{plural}": dtype
    for kind, dtype in (("int", np.int64), ("float", np.float32), ("string", object))
    for plural in ("", "s")
}


@translate("Constant")
def _constant(b: Builder, call: Call) -> Value:
    if len(call.attrs) != 1 or not call.attrs.keys() <= _CONSTANT_DTYPES.keys():
        raise Error(f"it needs exactly one of the attributes {', '.join(_CONSTANT_DTYPES)}")
    ((name, value),) = call.attrs.items()
    return b.constant(value, dtype=_CONSTANT_DTYPES[name])


@upgrade("Concat", before=4)
def _channels_by_default(b: Builder, call: Call) -> None:
    call.attrs.setdefault("axis", 1)


@upgrade("Reshape", before=5)
def _target_shape(b: Builder, call: Call) -> None:
    call.move_to_input("shape", 1)


@upgrade("Slice", before=10)
def _slice_bounds(b: Builder, call: Call) -> None:
    for position, name in enumerate(("starts", "ends", "axes"), start=1):
        call.move_to_input(name, position)


@upgrade("Squeeze", "Unsqueeze", before=13)
def _unit_axes(b: Builder, call: Call) -> None:
    if call.name == "Squeeze" and call.attrs.get("axes") == ():
        del call.attrs["axes"]
    call.move_to_input("axes", 1)


@upgrade("Split", before=13)
def _split_lengths(b: Builder, call: Call) -> None:
    if call.input(1) is not None:  # the first version gave the lengths the data's type
        call.inputs[1] = cast(b, call.inputs[1], np.int64)
    if call.attrs.get("split") == ():
        del call.attrs["split"]
    call.move_to_input("split", 1)


@upgrade("Split", before=18)
def _equal_parts(b: Builder, call: Call) -> None:
    if call.input(1) is None:
        call.attrs["num_outputs"] = call.output_count


@upgrade("Tile", before=6)
def _tile_one_axis(b: Builder, call: Call) -> Value:
    x, *numbers = call.inputs
    tiles, axis = (b.Reshape(cast(b, number, np.int64), [1]) for number in numbers)
    ones = b.Expand(np.int64(1), b.Shape(b.Shape(x)))
    return b.Tile(x, b.ScatterElements(ones, axis, tiles))


@upgrade("TopK", before=10)
def _count(b: Builder, call: Call) -> None:
    call.set_input(1, np.array([call.take("k")], np.int64))


@upgrade("OneHot", before=11)
def _negative_indices_select_nothing(b: Builder, call: Call) -> None:
    indices, depth = (cast(b, value, np.int64) for value in call.inputs[:2])
    call.inputs[0] = b.Where(indices < 0, b.Reshape(depth, np.zeros(0, np.int64)), indices)


@translate("Scatter")
def _scatter(b: Builder, call: Call) -> Value:
    return b.ScatterElements(*call.inputs, axis=call.attrs.get("axis", 0))
