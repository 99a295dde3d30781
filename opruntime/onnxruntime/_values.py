"""OrtValue: here, a NumPy array or another run-time value, which it shares memory with."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from opruntime.onnxruntime._errors import UsageError


def check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise UsageError(f"memory can only be on the device 'cpu', not {device_type!r}")


def as_dtype(element_type: Any) -> np.dtype:
    """From a NumPy type, or ONNX's number for one."""
    from opruntime.ir import types

    return types.as_dtype(element_type)


def array_at(address: int, element_type: Any, shape: Sequence[int]) -> np.ndarray:
    """A view of the caller's memory, which the caller keeps alive."""
    dtype = as_dtype(element_type)
    if dtype.hasobject or min(shape, default=0) < 0:
        raise UsageError(f"a buffer cannot hold {dtype} of shape {list(shape)}")
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise UsageError("the buffer's address is null")
    return np.ndarray(tuple(shape), dtype, memoryview((ctypes.c_char * size).from_address(address)) if size else None)


class OrtValue:
    def __init__(self, data: Any) -> None:
        self._data = data

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        check_device(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, onnx_element_type: int) -> Self:
        return cls(np.asarray(data, order="C").view(as_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        check_device(device_type)
        return cls(np.zeros(tuple(shape), as_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any) -> Self:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> np.ndarray:
        if not self.is_tensor():
            raise UsageError(f"this OrtValue holds a {type(self._data).__name__}, not a tensor")
        return self._data

    def update_inplace(self, data: "np.ndarray | OrtValue") -> None:
        source, target = np.asarray(data), self.numpy()
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise UsageError(f"{source.size} {source.dtype} elements cannot replace {target.size} of {target.dtype}")
        target[...] = source.reshape(target.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def element_type(self) -> int:
        from opruntime.ir import types

        return types.onnx_code(self.numpy().dtype)

    def data_type(self) -> str:
        from opruntime.ir import TensorType

        if self.is_tensor_sequence() and self._data:
            return f"seq({OrtValue(self._data[0]).data_type()})"
        return TensorType(self.numpy().dtype, None).onnx_name

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._data is not None

    def is_tensor(self) -> bool:
        return isinstance(self._data, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._data, list) and all(isinstance(item, np.ndarray) for item in self._data)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()
