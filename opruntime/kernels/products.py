"""Matrix products of every dtype."""

import numpy as np

from opruntime.kernels import blas, memory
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


@widened
def grouped_matmul(x: np.ndarray, weights: np.ndarray, groups: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    """y[m, s] = x[m] @ weights[groups[m, s]] + bias[groups[m, s]], as one product for each group in use."""
    y = memory.empty((*groups.shape, weights.shape[2]), x.dtype)
    for group in np.unique(groups):
        rows, selections = np.nonzero(groups == group)
        product = blas.matmul(x[rows], weights[group])
        y[rows, selections] = product if bias is None else product + bias[group]
    return y
