"""Memory that holds machine code. A system may deny it to a process, from the start or from any moment on."""

import ctypes
import itertools
import mmap
import sys
from collections.abc import Sequence

from opruntime.codegen.elf import ALIGNMENT
from opruntime.errors import Error

DENIED = "the system does not let this process make memory executable"


class DeniedError(Error):
    def __init__(self, reason: str = DENIED) -> None:
        super().__init__(reason)


def is_allowed() -> bool:
    """Tries it on an empty page. LLVM's own linker does not report a refusal, and its code then crashes."""
    if sys.platform == "win32":
        from opruntime.kernels.system.windows import kernel32

        reserve_and_commit, release, execute_and_read, size = 0x3000, 0x8000, 0x20, ctypes.c_size_t
        allocate = kernel32().VirtualAlloc
        allocate.restype = ctypes.c_void_p
        page = allocate(None, size(1), reserve_and_commit, execute_and_read)
        return bool(page and kernel32().VirtualFree(ctypes.c_void_p(page), size(0), release))
    with _map(1) as block:
        return _seal(block)


def place(images: Sequence[bytes]) -> list[int]:
    """Where each image now is, for good: a worker may still be inside it when the interpreter exits."""
    *offsets, size = itertools.accumulate((-(-len(image) // ALIGNMENT) * ALIGNMENT for image in images), initial=0)
    block = _map(size)
    for offset, image in zip(offsets, images):
        block[offset : offset + len(image)] = image
    if not _seal(block):  # on ARM, Linux also brings the instruction cache up to date here
        raise DeniedError
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(block))
    return [_address(block) + offset for offset in offsets]


def _map(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise Error("there is no memory for generated code") from error


def _address(block: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(block))


def _seal(block: mmap.mmap) -> bool:
    start, size = ctypes.c_void_p(_address(block)), ctypes.c_size_t(len(block))
    return ctypes.CDLL(None).mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC) == 0
