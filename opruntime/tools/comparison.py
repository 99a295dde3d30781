"""How far apart two values are, and whether one holds a NaN."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from opruntime.ir import types
from opruntime.tools.tensor_files import flattened, portable


def has_nan(data: Any) -> bool:
    return any(_is_inexact(array) and np.isnan(array).any() for _, array in flattened("", data))


def distance(actual: Any, expected: Any) -> float:
    """The largest difference as a share of the largest expected entry, less the rounding of a narrow float.

    It is infinite where shapes, integers, strings, NaNs or infinities disagree.
    """
    ours, theirs = dict(flattened("", actual)), dict(flattened("", expected))
    if ours.keys() != theirs.keys():
        return math.inf
    return max((_array_distance(ours[key], theirs[key]) for key in ours), default=0.0)


def _array_distance(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape or _is_inexact(actual) != _is_inexact(expected):
        return math.inf
    if not _is_inexact(expected):
        return 0.0 if np.array_equal(portable(actual), portable(expected)) else math.inf
    rounding = float(ml_dtypes.finfo(expected.dtype).eps) if expected.dtype.itemsize <= 2 else 0.0
    actual, expected = portable(actual), portable(expected)
    finite = np.isfinite(expected)
    if not np.isfinite(actual[finite]).all() or not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    wide = expected[finite].astype(np.result_type(expected, np.float64))
    largest = float(np.abs(actual[finite] - wide).max(initial=0))
    return max(largest / float(np.abs(wide).max() or 1) - rounding, 0.0) if largest else 0.0


def describe_difference(actual: Any, expected: Any) -> str:
    """The difference in words, to follow a value's name."""
    if isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
        if actual.shape != expected.shape:
            return f"has shape {list(actual.shape)}, not {list(expected.shape)}"
        if _is_inexact(actual) != _is_inexact(expected):
            return f"is {actual.dtype}, not {expected.dtype}"
        if not _is_inexact(expected):
            return f"differs in {np.count_nonzero(portable(actual) != portable(expected)):,} of {actual.size:,} entries"
        if math.isinf(distance(actual, expected)):
            return "has NaN or infinity in other places"
    error = distance(actual, expected)
    return "differs" if math.isinf(error) else f"differs by {error:.1e} of its largest entry"


def _is_inexact(array: np.ndarray) -> bool:
    return types.is_float(array.dtype) or array.dtype.kind == "c"
