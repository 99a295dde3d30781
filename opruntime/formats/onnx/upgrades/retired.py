"""Experimental operators that ONNX has withdrawn, and that early converters wrote."""

import numpy as np

from opruntime.formats.onnx.upgrades.table import Call, translate
from opruntime.ir import Builder, Value


@translate("Affine")
def _affine(b: Builder, call: Call) -> Value:
    return b.Add(b.Mul(*call.inputs, call.attrs.get("alpha", 1.0)), call.attrs.get("beta", 0.0))


@translate("Scale")
def _scale(b: Builder, call: Call) -> Value:
    return b.Mul(*call.inputs, call.attrs.get("scale", 1.0))


@translate("ImageScaler")
def _image_scaler(b: Builder, call: Call) -> Value:
    scaled = _scale(b, call)
    return scaled + np.array(call.attrs.get("bias", 0), scaled.dtype).reshape(-1, 1, 1)


@translate("ScaledTanh")
def _scaled_tanh(b: Builder, call: Call) -> Value:
    return b.Tanh(b.Mul(*call.inputs, call.take("beta"))) * call.take("alpha")


@translate("ParametricSoftplus")
def _parametric_softplus(b: Builder, call: Call) -> Value:
    return b.Softplus(b.Mul(*call.inputs, call.take("beta"))) * call.take("alpha")


@translate("DynamicSlice")
def _dynamic_slice(b: Builder, call: Call) -> Value:
    return b.Slice(*call.inputs)


@translate("Crop")
def _crop(b: Builder, call: Call) -> Value:
    left, top, right, bottom = call.take("border")
    if "scale" not in call.attrs:
        return b.PadImage(*call.inputs, pads=[-top, -left, -bottom, -right])
    height, width = call.take("scale")
    return b.Slice(*call.inputs, [top, left], [top + height, left + width], [2, 3])
