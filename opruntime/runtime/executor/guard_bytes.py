"""Catching kernels that stray outside their buffers. Only tests turn this on, by setting `table.GUARD_BYTES`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.codegen.machine import CACHE_LINE
from opruntime.kernels import memory
from opruntime.runtime.executor import table

_CANARY = 0xFF  # as a float it is NaN, so reading it shows too


def empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An output with guard bytes on both sides."""
    size = memory.check_size(shape, dtype)
    block = np.full(size + 2 * table.GUARD_BYTES + CACHE_LINE, _CANARY, np.uint8)
    start = table.GUARD_BYTES + -block.ctypes.data % CACHE_LINE
    return block[start : start + size].view(dtype).reshape(shape)


def fill(bound: table.Bound, workspace: np.ndarray) -> None:
    workspace[: bound.workspace_bytes] = _CANARY


def check(bound: table.Bound, workspace: np.ndarray, outputs: Sequence[np.ndarray]) -> None:
    for output in outputs:
        output_bytes: Any = output.base
        start = output.ctypes.data - output_bytes.ctypes.data
        around = np.concatenate([output_bytes[:start], output_bytes[start + output.nbytes :]])
        assert (around == _CANARY).all(), "a kernel wrote outside an output"
    used = bound.scratch_bytes - table.GUARD_BYTES
    scratches = [(bound.arena_bytes + thread * bound.scratch_bytes, used) for thread in range(bound.threads)]
    end = 0
    for start, size in [*bound.extents, *scratches, (bound.workspace_bytes, 0)]:
        assert (workspace[end:start] == _CANARY).all(), "a kernel wrote outside a buffer"
        end = start + size
