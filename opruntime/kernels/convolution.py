"""Convolution and its two adjoints, as matrix products over cache-sized blocks of image patches.

Images are indexed as NCHW here, with any strides, so an NHWC tensor comes as a transposed view. A block holds whole
groups, which makes a depthwise convolution a batch of matrix-vector products over a few planes at a time.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.kernels import blas, geometry, memory, padding, sliding
from opruntime.kernels.geometry import Window
from opruntime.kernels.pool import parallel_for

_BLOCK = 1 << 18  # elements in one block of patches
_FEWEST_POSITIONS = 384  # a narrower product spends its time reading the weights


def channels_first(x: np.ndarray, order: str) -> np.ndarray:
    """A view of a batch of images that is indexed as NCHW."""
    return x.transpose(geometry.to_channels_first(x.ndim)) if order == "NHWC" else x


def from_channels_first(x: np.ndarray, order: str) -> np.ndarray:
    return x.transpose(geometry.to_channels_last(x.ndim)) if order == "NHWC" else x


def _new_images(batch: int, channels: int, lengths: Sequence[int], dtype: Any, order: str) -> np.ndarray:
    shape = (batch, *lengths, channels) if order == "NHWC" else (batch, channels, *lengths)
    return channels_first(memory.empty(shape, dtype), order)


def _by_group(x: np.ndarray, group: int) -> np.ndarray:
    """A view of images as [group, channel, image, *spatial]."""
    return np.moveaxis(x.reshape(len(x), group, x.shape[1] // group, *x.shape[2:]), 0, 2)


def _patches(x: np.ndarray, windows: Sequence[Window], group: int) -> np.ndarray:
    """What the windows read, zeros included, as a view [group, channel, *taps, image, *outputs]."""
    if any(window.begin or window.reach > 0 for window in windows):
        x = padding.pad(x, [0, 0, *(w.begin for w in windows), 0, 0, *(w.reach for w in windows)], "constant")
    elif x.strides[-1] != x.itemsize and any(window.size > 1 for window in windows):
        x = np.ascontiguousarray(x)  # transposed once, and not again for each tap
    x = _by_group(x, group)
    taps = [(w.size, step * w.dilation if w.size > 1 else 0) for w, step in zip(windows, x.strides[3:])]
    outputs = [(w.count, step * w.stride if w.count > 1 else 0) for w, step in zip(windows, x.strides[3:])]
    shape, strides = zip(*zip(x.shape[:2], x.strides), *taps, (x.shape[2], x.strides[2]), *outputs)
    return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)


def _columns(patches: np.ndarray, groups: slice, images: slice, rows: slice) -> np.ndarray:
    """One block of patches as matrices [group, channel and tap, position]."""
    rank = (patches.ndim - 3) // 2
    block = patches[(groups, *[slice(None)] * (rank + 1), images, rows)]
    columns = memory.empty(block.shape, block.dtype)
    columns[...] = block
    return columns.reshape(len(block), math.prod(block.shape[1 : rank + 2]), -1)


def _blocks(group: int, batch: int, depth: int, windows: Sequence[Window]) -> tuple[list[slice], ...]:
    """How to cut the groups, the images and the output's rows, for patches of `depth` elements."""
    area = math.prod(window.count for window in windows)
    positions = max(_BLOCK // depth, _FEWEST_POSITIONS)
    groups = min(max(positions // area, 1), group)
    rows = windows[0].count
    return (
        sliding.cut(group, groups),
        sliding.cut(batch, positions // (area * groups)),
        sliding.cut(rows, positions * rows // area),
    )


def _share(body: Callable[..., None], cuts: Sequence[Sequence[slice]], multiplications: int) -> None:
    jobs = list(itertools.product(*cuts))
    with blas.single_threaded():
        parallel_for(len(jobs), lambda job: body(*jobs[job.start]), multiplications // 8, 1)


def convolve(x: np.ndarray, w: np.ndarray, windows: Sequence[Window], group: int, order: str = "NCHW") -> np.ndarray:
    """Images x in `order`, correlated with weights [output channel, input channel of its group, *taps]."""
    x = channels_first(x, order)
    y = _new_images(len(x), len(w), [window.count for window in windows], np.result_type(x, w), order)
    if y.size == 0 or w.size == 0:
        y[...] = 0
        return from_channels_first(y, order)
    patches, target = _patches(x, windows, group), _by_group(y, group)
    weights = np.ascontiguousarray(w).reshape(group, len(w) // group, -1)

    def convolve_block(groups: slice, images: slice, rows: slice) -> None:
        block = target[groups, :, images, rows]
        block[...] = blas.matmul(weights[groups], _columns(patches, groups, images, rows)).reshape(block.shape)

    depth = weights.shape[2]
    _share(convolve_block, _blocks(group, len(x), depth, windows), y.size * depth)
    return from_channels_first(y, order)


def input_gradient(
    dy: np.ndarray, w: np.ndarray, windows: Sequence[Window], group: int, order: str = "NCHW"
) -> np.ndarray:
    """The adjoint of `convolve` in its images, which is also a transposed convolution."""
    channels, taps = w.shape[1], w.shape[2:]
    weights = w.reshape(group, len(w) // group, channels, *taps)
    # A convolution with mirrored taps only gathers, but it multiplies its padding by the weights, infinite or not.
    if all(window.stride == 1 for window in windows) and np.isfinite(w).all():
        mirrored = np.flip(weights, tuple(range(3, weights.ndim))).swapaxes(1, 2)
        reverse = [
            Window(v.count, v.size, 1, v.dilation, v.span - 1 - v.begin, v.span - 1 - v.reach, v.length)
            for v in windows
        ]
        return convolve(dy, mirrored.reshape(group * channels, len(w) // group, *taps), reverse, group, order)
    dy = channels_first(dy, order)
    dx = _new_images(len(dy), group * channels, [window.length for window in windows], dy.dtype, order)
    if dx.size == 0 or w.size == 0:
        dx[...] = 0
        return from_channels_first(dx, order)
    source, target = _by_group(dy, group), _by_group(dx, group)
    matrices = np.ascontiguousarray(weights).reshape(group, len(w) // group, -1).swapaxes(1, 2)
    multiply: Any = np.multiply if len(w) == group else blas.matmul
    *cuts, bands = _blocks(group, len(dy), matrices.shape[1], windows)

    def scatter_block(groups: slice, images: slice) -> None:
        total = memory.zeros(target[groups, :, images].shape, dx.dtype)
        for rows in bands:  # in turn, since neighbouring bands add into the same cells
            block = np.ascontiguousarray(source[groups, :, images, rows])
            columns = multiply(matrices[groups], block.reshape(*block.shape[:2], -1))
            patches = np.moveaxis(columns.reshape(len(block), channels, *taps, *block.shape[2:]), 2 + len(taps), 2)
            add_patches(patches, (sliding.for_outputs(windows[0], rows), *windows[1:]), total)
        target[groups, :, images] = total

    _share(scatter_block, cuts, dy.size * matrices.shape[1])
    return from_channels_first(dx, order)


def add_patches(patches: np.ndarray, windows: Sequence[Window], images: np.ndarray) -> None:
    """Add patches [..., *taps, *outputs] into the cells of images [..., *spatial] that the windows read."""
    for tap in itertools.product(*map(sliding.taps, windows)):
        numbers, outputs, cells = zip(*tap)
        images[(..., *cells)] += patches[(..., *numbers, *outputs)]


def weight_gradient(
    x: np.ndarray, dy: np.ndarray, windows: Sequence[Window], group: int, order: str = "NCHW"
) -> np.ndarray:
    """The adjoint of `convolve` in its weights."""
    x, dy = channels_first(x, order), channels_first(dy, order)
    dw = memory.zeros((dy.shape[1], x.shape[1] // group, *(window.size for window in windows)), x.dtype)
    if dw.size == 0 or dy.size == 0:
        return dw
    patches, source = _patches(x, windows, group), _by_group(dy, group)
    target = dw.reshape(group, len(dw) // group, -1)
    group_cuts, *position_cuts = _blocks(group, len(x), target.shape[2], windows)

    def sum_groups(groups: slice) -> None:
        for images, rows in itertools.product(*position_cuts):  # in turn, so that every run adds in the same order
            block = np.ascontiguousarray(source[groups, :, images, rows])
            columns = _columns(patches, groups, images, rows)
            target[groups] += blas.matmul(block.reshape(*block.shape[:2], -1), columns.swapaxes(1, 2))

    _share(sum_groups, [group_cuts], dy.size * target.shape[2])
    return dw
