"""Matrix products on the pool's threads, with BLAS's own threads held off so that the two never compete."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.kernels import memory, system
from opruntime.kernels.pool import parallel_for

_SMALL_PRODUCT = 1 << 18  # multiplications below which BLAS stays on one thread anyway
_BLOCK = 256  # rows or columns in one call; fixed, so that rounding does not depend on the thread count
_BUFFER_BYTES = 1 << 26  # OpenBLAS maps up to this at its first product, and ends the process if it cannot

_lock = threading.Lock()
_users = 0
_restore = contextlib.ExitStack()


@functools.cache
def _controller() -> Any:
    import threadpoolctl

    if system.spare_address_space() < _BUFFER_BYTES:
        raise Error("there is no memory for BLAS to work in")
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """Hold BLAS to one thread. The setting is the whole process's, so the last user to leave restores it."""
    global _users
    with _lock:
        if _users == 0:
            _restore.enter_context(_controller().limit(limits=1))
        _users += 1
    try:
        with system.blas_on_this_thread():
            yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _restore.close()


def _forget_users() -> None:
    """The threads that were multiplying do not survive a fork."""
    global _lock, _users
    _lock, _users = threading.Lock(), 0
    _restore.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_users)


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`np.matmul`, threaded."""
    if a.ndim < 2 or b.ndim < 2:
        product = matmul(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
        return product.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))
    if b.ndim == 2 and a.ndim > 2:
        return matmul(a.reshape(math.prod(a.shape[:-1]), a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[1])
    batch, rows, columns = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]
    out = memory.empty((*batch, rows, columns), np.result_type(a, b))
    work = out.size * a.shape[-1]
    if work < _SMALL_PRODUCT:
        return np.matmul(a, b, out=out)
    with single_threaded():
        if math.prod(batch) > 1:
            axis = int(np.argmax(batch))
            a, b, y = (np.moveaxis(x, axis, 0) for x in (_stretch(a, batch), _stretch(b, batch), out))
            parallel_for(len(y), lambda part: np.matmul(a[part], b[part], out=y[part]), work // 16)
        elif rows >= columns:
            parallel_for(rows, lambda p: np.matmul(a[..., p, :], b, out=out[..., p, :]), work // 16, _BLOCK)
        else:
            parallel_for(columns, lambda p: np.matmul(a, b[..., p], out=out[..., p]), work // 16, _BLOCK)
    return out


def _stretch(x: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(x, batch + x.shape[-2:])
