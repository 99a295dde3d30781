"""Tensors to read-only arrays and back, wherever their data is: in the message, lifted from the file, or beside it."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from opruntime.errors import Error
from opruntime.formats.onnx import wire
from opruntime.formats.onnx.external_data import DataFile, DataReader
from opruntime.ir import types
from opruntime.ir.packed import FEWEST_PACKED, PackedArray, stored
from opruntime.kernels import mapped_files, memory
from opruntime.kernels.casting import bit_width

_SMALLEST_EXTERNAL = 1024  # bytes; shape inference needs small tensors, such as shapes, in the model itself


class TensorReader:
    def __init__(
        self,
        model_path: Path | None = None,
        lifted: Mapping[bytes, np.ndarray] | None = None,
        model_file: mapped_files.MappedFile | None = None,
    ) -> None:
        self._lifted, self._model_file = lifted or {}, model_file
        self.external = DataReader(model_path)

    @property
    def files(self) -> list[mapped_files.MappedFile]:
        """The model's file, and the data files that have been read."""
        return [] if self._model_file is None else [self._model_file, *self.external.files.values()]

    def dense(self, tensor: onnx.TensorProto) -> np.ndarray:
        try:
            array = self._decode(tensor)
        except (Error, ValueError, TypeError, OverflowError) as error:
            raise Error(f"tensor {tensor.name!r}: {error}") from None
        array.flags.writeable = False
        return array

    def initializer(self, tensor: onnx.TensorProto) -> np.ndarray | PackedArray:
        """Many integers of 2 or 4 bits stay the bytes that the file has."""
        with contextlib.suppress(Error, ValueError):  # `dense` reports the fault
            dtype = types.as_dtype(tensor.data_type)
            if bit_width(dtype) < 8 and types.is_integer(dtype) and math.prod(tensor.dims) >= FEWEST_PACKED:
                shape = _checked_shape(tensor.dims, dtype)
                if (data := self._bytes(tensor, dtype, shape)) is not None:
                    return PackedArray(data, dtype, shape, bit_width(dtype))
        return self.dense(tensor)

    def sparse(self, tensor: onnx.SparseTensorProto) -> np.ndarray:
        """The dense form. Indices are either flat positions or rows of coordinates."""
        values = self.dense(tensor.values)
        indices = self.dense(tensor.indices) if values.size else np.zeros(0, np.int64)
        try:
            shape = _checked_shape(tensor.dims, values.dtype)
            if values.ndim != 1 or indices.shape not in (values.shape, (len(values), len(shape))):
                raise Error(f"it has values of shape {list(values.shape)} and indices of shape {list(indices.shape)}")
            array = np.full(shape, "", object) if values.dtype == types.STRING else np.zeros(shape, values.dtype)
            if values.size:
                coordinates = np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)
                array.flat[np.ravel_multi_index(coordinates, shape)] = values
        except (Error, ValueError, TypeError, MemoryError) as error:
            raise Error(f"sparse tensor {tensor.values.name!r}: {error}") from None
        array.flags.writeable = False
        return array

    def _decode(self, tensor: onnx.TensorProto) -> np.ndarray:
        dtype = types.as_dtype(tensor.data_type)
        shape = _checked_shape(tensor.dims, dtype)
        if dtype == types.STRING:
            return np.array([item.decode() for item in tensor.string_data], object).reshape(shape)
        if (data := self._bytes(tensor, dtype, shape)) is None:
            return onnx.numpy_helper.to_array(tensor).reshape(shape)
        if bit_width(dtype) < 8:
            packed = onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=data.tobytes())
            return onnx.numpy_helper.to_array(packed)
        array = data != 0 if dtype == types.BOOL else data.view(dtype)
        if data.size < wire.LARGE or self._model_file is None:  # a large view of a file stays one, even if misaligned
            array = np.require(array, requirements="A")
        return array.reshape(shape)

    def _bytes(self, tensor: onnx.TensorProto, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray | None:
        size = -(-math.prod(shape) * bit_width(dtype) // 8)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = self.external.read(tensor, size)
        elif raw := tensor.raw_data:
            data = self._lifted[raw] if len(raw) == 16 and raw in self._lifted else np.frombuffer(raw, np.uint8)
        else:
            return None
        if data.size != size:
            raise Error(f"{dtype} of shape {list(shape)} takes {size:,} bytes, but it has {data.size:,}")
        return data


def _checked_shape(sizes: Sequence[int], dtype: np.dtype) -> tuple[int, ...]:
    shape = tuple(sizes)
    if any(size < 0 for size in shape):
        raise Error(f"its shape {list(shape)} has a negative size")
    memory.check_size(shape, dtype)
    return shape


def write_tensor(tensor: onnx.TensorProto, array: np.ndarray | PackedArray, data_file: DataFile | None) -> None:
    """Fill in a tensor's type, shape and data."""
    mapped_files.check(stored(array))
    tensor.data_type = types.onnx_code(array.dtype)
    tensor.dims.extend(array.shape)
    if array.dtype == types.STRING:
        tensor.string_data.extend(onnx.numpy_helper.from_array(np.asarray(array)).string_data)
        return
    data: bytes | memoryview
    if isinstance(array, np.ndarray) and bit_width(array.dtype) < 8:
        data = onnx.numpy_helper.from_array(array).raw_data
    else:
        data = stored(array).ravel().view(np.uint8).data
    if data_file is None or len(data) < _SMALLEST_EXTERNAL:
        tensor.raw_data = bytes(data)
    else:
        data_file.append(tensor, data)
