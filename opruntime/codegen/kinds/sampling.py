"""Reading an image between its cells: a weighted sum of the cells around places that only a run knows."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from opruntime.codegen.arguments import P, S
from opruntime.codegen.fusion import ARITHMETIC
from opruntime.codegen.kernel import Task
from opruntime.codegen.kinds.lookup import from_front
from opruntime.codegen.kinds.rows import Reader, RowArguments, RowKernel
from opruntime.codegen.language import BOOL, I32, I64, Expr, Pointer
from opruntime.kernels.grid_sampling import FARTHEST, in_cells, tap_weights

MOST_SAMPLES = 1024
"""Along one side of a region's bin. More is a fault."""


class Tap(NamedTuple):
    """A cell that is read. Its fields are scalars for one place, or vectors for several."""

    offset: Expr
    """An int32, which lies inside the image even if the tap does not."""
    is_inside: Expr
    weight: Expr


def _corners(axes: Sequence[Sequence[Tap]]) -> list[Tap]:
    """Every choice of one tap along each axis."""

    def join(a: Tap, b: Tap) -> Tap:
        return Tap(a.offset + b.offset, a.is_inside & b.is_inside, a.weight * b.weight)

    return [functools.reduce(join, choice) for choice in itertools.product(*axes)]


def _weighted_sum(values: Sequence[Expr], taps: Sequence[Tap], total: Expr | None = None) -> Expr:
    for value, tap in zip(values, taps):
        weight = tap.weight.to(value.dtype)
        total = value * weight if total is None else value.k.fma(value, weight, total)
    assert total is not None
    return total


class ImageArguments(RowArguments[S, P]):
    x: P
    """With the axes image, channel, and then the spatial ones."""
    lengths: Sequence[S]
    zeros: P
    """A row of channels, for the taps outside."""


def _channel_rows(k: Task, image: Pointer, taps: Sequence[Tap]) -> list[Pointer]:
    zeros = k.arguments(ImageArguments).zeros.of(image.dtype)
    return [k.select(tap.is_inside, image + tap.offset, zeros) for tap in taps]


class SampleArguments(ImageArguments[S, P]):
    places: Sequence[P]
    """One coordinate for each spatial axis, with strides over the space."""


class Sample(RowKernel):
    """GridSample, over [image, *points, channel] if x's channels are last, and else over [image, channel, *points]."""

    dtype: np.dtype
    place_dtype: np.dtype
    spatial: int
    channels_last: bool
    is_interleaved: bool
    """Whether a row's places lie together, each with its coordinates from the last axis to the first."""
    mode: str
    padding_mode: str
    align_corners: int
    normalized: int
    reads_all = False

    def reader(self, k: Task, coordinates: Sequence[Expr]) -> Reader:
        args, last, lanes = k.arguments(SampleArguments), self.rank - 1, self.lanes
        image = args.x.of(self.dtype) + coordinates[0] * args.x.strides[0]
        views = args.places[: self.spatial]
        places = [view.of(self.place_dtype) + k.dot(coordinates, view.strides[:last]) for view in views]
        if self.channels_last:
            taps = _corners([self._taps(k, place.load(), axis) for axis, place in enumerate(places)])
            rows = _channel_rows(k, image, taps)
            return lambda column, mask: _weighted_sum([(row + column).load(lanes, mask) for row in rows], taps)
        plane = image + coordinates[1] * args.x.strides[1]

        def read(column: Expr, mask: Expr | None) -> Expr:
            if self.is_interleaved and mask is None:
                together = (places[-1] + column * self.spatial).load(lanes * self.spatial)
                along = [
                    together.shuffle(range(i, together.lanes, self.spatial)) for i in reversed(range(self.spatial))
                ]
            else:
                columns = k.vector(range(lanes), I64) + column
                along = [place.gather(columns * view.strides[last], mask) for place, view in zip(places, views)]
            taps = _corners([self._taps(k, place, axis) for axis, place in enumerate(along)])
            return _weighted_sum([k.select(tap.is_inside, plane.gather(tap.offset), 0) for tap in taps], taps)

        return read

    def _taps(self, k: Task, place: Expr, axis: int) -> list[Tap]:
        args = k.arguments(SampleArguments)
        length, stride = args.lengths[axis].to(I32), args.x.strides[2 + axis].to(I32)
        if self.normalized:
            place = in_cells(place, length.to(place.dtype), self.align_corners)
        place = k.at_most(k.at_least(place, -FARTHEST), FARTHEST)
        before = k.math("roundeven" if self.mode == "nearest" else "floor", place)
        one = k.constant(1, place.dtype, place.lanes)
        taps = []
        for step, weight in ({0: one} if self.mode == "nearest" else tap_weights(place - before, self.mode)).items():
            cell = before.to(I32) + step
            if self.padding_mode == "reflection":
                period = k.at_least(2 * length - 2, 1) if self.align_corners else 2 * length
                cell = ARITHMETIC["modulo"](*k.alike(cell, period))
                cell = k.at_most(cell, period - int(not self.align_corners) - cell)
            is_inside = cell.within(length) if self.padding_mode == "zeros" else k.constant(True, BOOL, place.lanes)
            taps.append(Tap(k.at_most(k.at_least(cell, 0), length - 1) * stride, is_inside, weight))
        return taps


class RegionArguments(ImageArguments[S, P]):
    regions: P
    images: P | None
    """Both are dense."""
    image_count: S
    scale: P


class RegionKernel(RowKernel):
    """Its space is [region, bin down, bin across, channel]."""

    dtype: np.dtype
    channels_last: bool
    reads_all = False

    def _image(self, k: Task, number: Expr) -> Pointer:
        args = k.arguments(RegionArguments)
        return args.x.of(self.dtype) + from_front(k, number, args.image_count, wraps=False) * args.x.strides[0]

    def _read_taps(self, k: Task, image: Pointer, taps: Sequence[Tap], column: Expr, mask: Expr | None) -> list[Expr]:
        if self.channels_last:
            return [(row + column).load(self.lanes, mask) for row in _channel_rows(k, image, taps)]
        planes = (k.vector(range(self.lanes), I64) + column) * k.arguments(RegionArguments).x.strides[1]
        return [k.select(tap.is_inside, (image + tap.offset).gather(planes, mask), 0) for tap in taps]


class AlignRegions(RegionKernel):
    """RoiAlign."""

    mode: Literal["avg", "max"]
    is_centred: bool
    samples: int
    """Along each side of a bin. With 0 it is as many as the bin has cells."""

    def reader(self, k: Task, coordinates: Sequence[Expr]) -> Reader:
        args, (region, *bins) = k.arguments(RegionArguments), coordinates
        assert args.images is not None
        image = self._image(k, args.images.of(I64)[region])
        spans = [self._span(k, region, axis, bins[axis]) for axis in range(2)]
        is_empty = spans[0][2].equals(0) | spans[1][2].equals(0)

        def read(column: Expr, mask: Expr | None) -> Expr:
            total = k.variable(k.constant(0 if self.mode == "avg" else -np.inf, self.dtype, self.lanes))
            with k.nest([count for _, _, count in spans]) as samples:
                taps = _corners([self._taps(k, axis, samples[axis], *spans[axis]) for axis in range(2)])
                values = self._read_taps(k, image, taps, column, mask)
                if self.mode == "avg":
                    total.value = _weighted_sum(values, taps, total.value)
                else:
                    terms = map(operator.mul, values, [tap.weight for tap in taps])
                    total.value = functools.reduce(ARITHMETIC["maximum"], terms, total.value)
            return total.value if self.mode == "avg" else k.select(is_empty, 0, total.value)

        return read

    def _span(self, k: Task, region: Expr, axis: int, bin_: Expr) -> tuple[Expr, Expr, Expr]:
        """Where a bin starts along an axis, its length, and its number of samples."""
        args = k.arguments(RegionArguments)
        corners = args.regions.of(self.dtype) + (4 * region + 1 - axis)
        start, stop = (corners[at] * args.scale.of(self.dtype)[0] for at in (0, 2))
        is_valid = (k.math("fabs", start) <= FARTHEST) & (k.math("fabs", stop) <= FARTHEST)
        start, stop = start - 0.5 * self.is_centred, stop - 0.5 * self.is_centred
        step = (stop - start if self.is_centred else k.at_least(stop - start, 1)) / args.shape[1 + axis].to(self.dtype)
        count = k.index(self.samples) if self.samples else k.at_least(k.math("ceil", step).to(I64), 0)
        is_valid &= count <= MOST_SAMPLES
        k.fault(~is_valid)
        return start + bin_.to(self.dtype) * step, step, k.select(is_valid, count, 0)

    def _taps(self, k: Task, axis: int, sample: Expr, start: Expr, step: Expr, count: Expr) -> list[Tap]:
        args, samples = k.arguments(RegionArguments), self.samples or count.to(self.dtype)
        length, stride = args.lengths[axis].to(I32), args.x.strides[2 + axis].to(I32)
        place = start + (sample.to(self.dtype) + 0.5) * step / samples
        is_inside = (place >= -1) & (place <= length.to(self.dtype))
        place = k.at_most(k.at_least(place, 0), (length - 1).to(self.dtype))
        before = place.to(I32)
        weights = tap_weights(place - before.to(self.dtype), "linear")
        return [
            Tap(
                k.at_most(before + at, length - 1) * stride,
                is_inside,
                weight / samples if self.mode == "avg" else weight,
            )
            for at, weight in weights.items()
        ]


class PoolRegions(RegionKernel):
    """MaxRoiPool, whose regions each begin with their image's number."""

    def reader(self, k: Task, coordinates: Sequence[Expr]) -> Reader:
        args, (region, *bins) = k.arguments(RegionArguments), coordinates
        row = args.regions.of(self.dtype) + 5 * region
        k.fault(~(k.math("fabs", row[0]) <= FARTHEST))
        image = self._image(k, row[0].to(I64))
        down, across = (self._span(k, row + (2 - axis), axis, bins[axis].to(self.dtype)) for axis in range(2))
        true = k.constant(True, BOOL)

        def read(column: Expr, mask: Expr | None) -> Expr:
            largest = k.variable(k.constant(-np.inf, self.dtype, self.lanes))
            with k.loop(*down) as y, k.loop(*across) as x:
                (value,) = self._read_taps(
                    k, image, [Tap(k.dot([y, x], args.x.strides[2:4]), true, true)], column, mask
                )
                largest.value = ARITHMETIC["maximum"](largest.value, value)
            return k.select((down[0] < down[1]) & (across[0] < across[1]), largest.value, 0)

        return read

    def _span(self, k: Task, corners: Pointer, axis: int, bin_: Expr) -> tuple[Expr, Expr]:
        """A bin's first cell along an axis, and the one after its last."""
        args = k.arguments(RegionArguments)
        scaled = [corners[at] * args.scale.of(self.dtype)[0] for at in (0, 2)]
        for corner in scaled:
            k.fault(~(k.math("fabs", corner) <= FARTHEST))
        start, end = (k.math("copysign", k.math("floor", k.math("fabs", x) + 0.5), x) for x in scaled)
        step = k.at_least(end - start + 1, 1) / args.shape[1 + axis].to(self.dtype)
        edges = start + k.math("floor", bin_ * step), start + k.math("ceil", (bin_ + 1) * step)
        first, stop = (k.at_most(k.at_least(edge.to(I64), 0), args.lengths[axis]) for edge in edges)
        return first, stop
