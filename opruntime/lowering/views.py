"""Buffers, and strided views of them. Sizes, strides and offsets count elements, and may be symbolic."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.codegen.schedules import Recipe
from opruntime.ir import dims
from opruntime.ir.dims import Dim

_ORDINARY_SIZE = 1009


@functools.lru_cache(maxsize=256)
def magnitude(size: Dim) -> int:
    """A number that orders strides as they are ordered for ordinary sizes."""
    if isinstance(size, int):
        return abs(size)
    with contextlib.suppress(ZeroDivisionError):
        if value := dims.evaluate(size, dict.fromkeys(dims.symbols(size), _ORDINARY_SIZE)):
            return abs(value)
    # A difference of two sizes has cancelled, so it counts as an ordinary size itself.
    return max(abs(factor) * _ORDINARY_SIZE ** len(monomial) for monomial, factor in size.terms.items())


@dataclass(eq=False)
class Buffer:
    dtype: np.dtype
    size: Dim
    data: np.ndarray | None = None
    """A constant's memory: the model's own array, or one that the plan fills once."""
    is_constant: bool = False
    may_be_constant: bool = True
    recipe: Recipe | None = None
    """For a table that depends on a run's sizes."""

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize


@dataclass(slots=True)
class View:
    """An axis of size 1 always has stride 0, so that views of the same cells in the same order are equal.

    A view is never changed. It is not declared frozen, because that would make each one several times slower to make.
    """

    buffer: Buffer
    offset: Dim
    dims: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    read_as: np.dtype | None = None
    """The dtype of the view's elements, if it is wider than the buffer's."""

    def __hash__(self) -> int:
        return hash((self.buffer, self.offset, self.strides))

    @classmethod
    def dense(cls, buffer: Buffer, sizes: Sequence[Dim], order: Sequence[int] | None = None) -> View:
        """The whole buffer, with `order` listing the axes from the outermost in memory to the innermost."""
        sizes = tuple(sizes)
        return cls(buffer, 0, sizes, _dense_strides(sizes, None if order is None else tuple(order)))

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype if self.read_as is None else self.read_as

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> Dim:
        return dims.product(self.dims)

    @property
    def moving_axes(self) -> list[int]:
        """The axes along which the address changes, outermost in memory first."""
        return list(_moving_axes(self.strides))

    @property
    def order(self) -> list[int]:
        """All axes, outermost in memory first. Those that do not move keep their place.

        Of symbolic strides this is only a guess: choose a layout by it, but never rely on it.
        """
        moving = iter(self.moving_axes)
        return [axis if stride == 0 else next(moving) for axis, stride in enumerate(self.strides)]

    @property
    def is_broadcast(self) -> bool:
        """Whether some cell appears more than once."""
        return 0 in self.strides and any(stride == 0 and size != 1 for size, stride in zip(self.dims, self.strides))

    def is_whole(self, order: Sequence[int] | None = None) -> bool:
        """Whether this is all of its buffer, laid out densely in that order."""
        if self.offset != 0 or self.strides != View.dense(self.buffer, self.dims, order).strides:
            return False
        return self.size * (self.dtype.itemsize // self.buffer.dtype.itemsize) == self.buffer.size

    def is_unit(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.dims[axis] == 1

    def restride(self, sizes: Iterable[Dim], strides: Iterable[Dim], shift: Dim = 0) -> View:
        sizes = tuple(sizes)
        strides = tuple([0 if size == 1 else stride for size, stride in zip(sizes, strides)])
        return View(self.buffer, self.offset + shift, sizes, strides, self.read_as)

    def permute(self, axes: Iterable[int]) -> View:
        """The listed axes in that order. An axis that is left out stays at its first position."""
        return self.along(list(axes))

    def along(self, axes: Sequence[int | None]) -> View:
        """Like `permute`, where None is a new axis of size 1."""
        sizes = tuple([1 if axis is None else self.dims[axis] for axis in axes])
        strides = tuple([0 if axis is None else self.strides[axis] for axis in axes])
        return View(self.buffer, self.offset, sizes, strides, self.read_as)

    def reinterpret(self, dtype: np.dtype) -> View | None:
        """Neighbours along the last axis read as one element of a wider dtype, if they are sure to line up."""
        ratio = dtype.itemsize // self.dtype.itemsize
        scaled: list[Any] = [dims.exact_quotient(n, ratio) for n in (self.offset, self.dims[-1], *self.strides[:-1])]
        if self.strides[-1] != 1 or None in scaled:
            return None
        offset, count, *strides = scaled
        return View(self.buffer, offset, (), (), dtype).restride([*self.dims[:-1], count], [*strides, 1])

    def move_axis(self, source: int, target: int) -> View:
        axes = list(range(self.rank))
        axes.insert(target % self.rank, axes.pop(source))
        return self.permute(axes)

    def slice(self, axis: int, start: Dim, count: Dim, step: int = 1) -> View:
        sizes, strides = list(self.dims), list(self.strides)
        sizes[axis], strides[axis] = count, strides[axis] * step
        return self.restride(sizes, strides, start * self.strides[axis])

    def flip(self, axis: int) -> View:
        return self.slice(axis, self.dims[axis] - 1, self.dims[axis], -1)

    def split(self, axis: int, outer: Dim, inner: Dim) -> View:
        """One axis as two."""
        sizes, strides = list(self.dims), list(self.strides)
        sizes[axis : axis + 1], strides[axis : axis + 1] = (outer, inner), (strides[axis] * inner, strides[axis])
        return self.restride(sizes, strides)

    def reshape(self, sizes: Sequence[Dim]) -> View | None:
        """The same cells in row-major order under another shape of the same size, if strides can say it."""
        strides = reshaped_strides(self.dims, self.strides, sizes)
        return None if strides is None else self.restride(sizes, strides)


# A graph has few layouts, and arithmetic on symbolic sizes is slow.
@functools.lru_cache(maxsize=256)
def _dense_strides(sizes: tuple[Dim, ...], order: tuple[int, ...] | None) -> tuple[Dim, ...]:
    strides: list[Dim] = [0] * len(sizes)
    step: Dim = 1
    for axis in reversed(range(len(sizes)) if order is None else order):
        if sizes[axis] != 1:
            strides[axis], step = step, step * sizes[axis]
    return tuple(strides)


@functools.lru_cache(maxsize=256)
def _moving_axes(strides: tuple[Dim, ...]) -> tuple[int, ...]:
    moving = [axis for axis, stride in enumerate(strides) if stride != 0]
    return tuple(sorted(moving, key=lambda axis: -magnitude(strides[axis])))


def reshaped_strides(sizes: Sequence[Dim], strides: Sequence[Dim], new_sizes: Sequence[Dim]) -> list[Dim] | None:
    result: list[Dim] = [0] * len(new_sizes)
    for old, new in matching_runs(sizes, new_sizes):
        run = [axis for axis in old if sizes[axis] != 1]
        if any(strides[a] != strides[b] * sizes[b] for a, b in itertools.pairwise(run)):
            return None
        step = strides[run[-1]] if run else 0
        for axis in reversed(new):
            result[axis], step = step, step * new_sizes[axis]
    return result


def matching_runs(old: Sequence[Dim], new: Sequence[Dim]) -> list[tuple[range, range]]:
    """Cut two shapes of one size into runs of axes that hold equally many elements."""
    ends = {total: end for end, total in enumerate(itertools.accumulate(new[:-1], operator.mul), 1)}
    cuts = [(0, 0)]
    for end, total in enumerate(itertools.accumulate(old[:-1], operator.mul), 1):
        if ends.get(total, 0) > cuts[-1][1]:
            cuts.append((end, ends[total]))
    cuts.append((len(old), len(new)))
    return [(range(a, c), range(b, d)) for (a, b), (c, d) in itertools.pairwise(cuts)]


def merge_axes(sizes: Sequence[Dim], views: Sequence[View], axes: Iterable[int]) -> tuple[list[Dim], list[int]]:
    """The fewest axes that walk these ones in every view: their sizes, and the old axis whose stride each one takes."""
    merged: list[Dim] = []
    kept: list[int] = []
    layouts = {view.strides for view in views}
    for axis in axes:
        if sizes[axis] == 1:
            continue
        if kept and all(strides[kept[-1]] == strides[axis] * sizes[axis] for strides in layouts):
            merged[-1], kept[-1] = merged[-1] * sizes[axis], axis
        else:
            merged.append(sizes[axis])
            kept.append(axis)
    return merged, kept
