"""Operators that fill a blob with given, constant or random values."""

import math
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.formats.caffe2.table import STOPS, Call, translates
from opruntime.ir import Value
from opruntime.ir.types import FLOAT32, is_float
from opruntime.ops.common import cast, int_vector, shape_of, size_of

_FILLER: dict[str, Any] = {"inputs": (0, 1), "gradient": STOPS}
_GIVEN_DTYPES = {
    "GivenTensorFill": np.float32,
    "GivenTensorDoubleFill": np.float64,
    "GivenTensorIntFill": np.int32,
    "GivenTensorInt64Fill": np.int64,
    "GivenTensorInt16Fill": np.int16,
    "GivenTensorBoolFill": np.bool_,
    "GivenTensorStringFill": object,
    "GivenTensorByteStringToUInt8Fill": np.uint8,
}

_FILLERS = {np.dtype(dtype): type_ for type_, dtype in _GIVEN_DTYPES.items()}


def filler_for(array: np.ndarray) -> tuple[str, dict[str, Any]]:
    """The type and arguments of the operator that fills a blob with this array."""
    if array.dtype not in _FILLERS:
        raise Error(f"no filler of Caffe2's holds {array.dtype}")
    values = array.tobytes() if array.dtype == np.uint8 else array.ravel()
    return _FILLERS[array.dtype], {"shape": array.shape, "values": values}


def _shape(call: Call, like: Value | None) -> Value:
    """The shape to fill: an argument, the input's own, or the one that the input holds."""
    b, args = call.b, call.args
    if like is None:
        return int_vector(b, args.integers("shape", []))
    if "shape" in args:
        raise Error("it takes the argument `shape` or an input, not both")
    shape = cast(b, like, np.int64) if args.integer("input_as_shape", 0) else shape_of(b, like)
    extra = args.integers("extra_shape", [])
    return int_vector(b, [shape, *extra]) if extra else shape


@translates(*_GIVEN_DTYPES, **_FILLER)
def _given(call: Call, like: Value | None = None) -> Value:
    dtype = np.dtype(_GIVEN_DTYPES[call.type])
    if call.type == "GivenTensorFill" and "dtype" in call.args:
        dtype = call.args.dtype("dtype")
    values = call.args.array("values", dtype)
    values.flags.writeable = False  # which spares the Builder a copy
    if like is not None:
        return call.b.Reshape(values, _shape(call, like), allowzero=1)
    shape = call.args.integers("shape", [])
    if min(shape, default=0) < 0 or math.prod(shape) != values.size:
        raise Error(f"it has {values.size} values, which do not fill the shape {shape}")
    return call.b.constant(values.reshape(shape))


@translates("ConstantFill", **_FILLER)
def _constant(call: Call, like: Value | None = None) -> Value:
    args = call.args
    dtype = np.dtype(np.int64) if args.field("value") == "i" else FLOAT32
    if "dtype" in args:
        dtype = args.dtype("dtype")
    elif like is not None and is_float(like.dtype) and args.integer("dtype_of_input", 0):
        dtype = like.dtype  # our own argument, for gradient seeds; Caffe2 ignores it, and is float32 throughout
    if dtype.hasobject:
        value = args.text("value", "")
    else:
        value = args.number("value", 0) if dtype.kind == "f" else args.integer("value", 0)
    return call.b.Expand(np.array(value, dtype), _shape(call, like))


def _template(call: Call, like: Value | None) -> Value:
    """Zeros of the shape to fill."""
    return call.b.Expand(np.float32(0), _shape(call, like))


def _fan(call: Call, template: Value, axis: int) -> Value:
    """The number of elements for each index of this axis."""
    b = call.b
    return cast(b, b.Size(template), FLOAT32) / cast(b, int_vector(b, [size_of(b, template, axis)]), FLOAT32)


@translates("UniformFill", **_FILLER)
def _uniform(call: Call, like: Value | None = None) -> Value:
    low, high = call.args.number("min", 0), call.args.number("max", 1)
    if low > high:
        raise Error(f"min must not exceed max, but they are {low} and {high}")
    return call.b.RandomUniformLike(_template(call, like), low=low, high=high, seed=call.seed)


@translates("UniformIntFill", **_FILLER)
def _uniform_integers(call: Call, like: Value | None = None) -> Value:
    b, low, high = call.b, call.args.integer("min", 0), call.args.integer("max", 1)
    if low > high:
        raise Error(f"min must not exceed max, but they are {low} and {high}")
    template = cast(b, _template(call, like), np.float64)
    return cast(b, b.Floor(b.RandomUniformLike(template, seed=call.seed) * (high + 1 - low)) + low, np.int32)


@translates("GaussianFill", **_FILLER)
def _gaussian(call: Call, like: Value | None = None) -> Value:
    mean, deviation = call.args.number("mean", 0), call.args.number("std", 1)
    return call.b.RandomNormalLike(_template(call, like), mean=mean, scale=deviation, seed=call.seed)


@translates("XavierFill", **_FILLER)
def _xavier(call: Call, like: Value | None = None) -> Value:
    b, template = call.b, _template(call, like)
    return b.RandomUniformLike(template, low=-1.0, high=1.0, seed=call.seed) * b.Sqrt(3 / _fan(call, template, 0))


@translates("MSRAFill", **_FILLER)
def _msra(call: Call, like: Value | None = None) -> Value:
    b, template = call.b, _template(call, like)
    return b.RandomNormalLike(template, seed=call.seed) * b.Sqrt(2 / _fan(call, template, 1))
