"""Opening a model file with errors that name the cause, and replacing one so that an interruption loses nothing."""

import contextlib
import io
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from opruntime.errors import Error

FilePath: TypeAlias = str | os.PathLike[str]
Bytes: TypeAlias = bytes | bytearray | memoryview

_LFS_POINTER = b"version https://git-lfs"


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
            stream.seek(0)
            yield stream
    except OSError as error:
        raise Error(f"{label} cannot be read: {error.strerror}") from error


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
    return path.open("rb")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose contents take the place of `path` in one step, once they are all on disk."""
    draft = path.parent / f".{secrets.token_hex(8)}.partial"
    try:
        with draft.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if path.is_file():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise Error(f"{describe(path)} cannot be written: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
