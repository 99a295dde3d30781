"""Walking a data set: arrays of examples, which are cut into batches, or any iterable of batches."""

import dataclasses
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np

from opruntime.errors import Error
from opruntime.training.checkpoint import Position
from opruntime.training.objective import Objective


class Batch(NamedTuple):
    feeds: dict[str, Any]
    examples: int
    """Of all ranks, where they share a batch out."""
    done: int
    """How far the epoch has come with it, in the data set's own unit."""


class Examples:
    """Examples along the first axis of arrays. All ranks have the same, and share out each batch."""

    def __init__(self, objective: Objective, data: Any, size: int, shuffle: bool, rank: int, ranks: int) -> None:
        self._arrays = {name: np.asarray(array) for name, array in objective.named(data).items()}
        lengths = {name: len(array) for name, array in self._arrays.items() if array.ndim}
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            raise Error(f"every array needs the same number of examples, and at least one, but they have {lengths}")
        objective.feeds(self._arrays)  # a bad label is refused before the first step
        self.length: int | None = max(lengths.values())
        self._size, self._shuffle, self._rank, self._ranks = size, shuffle, rank, ranks

    def epoch(self, start: Position) -> Iterator[Batch]:
        length = self.length or 0
        if start.rows >= length:
            raise Error(f"the interrupted fit had done {start.rows} examples, and there are {length}")
        rng = np.random.default_rng([start.seed, start.epochs])
        order = rng.permutation(length) if self._shuffle else np.arange(length)
        for first in range(start.rows, length, self._size):
            rows = order[first : first + self._size]
            own = np.array_split(rows, self._ranks)[self._rank]
            feeds = {name: array[own] if array.ndim else array for name, array in self._arrays.items()}
            yield Batch(feeds, len(rows), first + len(rows))

    def moved(self, position: Position, done: int) -> Position:
        return next_epoch(position) if done == self.length else dataclasses.replace(position, rows=done)


class Batches:
    """Batches as they come. Each rank has its own."""

    def __init__(self, objective: Objective, data: Any, passes: int) -> None:
        if isinstance(data, str | bytes | np.ndarray) or not (
            isinstance(data, Iterable) or hasattr(data, "__getitem__")
        ):
            raise Error(
                f"data is a dict from input name to array, or an iterable of batches, not {type(data).__name__}"
            )
        if passes > 1 and isinstance(data, Iterator):
            raise Error("a generator or other iterator is used up after one epoch; pass a list or a loader")
        self._objective, self._data = objective, data
        try:
            self.length = len(data) if isinstance(data, Sized) else None
        except TypeError:  # a DataLoader over a stream
            self.length = None

    def epoch(self, start: Position) -> Iterator[Batch]:
        done = 0
        for done, batch in enumerate(self._data, 1):
            if done > start.batches:
                feeds = self._objective.named(batch)
                yield Batch(feeds, next((len(data) for data in feeds.values() if np.ndim(data)), 1), done)
        if done < start.batches:
            raise Error(f"the interrupted fit had done {start.batches} batches, and there are {done}")
        if not done:
            raise Error("the data holds no batches")

    def moved(self, position: Position, done: int) -> Position:
        return dataclasses.replace(position, batches=done)


def next_epoch(position: Position) -> Position:
    return dataclasses.replace(
        position, rows=0, batches=0, epochs=position.epochs + 1, fit_epochs=position.fit_epochs + 1
    )
