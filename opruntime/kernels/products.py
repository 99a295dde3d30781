"""Matrix products of every dtype."""

import numpy as np

from opruntime.kernels import blas
from opruntime.kernels.precision import widened

_EXACT_IN_FLOAT64 = 2**53


@widened
def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`np.matmul`. Integers go through BLAS, which is many times faster, when no partial sum could be rounded."""
    if a.dtype.kind in "iu" and _magnitude(a) * _magnitude(b) * a.shape[-1] <= _EXACT_IN_FLOAT64:
        return blas.matmul(a.astype(np.float64), b.astype(np.float64)).astype(np.int64).astype(a.dtype, copy=False)
    return blas.matmul(a, b)


def _magnitude(x: np.ndarray) -> int:
    return max(int(x.max(initial=0)), -int(x.min(initial=0)))
