"""macOS's answers, from sysctl. Performance level 0 is the fastest kind of core."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

_ARM_NAMES = {"dotprod": "hw.optional.arm.FEAT_DotProd", "i8mm": "hw.optional.arm.FEAT_I8MM"}
_SINGLE_THREADED = 1
_WORKING_FOLDER = -2  # AT_FDCWD


def usable_cpus() -> int:
    return _number("hw.perflevel0.logicalcpu") or os.cpu_count() or 1


def cache_bytes(level: int) -> int | None:
    """On Apple Silicon a cluster of cores shares its second level, so this is one core's share."""
    if size := _number(f"hw.perflevel0.l{level}cachesize"):
        return size // (_number("hw.perflevel0.cpusperl2") or 1) if level == 2 else size
    return _number(f"hw.l{level}cachesize") or None


def arm_features() -> set[str]:
    return {feature for feature, name in _ARM_NAMES.items() if _number(name)}


def processor_identity() -> str | None:
    """LLVM links the kernels here, so it is at hand to be asked."""
    return None


def yielder() -> Any:
    return ctypes.CDLL(None).sched_yield


@contextlib.contextmanager
def blas_on_this_thread() -> Iterator[None]:
    """NumPy's BLAS here is Accelerate, which threadpoolctl does not reach. From macOS 15, each thread has a setting."""
    with contextlib.ExitStack() as undo:
        if hasattr(library := _accelerate(), "BLASSetThreading"):
            undo.callback(library.BLASSetThreading, library.BLASGetThreading())
            library.BLASSetThreading(_SINGLE_THREADED)
        yield


@contextlib.contextmanager
def clone(descriptor: int, folder: str) -> Iterator[BinaryIO]:
    """A nameless file that shares this one's blocks, or an OSError. APFS can make one within a volume."""
    import tempfile

    with tempfile.TemporaryDirectory() as private:  # not in the model's folder, where it would have a name at first
        path, libc = os.path.join(private, "clone"), ctypes.CDLL(None, use_errno=True)
        if libc.fclonefileat(descriptor, _WORKING_FOLDER, os.fsencode(path), 0):
            raise OSError(ctypes.get_errno(), "the file cannot be cloned")
        with open(path, "rb") as file:
            yield file


@functools.cache
def _accelerate() -> Any:
    return ctypes.CDLL("/System/Library/Frameworks/Accelerate.framework/Accelerate")


def _number(name: str) -> int:
    """A setting of 32 or 64 bits, or 0 if there is none."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value
