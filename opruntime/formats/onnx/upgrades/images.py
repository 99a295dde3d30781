"""Padding, resizing and sampling."""

from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.formats.onnx.upgrades.table import Call, translate, upgrade
from opruntime.ir import Builder, Value, types
from opruntime.ops.windows.padding import known_pads

LINEAR_AND_CUBIC = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}


@upgrade("Pad", before=2)
def _paddings(b: Builder, call: Call) -> None:
    call.attrs["pads"] = call.take("paddings")


@upgrade("Pad", before=11)
def _pad_inputs(b: Builder, call: Call) -> None:
    call.move_to_input("pads", 1)
    call.move_to_input("value", 2, call.inputs[0].dtype)


@upgrade("Pad")
def _as_pad_image(b: Builder, call: Call) -> Value | None:
    """Pad becomes PadImage where it pads only the spatial axes of either order, by known amounts."""
    x, pads, fill, axes = (None if call.input(i) is None else b.adopt(call.input(i)) for i in range(4))
    if x is None or pads is None or not x.has_rank or not 3 <= x.rank <= 5:
        return None
    if pads.const is None or pads.dtype != types.INT64 or (axes is not None and axes.dtype.kind != "i"):
        return None
    if (amounts := known_pads(x, pads, axes)) is None or (fill is not None and not _is_plain_number(fill, x)):
        return None
    begins, ends = amounts[: x.rank], amounts[x.rank :]
    for order, channels, spatial in (("NCHW", 1, slice(2, None)), ("NHWC", -1, slice(1, -1))):
        if not any((begins[0], ends[0], begins[channels], ends[channels])):
            attrs = {**call.attrs, "pads": begins[spatial] + ends[spatial], "order": order}
            return b.PadImage(x, **attrs, value=fill and fill.const)
    return None


def _is_plain_number(fill: Value, x: Value) -> bool:
    """Whether the fill can become an attribute, where no gradient would reach it."""
    if fill.const is None or fill.const.size != 1 or fill.dtype != x.dtype:
        return False
    return not types.is_float(fill.dtype) or (fill.is_constant and not fill.is_weight)


@upgrade("Upsample", before=7)
def _height_and_width(b: Builder, call: Call) -> None:
    if "scales" not in call.attrs:
        call.attrs["scales"] = (1, 1, call.take("height_scale"), call.take("width_scale"))


@translate("Upsample")
def _upsample(b: Builder, call: Call) -> Value:
    call.move_to_input("scales", 1, np.float32)
    return _resize_from_corner(b, call.inputs[0], call.input(1), call.attrs["mode"], "floor")


@upgrade("Resize", before=11)
def _first_resize(b: Builder, call: Call) -> Value:
    """Its nearest mode rounds down along an axis that grows, and up along one that shrinks."""
    (x, scales), mode = call.inputs, call.attrs.get("mode", "nearest")
    if mode != "nearest" or (scales.const is not None and np.all(scales.const >= 1)):
        return _resize_from_corner(b, x, scales, mode, "floor")
    shrunk = _resize_from_corner(b, x, b.Min(scales, 1), mode, "ceil")
    return _resize_from_corner(b, shrunk, b.Max(scales, 1), mode, "floor")


def _resize_from_corner(b: Builder, x: Value, scales: Any, mode: str, rounding: str) -> Value:
    mode = LINEAR_AND_CUBIC.get(mode, mode)
    return b.Resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)


@upgrade("Resize", before=18)
def _half_pixel_for_nearest(b: Builder, call: Call) -> None:
    """This mode's coordinates lie half a cell after half_pixel's, which another rounding makes up for."""
    if call.attrs.get("coordinate_transformation_mode") != "tf_half_pixel_for_nn":
        return
    rounding = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}.get(call.attrs["nearest_mode"])
    if call.attrs["mode"] != "nearest" or rounding is None:
        raise Error("tf_half_pixel_for_nn is supported in nearest mode, rounding by floor or round_prefer_floor")
    call.attrs.update(coordinate_transformation_mode="half_pixel", nearest_mode=rounding)


@upgrade("Resize")
def _empty_inputs_are_absent(b: Builder, call: Call) -> None:
    call.inputs[1:] = [None if x is not None and x.has_rank and x.dims == (0,) else x for x in call.inputs[1:]]


@upgrade("GridSample", before=20)
def _interpolation_names(b: Builder, call: Call) -> None:
    if (mode := call.attrs.get("mode")) in LINEAR_AND_CUBIC:
        call.attrs["mode"] = LINEAR_AND_CUBIC[mode]


@upgrade("RoiAlign", before=16)
def _unshifted_regions(b: Builder, call: Call) -> None:
    call.attrs.setdefault("coordinate_transformation_mode", "output_half_pixel")
