"""Tensor data in files beside the model: finding it without reading unrelated files, and writing it."""

from __future__ import annotations

import hashlib
import mmap
import os
import re
from pathlib import Path, PurePath, PureWindowsPath
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from opruntime.errors import Error
from opruntime.formats import files
from opruntime.kernels.mapped_files import MappedFile

if TYPE_CHECKING:
    import onnx

# A data file that we write ends with a digest of its contents, and its tensors repeat that in their metadata. So a
# model never takes the weights of another save that came to have the same file name.
_DIGEST_KEY = "opruntime.data_digest"
_TRAILER = b"\nopruntime data digest "
_DIGEST_DIGITS = 32
_STORE_ENTRY = re.compile(r"blobs/([0-9a-f]{2})/\1[0-9a-f]{62}")


class DataReader:
    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self.by_location: dict[str, MappedFile] = {}
        self.files: dict[Path, MappedFile] = {}
        self.failed: str | None = None
        """The location that could not be read, which a save that is going on may explain."""

    def read(self, tensor: onnx.TensorProto, size: int) -> np.ndarray:
        """The tensor's bytes, of which it should have `size`."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = os.fsdecode(entries.get("location", ""))
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or size
        if not length:
            return np.zeros(0, np.uint8)
        try:
            data = self.file(location).bytes
            _check_digest(tensor, data, location)
        except Error:
            self.failed = location
            raise
        if offset < 0 or length < 0 or offset + length > data.size:
            raise Error(f"it needs {length:,} bytes at offset {offset:,} of {location!r}, which has {data.size:,}")
        return data[offset : offset + length]

    def file(self, location: str) -> MappedFile:
        if location not in self.by_location:
            if self._model_path is None:
                raise Error(f"its data is in the external file {location!r}, so the model must be loaded from its path")
            path = _find(location, self._model_path)
            if path not in self.files:
                with files.opened(path) as stream:
                    self.files[path] = MappedFile(stream, self._model_path.parent / location)
            self.by_location[location] = self.files[path]
        return self.by_location[location]


def _check_digest(tensor: onnx.TensorProto, data: np.ndarray, location: str) -> None:
    """Other tools keep a tensor's metadata when they write its data elsewhere, so a file with no digest passes."""
    for entry in tensor.metadata_props:
        if entry.key == _DIGEST_KEY:
            end = data[-len(_TRAILER) - _DIGEST_DIGITS :].tobytes()
            if end.startswith(_TRAILER) and end != _TRAILER + os.fsencode(entry.value):
                raise Error(f"its external data is gone: {location!r} now holds the weights of another save")


def _find(location: str, model_path: Path) -> Path:
    outside = Error(f"its external data {location!r} is outside the model's folder")
    forms = dict.fromkeys([location, location.replace("\\", "/")])  # the model may have been written on Windows
    climbs = any(PurePath(os.path.normpath(form)).parts[:1] == ("..",) for form in forms)
    if climbs or PurePath(location).anchor or PureWindowsPath(location).root:
        raise outside
    folders = _own_folders(model_path)
    for candidate in (folder / form for folder in folders for form in forms):
        if os.path.isfile(candidate):
            path = _own_name(candidate)
            if not any(path.is_relative_to(folder) for folder in folders):
                raise outside
            return path
    raise Error(f"its external data file {location!r} is missing from {files.describe(folders[0])}")


def _own_folders(model_path: Path) -> list[Path]:
    """A download cache keeps the model and its data as links into one folder, which is then the model's too."""
    return list(dict.fromkeys([model_path.parent.resolve(), _own_name(model_path).parent]))


def _own_name(path: Path) -> Path:
    """Where the links lead, but for a last one from a repository of the Hugging Face cache into its shared store.

    The store holds the files of every repository, so it is no model's folder.
    """
    target = Path(os.path.realpath(path))
    if not _STORE_ENTRY.fullmatch("/".join(target.parts[-3:])):
        return target
    link = path.parent.resolve() / path.name
    while link.is_symlink():
        if link.parent.name == "blobs" and link.parents[2:3] == target.parents[2:3]:
            return link
        pointed = link.parent / link.readlink()
        link = pointed.parent.resolve() / pointed.name
    return target


class DataFile:
    """An external data file that is being written, and the name that the model will know it by."""

    def __init__(self, stream: BinaryIO, location: str) -> None:
        self._stream, self._location, self._hash = stream, location, hashlib.sha256()
        self._tensors: list[onnx.TensorProto] = []

    def append(self, tensor: onnx.TensorProto, data: bytes | memoryview) -> None:
        """Add the tensor's bytes, aligned so that they can be mapped, and note in it where they are."""
        self._write(bytes(-self._stream.tell() % mmap.ALLOCATIONGRANULARITY))
        tensor.data_location = tensor.EXTERNAL
        for key, value in (("location", self._location), ("offset", self._stream.tell()), ("length", len(data))):
            tensor.external_data.add(key=key, value=str(value))
        self._write(data)
        self._tensors.append(tensor)

    def finish(self) -> None:
        digest = self._hash.hexdigest()[:_DIGEST_DIGITS]
        self._stream.write(_TRAILER + digest.encode())
        for tensor in self._tensors:
            tensor.metadata_props.add(key=_DIGEST_KEY, value=digest)

    def _write(self, data: bytes | memoryview) -> None:
        self._stream.write(data)
        self._hash.update(data)
