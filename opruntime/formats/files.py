"""Opening a model file with errors that name the cause, and replacing one so that an interruption loses nothing."""

import contextlib
import io
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias, TypeVar

from opruntime.errors import Error
from opruntime.kernels.mapped_files import MappedFile

FilePath: TypeAlias = str | os.PathLike[str]
Bytes: TypeAlias = bytes | bytearray | memoryview

_LFS_POINTER = b"version https://git-lfs"
_ORT_IDENTIFIER = b"ORTM"
_PATIENCE_SECONDS = 5

T = TypeVar("T")


@contextlib.contextmanager
def opened(source: FilePath | Bytes) -> Iterator[BinaryIO]:
    """The file or the bytes as a stream, unless they plainly hold no data."""
    label = describe(source)
    try:
        with io.BytesIO(source) if isinstance(source, Bytes) else _open_regular(Path(source), label) as stream:
            start = stream.read(len(_LFS_POINTER))
            if not start:
                raise Error(f"{label} is empty")
            if start == _LFS_POINTER:
                raise Error(f"{label} is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`")
            if start[4:8] == _ORT_IDENTIFIER:
                raise Error(
                    f"{label} is in ONNX Runtime's own .ort format, which cannot be turned back into ONNX. "
                    "Use the original .onnx file that it was converted from"
                )
            stream.seek(0)
            yield stream
    except OSError as error:
        raise Error(f"{label} cannot be read: {error.strerror}") from error


def mapped_model(source: FilePath | Bytes) -> MappedFile:
    if isinstance(source, Bytes):
        with opened(data := bytes(source)):
            return MappedFile.of_bytes(data)
    with opened(source) as stream:  # Windows would let nobody replace a model file that is mapped
        return MappedFile(stream, Path(source), may_map=sys.platform != "win32")


def describe(source: FilePath | Bytes) -> str:
    """How messages name the source."""
    return "the given data" if isinstance(source, Bytes) else repr(os.fspath(source))


def _open_regular(path: Path, label: str) -> BinaryIO:
    if path.is_dir():
        raise Error(f"{label} is a directory; name the file in it")
    if not path.exists():
        raise Error(f"{label} does not exist")
    if not path.is_file():
        raise Error(f"{label} is not a regular file")
    return _patiently(lambda: path.open("rb"))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose contents take the place of `path` in one step, once they are all on disk."""
    with writing(path) as token, committing(path, token) as stream:
        yield stream


@contextlib.contextmanager
def writing(path: Path) -> Iterator[str]:
    """The first half of `replacing`: the token of a writer of `path`. A failure of the system becomes an Error."""
    from opruntime.formats import drafts

    if "\0" in str(path):
        raise Error(f"{describe(path)} cannot be written: its name has a null character")
    try:
        if path.is_dir():
            raise Error(f"{describe(path)} cannot be written: it is a directory")
        with drafts.writer(path) as token:
            yield token
    except OSError as error:
        raise Error(f"{describe(path)} cannot be written: {error.strerror}") from error
    except MemoryError:
        raise Error(f"{describe(path)} cannot be written: there is not enough memory") from None


@contextlib.contextmanager
def committing(path: Path, token: str, before: Callable[[], None] = lambda: None) -> Iterator[BinaryIO]:
    """The second half. `before` is called at the last moment at which the old file is there."""
    from opruntime.formats import drafts

    draft = drafts.draft_path(path.parent, token)
    with draft.open("xb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
    with contextlib.suppress(OSError):  # there may be no old file, or no modes on this file system
        draft.chmod(stat.S_IMODE(path.stat().st_mode))
    before()
    _patiently(lambda: draft.replace(path))


def _patiently(act: Callable[[], T]) -> T:
    """Windows refuses to replace a file while it is being read, and to open one while it is being replaced."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while sys.platform == "win32" and time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return act()
        time.sleep(0.002)
    return act()
