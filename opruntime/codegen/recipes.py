"""The general recipes. One that only serves some kernel lies beside it in `kinds`."""

import numpy as np

from opruntime.codegen.language import I64
from opruntime.codegen.schedules import Count, Recipe


class Filled(Recipe):
    count: Count
    value: float
    dtype: np.dtype

    def make(self) -> np.ndarray:
        return np.full(self.count, self.value, self.dtype)


class Progression(Recipe):
    count: Count
    start: Count | float
    delta: float
    dtype: np.dtype

    def make(self) -> np.ndarray:
        wide = self.dtype if self.dtype.kind == "f" else I64
        return np.arange(self.count, dtype=wide) * wide.type(self.delta) + wide.type(self.start)


class FirstEntries(Recipe):
    """A mask that holds for the first `count` of `length` entries."""

    length: Count
    count: Count

    def make(self) -> np.ndarray:
        return np.arange(self.length) < self.count


class Listed(Recipe):
    """A small tensor whose entries are sizes."""

    entries: tuple[Count, ...]
    shape: tuple[Count, ...]

    def make(self) -> np.ndarray:
        return np.array(self.entries).reshape(self.shape)
