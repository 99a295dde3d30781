"""Writing new rows into a cache, from a place that each batch entry is given in a run."""

from collections.abc import Sequence

import numpy as np

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.language import I64
from opruntime.codegen.schedules import own_units


class WriteRowsArguments(Arguments[S, P]):
    cache: P
    update: P
    """Both are contiguous along their last axis, which is not the sequence's."""
    starts: P
    shape: Sequence[S]
    """The update's."""
    length: S


class WriteRows(Kernel):
    """A unit is one run along the last axis. Rows that would not all fit are a fault, and none of them is written."""

    dtype: np.dtype
    rank: int
    axis: int
    is_circular: bool
    reads_all = False

    def emit(self, k: Task) -> None:
        args, lanes = k.arguments(WriteRowsArguments), k.machine.lanes(self.dtype)
        *outer, width = args.shape[: self.rank]
        with k.walk(*own_units(k), outer) as (_, coordinates):
            start, length, places = (
                args.starts.of(I64)[coordinates[0] * args.starts.strides[0]],
                args.length,
                coordinates[:],
            )
            if self.is_circular:
                start = k.select(start < 0, length - 1 - ~start % length, start % length)
                fits, places[self.axis] = start.within(length), (start + coordinates[self.axis]) % length
            else:
                fits, places[self.axis] = start.within(length - outer[self.axis] + 1), start + coordinates[self.axis]
                k.fault(~fits)
            source = args.update.of(self.dtype) + k.dot(coordinates, args.update.strides[: self.rank - 1])
            target = args.cache.of(self.dtype) + k.dot(places, args.cache.strides[: self.rank - 1])
            with k.when(fits):
                k.vectors(0, width, lanes, lambda at, mask: (target + at).store((source + at).load(lanes, mask), mask))
