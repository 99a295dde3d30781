"""The bytes of a model's files as read-only arrays, which stay what they were when the file was opened.

A small file is read. A large one is mapped, so that its pages cost no time until they are used and can be given back.
Replacing or deleting a mapped file does no harm, but writing into it would change the arrays. Under a lease, its bytes
move to memory before the writer gets in. Without one, a private clone is mapped, or else the file is read after all.
Only a file that this process could not write is mapped unprotected, and `check` says if it was overwritten.
"""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import mmap
import os
import sys
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from opruntime import providers
from opruntime.errors import Error
from opruntime.kernels import memory, system

SMALLEST_MAPPED = 1 << 24
_MAP_FIXED = 0x10

_mapped: weakref.WeakSet[MappedFile] = weakref.WeakSet()


class Signature(NamedTuple):
    """What tells one state of a file from another."""

    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Signature:
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class MappedFile:
    """It is the base of every view of its bytes, and lives as long as they do. The stream may be closed at once."""

    digest: str | None = None
    """Set by `digests.of_file`."""
    _mapping: mmap.mmap | None = None
    _descriptor: int | None = None  # of a file that is mapped unprotected
    _lease: Any = None

    def __init__(self, stream: BinaryIO, path: Path, may_map: bool = True) -> None:
        self.path, self.signature = path.absolute(), Signature.of(os.fstat(stream.fileno()))
        self.opened_ns = time.time_ns()
        if may_map and self.signature.size >= SMALLEST_MAPPED and _has_descriptors_to_spare():
            with contextlib.suppress(OSError, ValueError):  # some file systems cannot map
                self._map(stream.fileno())
        if self._mapping is None:
            self._hold(memory.permanent(self.signature.size, huge_pages=False))
            stream.seek(0)
            stream.readinto(self._memory)  # type: ignore[attr-defined]
        self._compare(stream.fileno())

    @classmethod
    def of_bytes(cls, data: builtins.bytes) -> MappedFile:
        """A file that the program has read itself. Bytes never change, so they need no copying."""
        file = cls.__new__(cls)
        file.path, file.signature, file.opened_ns = Path(), Signature(0, 0, len(data), 0, 0), 0
        file._hold(np.frombuffer(data, np.uint8))
        return file

    @property
    def bytes(self) -> np.ndarray:
        return np.asarray(self)

    @property
    def is_mapped(self) -> bool:
        """Whether the pages are the file's own, so that a writer could change them."""
        return self._descriptor is not None or (self._lease is not None and not self._lease.was_answered)

    def check(self) -> None:
        """An Error if the bytes are no longer those that were opened. Call it before reading them."""
        if self._descriptor is not None:
            self._compare(self._descriptor)
        elif self._lease is not None and not self._lease.protects():
            self._compare(self._lease.descriptor)

    def _hold(self, held: np.ndarray) -> None:
        self._memory, self.address = held, held.ctypes.data
        self.__array_interface__ = {**held.__array_interface__, "data": (self.address, True)}

    def _map(self, descriptor: int) -> None:
        """If that is safe."""
        mapping = mmap.mmap(descriptor, self.signature.size, access=mmap.ACCESS_READ)
        self._hold(np.frombuffer(mapping, np.uint8))
        if sys.platform == "linux":
            from opruntime.kernels import leases

            self._lease = leases.take(descriptor, self._move_to_memory)
        # Windows lets nobody truncate a mapped file, which is how programs overwrite one.
        if self._lease is None and (sys.platform == "win32" or not os.access(self.path, os.W_OK)):
            self._descriptor = os.dup(descriptor)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
        elif self._lease is None:
            with system.clone(descriptor, os.path.dirname(os.path.realpath(self.path))) as clone:
                mapping = mmap.mmap(clone.fileno(), self.signature.size, access=mmap.ACCESS_READ)
            self._hold(np.frombuffer(mapping, np.uint8))
        self._mapping = mapping
        _mapped.add(self)

    def _compare(self, descriptor: int) -> None:
        now = Signature.of(os.fstat(descriptor))
        if (now.size, now.mtime_ns) != (self.signature.size, self.signature.mtime_ns):  # a rename changes only ctime
            raise Error(
                f"{str(self.path)!r} was overwritten while a model was using its weights; load the model again. To "
                "change a file that is in use, write a new one and rename it, as opruntime.save does"
            )

    def _move_to_memory(self, descriptor: int) -> None:
        """Put a copy at the same address, in one step, since other threads may be reading."""
        size, libc = self.signature.size, ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_void_p
        libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
        # A file in memory keeps its contents through `evict`, where anonymous pages would come back as zeros.
        with open(os.memfd_create("weights"), "wb", buffering=0) as copy:
            while copy.tell() < size and os.sendfile(copy.fileno(), descriptor, copy.tell(), size - copy.tell()):
                pass
            self._compare(descriptor)
            flags = mmap.MAP_SHARED | _MAP_FIXED
            if libc.mmap(self.address, size, mmap.PROT_READ, flags, copy.fileno(), 0) != self.address:
                raise OSError(ctypes.get_errno(), "the copy cannot be mapped")


def _has_descriptors_to_spare() -> bool:
    """A mapped file holds two, and most of the process's allowance is left to the program."""
    if sys.platform == "win32":
        return len(_mapped) < 1024
    import resource

    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return allowed == resource.RLIM_INFINITY or 2 * len(_mapped) < allowed // 4


def locate(array: np.ndarray) -> tuple[MappedFile, int] | None:
    """The file that the array is a view of, and the offset there of its first element."""
    owner: Any = array
    while owner is not None and not isinstance(owner, MappedFile):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return None if owner is None else (owner, array.ctypes.data - owner.address)


def mapped_under(arrays: Iterable[np.ndarray]) -> list[MappedFile]:
    """The files whose own pages hold any of these arrays."""
    places = filter(None, map(locate, arrays)) if _mapped else ()
    return list({file: None for file, _ in places if file.is_mapped})


def check(*arrays: np.ndarray) -> None:
    """`MappedFile.check`, for those that the arrays are views of."""
    for file in mapped_under(arrays):
        file.check()


def evict(array: np.ndarray) -> None:
    """Give back the resident pages of a view of a mapped file. They return by themselves if it is read again."""
    if (place := locate(array)) is None or not array.size or not hasattr(mmap, "MADV_DONTNEED"):
        return
    file = place[0]
    if file._mapping is not None:
        start, end = (address - file.address for address in np.lib.array_utils.byte_bounds(array))
        start -= start % mmap.PAGESIZE
        with contextlib.suppress(OSError):  # locked pages stay
            file._mapping.madvise(mmap.MADV_DONTNEED, start, end - start)


providers.check_arrays = check
