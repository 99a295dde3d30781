"""Between arrays and Caffe2's messages, as in `caffe2.python.utils`."""

import math
from typing import Any

import numpy as np

from opruntime.caffe2._errors import as_runtime_errors
from opruntime.errors import Error
from opruntime.formats.caffe2.arguments import DTYPES, dtype_of, make_argument
from opruntime.formats.caffe2.messages import TensorProto
from opruntime.ir.types import FLOAT16, STRING, as_dtype

__all__ = ["NCHW2NHWC", "NHWC2NCHW", "Caffe2TensorToNumpyArray", "MakeArgument", "NumpyArrayToCaffe2Tensor"]

_DATA_TYPES = {dtype: number for number, dtype in DTYPES.items()}


def _field(dtype: np.dtype) -> str:
    wide = {"float32": "float_data", "float64": "double_data", "int64": "int64_data", "object": "string_data"}
    return wide.get(dtype.name, "int32_data")


@as_runtime_errors()
def NumpyArrayToCaffe2Tensor(arr: Any, name: str | None = None) -> Any:
    array = np.asarray(arr)
    if (dtype := as_dtype(array.dtype)) not in _DATA_TYPES:
        raise Error(f"Caffe2 has no DataType for {array.dtype}")
    items = (
        array.astype(dtype).view(np.uint16)
        if dtype == FLOAT16
        else array.view(np.uint8)
        if dtype.kind == "b"
        else array
    )
    data = [item.encode() if isinstance(item, str) else item for item in items.ravel().tolist()]
    return TensorProto(name=name, dims=array.shape, data_type=_DATA_TYPES[dtype], **{_field(dtype): data})


@as_runtime_errors()
def Caffe2TensorToNumpyArray(tensor: Any) -> np.ndarray:
    dtype = dtype_of(tensor.data_type)
    data = list(getattr(tensor, _field(dtype)))
    if min(tensor.dims, default=0) < 0 or len(data) != math.prod(tensor.dims):
        raise Error(f"the tensor's {_field(dtype)} has {len(data)} values, which do not fill {list(tensor.dims)}")
    if dtype == STRING:
        data = [item.decode(errors="surrogateescape") for item in data]
    array = np.array(data).astype(np.uint16).view(dtype) if dtype == FLOAT16 else np.array(data).astype(dtype)
    return array.reshape(tensor.dims)


@as_runtime_errors()
def MakeArgument(key: str, value: Any) -> Any:
    return make_argument(key, value)


def NHWC2NCHW(tensor: np.ndarray) -> np.ndarray:
    return np.moveaxis(tensor, -1, 1)


def NCHW2NHWC(tensor: np.ndarray) -> np.ndarray:
    return np.moveaxis(tensor, 1, -1)
