"""Finding many values at once in a fixed list of keys."""

import itertools

import numpy as np

_LARGEST_TABLE = 1 << 16  # integer keys below this are found by indexing instead of searching


class KeyIndex:
    """Calling it gives each value's position among the keys, or -1. The last of equal keys wins, and NaN finds NaN."""

    def __init__(self, keys: np.ndarray) -> None:
        self._by_text = dict(zip(keys.tolist(), itertools.count())) if keys.dtype.kind == "O" else None
        if self._by_text is None:
            self._order = np.argsort(keys, kind="stable")
            self._sorted = keys[self._order]
        self._by_number = None
        if keys.dtype.kind == "i" and keys.size and keys.min() >= 0 and keys.max() < _LARGEST_TABLE:
            self._by_number = np.full(int(keys.max()) + 2, -1)  # the last entry is for every other value
            self._by_number.put(keys, np.arange(keys.size))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if self._by_text is not None:
            positions = map(self._by_text.get, values.ravel().tolist(), itertools.repeat(-1))
            return np.fromiter(positions, np.intp, values.size).reshape(values.shape)
        if self._by_number is not None and values.dtype == np.int64:
            return np.asarray(self._by_number[values.clip(-1, len(self._by_number) - 1)])
        if not self._sorted.size:
            return np.full(values.shape, -1)
        places = np.searchsorted(self._sorted, values, side="right") - 1
        nearest = self._sorted[places]
        return np.where((nearest == values) | (np.isnan(nearest) & np.isnan(values)), self._order[places], -1)
