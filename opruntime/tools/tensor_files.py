"""Values in files: NumPy's .npy and .npz, and ONNX's .pb. Nothing is ever pickled or unpickled."""

import itertools
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from opruntime.errors import Error
from opruntime.formats import files
from opruntime.formats.onnx.tensors import TensorReader
from opruntime.ir import Graph, MapType, OptionalType, SequenceType, TensorType, Type, Value, types
from opruntime.ir.shapes import printable

_LONGEST_KEY = 4096  # characters; a zip archive's names are limited
_NUMPY_FAULTS = (ValueError, EOFError, MemoryError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


def required_inputs(graph: Graph) -> list[Value]:
    return [value for value in graph.inputs if value.name not in graph.defaults]


def read_feeds(graph: Graph, sources: Sequence[tuple[str | None, Path]]) -> dict[str, Any]:
    """Feeds from (name, file) pairs. A file with no name says its own names, or serves the next input left unfed."""
    feeds: dict[str, Any] = {}
    for name, path in sorted(sources, key=lambda source: source[0] is None):
        unfed = [value for value in required_inputs(graph) if value.name not in feeds]
        found = _read_unnamed(graph, path, unfed) if name is None else {name: _read_value(path, graph.value(name))}
        if repeated := sorted(found.keys() & feeds.keys()):
            raise Error(f"input {repeated[0]!r} is given twice")
        feeds.update(found)
    return feeds


def _read_unnamed(graph: Graph, path: Path, unfed: Sequence[Value]) -> dict[str, Any]:
    if _suffix(path) == ".npz":
        arrays = _read_archive(path)
        sequences = [v for v in graph.inputs if isinstance(v.type, SequenceType) and f"{v.name}.0" in arrays]
        if len(arrays) != 1 or len(unfed) != 1 or sequences or arrays.keys() <= graph.values.keys():
            feeds: dict[str, Any] = {value.name: _take_sequence(arrays, value.name) for value in sequences}
            if strangers := [name for name in arrays if name not in graph.values]:
                wanted = [value.name for value in required_inputs(graph)]
                raise Error(f"{files.describe(path)} holds {strangers[0]!r}, but the model's inputs are {wanted}")
            return feeds | {name: _narrowed(array, graph.value(name).type) for name, array in arrays.items()}
    if not unfed:
        raise Error(f"no input of the model is left for {files.describe(path)}")
    if _suffix(path) == ".pb":
        name, data = read_proto(path, unfed[0].type)
        return {name if any(name == value.name for value in graph.inputs) else unfed[0].name: data}
    return {unfed[0].name: _read_value(path, unfed[0])}


def _read_value(path: Path, value: Value) -> Any:
    if _suffix(path) == ".pb":
        return read_proto(path, value.type)[1]
    if _suffix(path) == ".npy":
        with files.opened(path) as stream:
            return _narrowed(_read_array(stream, path), value.type)
    arrays = _read_archive(path)
    if isinstance(value.type, SequenceType):
        return _take_sequence(arrays, value.name) or list(arrays.values())
    if value.name not in arrays and len(arrays) != 1:
        raise Error(f"{files.describe(path)} has no array named {value.name!r}; it holds {list(arrays)}")
    return _narrowed(arrays.get(value.name, next(iter(arrays.values()))), value.type)


def _suffix(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in (".npy", ".npz", ".pb"):
        raise Error(f"{files.describe(path)} must be a .npy, .npz or .pb file")
    return suffix


def _read_array(stream: IO[bytes], path: Path) -> np.ndarray:
    try:
        return np.lib.format.read_array(stream, allow_pickle=False)
    except _NUMPY_FAULTS as error:
        pickled = "allow_pickle" in str(error)
        reason = "it holds pickled objects, which are never loaded; save strings with dtype=str" if pickled else error
        raise Error(f"{files.describe(path)} cannot be read as a NumPy array: {reason}") from None


def _read_archive(path: Path) -> dict[str, np.ndarray]:
    try:
        with files.opened(path) as stream, zipfile.ZipFile(stream) as archive:
            return {name.removesuffix(".npy"): _read_array(archive.open(name), path) for name in archive.namelist()}
    except _NUMPY_FAULTS as error:
        raise Error(f"{files.describe(path)} cannot be read as a .npz archive: {error}") from None


def _take_sequence(arrays: dict[str, np.ndarray], name: str) -> list[np.ndarray]:
    keys = itertools.takewhile(arrays.__contains__, (f"{name}.{position}" for position in itertools.count()))
    return [arrays.pop(key) for key in keys]


def read_proto(path: Path, type_: Type) -> tuple[str, Any]:
    """The name and the value in one of ONNX's test data files, which do not say what kind of message they hold."""
    kinds: dict[type, Any] = {
        SequenceType: onnx.SequenceProto,
        OptionalType: onnx.OptionalProto,
        MapType: onnx.MapProto,
    }
    try:
        with files.opened(path) as stream:
            proto = kinds.get(type(type_), onnx.TensorProto).FromString(stream.read())
        if isinstance(type_, TensorType):
            if not proto.data_type:
                raise DecodeError("it has no element type")
            return proto.name, TensorReader(path).dense(proto)
        if isinstance(type_, SequenceType):
            return proto.name, onnx.numpy_helper.to_list(proto)
        to_value: Any = onnx.numpy_helper.to_dict if isinstance(type_, MapType) else onnx.numpy_helper.to_optional
        return proto.name, to_value(proto)
    except (DecodeError, ValueError, TypeError, LookupError) as error:
        raise Error(f"{files.describe(path)} does not hold an ONNX value of type {type_}: {error}") from None


def check_destination(path: Path, values: Sequence[Value]) -> None:
    """Refuse a file that cannot hold these values, before any work goes into computing them."""
    if _suffix(path) != ".npz" and (len(values) != 1 or not isinstance(values[0].type, TensorType)):
        listed = ", ".join(f"{value.name!r} {value.type}" for value in values[:4]) + ", ..." * (len(values) > 4)
        raise Error(f"a {path.suffix} file holds one tensor, and the results are {listed}; write a .npz file")


def write_values(path: Path, results: Mapping[str, Any]) -> None:
    with files.replacing(path) as stream:
        if _suffix(path) == ".npz":
            _write_archive(stream, results)
            return
        ((name, array),) = results.items()
        if _suffix(path) == ".npy":
            np.lib.format.write_array(stream, portable(array), allow_pickle=False)
        else:
            stream.write(onnx.numpy_helper.from_array(array, name).SerializeToString())


def _write_archive(stream: IO[bytes], results: Mapping[str, Any]) -> None:
    """np.savez takes names as keywords, so it cannot save one called "file"."""
    taken: set[str] = set()
    with zipfile.ZipFile(stream, "w") as archive:
        for name in sorted(results, key=lambda name: not isinstance(results[name], np.ndarray)):
            for key, array in flattened(name, results[name]):
                key = printable(key)[:_LONGEST_KEY]
                while key in taken:
                    key += "_"
                taken.add(key)
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, portable(array), allow_pickle=False)


def flattened(name: str, data: Any) -> Iterator[tuple[str, np.ndarray]]:
    """The value as named arrays. Maps with the same keys, such as a classifier's scores, make one table."""
    if isinstance(data, np.ndarray):
        yield name, data
    elif isinstance(data, dict):
        yield f"{name}.keys", np.array(list(data))
        yield f"{name}.values", np.array(list(data.values()))
    elif data and all(isinstance(item, dict) and list(item) == list(data[0]) for item in data):
        yield f"{name}.keys", np.array(list(data[0]))
        yield f"{name}.values", np.array([list(item.values()) for item in data])
    else:
        for position, item in enumerate(data or ()):
            yield from flattened(f"{name}.{position}", item)


def portable(array: np.ndarray) -> np.ndarray:
    """The same values in a dtype that NumPy has by itself, and can save without pickling."""
    return array.astype(_portable_dtype(array.dtype), copy=False)


def _portable_dtype(dtype: np.dtype) -> np.dtype:
    if dtype == types.STRING:
        return np.dtype(str)
    if dtype.type.__module__ == "numpy":
        return dtype
    return types.FLOAT32 if types.is_float(dtype) else np.dtype(np.int8)


def _narrowed(array: np.ndarray, type_: Type) -> np.ndarray:
    """The inverse of `portable`, for an input whose dtype a .npy file cannot hold."""
    dtype = types.innermost(type_).dtype
    if dtype == array.dtype or _portable_dtype(dtype) != array.dtype:
        return array
    narrow = array.astype(dtype)
    if types.is_integer(dtype) and not np.array_equal(portable(narrow), array):
        raise Error(f"a feed for a {dtype} input holds numbers outside that type's range")
    return narrow
