"""Narrow floats compute in float32 and round once, at the end."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.ir.types import FLOAT32, is_float


def accumulator(dtype: np.dtype) -> np.dtype:
    """The dtype in which sums of this one are kept."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def widened(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Run a kernel on float32 copies of its narrow float inputs, and round its float32 results back to their dtype."""

    @functools.wraps(kernel)
    def run(*inputs: Any, **attributes: Any) -> Any:
        narrow = [x.dtype for x in inputs if x is not None and accumulator(x.dtype) != x.dtype]
        if not narrow:
            return kernel(*inputs, **attributes)
        result = kernel(*(x if x is None else x.astype(accumulator(x.dtype), copy=False) for x in inputs), **attributes)

        def rounded(y: Any) -> Any:
            return y.astype(narrow[0]) if y is not None and y.dtype == FLOAT32 else y

        return tuple(map(rounded, result)) if isinstance(result, tuple) else rounded(result)

    return run
