"""Copies that change which axis is contiguous: plain transposes, and packing a matrix into the tile's panels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.language import I64, Expr, Pointer
from opruntime.codegen.schedules import (
    own_units,
)

Tight = Literal["source", "target", "neither"]
Contiguous = Literal["columns", "inner", "neither"]

STRIP = 240
"""A transpose's longest strip, in whole vectors. The next strip reads the rest of the same cache lines."""


def transposed(vectors: Sequence[Expr]) -> list[Expr]:
    """A square block's columns, by interleaving its halves once for each bit of the index."""
    lanes, rows = len(vectors), list(vectors)
    half = lanes // 2
    low = [lane for i in range(half) for lane in (i, lanes + i)]
    for _ in range(lanes.bit_length() - 1):
        rows = [
            rows[i].shuffle([lane + shift for lane in low], rows[half + i]) for i in range(half) for shift in (0, half)
        ]
    return rows


def transpose_block(
    source: Pointer,
    source_step: Any,
    target: Pointer,
    target_step: Any,
    reads: Expr,
    writes: Expr,
    most: tuple[int, int],
) -> None:
    """target[j * target_step + i] = source[i * source_step + j], for i < reads and j < writes.

    `most` bounds the two counts, at a vector's lanes or less. The shuffles beyond it are never generated.
    """
    k, lanes = source.k, source.k.machine.lanes(source.dtype)
    blank = [k.constant(0, source.dtype, lanes)] * (lanes - most[0])

    def whole() -> None:
        masks = [None if count == lanes else k.first_lanes(k.index(count), lanes) for count in most]
        columns = transposed([(source + i * source_step).load(lanes, masks[1]) for i in range(most[0])] + blank)
        for j in range(most[1]):
            (target + j * target_step).store(columns[j], masks[0])

    def ragged() -> None:
        # Rows past the end repeat the last one, and columns past it wait on the stack, so nothing branches.
        last, spare = reads - 1, k.array(lanes * lanes, source.dtype)
        rows = [
            (source + k.at_most(last, i) * source_step).load(lanes, k.first_lanes(writes, lanes))
            for i in range(most[0])
        ]
        for j, column in enumerate(transposed(rows + blank)[: most[1]]):
            (spare + j * lanes).store(column)
        with k.loop(0, writes) as written:
            (target + written * target_step).store((spare + written * lanes).load(lanes), k.first_lanes(reads, lanes))

    k.either((reads >= most[0]) & (writes >= most[1]), whole, ragged)


def joined(vectors: Sequence[Expr]) -> Expr:
    """One long vector, filled up to a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        vectors = [left.shuffle(range(2 * left.lanes), right) for left, right in pairs]
    return vectors[0]


def _mask(count: Expr | None, lanes: int, rows: int = 1, start: int = 0) -> Expr | None:
    """For the vector at `start` in so many rows of `count` cells. A count of None is a whole vector's."""
    return None if count is None else count.k.first_lanes(count * rows - start, lanes)


def _interleave(source: Pointer, source_step: Expr, target: Pointer, rows: int, count: Expr | None) -> None:
    lanes = source.k.machine.lanes(source.dtype)
    cells = joined([(source + row * source_step).load(lanes, _mask(count, lanes)) for row in range(rows)])
    for start in range(0, rows * lanes, lanes):
        picks = [place % rows * lanes + place // rows for place in range(start, start + lanes)]
        (target + start).store(cells.shuffle(picks), _mask(count, lanes, rows, start))


def _deinterleave(source: Pointer, target: Pointer, target_step: Expr, rows: int, count: Expr | None) -> None:
    lanes = source.k.machine.lanes(source.dtype)
    starts = range(0, rows * lanes, lanes)
    cells = joined([(source + start).load(lanes, _mask(count, lanes, rows, start)) for start in starts])
    for row in range(rows):
        (target + row * target_step).store(cells.shuffle(range(row, rows * lanes, rows)), _mask(count, lanes))


class CopyArguments(Arguments[S, P]):
    source: P
    target: P
    shape: Sequence[S]
    """Both views have strides over these axes."""


class Transpose(Kernel):
    """The source is contiguous along the last axis but one, and the target along the last. A unit is a strip, one block
    wide and at most `STRIP` long.
    """

    dtype: np.dtype
    outer_rank: int
    most: tuple[int, int]
    tight: Tight = "neither"
    """A side whose short rows have no gaps between them, like a picture's three channels, moves as whole vectors."""

    def emit(self, k: Task) -> None:
        args = k.arguments(CopyArguments)
        rank = self.outer_rank + 2
        *outer, written, read = args.shape[:rank]
        source_strides, target_strides = args.source.strides[:rank], args.target.strides[:rank]
        strips = (written + self.most[1] - 1) // self.most[1]
        with k.walk(*own_units(k), [*outer, (read + STRIP - 1) // STRIP, strips]) as (_, (*coordinates, piece, strip)):
            j = strip * self.most[1]
            with k.loop(*k.share(read, k.index(STRIP), piece), self.most[0]) as i:
                source = args.source.of(self.dtype) + k.dot([*coordinates, j, i], source_strides)
                target = args.target.of(self.dtype) + k.dot([*coordinates, j, i], target_strides)
                reads, writes = k.at_most(read - i, self.most[0]), k.at_most(written - j, self.most[1])
                if self.tight == "target":
                    move = functools.partial(_interleave, source, source_strides[-1], target, self.most[0])
                    self._whole_or_masked(move, writes)
                elif self.tight == "source":
                    move = functools.partial(_deinterleave, source, target, target_strides[-2], self.most[1])
                    self._whole_or_masked(move, reads)
                else:
                    transpose_block(source, source_strides[-1], target, target_strides[-2], reads, writes, self.most)

    def _whole_or_masked(self, move: Callable[[Expr | None], None], count: Expr) -> None:
        """Only AVX-512 can mask single bytes, so whole vectors go without."""
        count.k.either(count >= count.k.machine.lanes(self.dtype), lambda: move(None), lambda: move(count))


class PackArguments(CopyArguments[S, P]):
    columns: S
    column_stride: S
    """Both are the source's."""
    width: S


class Pack(Kernel):
    """Copies a matrix into panels of `width` columns, filling the last one up with zeros.

    The axes of `shape` are the outer ones, the panels among them at `panel_axis`, then an inner one. `contiguous` says
    along what the source is. A unit is an outer position.
    """

    USUAL_RANK: ClassVar[int] = 3
    """A batch axis, the panels and an axis of taps. Matrices with fewer axes are given these too, to share the code."""

    dtype: np.dtype
    width: int | None
    """None where the source is contiguous along the inner axis: that code serves every width."""
    outer_rank: int
    panel_axis: int
    contiguous: Contiguous

    def emit(self, k: Task) -> None:
        args = k.arguments(PackArguments)
        lanes, rank = k.machine.lanes(self.dtype), self.outer_rank + 1
        *outer, inner = args.shape[:rank]
        source_strides, target_strides = args.source.strides[:rank], args.target.strides[:rank]
        stride = args.column_stride
        with k.walk(*own_units(k), outer) as (_, coordinates):
            source = args.source.of(self.dtype) + k.dot(coordinates, source_strides)
            target = args.target.of(self.dtype) + k.dot(coordinates, target_strides)
            columns = args.columns - coordinates[self.panel_axis] * (self.width or args.width)
            if self.width is None:
                with k.when(columns < args.width), k.loop(0, inner) as j, k.loop(0, args.width, lanes) as i:
                    (target + (j * target_strides[-1] + i)).store(k.constant(0, self.dtype, lanes))
                with k.loop(0, k.at_most(columns, args.width), lanes) as i, k.loop(0, inner, lanes) as j:
                    reads, writes = k.at_most(columns - i, lanes), k.at_most(inner - j, lanes)
                    block, place = source + (i * stride + j), target + (j * target_strides[-1] + i)
                    transpose_block(block, stride, place, target_strides[-1], reads, writes, (lanes, lanes))
                return
            masks = {first: k.first_lanes(columns - first, lanes) for first in range(0, self.width, lanes)}
            with k.loop(0, inner) as j:
                row = source + j * source_strides[-1]
                for first, mask in masks.items():
                    if self.contiguous == "columns":
                        vector = (row + first).load(lanes, mask)
                    else:
                        vector = row.gather(k.vector(range(first, first + lanes), I64) * stride, mask)
                    (target + (j * target_strides[-1] + first)).store(vector)
