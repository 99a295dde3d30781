"""Winograd's convolution: a small kernel applied to a patch with one multiplication for each input cell.

With Y = AT [(G g GT) * (BT d B)] A, a 4 x 4 output of a 3 x 3 kernel costs 36 multiplications where the direct sum
takes 144. The elementwise product, summed over channels, is a batch of matrix products; the kernels here are the
transforms around it. Each axis has matrices of its own, and a signal is an image of height 1.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.codegen.arguments import P, S
from opruntime.codegen.fusion import Evaluator, FusedArguments, Fusion
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.kinds.borders import DirectArguments, is_not_finite, redo_patch
from opruntime.codegen.language import F32, I64, Expr, Pointer
from opruntime.codegen.schedules import own_units

Matrix = tuple[tuple[float, ...], ...]

# By the cells along a patch: the points that lose the least precision. Infinity is one more.
POINTS = {
    4: (0.0, 1.0, -1.0),
    6: (0.0, 0.625, -0.625, 1.5, -1.5),
    8: (0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0),
}
_VECTORS = 4  # of channels, that a patch is finished in at a time


class Transforms(NamedTuple):
    image: Matrix  # BT
    weights: Matrix  # G
    result: Matrix  # AT

    @property
    def cells(self) -> int:
        return len(self.image)

    @property
    def outputs(self) -> int:
        return len(self.result)

    @property
    def error_growth(self) -> float:
        """The worst output's rounding error over that of the direct sum, for random operands."""
        image, weights, result = map(np.square, self)
        return float(np.sqrt((result @ (weights.sum(1) * image.sum(1))).max() / weights.shape[1]))


@functools.cache
def transforms(outputs: int, taps: int) -> Transforms:
    """Toom-Cook's matrices for this many outputs of a filter: evaluation at the points and at infinity."""
    if outputs == taps == 1:
        return Transforms(*[((1.0,),)] * 3)
    points = np.array(POINTS[outputs + taps - 1])

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    others = [np.delete(points, i) for i in range(len(points))]
    image = [np.append(np.poly(rest)[::-1], 0) for rest in others] + [np.poly(points)[::-1]]
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others)] + [1])
    matrices = np.array(image), evaluation(taps) / scales[:, None], evaluation(outputs).T
    return Transforms(*(tuple(map(tuple, matrix.tolist())) for matrix in matrices))


def _combine(row: Sequence[float], vectors: Sequence[Expr]) -> Expr:
    (factor, total), *rest = sorted(((f, v) for f, v in zip(row, vectors) if f), key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, vector in rest:
        total = (
            total + vector if factor == 1 else total - vector if factor == -1 else total.k.fma(vector, factor, total)
        )
    return total


def _multiply(matrix: Matrix, vectors: Sequence[Expr]) -> list[Expr]:
    """The points come in pairs p and -p, so rows or columns do too, and share their even and odd parts."""

    def mirror(line: Sequence[float]) -> list[float]:
        return [abs(entry) for entry in line]

    rows, vectors = [list(row) for row in matrix], list(vectors)
    for j in range(len(vectors) - 1):
        left, right = [row[j] for row in rows], [row[j + 1] for row in rows]
        if len(rows) < len(vectors) and mirror(left) == mirror(right):
            vectors[j : j + 2] = vectors[j] + vectors[j + 1], vectors[j] - vectors[j + 1]
            for row in rows:
                row[j : j + 2] = (row[j] + row[j + 1]) / 2, (row[j] - row[j + 1]) / 2
    results: list[Expr] = []
    while len(results) < len(rows):
        row, *others = rows[len(results) :]
        if others and mirror(row) == mirror(others[0]):
            even = _combine([(a + b) / 2 for a, b in zip(row, others[0])], vectors)
            odd = _combine([(a - b) / 2 for a, b in zip(row, others[0])], vectors)
            results += [even + odd, even - odd]
        else:
            results.append(_combine(row, vectors))
    return results


def _transform(
    k: Task, matrices: Sequence[Matrix], load: Callable[[Any, Any], Expr], take: Callable[[Any, list[Expr]], None]
) -> None:
    """Give `take` each row of down . square . across^T, where `load(i, j)` is a cell of the square."""
    (down, across), lanes = matrices, k.machine.lanes(F32)
    height, width = len(down[0]), len(across[0])
    if height == len(down) == 1:
        take(0, _multiply(across, [load(0, j) for j in range(width)]))
        return
    halfway = k.array(len(down) * width * lanes, F32)
    with k.loop(0, width) as column:
        for i, value in enumerate(_multiply(down, [load(i, column) for i in range(height)])):
            (halfway + (column + i * width) * lanes).store(value)
    with k.loop(0, len(down)) as row:
        take(row, _multiply(across, [(halfway + (row * width + j) * lanes).load(lanes) for j in range(width)]))


class PatchArguments(FusedArguments[S, P]):
    patch_shape: Sequence[S]
    """(batch, down, dilation, across, dilation): the patches of a dilated kernel interleave. A unit is a patch."""
    lengths: Sequence[S]
    """The image's height and width."""
    channels: S
    cells: P
    """[cell, patch, channel]."""


class FromImageArguments(PatchArguments[S, P]):
    x: P
    begins: Sequence[S]
    zeros: P


class ToImageArguments(PatchArguments[S, P]):
    direct: DirectArguments[S, P]


def _patches(k: Task) -> Any:
    return k.walk(*own_units(k), k.arguments(PatchArguments).patch_shape[:5])


def _corner(k: Task, position: Sequence[Expr], steps: Sequence[int]) -> tuple[list[Expr], Sequence[Expr]]:
    """A patch's first pixel, and the distances between its pixels."""
    dilations = k.arguments(PatchArguments).patch_shape[2:5:2]
    along = zip(position[::2], position[1::2], steps, dilations)
    return [block * step * dilation + phase for block, phase, step, dilation in along], dilations


class FromImage(Kernel):
    """cells[:, patch] = down . patch . across^T, with zeros beyond the image.

    The patches lie `steps` apart, starting from `-begins`.
    """

    matrices: tuple[Matrix, ...]
    steps: tuple[int, ...]

    def emit(self, k: Task) -> None:
        args, lanes = k.arguments(FromImageArguments), k.machine.lanes(F32)
        (height, width), across = (len(matrix[0]) for matrix in self.matrices), len(self.matrices[1])
        pixels, (cell_step, patch_step) = k.array(height * width, I64), args.cells.strides[:2]
        with _patches(k) as (patch, (image, *position)):
            corner, dilations = _corner(k, position, self.steps)
            with k.nest([height, width]) as offsets:
                cell = [corner[axis] + offsets[axis] * dilations[axis] - args.begins[axis] for axis in range(2)]
                inside = cell[0].within(args.lengths[0]) & cell[1].within(args.lengths[1])
                pixel = args.x.of(F32) + k.dot([image, *cell], args.x.strides[:3])
                pixels[offsets[1] * height + offsets[0]] = k.select(inside, pixel, args.zeros.of(F32)).address

            def vector(channel: Expr, mask: Expr | None) -> None:
                def load(i: Any, j: Any) -> Expr:
                    return (k.at(pixels[j * height + i], F32) + channel).load(lanes, mask)

                def store(row: Any, values: list[Expr]) -> None:
                    place = args.cells.of(F32) + (patch * patch_step + channel + row * across * cell_step)
                    for value in values:
                        place.store(value)
                        place += cell_step

                _transform(k, self.matrices, load, store)

            k.vectors(0, args.channels, lanes, vector)


class ToImage(Kernel):
    """The fusion, over (batch, height, width, channels), applied to down . cells[:, patch] . across^T."""

    matrices: tuple[Matrix, ...]
    fusion: Fusion
    w_dtype: np.dtype

    def emit(self, k: Task) -> None:
        args, lanes = k.arguments(ToImageArguments), k.machine.lanes(F32)
        evaluator, sides, pitch = Evaluator(k, self.fusion, lanes), list(map(len, self.matrices)), _VECTORS * lanes
        sums = k.array(sides[0] * sides[1] * pitch, F32)
        with _patches(k) as (patch, (image, *position)), k.loop(0, args.channels, pitch) as first:
            corner, dilations = _corner(k, position, sides)
            count = k.at_most(args.channels - first, pitch)

            def each_pixel(visit: Callable[[Sequence[Expr], Pointer], None]) -> None:
                ends = [k.at_most(corner[a] + sides[a] * dilations[a], args.lengths[a]) for a in range(2)]
                line = k.variable(0)
                with k.loop(corner[0], ends[0], dilations[0]) as y:
                    place = k.variable(line.value)
                    with k.loop(corner[1], ends[1], dilations[1]) as x:
                        visit([image, y, x], sums + place.value)
                        place.value += pitch
                    line.value += sides[1] * pitch

            def finish(pixel: Sequence[Expr], own: Pointer) -> None:
                rows = evaluator.rows(pixel)
                k.vectors(
                    0, count, lanes, lambda at, mask: evaluator.apply(rows, first + at, mask, (own + at).load(lanes))
                )

            cells = args.cells.of(F32) + (patch * args.cells.strides[1] + first)
            # The transforms smear a NaN over its patch, and turn an infinity into one.
            with k.when(is_not_finite(self._sums(k, cells, count, sums)), rarely=True):
                redo_patch(k, args.direct, self.w_dtype, each_pixel, first, count, pitch)
            each_pixel(finish)

    def _sums(self, k: Task, cells: Pointer, count: Expr, sums: Pointer) -> Expr:
        """Write `count` channels of each pixel's sums, and give a vector that is finite only if they all are."""
        lanes, cell_step = k.machine.lanes(F32), k.arguments(PatchArguments).cells.strides[0]
        across, pitch = self.matrices[1], _VECTORS * lanes
        total = k.variable(k.constant(0, F32, lanes))
        with k.loop(0, count, lanes) as channel:

            def store(row: Any, values: list[Expr]) -> None:
                for column, value in enumerate(values):
                    (sums + ((row * len(across) + column) * pitch + channel)).store(value)
                # The lanes past the last channel hold anything.
                line = k.select(k.first_lanes(count - channel, lanes), functools.reduce(operator.add, values), 0.0)
                total.value += line

            def load(i: Any, j: Any) -> Expr:
                return (cells + ((j + i * len(across[0])) * cell_step + channel)).load(lanes)

            _transform(k, self.matrices, load, store)
        return total.value
