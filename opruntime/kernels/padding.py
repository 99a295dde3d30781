"""Padding and its adjoint, along any axes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import dims
from opruntime.kernels import memory
from opruntime.kernels.pool import parallel_for
from opruntime.kernels.precision import accumulator

MODES = ("constant", "reflect", "edge", "wrap")
_CACHED_ELEMENTS = 1 << 17  # the borders are filled while the block that they copy from is still in cache
_MOST_REGIONS = 256  # past this, as when a short axis wraps many times, indexing beats copying box by box


def padded_length(length: Any, begin: Any, end: Any, mode: str) -> Any:
    """The axis's length after padding, if the pads are legal. Negative pads crop."""
    total = length + begin + end
    grows = dims.below(0, begin) or dims.below(0, end)
    if dims.below(total, 0):
        raise Error(f"pads of {begin} and {end} crop more than the {length} cells of their axis")
    if mode == "reflect" and any(dims.below(0, pad) and dims.at_least(pad, length) for pad in (begin, end)):
        raise Error(f"reflect pads of {begin} and {end} must be smaller than their axis, which has {length} cells")
    kept = length + dims.minimum(begin, 0) + dims.minimum(end, 0) if mode == "wrap" else length
    if mode in ("edge", "wrap") and grows and dims.below(kept, 1):
        raise Error(f"{mode} padding needs at least one cell to copy, and its axis has none")
    return total


def padded_shape(shape: Sequence[Any], pads: Sequence[Any], mode: str) -> tuple[Any, ...]:
    """`pads` lists every axis's begin, then every axis's end."""
    return tuple(padded_length(n, begin, end, mode) for n, begin, end in zip(shape, pads, pads[len(shape) :]))


def unpadded_shape(shape: Sequence[Any], pads: Sequence[Any], mode: str) -> tuple[Any, ...]:
    """The shape that these pads turn into `shape`."""
    source = tuple(n - begin - end for n, begin, end in zip(shape, pads, pads[len(shape) :]))
    if any(dims.below(length, 0) for length in source):
        raise Error("the gradient is smaller than the padding")
    padded_shape(source, pads, mode)
    return source


def source_cells(length: int, begin: int, end: int, mode: str, outputs: np.ndarray | None = None) -> np.ndarray:
    """For these output cells, or all, the input cell that each reads. In constant mode, a fill's is out of range."""
    cells = np.arange(-begin, length + end) if outputs is None else outputs - begin
    if mode == "edge":
        return cells.clip(0, length - 1)
    if mode == "reflect":
        return np.where(cells >= length, 2 * length - 2 - cells, np.abs(cells))
    if mode == "wrap" and cells.size:  # crops first, unlike the other modes
        first = max(-begin, 0)
        return first + (cells - first) % (length + min(end, 0) - first)
    return cells


def pad(x: np.ndarray, pads: Sequence[int], mode: str, fill: Any = 0) -> np.ndarray:
    out = memory.empty(padded_shape(x.shape, pads, mode), x.dtype)
    if out.size == 0:
        return out
    if mode == "constant" and x.size == 0:
        out[...] = fill
        return out
    if _is_fragmented(x.shape, pads, mode):
        out[...] = x[_all_source_cells(x.shape, pads, mode)]
        return out
    runs = [_runs(n, begin, end, mode) for n, begin, end in zip(x.shape, pads, pads[x.ndim :])]

    def pad_block(block: Any) -> None:
        source, target = x[block], out[block]
        for written, read in _regions(runs):
            target[written] = fill if read is None else source[read]

    _over_unpadded_axis(out.shape, pads, pad_block)
    return out


def pad_gradient(dy: np.ndarray, pads: Sequence[int], mode: str) -> np.ndarray:
    """Add each cell of `dy` into the cell that `pad` read it from."""
    shape = unpadded_shape(dy.shape, pads, mode)
    if mode == "constant":
        return pad(dy, [-amount for amount in pads], mode, np.zeros((), dy.dtype))
    if dy.size == 0:
        return memory.zeros(shape, dy.dtype)
    out = memory.empty(shape, accumulator(dy.dtype))
    if _is_fragmented(shape, pads, mode):
        out[...] = 0
        np.add.at(out, _all_source_cells(shape, pads, mode), dy.astype(out.dtype, copy=False))
        return out.astype(dy.dtype, copy=False)
    runs = [_runs(n, begin, end, mode) for n, begin, end in zip(shape, pads, pads[dy.ndim :])]
    crops = any(amount < 0 for amount in pads)

    def gather_block(block: Any) -> None:
        source, target = dy[block], out[block]
        if crops:
            target[...] = 0
        for index, (written, read) in enumerate(_regions(runs)):
            if index == 0 and not crops:  # the first region is the whole input
                target[read] = source[written]
                continue
            share = source[written]
            repeated = tuple(axis for axis, n in enumerate(target[read].shape) if n != share.shape[axis])
            target[read] += share.sum(repeated, out.dtype, keepdims=True) if repeated else share

    _over_unpadded_axis(dy.shape, pads, gather_block)
    return out.astype(dy.dtype, copy=False)


def _is_fragmented(shape: Sequence[int], pads: Sequence[int], mode: str) -> bool:
    regions = 1
    for length, begin, end in zip(shape, pads, pads[len(shape) :]):
        period = length + min(begin, 0) + min(end, 0) if mode == "wrap" else dims.LARGEST
        regions *= 1 + sum(-(-amount // period) for amount in (begin, end) if amount > 0)
    return mode != "constant" and regions > _MOST_REGIONS


def _all_source_cells(shape: Sequence[int], pads: Sequence[int], mode: str) -> tuple[np.ndarray, ...]:
    return np.ix_(*(source_cells(n, begin, end, mode) for n, begin, end in zip(shape, pads, pads[len(shape) :])))


def _runs(length: int, begin: int, end: int, mode: str) -> list[tuple[slice, slice | None]]:
    """One axis as (output cells, the input cells that they copy or None for fill), with the interior first."""
    if begin == end == 0:
        return [(slice(None), slice(None))]
    total = length + begin + end
    start, stop = min(max(begin, 0), total), min(max(begin + length, 0), total)
    runs: list[tuple[slice, slice | None]] = [(slice(start, stop), slice(start - begin, stop - begin))] * (start < stop)
    cells = None if mode == "constant" else source_cells(length, begin, end, mode)
    for low, high in ((0, start), (stop, total)):
        if low >= high:
            continue
        if cells is None:
            runs.append((slice(low, high), None))
        elif mode == "edge":
            runs.append((slice(low, high), slice(cells[low], cells[low] + 1)))
        elif mode == "reflect":
            runs.append((slice(low, high), slice(cells[low], cells[high - 1] - 1 if cells[high - 1] else None, -1)))
        else:
            breaks = [low, *(low + 1 + np.flatnonzero(np.diff(cells[low:high]) != 1)), high]
            runs += [(slice(a, b), slice(cells[a], cells[a] + b - a)) for a, b in itertools.pairwise(breaks)]
    return runs


def _regions(runs: Sequence[Sequence[tuple[slice, slice | None]]]) -> Iterator[tuple[Any, Any]]:
    """The boxes that the axes' runs cut the output into."""
    for box in itertools.product(*runs):
        read = tuple(source for _, source in box)
        yield (*(target for target, _ in box), ...), None if None in read else (*read, ...)


def _over_unpadded_axis(shape: Sequence[int], pads: Sequence[int], body: Any) -> None:
    """Share the work along the longer of the leading axes that have no padding, if there is one."""
    rank, size = len(shape), int(np.prod(shape))
    free = list(itertools.takewhile(lambda axis: pads[axis] == pads[rank + axis] == 0, range(rank)))
    if not free or size == 0:
        body((...,))
        return
    axis = max(free, key=lambda axis: shape[axis])
    chunk = max(1, _CACHED_ELEMENTS * shape[axis] // size)
    parallel_for(shape[axis], lambda part: body((slice(None),) * axis + (part,)), size, chunk)
