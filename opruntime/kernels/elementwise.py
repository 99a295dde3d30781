"""Elementwise functions on arrays of any size, and those that NumPy lacks or defines otherwise than ONNX.

A function here has a ufunc's signature, `function(*arrays, out=None)`; `threaded` makes a kernel of one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.kernels import memory
from opruntime.kernels.pool import parallel_for
from opruntime.kernels.precision import accumulator

LARGE = 1 << 15  # elements from which a recycled buffer repays the cost of setting it up
BLOCK = 1 << 16  # elements in one step of a formula, so that its temporaries stay in cache

Function = Callable[..., Any]


def threaded(function: Function, dtype: Any = None, like: int = 0) -> Function:
    """The kernel that broadcasts its inputs through `function`. Its output has `dtype`, or that of input `like`."""

    def kernel(*arrays: np.ndarray) -> np.ndarray:
        extent: Any = arrays[0] if len(arrays) == 1 else np.broadcast(*arrays)
        if extent.size < LARGE:
            return np.asarray(function(*arrays))
        return _in_parts(function, arrays, memory.empty(extent.shape, dtype or arrays[like].dtype))

    return kernel


def formula(function: Function) -> Function:
    """The kernel of `function(*arrays, **attributes)`, an expression that narrow floats evaluate in float32."""

    def kernel(*arrays: np.ndarray, **attributes: Any) -> np.ndarray:
        dtype = arrays[0].dtype

        def evaluate(*parts: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
            result = function(*(x.astype(accumulator(x.dtype), copy=False) for x in parts), **attributes)
            return store(np.asarray(result, dtype), out)

        return threaded(evaluate)(*arrays)

    return kernel


def store(result: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    """The last step of a function that cannot compute straight into `out`."""
    if out is None:
        return result
    out[...] = result
    return out


def _in_parts(function: Function, arrays: Sequence[np.ndarray], out: np.ndarray) -> np.ndarray:
    if all(x.size == 1 or (x.size == out.size and x.flags.c_contiguous) for x in arrays):
        target = out.reshape(-1)
        operands = [x.reshape(() if x.size == 1 else -1) for x in arrays]
    else:
        # An outer axis keeps NumPy's inner loops long.
        axis = next((i for i, size in enumerate(out.shape) if size >= 4), int(np.argmax(out.shape)))
        target = out.swapaxes(0, axis)
        operands = [x.reshape(()) if x.size == 1 else np.broadcast_to(x, out.shape).swapaxes(0, axis) for x in arrays]

    def compute(part: slice) -> None:
        function(*(x[part] if x.ndim else x for x in operands), out=target[part])

    chunk = None if isinstance(function, np.ufunc) else max(1, BLOCK * len(target) // out.size)
    parallel_for(len(target), compute, out.size, chunk)
    return out


def divide_toward_zero(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Integer division as in C. Division by zero gives zero, and the one quotient that overflows wraps."""
    return np.floor_divide(np.subtract(a, np.fmod(a, b)), b, out=out)


def power(base: np.ndarray, exponent: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """base ** exponent in the base's dtype, whatever the exponent's is."""
    if base.dtype.kind == "i" and exponent.dtype.kind in "iu":
        return store(_integer_power(base, exponent), out)
    if exponent.ndim == 0 and base.dtype.kind == "f" and base.itemsize >= 4:
        if exponent == 2:
            return np.square(base, out=out)
        if exponent == 3:
            return np.multiply(np.square(base), base, out=out)
    if exponent.size == 1 and exponent.item() == 0.5 and base.dtype.kind not in "iu":
        # NumPy may take a square root instead, which keeps the sign of -0 and makes NaN of -inf.
        base = np.where(base + base == base, np.abs(base), base) if not (base > 0).all() else base
    if base.dtype == exponent.dtype:
        return np.power(base, exponent, out=out)
    return store(np.power(base.astype(np.float64), exponent.astype(np.float64)).astype(base.dtype), out)


def _integer_power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    # Unsigned arithmetic wraps as signed does, and keeps the parity of a negative exponent, all that ±1 needs.
    wrapped = np.power(base.astype(np.uint64), exponent.astype(np.uint64)).astype(base.dtype)
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, wrapped)


def where(condition: np.ndarray, x: np.ndarray, y: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    if out is None or out.dtype.hasobject or out.itemsize > 8:
        return store(np.where(condition, x, y), out)
    # Choosing by arithmetic on the bits has no branch to mispredict, which is most of np.where's time.
    bits = np.dtype(f"u{out.itemsize}")
    np.multiply(x.view(bits) ^ y.view(bits), condition, out=out.view(bits))
    np.bitwise_xor(out.view(bits), y.view(bits), out=out.view(bits))
    return out


def clip(x: np.ndarray, low: np.ndarray, high: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    if x.dtype.kind in "fiu":
        return x.clip(low, high, out)
    return np.minimum(np.maximum(x, low, out=out), high, out=out)


def relu(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    if out is not None and x.dtype.kind == "f":
        return x.clip(0, np.inf, out)  # faster than np.maximum against a scalar
    return np.maximum(x, x.dtype.type(0), out=out)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def erf(x: np.ndarray) -> np.ndarray:
    import scipy.special

    return scipy.special.erf(x)
