"""What padding, pooling and unfolding do along one axis: which source cells each target cell is made from.

Sizes may be symbolic while a plan is made. The methods are called once they are numbers.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opruntime.codegen.schedules import (
    Recipe,
)
from opruntime.kernels.geometry import Window
from opruntime.kernels.padding import source_cells
from opruntime.kernels.pooling import counted_taps


class Links(NamedTuple):
    """One entry for each pair of a target and a source that it is made from."""

    targets: np.ndarray
    sources: np.ndarray
    weights: np.ndarray


class Interior(NamedTuple):
    """The targets in [start, stop) repeat one pattern: moving on by `targets` of them moves on by `sources` cells."""

    start: int
    stop: int
    targets: int = 1
    sources: int = 1


class AxisMap(ABC):
    """Subclasses are frozen dataclasses. A cell holds the `inner` elements of all the later axes."""

    @property
    @abstractmethod
    def lengths(self) -> tuple[Any, Any]:
        """The number of source cells, and of target cells."""

    @property
    @abstractmethod
    def interior(self) -> Interior: ...

    @abstractmethod
    def links(self, start: int, stop: int, step: int) -> Links:
        """For these targets, counted from `start`. Sources are offsets, given that cells are `step` elements apart."""

    def divisors(self, start: int, stop: int) -> np.ndarray:
        return np.ones(stop - start)

    def widths(self, inner: Any) -> tuple[Any, Any]:
        """The elements in a source cell, and in a target cell."""
        return inner, inner

    def within(self, elements: np.ndarray, inner: int) -> np.ndarray:
        """What these elements of a target cell add to the offset of each of its sources."""
        return elements

    @property
    def usual_taps(self) -> int:
        """The number of sources that most targets have."""
        return 1

    @property
    def is_identity(self) -> bool:
        return False

    @property
    def overlaps(self) -> bool:
        """Whether most source cells go into several targets."""
        return False

    @property
    def interleaves(self) -> bool:
        """Whether `within` moves elements."""
        return False


def _links_where(present: np.ndarray, sources: np.ndarray) -> Links:
    """From arrays of [target, tap]."""
    targets = np.nonzero(present)[0]
    return Links(targets, sources[present], np.ones(len(targets)))


@dataclass(frozen=True)
class Padding(AxisMap):
    length: Any
    begin: Any = 0
    end: Any = 0
    mode: str = "constant"

    @property
    def lengths(self) -> tuple[Any, Any]:
        return self.length, self.length + self.begin + self.end

    @property
    def is_identity(self) -> bool:
        return self.begin == self.end == 0

    @property
    def interior(self) -> Interior:
        return Interior(self.begin, self.begin + self.length)

    def links(self, start: int, stop: int, step: int) -> Links:
        cells = self._cells(np.arange(start, stop))
        return _links_where((cells >= 0) & (cells < self.length), cells * step)

    def _cells(self, padded: np.ndarray) -> np.ndarray:
        return source_cells(self.length, self.begin, self.end, self.mode, padded)


class Unpadding(Padding):
    """The adjoint of Padding."""

    @property
    def lengths(self) -> tuple[Any, Any]:
        return super().lengths[::-1]

    @property
    def interior(self) -> Interior:
        margin = 1 + abs(self.begin) + abs(self.end)  # no border is copied from further in
        return Interior(margin, self.length - margin)

    def links(self, start: int, stop: int, step: int) -> Links:
        total = self.lengths[0]
        runs = ((0, self.begin), (start + self.begin, stop + self.begin), (self.begin + self.length, total))
        padded = np.concatenate([np.arange(max(low, 0), min(high, total)) for low, high in runs])
        cells = self._cells(padded)
        wanted = (cells >= start) & (cells < stop)
        return Links(cells[wanted] - start, padded[wanted] * step, np.ones(wanted.sum()))


@dataclass(frozen=True)
class Sliding(Window, AxisMap):
    """Each target takes in a window."""

    include_pad: int | None = None
    """Whether padding counts toward a window's divisor. With None, every divisor is 1."""

    @property
    def lengths(self) -> tuple[Any, Any]:
        return self.length, self.count

    @property
    def usual_taps(self) -> int:
        return self.size

    @property
    def is_identity(self) -> bool:
        return self.size == self.stride == 1 and self.begin == self.end == 0

    @property
    def overlaps(self) -> bool:
        return self.size > self.stride

    @property
    def interior(self) -> Interior:
        stop = (self.length + self.begin - self.span) // self.stride + 1
        return Interior(-(-self.begin // self.stride), stop, 1, self.stride)

    def links(self, start: int, stop: int, step: int) -> Links:
        cells = np.arange(start, stop)[:, None] * self.stride - self.begin + np.arange(self.size) * self.dilation
        return _links_where((cells >= 0) & (cells < self.length), cells * step)

    def divisors(self, start: int, stop: int) -> np.ndarray:
        return self._divisors_of(np.arange(start, stop))

    def _divisors_of(self, windows: np.ndarray) -> np.ndarray:
        if self.include_pad is None:
            return np.ones(len(windows))
        return np.maximum(counted_taps(self, self.include_pad, windows), 1).astype(np.float64)


class Divisors(Recipe):
    axis: Sliding

    def make(self) -> np.ndarray:
        return self.axis.divisors(0, self.axis.count)


class Spreading(Sliding):
    """The adjoint of Sliding: each target takes its share of every window that holds it."""

    @property
    def lengths(self) -> tuple[Any, Any]:
        return self.count, self.length

    @property
    def usual_taps(self) -> int:
        return min(self.size, -(-self.span // self.stride))

    @property
    def interior(self) -> Interior:
        first, last = (window * self.stride - self.begin for window in super().interior[:2])
        return Interior(first + self.span, last, self.stride, 1)

    def links(self, start: int, stop: int, step: int) -> Links:
        targets, windows, _ = self._holders(start, stop)
        return Links(targets, windows * step, 1 / self._divisors_of(windows))

    def _holders(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each target, once for each window that holds it, with that window and its place there."""
        reached = np.arange(start, stop)[:, None] + self.begin
        windows = reached // self.stride - np.arange(-(-self.span // self.stride))
        taps, gaps = np.divmod(reached - windows * self.stride, self.dilation)
        holds = (windows >= 0) & (windows < self.count) & (taps < self.size) & (gaps == 0)
        return np.nonzero(holds)[0], windows[holds], taps[holds]


class Unfolding(Sliding):
    """A target cell holds a whole window, with the taps innermost. Only for a map's last axis."""

    is_identity = False
    interleaves = True

    def links(self, start: int, stop: int, step: int) -> Links:
        windows = np.arange(start, stop)
        return Links(windows - start, windows * self.stride * step, np.ones(len(windows)))

    def widths(self, inner: Any) -> tuple[Any, Any]:
        return inner, inner * self.size

    def within(self, elements: np.ndarray, inner: int) -> np.ndarray:
        return elements % self.size * inner + elements // self.size


@dataclass(frozen=True)
class Folding(Spreading):
    """The adjoint of Unfolding. Unless it `interleaves`, a source cell holds its taps outermost."""

    interleaves: bool = True
    is_identity = False

    def links(self, start: int, stop: int, step: int) -> Links:
        targets, windows, taps = self._holders(start, stop)
        tap_step = 1 if self.interleaves else step // self.size
        return Links(targets, windows * step + taps * tap_step, np.ones(len(targets)))

    def widths(self, inner: Any) -> tuple[Any, Any]:
        return inner * self.size, inner

    def within(self, elements: np.ndarray, inner: int) -> np.ndarray:
        return elements * self.size if self.interleaves else elements


@dataclass(frozen=True)
class Plane(AxisMap):
    """Two neighbouring axes as one, so that vectors run on across the ends of short rows."""

    rows: AxisMap
    columns: AxisMap

    @property
    def lengths(self) -> tuple[Any, Any]:
        (source_rows, rows), (source_columns, columns) = self.rows.lengths, self.columns.lengths
        return source_rows * source_columns, rows * columns

    @property
    def interior(self) -> Interior:
        return Interior(0, 0)

    def links(self, start: int, stop: int, step: int) -> Links:
        source_columns, columns = self.columns.lengths
        down = self.rows.links(0, self.rows.lengths[1], step * source_columns)
        across = self.columns.links(0, columns, step)
        targets = np.add.outer(down.targets * columns, across.targets)
        wanted = (targets >= start) & (targets < stop)
        sources, weights = np.add.outer(down.sources, across.sources), np.outer(down.weights, across.weights)
        return Links(targets[wanted] - start, sources[wanted], weights[wanted])

    def divisors(self, start: int, stop: int) -> np.ndarray:
        down, across = (axis.divisors(0, axis.lengths[1]) for axis in (self.rows, self.columns))
        return np.outer(down, across).ravel()[start:stop]
