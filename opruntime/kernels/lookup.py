"""Finding many values at once in a fixed list of keys."""

import itertools

import numpy as np


class KeyIndex:
    """Calling it gives each value's position among the keys, or -1. The last of equal keys wins, and NaN finds NaN."""

    def __init__(self, keys: np.ndarray) -> None:
        self._by_text = dict(zip(keys.tolist(), itertools.count())) if keys.dtype.kind == "O" else None
        if self._by_text is None:
            self._order = np.argsort(keys, kind="stable")
            self._sorted = keys[self._order]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if self._by_text is not None:
            positions = map(self._by_text.get, values.ravel().tolist(), itertools.repeat(-1))
            return np.fromiter(positions, np.intp, values.size).reshape(values.shape)
        if not self._sorted.size:
            return np.full(values.shape, -1)
        places = np.searchsorted(self._sorted, values, side="right") - 1
        nearest = self._sorted[places]
        return np.where((nearest == values) | (np.isnan(nearest) & np.isnan(values)), self._order[places], -1)
