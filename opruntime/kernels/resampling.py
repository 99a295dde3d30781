"""Resize and its adjoint. Every mode is separable, so each axis is one table of source cells and weights."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import proofs, shapes
from opruntime.ir.dims import Dim
from opruntime.ir.types import FLOAT32, FLOAT64, is_integer
from opruntime.kernels import memory
from opruntime.kernels.pool import parallel_for
from opruntime.kernels.precision import accumulator

_BLOCK = 1 << 16  # elements that go through all the passes together, so that they stay in cache
LONG_AXIS = 1 << 18
"""Shrinking a longer axis takes memory only for the result, with no table or copy as long as the axis."""
_TIE = 1e-6  # a position this close to halfway between two cells is a tie that rounding has blurred
_NEGLIGIBLE = 2.0**-70  # a weight that rounding absorbs, even in float64 and thousands of times over
_FINEST_EXACT_SCALE = 256  # scales in steps of 1/256 multiply in integers, which symbolic sizes can follow
_FINEST_FRACTION = 4096
_LONGEST_EXACT = 1 << 22  # up to here, float32's errors cannot carry length * p / q to the next whole number


@dataclass(frozen=True)
class Method:
    """Resize's attributes that say how to interpolate."""

    mode: str
    coordinate_transformation_mode: str
    nearest_mode: str
    cubic_coeff_a: float
    exclude_outside: int
    antialias: int

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> "Method":
        return cls(**{name: attributes[name] for name in cls.__annotations__})


@dataclass(frozen=True)
class AxisChange:
    """What happens to one axis. `start` and `end` are the region of interest, as shares of the axis."""

    axis: int
    length: int
    new_length: int
    scale: float
    start: float = 0.0
    end: float = 1.0


@dataclass(frozen=True)
class Taps:
    """Output cell o is the sum over t of weights[o, t] * x[sources[o, t]], unless it is `outside` and gets the fill."""

    sources: np.ndarray
    """[outputs, taps], all within the axis."""
    weights: np.ndarray | None
    """[outputs, taps] in float64, or None where the one tap is copied."""
    outside: np.ndarray
    """The numbers of the output cells that read nothing."""


def scaled_length(length: Dim, scale: float) -> Dim | None:
    """floor(length * scale), or None for a symbolic length where float32 rounding decides it."""
    if not 0 < scale < math.inf:
        raise Error(f"scales must be positive and finite, not {scale}")
    numerator, denominator = float(scale).as_integer_ratio()
    if denominator <= _FINEST_EXACT_SCALE:
        return length * numerator // denominator
    if isinstance(length, int):
        return int(np.float32(length) * np.float32(scale))
    # A scale such as 1/300 acts as that fraction, unless it was rounded down so far that whole results fall short.
    fraction = Fraction(float(scale)).limit_denominator(_FINEST_FRACTION)
    is_close = fraction > 0 and -(2**-25) < Fraction(float(scale)) / fraction - 1 <= 2**-24
    if is_close and proofs.at_least(_LONGEST_EXACT, length * fraction.numerator):
        return length * fraction.numerator // fraction.denominator
    return None


def resized_axes(rank: int, axes: Sequence[int] | None, entries: int) -> Sequence[int]:
    """The axes that the entries of `scales` or `sizes` stand for."""
    listed = range(rank) if axes is None else shapes.axis_indices(axes, rank)
    if entries != len(listed):
        raise Error(f"scales or sizes needs an entry for each of {len(listed)} axes, but has {entries}")
    return listed


def axis_changes(
    shape: Sequence[int],
    roi: np.ndarray | None,
    scales: np.ndarray | None,
    sizes: np.ndarray | None,
    attributes: Mapping[str, Any],
) -> list[AxisChange]:
    """The axes that Resize changes. An empty input counts as one left out, as opset 11 writes it."""
    given = [vector for vector in (scales, sizes) if vector is not None and vector.size]
    if len(given) != 1:
        raise Error("it needs exactly one of scales and sizes")
    targets = given[0].ravel().tolist()
    axes = resized_axes(len(shape), attributes["axes"], len(targets))
    lengths = [shape[axis] for axis in axes]
    if given[0] is scales:
        factors, new_lengths = targets, list(map(scaled_length, lengths, targets))
    else:
        factors, new_lengths = fit(lengths, targets, attributes["keep_aspect_ratio_policy"])
    region = [0.0] * len(axes) + [1.0] * len(axes)
    if attributes["coordinate_transformation_mode"] == "tf_crop_and_resize":
        if roi is None or roi.size != len(region) or not np.isfinite(roi).all():
            raise Error(f"tf_crop_and_resize needs a roi of {len(region)} finite numbers")
        region = roi.ravel().tolist()
    every = map(AxisChange, axes, lengths, new_lengths, factors, region, region[len(axes) :])  # type: ignore[arg-type]
    return [each for each in every if each != AxisChange(each.axis, each.length, each.length, 1.0)]


def fit(lengths: Sequence[int], sizes: Sequence[int], policy: str) -> tuple[list[float], list[Any]]:
    """The scale and the new length of each axis, given the sizes asked for and an aspect-ratio policy."""
    if any(size < 0 or (size > 0 and length == 0) for length, size in zip(lengths, sizes)):
        raise Error(f"axes of lengths {lengths} cannot be resized to {sizes}")
    factors = [size / length if length else 1.0 for length, size in zip(lengths, sizes)]
    if policy == "stretch":
        return factors, list(sizes)
    common = min(factors) if policy == "not_larger" else max(factors)
    return [common] * len(lengths), [int(common * length + 0.5) for length in lengths]


def resized_shape(shape: Sequence[int], changes: Sequence[AxisChange]) -> tuple[int, ...]:
    new_lengths = {change.axis: change.new_length for change in changes}
    return tuple(new_lengths.get(axis, length) for axis, length in enumerate(shape))


def cubic_weight(distance: Any, a: float) -> tuple[Any, Any]:
    """Keys' cubic filter at a distance of up to 1, and of between 1 and 2. It takes anything with arithmetic."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return near, (((distance - 5) * distance + 8) * distance - 4) * a


@functools.lru_cache(maxsize=64)
def axis_taps(change: AxisChange, method: Method) -> Taps:
    """The table for one axis that is not empty. It is shared, so never write to it."""
    memory.check_size([change.new_length], FLOAT64)
    rounded, outside = _rounded_positions(change, method)
    if method.mode == "nearest":
        nearest = _ROUNDINGS[method.nearest_mode](rounded.astype(FLOAT64))
        return Taps(nearest.clip(0, change.length - 1).astype(np.intp)[:, None], None, outside)
    positions, offsets = _windows(change, method, outside)
    memory.check_size([change.new_length, len(offsets)], FLOAT64)
    sources, weights = _filter(change, method, positions, offsets)
    return _without_zeros(sources, weights / _divisors(method, weights.sum(axis=1, keepdims=True)), outside)


def _without_zeros(sources: np.ndarray, weights: np.ndarray, outside: np.ndarray) -> Taps:
    """A weight of zero would make NaN of an infinite cell, and a test for it would slow every tap.

    So such taps come first in their row, and read the first real tap's cell, with its sign and a negligible weight.
    """
    rows = np.flatnonzero((weights == 0).any(axis=1) & weights.any(axis=1))
    order = rows[:, None], np.argsort(weights[rows] != 0, axis=1, kind="stable")
    is_real = weights[order] != 0
    first = rows[:, None], np.argmax(weights[rows] != 0, axis=1)[:, None]
    sources[rows] = np.where(is_real, sources[order], sources[first])
    weights[rows] = np.where(is_real, weights[order], np.copysign(_NEGLIGIBLE, weights[first]))
    return Taps(sources, weights, outside)


def _rounded_positions(change: AxisChange, method: Method) -> tuple[np.ndarray, np.ndarray]:
    """Which cell is nearest, and which outputs lie outside, turns on rounding; float32 decides it as frameworks do."""
    rounded = _positions(change, method.coordinate_transformation_mode, np.float32)
    crops = method.coordinate_transformation_mode == "tf_crop_and_resize"
    return rounded, np.flatnonzero(crops & ((rounded < 0) | (rounded > change.length - 1)))


def _narrowing(change: AxisChange, method: Method) -> float:
    return min(change.scale, 1.0) if method.antialias else 1.0


def _windows(change: AxisChange, method: Method, outside: np.ndarray) -> tuple[np.ndarray, range]:
    """Each output's position, and the offsets of its taps from the cell at that position."""
    positions = _positions(change, method.coordinate_transformation_mode, np.float64)
    positions[outside] = 0
    reach = math.ceil((1 if method.mode == "linear" else 2) / _narrowing(change, method))
    return positions, range(1 - reach, reach + 1)


def _filter(change: AxisChange, method: Method, positions: np.ndarray, offsets: range) -> tuple[np.ndarray, np.ndarray]:
    """The sources and weights of these taps, as [outputs, taps], before the weights are made to add up to 1."""
    cells, last = np.floor(positions)[:, None] + np.arange(offsets.start, offsets.stop), change.length - 1
    distance = np.abs(cells - positions[:, None]) * _narrowing(change, method)
    if method.mode == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        weights = np.select([distance <= 1, distance < 2], cubic_weight(distance, method.cubic_coeff_a))
    if method.exclude_outside:
        weights[(cells < 0) | (cells > last)] = 0
    return cells.clip(0, last).astype(np.intp), weights


def _divisors(method: Method, totals: np.ndarray) -> np.ndarray | float:
    return np.where(totals == 0, 1, totals) if method.exclude_outside or method.antialias else 1.0


_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5 - _TIE),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _positions(change: AxisChange, transformation: str, real: Any) -> np.ndarray:
    """Where each output cell lies on the input's axis."""
    length, new_length, scale = change.length, change.new_length, real(change.scale)
    cells = np.arange(new_length, dtype=real)
    match transformation:
        case "asymmetric":
            return cells / scale
        case "align_corners":
            return cells * (length - 1) / max(new_length - 1, 1)
        case "tf_half_pixel_for_nn":
            return (cells + 0.5) / scale
        case "tf_crop_and_resize":
            start, end = real(change.start), real(change.end)
            if new_length == 1:
                return cells + 0.5 * (start + end) * (length - 1)
            return start * (length - 1) + cells * (end - start) * (length - 1) / (new_length - 1)
        case "pytorch_half_pixel" if new_length == 1:
            return cells
        case "half_pixel_symmetric":
            offset = length / 2 * (1 - new_length / (scale * length))
            return (offset + (cells.astype(FLOAT64) + 0.5) / scale - 0.5).astype(real)
    return (cells + 0.5) / scale - 0.5


@functools.lru_cache(maxsize=64)
def adjoint_taps(change: AxisChange, method: Method) -> Taps:
    """The transposed table: for each input cell, the output cells that read it."""
    forward = axis_taps(change, method)
    weights = np.ones(forward.sources.shape) if forward.weights is None else forward.weights.copy()
    weights[forward.outside] = 0
    readers, taps = np.nonzero(abs(weights) > _NEGLIGIBLE)
    order = np.argsort(forward.sources[readers, taps], kind="stable")
    readers, taps = readers[order], taps[order]
    counts = np.bincount(forward.sources[readers, taps], minlength=change.length)
    if not readers.size:
        return Taps(np.zeros((change.length, 1), np.intp), None, np.arange(change.length))
    memory.check_size([change.length, counts.max()], FLOAT64)
    slots = np.arange(counts.max())
    entries = np.minimum((counts.cumsum() - counts)[:, None] + slots, counts.cumsum()[:, None] - 1)
    return _without_zeros(
        readers[entries], weights[readers, taps][entries] * (slots < counts[:, None]), np.flatnonzero(counts == 0)
    )


@functools.lru_cache(maxsize=64)
def repeats_cells(change: AxisChange, method: Method) -> bool:
    """Whether all that happens to the axis is that each cell is repeated a whole number of times."""
    if change.new_length % change.length:
        return False
    taps, repeated = axis_taps(change, method), np.arange(change.length).repeat(change.new_length // change.length)
    return taps.weights is None and not taps.outside.size and np.array_equal(taps.sources[:, 0], repeated)


def resize(x: np.ndarray, changes: Sequence[AxisChange], method: Method, fill: float, dtype: np.dtype) -> np.ndarray:
    out = memory.empty(resized_shape(x.shape, changes), dtype)
    if not changes or not out.size:
        return out if changes else x.astype(dtype, copy=False)
    tables = {}
    for change in sorted(changes, key=lambda change: change.new_length / change.length):
        if change.length > max(LONG_AXIS, 2 * change.new_length):
            x, outside = _shrink_long_axis(x, change, method)
            tables[change.axis] = Taps(np.arange(change.new_length)[:, None], None, outside)
        else:
            tables[change.axis] = axis_taps(change, method)
    if x.ndim > 1 and min(tables) >= x.ndim - 2 and all(repeats_cells(change, method) for change in changes):
        return _repeat(x.astype(dtype, copy=False), out)
    return _resample(x, tables, fill, out)


def resize_gradient(dy: np.ndarray, shape: Sequence[int], changes: Sequence[AxisChange], method: Method) -> np.ndarray:
    shapes.same_shape(dy.shape, resized_shape(shape, changes), "dY's shape and the resized shape")
    if not changes or not dy.size:
        return memory.zeros(shape, dy.dtype) if changes else dy
    tables = {change.axis: adjoint_taps(change, method) for change in changes}
    return _resample(dy, tables, 0.0, memory.empty(shape, dy.dtype))


def interpolation_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which weighted sums of this one are computed."""
    if dtype.kind == "O":
        raise Error("strings cannot be interpolated; use the nearest mode")
    return np.promote_types(dtype, FLOAT32) if dtype.kind in "iub" else accumulator(dtype)


def _shrink_long_axis(x: np.ndarray, change: AxisChange, method: Method) -> tuple[np.ndarray, np.ndarray]:
    """x, not yet rounded, and the outputs that lie outside. The table is made a block at a time."""
    lines, (_, outside) = np.moveaxis(x, change.axis, -1), _rounded_positions(change, method)
    if method.mode == "nearest":
        return np.moveaxis(lines[..., axis_taps(change, method).sources[:, 0]], -1, change.axis), outside
    positions, offsets = _windows(change, method, outside)
    out = memory.zeros((*lines.shape[:-1], change.new_length), interpolation_dtype(x.dtype))
    entries = max(1, _BLOCK * change.length // x.size)
    band = max(1, entries // len(offsets))

    def shrink_bands(part: slice) -> None:
        for start in range(0, change.new_length, band)[part]:
            result, totals = out[..., start : start + band], np.zeros(1)
            for first in range(0, len(offsets), entries):
                sources, weights = _filter(change, method, positions[start : start + band], offsets[first:][:entries])
                terms = lines[..., sources].astype(out.dtype, copy=False)
                terms[..., weights == 0] = 0  # which may be infinite
                result += (terms * weights.astype(out.dtype)).sum(axis=-1)
                totals = totals + weights.sum(axis=1)
            result /= _divisors(method, totals)

    parallel_for(-(-change.new_length // band), shrink_bands, out.size * len(offsets))
    return np.moveaxis(out, -1, change.axis), outside


def _repeat(x: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Enlarge the last two axes by whole factors: widen each row once, then copy it."""
    rows, across = x.reshape(-1, x.shape[-1]), out.shape[-1] // x.shape[-1]
    target = out.reshape(len(rows), -1, out.shape[-1])

    def repeat_rows(part: slice) -> None:
        if across == 2 and x.itemsize == 4:  # one multiplication writes a cell into both halves of a wider integer
            wide = rows[part].view(np.uint32).astype(np.uint64, order="C")
            wide *= 2**32 + 1
            target[part] = wide.view(x.dtype)[:, None]
        else:
            target[part] = rows[part].repeat(across, axis=1)[:, None]

    parallel_for(len(rows), repeat_rows, x.size // 2, max(1, _BLOCK // rows.shape[1]))
    return out


def _resample(x: np.ndarray, tables: Mapping[int, Taps], fill: float, out: np.ndarray) -> np.ndarray:
    copies = all(taps.weights is None for taps in tables.values())
    dtype = x.dtype if copies else interpolation_dtype(x.dtype)
    first = min(tables)
    source, target = x.reshape(-1, *x.shape[first:]), out.reshape(-1, *out.shape[first:])
    # Gathering along an inner axis is the dearest pass, so it comes when the block is smallest.
    shrinking = sorted(axis for axis in tables if out.shape[axis] < x.shape[axis])
    order = shrinking + sorted(tables.keys() - shrinking, reverse=True)

    # A block is several small planes, or a band of a large one's output rows.
    row = max(source[0, 0].size, target[0, 0].size)
    band, rows = max(1, _BLOCK // row), target.shape[1]
    group = max(1, _BLOCK // (row * max(rows, source.shape[1])))
    bands = [(slice(start, start + band), *_band(tables[first], start, band)) for start in range(0, rows, band)]
    blocks = [(slice(start, start + group), *each) for start in range(0, len(source), group) for each in bands]

    def resample_blocks(part: slice) -> None:
        for planes, written, read, band_taps in blocks[part]:
            block, result = source[planes, read].astype(dtype, copy=False), target[planes, written]
            for axis in order:
                direct = result if axis == order[-1] and dtype == out.dtype else None
                block = _apply(block, axis - first + 1, band_taps if axis == first else tables[axis], direct)
            if dtype != out.dtype:
                if is_integer(out.dtype):
                    block = np.rint(block).clip(np.iinfo(out.dtype).min, np.iinfo(out.dtype).max)
                result[...] = block

    parallel_for(len(blocks), resample_blocks, out.size * len(tables))
    for axis, taps in tables.items():
        if taps.outside.size:
            np.moveaxis(out, axis, 0)[taps.outside] = np.array(fill).astype(out.dtype)
    return out


def _band(taps: Taps, start: int, count: int) -> tuple[slice, Taps]:
    """The input cells that these output cells read, and their table counted from the first of those."""
    sources = taps.sources[start : start + count]
    weights = None if taps.weights is None else taps.weights[start : start + count]
    lowest = sources.min()
    return slice(lowest, sources.max() + 1), Taps(sources - lowest, weights, taps.outside[:0])


def _apply(x: np.ndarray, axis: int, taps: Taps, out: np.ndarray | None) -> np.ndarray:
    out = x.take(taps.sources[:, 0], axis, out, mode="clip")
    if taps.weights is not None:
        weights = taps.weights.T.astype(x.dtype, order="C").reshape(-1, out.shape[axis], *[1] * (x.ndim - axis - 1))
        out *= weights[0]
        term = np.empty_like(out)
        for sources, weight in zip(taps.sources.T[1:], weights[1:]):
            x.take(sources, axis, term, mode="clip")
            term *= weight
            out += term
    return out
