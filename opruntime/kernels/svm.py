"""Support vector machines: kernel values, and class probabilities from those of each pair of classes."""

from collections.abc import Sequence

import numpy as np

from opruntime.ir.types import FLOAT32, FLOAT64
from opruntime.kernels import blas, memory
from opruntime.kernels.pool import parallel_for

_BLOCK = 1 << 16  # kernel values computed together
_SUREST = 1e-7  # LIBSVM keeps a pair's probability this far from 0 and 1


class DecisionFunction:
    """Calling it gives kernel(x, vectors) @ coefficients + offsets. With no coefficients, it skips that product."""

    def __init__(
        self,
        kernel: str,
        parameters: Sequence[float],
        vectors: np.ndarray,
        coefficients: np.ndarray | None,
        offsets: np.ndarray,
    ) -> None:
        self._kernel, (self._gamma, self._shift, self._degree) = kernel, parameters
        # A squared distance from |x|² - 2x·v + |v|² cancels too many digits for float32.
        self._dtype = FLOAT64 if kernel == "RBF" else FLOAT32
        self._vectors = vectors.T.astype(self._dtype, order="C")
        self._squares = np.square(self._vectors).sum(axis=0)
        self._coefficients, self._offsets = coefficients, offsets

    def __call__(self, x: np.ndarray) -> np.ndarray:
        count = self._vectors.shape[1]
        out = memory.empty((len(x), count if self._coefficients is None else self._coefficients.shape[1]), FLOAT32)

        def decide(part: slice) -> None:
            values = self._kernel_values(x[part].astype(self._dtype, copy=False))
            out[part] = (values if self._coefficients is None else values @ self._coefficients) + self._offsets

        with blas.single_threaded():
            parallel_for(len(x), decide, 4 * len(x) * count, max(16, _BLOCK // count))
        return out

    def _kernel_values(self, x: np.ndarray) -> np.ndarray:
        products = x @ self._vectors
        if self._kernel == "LINEAR":
            return products
        if self._kernel == "RBF":
            products *= -2
            products += self._squares
            products += np.square(x).sum(axis=1, keepdims=True)
            return np.exp(products.astype(FLOAT32) * -self._gamma)
        products = products * self._gamma + self._shift
        if self._kernel == "SIGMOID":
            return np.tanh(products)
        return products * products * products if self._degree == 3 else products**self._degree


def couple(pairwise: np.ndarray, classes: int) -> np.ndarray:
    """Class probabilities from the [rows, pairs] chances that each pair's first class beats its second.

    This is the second method of Wu, Lin and Weng (2004). It stops as early as LIBSVM does, to give the same numbers.
    """
    first, second = np.triu_indices(classes, 1)
    beats = memory.zeros((classes, classes, len(pairwise)), FLOAT32)
    beats[first, second] = pairwise.T.clip(_SUREST, 1 - _SUREST)
    beats[second, first] = 1 - beats[first, second]
    q = -beats * beats.swapaxes(0, 1)
    q[np.diag_indices(classes)] = np.square(beats).sum(axis=0)

    out = np.empty((len(pairwise), classes), FLOAT32)
    p, rows = np.full(out.shape[::-1], 1 / classes, FLOAT32), np.arange(len(out))
    for _ in range(100):
        qp = (q * p).sum(axis=1)
        pqp = (p * qp).sum(axis=0)
        unsettled = np.abs(qp - pqp).max(axis=0) >= 0.005 / classes
        if not unsettled.all():
            out[rows] = p.T
            rows, p, q, qp, pqp = (each.compress(unsettled, axis=-1) for each in (rows, p, q, qp, pqp))
        if not rows.size:
            break
        for i in range(classes):
            step = (pqp - qp[i]) / q[i, i]
            pqp = (pqp + step * (step * q[i, i] + 2 * qp[i])) / np.square(1 + step)
            qp = (qp + step * q[i]) / (1 + step)
            p[i] += step
            p /= 1 + step
    out[rows] = p.T
    return out
