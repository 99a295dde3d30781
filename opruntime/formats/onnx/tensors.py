"""Tensors to read-only arrays and back, wherever their data is: in the message, lifted from the file, or beside it."""

import math
import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

import numpy as np
import onnx

from opruntime.errors import Error
from opruntime.formats import files
from opruntime.ir import types
from opruntime.kernels import memory
from opruntime.kernels.casting import bit_width

_SMALLEST_EXTERNAL = 1024  # bytes; shape inference needs small tensors, such as shapes, in the model itself


class TensorReader:
    def __init__(self, model_path: Path | None = None, lifted: Mapping[bytes, np.ndarray] | None = None) -> None:
        self._model_path = model_path
        self._lifted = lifted or {}
        self._mapped: dict[str, np.ndarray] = {}

    def dense(self, tensor: onnx.TensorProto) -> np.ndarray:
        try:
            array = self._decode(tensor)
        except (Error, ValueError, TypeError, OverflowError) as error:
            raise Error(f"tensor {tensor.name!r}: {error}") from None
        array.flags.writeable = False
        return array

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
        size = -(-math.prod(shape) * bit_width(dtype) // 8)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = self._external({entry.key: entry.value for entry in tensor.external_data}, size)
        elif raw := tensor.raw_data:
            data = self._lifted[raw] if len(raw) == 16 and raw in self._lifted else np.frombuffer(raw, np.uint8)
        else:
            return onnx.numpy_helper.to_array(tensor).reshape(shape)
        if data.size != size:
            raise Error(f"{dtype} of shape {list(shape)} takes {size:,} bytes, but it has {data.size:,}")
        if bit_width(dtype) < 8:
            packed = onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=data.tobytes())
            return onnx.numpy_helper.to_array(packed)
        array = data != 0 if dtype == types.BOOL else data.view(dtype)
        return np.require(array, requirements="A").reshape(shape)

    def _external(self, entries: Mapping[str, str], size: int) -> np.ndarray:
        location = entries.get("location", "")
        if location not in self._mapped:
            with files.opened(self._locate(location)) as stream:
                mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            self._mapped[location] = np.frombuffer(mapping, np.uint8)
        data = self._mapped[location]
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or size
        if offset < 0 or length < 0 or offset + length > data.size:
            raise Error(f"it needs {length:,} bytes at offset {offset:,} of {location!r}, which has {data.size:,}")
        return data[offset : offset + length]

    def _locate(self, location: str) -> Path:
        if self._model_path is None:
            raise Error(f"its data is in the external file {location!r}, so the model must be loaded from its path")
        outside = Error(f"its external data {location!r} is outside the model's folder")
        spelled = PureWindowsPath(location)  # which reads both kinds of separator
        if spelled.anchor or ".." in spelled.parts:
            raise outside
        # A download cache keeps the model and its data as links into one folder, which is then the model's too.
        folders = [self._model_path.parent.resolve(), self._model_path.resolve().parent]
        for folder in folders:
            if _is_file(folder / location):
                path = (folder / location).resolve()
                if not path.is_relative_to(folders[0]) and not path.is_relative_to(folders[1]):
                    raise outside
                return path
        raise Error(f"its external data file {location!r} is missing from {files.describe(folders[0])}")


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # such as a name that is too long
        return False


def _checked_shape(sizes: Sequence[int], dtype: np.dtype) -> tuple[int, ...]:
    shape = tuple(sizes)
    if any(size < 0 for size in shape):
        raise Error(f"its shape {list(shape)} has a negative size")
    memory.check_size(shape, dtype)
    return shape


@dataclass(frozen=True)
class DataFile:
    """An external data file that is being written, and the name that the model will know it by."""

    stream: BinaryIO
    location: str

    def append(self, data: bytes | memoryview) -> dict[str, str]:
        """Add one tensor's bytes, aligned so that they can be mapped, and say where they are."""
        self.stream.write(bytes(-self.stream.tell() % mmap.ALLOCATIONGRANULARITY))
        place = {"location": self.location, "offset": str(self.stream.tell()), "length": str(len(data))}
        self.stream.write(data)
        return place


def write_tensor(tensor: onnx.TensorProto, array: np.ndarray, data_file: DataFile | None) -> None:
    """Fill in a tensor's type, shape and data."""
    tensor.data_type = types.onnx_code(array.dtype)
    tensor.dims.extend(array.shape)
    if array.dtype == types.STRING:
        tensor.string_data.extend(onnx.numpy_helper.from_array(array).string_data)
        return
    packed = bit_width(array.dtype) < 8
    data = onnx.numpy_helper.from_array(array).raw_data if packed else array.ravel().view(np.uint8).data
    if data_file is None or len(data) < _SMALLEST_EXTERNAL:
        tensor.raw_data = bytes(data)
        return
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in data_file.append(data).items():
        tensor.external_data.add(key=key, value=value)
