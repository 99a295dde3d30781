"""The scan outputs of Loop and Scan: their types, and the arrays that they grow in."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime import limits
from opruntime.errors import Error
from opruntime.ir import Dim, TensorType, Value, dims, shapes
from opruntime.kernels import memory
from opruntime.ops.control.merging import symbolic_entries


class Stack:
    """One scan output, to which each iteration adds a row."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._count = capacity, 0
        self._rows = np.empty(0)

    def append(self, row: np.ndarray) -> None:
        if self._count and row.shape != self._rows.shape[1:]:
            before, now = shapes.describe(self._rows.shape[1:]), shapes.describe(row.shape)
            raise Error(f"a scan output must keep its shape, but went from {before} to {now}")
        if self._count == len(self._rows):
            self._grow(row)
        self._rows[self._count, ...] = row
        self._count += 1

    def _grow(self, row: np.ndarray) -> None:
        memory.check_size((self._count + 1, *row.shape), row.dtype)
        capacity = min(max(self._capacity, 2 * self._count), limits.tensor_bytes // max(row.nbytes, 1))
        rows = memory.empty((capacity, *row.shape), row.dtype)
        if self._count:
            rows[: self._count] = self._rows
        self._rows = rows

    def array(self) -> np.ndarray:
        return self._rows[: self._count]


class Rows:
    """The types of the rows of a node's scan outputs.

    With no iteration there is no row to take a shape from, so a size is kept only if the node's inputs tell it.
    """

    def __init__(self, rows: Sequence[Value], inputs: Sequence[Value | None], earlier: "Rows | None") -> None:
        """`earlier` is what the node knew before it was retyped, as by a plan that takes no two sizes to be equal."""
        self._places: dict[Dim, tuple[int, int, bool]] = {}
        """For each size: an input, an index, and whether that is into its entries rather than its shape."""
        for position, value in enumerate(inputs):
            if value is not None and value.has_rank:
                self._places.update({size: (position, i, True) for i, size in enumerate(symbolic_entries(value))})
                self._places.update({size: (position, axis, False) for axis, size in enumerate(value.dims)})
        symbols = set(map(dims.as_symbol, self._places))

        def told(size: Dim) -> Dim | None:
            return size if size in self._places or dims.symbols(size) <= symbols else None

        self.types = [TensorType(row.dtype, map(told, row.dims) if row.has_rank else None) for row in rows]
        is_open = any(told(size) is None for row in self.types for size in row.dims or ())
        self._earlier = earlier if is_open else None

    def stacked_types(self, length: Dim, axes: Sequence[int]) -> list[TensorType]:
        stacked = []
        for row, axis in zip(self.types, axes):
            sizes = None if row.dims is None else list(row.dims)
            if sizes is not None:
                sizes.insert(shapes.axis_index(axis, len(sizes) + 1), length)
            stacked.append(TensorType(row.dtype, sizes))
        return stacked

    def no_rows(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        """The scan outputs after no iteration. A size that only an iteration could tell is 0."""
        told = {
            size: int(inputs[position].flat[index] if is_entry else inputs[position].shape[index])
            for size, (position, index, is_entry) in self._places.items()
        }
        symbols = {symbol: number for size, number in told.items() if (symbol := dims.as_symbol(size))}

        def evaluate(size: Dim, otherwise: int) -> int:
            if dims.symbols(size) <= symbols.keys():
                return max(dims.evaluate(size, symbols), 0)
            return told.get(size, otherwise)

        earlier = [row.shape[1:] for row in self._earlier.no_rows(inputs)] if self._earlier else []
        return [
            np.empty((0, *map(evaluate, row.dims or (), itertools.chain(known, itertools.repeat(0)))), row.dtype)
            for row, known in zip(self.types, itertools.chain(earlier, itertools.repeat(())))
        ]

    def __repr__(self) -> str:
        return f"[{', '.join(map(str, self.types))}]"
