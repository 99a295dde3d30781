"""Output buffers. Large ones are recycled, since page faults on fresh memory can cost more than the kernel."""

import collections
import functools
import math
import mmap
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime import limits
from opruntime.errors import Error

ALIGNMENT = 64
_SMALLEST_RECYCLED = 1 << 16
_HUGE_PAGE = 1 << 21
_SPARE_BYTES = 1 << 26  # idle memory that is kept however little is in use

# Arrays are dropped on any thread and at any moment, so only atomic operations touch these.
_idle: dict[int, collections.deque[mmap.mmap]] = collections.defaultdict(collections.deque)
_leased: dict[int, tuple[Any, mmap.mmap, collections.deque[mmap.mmap]]] = {}
_dropped: collections.deque[weakref.ref[np.ndarray]] = collections.deque()


def check_size(shape: Sequence[int], dtype: Any) -> int:
    """The tensor's size in bytes, if it is within the limit."""
    size = math.prod(map(int, shape)) * np.dtype(dtype).itemsize
    if size > limits.tensor_bytes:
        raise Error(
            f"a {np.dtype(dtype)} tensor of shape {list(map(int, shape))} needs {size:,} bytes, and the limit is "
            f"{limits.tensor_bytes:,} (opruntime.limits.tensor_bytes)"
        )
    return size


def empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """An uninitialised array. Its memory is reused once the last view of it is dropped."""
    return allocator(shape, dtype)()


def allocator(shape: Sequence[int], dtype: Any) -> Callable[[], np.ndarray]:
    """`empty`, for a caller that wants many alike."""
    size = check_size(shape, dtype)
    if size < _SMALLEST_RECYCLED or np.dtype(dtype).hasobject:
        return functools.partial(np.empty, shape, dtype)
    step = 1 << (size.bit_length() - 3)  # four classes to each doubling; pages that are never touched cost nothing
    return functools.partial(_lease, shape, dtype, -(-size // step) * step)


def zeros(shape: Sequence[int], dtype: Any) -> np.ndarray:
    array = empty(shape, dtype)
    array[...] = np.zeros((), dtype)
    return array


def untouched_zeros(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Zeros whose pages cost nothing until they are written to."""
    return np.ndarray(shape, dtype, _map(max(check_size(shape, dtype), 1), huge_pages=False))


def permanent(size: int, huge_pages: bool = True) -> np.ndarray:
    """Aligned bytes that go back to the system when dropped.

    Huge pages make streaming quicker, but in a virtual machine they are slow to get: do without for bytes read once.
    """
    if size >= _SMALLEST_RECYCLED:
        return np.frombuffer(_map(size, huge_pages), np.uint8)
    spare = np.empty(size + ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % ALIGNMENT
    return spare[start : start + size]


class _Span:
    def __init__(self, array: np.ndarray) -> None:
        start, end = np.lib.array_utils.byte_bounds(array)
        self.base = array
        self.__array_interface__ = {"data": (start, True), "shape": (end - start,), "typestr": "|u1", "version": 3}


def of(array: np.ndarray) -> np.ndarray:
    """The bytes from the array's lowest address to its highest."""
    return array.reshape(-1).view(np.uint8) if array.flags.c_contiguous else np.asarray(_Span(array))


def _lease(shape: Sequence[int], dtype: Any, capacity: int) -> np.ndarray:
    if _dropped:
        _take_back()
    try:
        block = _idle[capacity].pop()
    except IndexError:
        _trim(max(_SPARE_BYTES - capacity, 0))
        block = _map(capacity)
    array = np.ndarray(shape, dtype, block)  # every view names this array as its base, and keeps it alive
    watcher = weakref.ref(array, _dropped.append)  # a callback in Python could swallow Ctrl-C
    _leased[id(watcher)] = watcher, block, _idle[capacity]
    return array


def _take_back() -> None:
    while _dropped:
        try:
            _, block, idle = _leased.pop(id(_dropped.popleft()))
        except IndexError:  # another thread was quicker
            return
        idle.append(block)


def _trim(allowance: int) -> None:
    """Sizes have changed, so release idle blocks beyond the allowance."""
    for capacity, blocks in sorted(_idle.copy().items()):
        keep = min(len(blocks), allowance // capacity)
        allowance -= keep * capacity
        for _ in range(len(blocks) - keep):
            try:
                blocks.popleft()
            except IndexError:
                break


def _map(size: int, huge_pages: bool = True) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # private, so that a forked child gets its own
    except OSError as error:
        raise Error(f"there is no memory for {size:,} more bytes") from error
    if huge_pages and size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        try:
            block.madvise(mmap.MADV_HUGEPAGE)
        except OSError:
            return block  # the system has no huge pages
    return block
