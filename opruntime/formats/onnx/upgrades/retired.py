"""Experimental operators that ONNX has withdrawn, and that early converters wrote."""

import numpy as np

from opruntime.formats.onnx.upgrades.table import Call, translate, upgrade
from opruntime.ir import Builder, Value, types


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


@translate("ConstantFill")
def _constant_fill(b: Builder, call: Call) -> Value:
    """PyTorch's first exporter made the initial states of recurrent layers with this."""
    if not call.inputs:
        shape = np.array(call.take("shape"), np.int64)
    else:
        leading = b.Cast(*call.inputs, to=np.int64) if call.attrs.get("input_as_shape") else b.Shape(*call.inputs)
        shape = b.Concat(leading, np.array(call.attrs.get("extra_shape", ()), np.int64), axis=0)
    dtype = types.as_dtype(call.attrs.get("dtype", types.FLOAT32))
    return b.ConstantOfShape(shape, value=np.array([call.attrs.get("value", 0)]).astype(dtype))


@upgrade("MeanVarianceNormalization", before=9)
def _experimental_normalisation(b: Builder, call: Call) -> Value | None:
    """The statistics span the batch, as in ONNX Runtime."""
    if "axes" in call.attrs:
        return None
    x = call.input(0)
    axes = [0, *range(1 if call.attrs.get("across_channels") else 2, x.rank)]
    if call.attrs.get("normalize_variance", 1):
        return b.MeanVarianceNormalization(x, axes=axes)
    return x - b.ReduceMean(x, axes)


@translate("Crop")
def _crop(b: Builder, call: Call) -> Value:
    left, top, right, bottom = call.take("border")
    if "scale" not in call.attrs:
        return b.PadImage(*call.inputs, pads=[-top, -left, -bottom, -right])
    height, width = call.take("scale")
    return b.Slice(*call.inputs, [top, left], [top + height, left + width], [2, 3])
