"""How a plan names the arrays that are known before a run, without holding them."""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.kernels import memory
from opruntime.lazy import cached_property

_LARGEST_LITERAL = 64
"""Bytes. A constant this small is a number or a shape, and is written into the plan."""


class Constant(NamedTuple):
    """A strided view of some memory. `offset` and `strides` count bytes."""

    source: int | str | bytes | tuple[Any, ...]
    """The number of one of the model's weights, the digest of memory that folding made, or the bytes or strings."""
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize + sum((n - 1) * abs(step) for n, step in zip(self.shape, self.strides) if n)


class Packed(NamedTuple):
    """A buffer that one of the plan's setup launches fills, such as a weight in the matrix tile's layout."""

    nbytes: int
    launch: int


class Constants:
    """Turns arrays into `Constant`s and back. What is not a view of a weight is kept in `folded`, by its digest."""

    def __init__(self, weights: Sequence[np.ndarray], folded: dict[str, np.ndarray] | None = None) -> None:
        self._weights, self.folded = weights, {} if folded is None else folded
        self._digests: dict[tuple[int, int], tuple[str, np.ndarray]] = {}

    def describe(self, array: np.ndarray) -> Constant:
        if array.dtype.hasobject:
            return Constant(tuple(array.flat), array.dtype, array.shape, ())
        if array.nbytes <= _LARGEST_LITERAL and array.flags.c_contiguous:
            return Constant(array.tobytes(), array.dtype, array.shape, array.strides)
        first = array.ctypes.data
        start, end = np.lib.array_utils.byte_bounds(array)
        weight_start, weight_end, number = self._extents[bisect.bisect(self._extents, (start + 1,)) - 1]
        if end <= weight_end:
            return Constant(number, array.dtype, array.shape, array.strides, first - weight_start)
        if (start, end) not in self._digests:  # the array is kept too, so that no other takes its address
            own = memory.of(array)
            digest = hashlib.sha256(own.data).hexdigest()
            self._digests[start, end] = digest, array
            self.folded.setdefault(digest, own)
        return Constant(self._digests[start, end][0], array.dtype, array.shape, array.strides, first - start)

    def array(self, constant: Constant) -> np.ndarray:
        """Read-only."""
        source, dtype, shape, strides, offset = constant
        if isinstance(source, tuple):
            array = np.array(source, dtype).reshape(shape)
        else:
            held: Any = source
            if not isinstance(source, bytes):
                held = self.folded[source] if isinstance(source, str) else memory.of(self._weights[source])
            array = np.ndarray(shape, dtype, held, offset, strides)
        array.flags.writeable = False
        return array

    @cached_property
    def _extents(self) -> list[tuple[int, int, int]]:
        """Where the weights lie, in order. One with gaps is left out, since the gaps are not its own."""
        extents = [(0, 0, -1)]
        for number, weight in enumerate(self._weights):
            if weight.nbytes > _LARGEST_LITERAL and not weight.dtype.hasobject:
                start, end = np.lib.array_utils.byte_bounds(weight)
                extents += [(start, end, number)] * (end - start <= weight.nbytes)
        return sorted(extents)
