"""The data of a 2-bit or 4-bit weight as files hold it, since NumPy takes a byte for each value."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

FEWEST_PACKED = 1 << 13  # values; a smaller array is not worth keeping packed


@dataclass(frozen=True, eq=False)
class PackedArray:
    """It may be a constant's `contents`. `np.asarray` unpacks it, afresh each time."""

    data: np.ndarray
    """A vector of bytes, with the first value of each lowest."""
    dtype: np.dtype
    shape: tuple[int, ...]
    bits: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = np.empty((self.data.size, 8 // self.bits), np.uint8)
        for place in range(8 // self.bits):
            values[:, place] = self.data >> place * self.bits & (1 << self.bits) - 1
        array = values.ravel()[: self.size].view(self.dtype).reshape(self.shape)
        array = array if dtype is None else array.astype(dtype, copy=False)
        array.flags.writeable = bool(copy)
        return array


def stored(contents: np.ndarray | PackedArray) -> np.ndarray:
    """The memory that holds it."""
    return contents.data if isinstance(contents, PackedArray) else contents
