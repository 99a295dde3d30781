"""Winograd's convolution: a 3 x 3 kernel applied to a patch with one multiplication for each input cell.

With Y = AT [(G g GT) * (BT d B)] A, a 4 x 4 output costs 36 multiplications where the direct sum takes 144. The
elementwise product, summed over channels, is a batch of matrix products; the kernels here are the transforms around it.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.codegen.arguments import P, S
from opruntime.codegen.fusion import Evaluator, FusedArguments, Fusion
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.language import F32, Expr
from opruntime.codegen.schedules import (
    own_units,
)

Matrix = tuple[tuple[float, ...], ...]

# Points near 1 in size lose about four times less precision than the customary 1 and 2.
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.625, -0.625, 1.5, -1.5)}


class Transforms(NamedTuple):
    image: Matrix  # BT
    weights: Matrix  # G
    result: Matrix  # AT


@functools.cache
def transforms(outputs: int) -> Transforms:
    """Toom-Cook's matrices for this many outputs of a 3-tap filter: evaluation at the points and at infinity."""
    points = np.array(_POINTS[outputs])

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    others = [np.delete(points, i) for i in range(len(points))]
    image = [np.append(np.poly(rest)[::-1], 0) for rest in others] + [np.poly(points)[::-1]]
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others)] + [1])
    matrices = np.array(image), evaluation(3) / scales[:, None], evaluation(outputs).T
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

    def mirror(line: Sequence[float]) -> list[float] | None:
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


class PatchArguments(FusedArguments[S, P]):
    patch_shape: Sequence[S]
    """(batch, down, across). A unit is a patch."""
    lengths: Sequence[S]
    """The image's height and width."""
    channels: S
    cells: P
    """[cell, patch, channel]."""


class FromImageArguments(PatchArguments[S, P]):
    x: P
    begins: Sequence[S]
    zeros: P


def _patches(k: Task) -> Any:
    args = k.arguments(PatchArguments)
    return k.walk(*own_units(k), args.patch_shape[:3])


class FromImage(Kernel):
    """cells[patch, i, j, :] = (matrix . patch . matrix^T)[i, j], with zeros beyond the image.

    The patches lie `step` apart, starting from `-begins`.
    """

    matrix: Matrix
    step: int

    def emit(self, k: Task) -> None:
        args = k.arguments(FromImageArguments)
        lanes, outputs, inputs = k.machine.lanes(F32), len(self.matrix), len(self.matrix[0])
        pixels, halfway = k.array(inputs * inputs, np.dtype(np.int64)), k.array(outputs * inputs * lanes, F32)
        with _patches(k) as (patch, (image, *corner)):
            with k.nest([inputs, inputs]) as offsets:
                cell = [
                    at * self.step + offset - args.begins[axis]
                    for axis, (at, offset) in enumerate(zip(corner, offsets))
                ]
                inside = cell[0].within(args.lengths[0]) & cell[1].within(args.lengths[1])
                pixel = args.x.of(F32) + k.dot([image, *cell], args.x.strides[:3])
                pixels[offsets[1] * inputs + offsets[0]] = k.select(inside, pixel, args.zeros.of(F32)).address
            cells = args.cells.of(F32) + patch * (outputs * outputs) * args.cells.strides[0]

            def vector(channel: Expr, mask: Expr | None) -> None:
                with k.loop(0, inputs) as j:
                    column = [(k.at(pixels[j * inputs + i], F32) + channel).load(lanes, mask) for i in range(inputs)]
                    for i, value in enumerate(_multiply(self.matrix, column)):
                        (halfway + (j + i * inputs) * lanes).store(value)
                with k.loop(0, outputs) as row:
                    line = [(halfway + (row * inputs + j) * lanes).load(lanes) for j in range(inputs)]
                    for place, value in enumerate(_multiply(self.matrix, line)):
                        (cells + ((row * outputs + place) * args.cells.strides[0] + channel)).store(value)

            k.vectors(0, args.channels, lanes, vector)


class ToImage(Kernel):
    """The fusion, over (batch, height, width, channels), applied to matrix . cells[patch] . matrix^T."""

    matrix: Matrix
    fusion: Fusion

    def emit(self, k: Task) -> None:
        args = k.arguments(PatchArguments)
        lanes, outputs, inputs = k.machine.lanes(F32), len(self.matrix), len(self.matrix[0])
        evaluator = Evaluator(k, self.fusion, lanes)
        halfway, finished = k.array(outputs * inputs * lanes, F32), k.array(outputs * lanes, F32)
        residue = k.variable(k.constant(0, F32, lanes))
        with _patches(k) as (patch, (image, *corner)):
            cells = args.cells.of(F32) + patch * (inputs * inputs) * args.cells.strides[0]
            top, left = (at * outputs for at in corner)
            height, width = (k.at_most(args.lengths[axis] - at, outputs) for axis, at in enumerate((top, left)))

            def vector(channel: Expr, mask: Expr | None) -> None:
                with k.loop(0, inputs) as j:
                    places = [cells + ((j + i * inputs) * args.cells.strides[0] + channel) for i in range(inputs)]
                    for i, value in enumerate(_multiply(self.matrix, [place.load(lanes, mask) for place in places])):
                        (halfway + (j + i * inputs) * lanes).store(value)
                with k.loop(0, height) as row:
                    line = [(halfway + (row * inputs + j) * lanes).load(lanes) for j in range(inputs)]
                    for place, value in enumerate(_multiply(self.matrix, line)):
                        (finished + place * lanes).store(value)
                    with k.loop(0, width) as column:
                        value = (finished + column * lanes).load(lanes)
                        residue.value += value - value
                        evaluator.apply(evaluator.rows([image, top + row, left + column]), channel, mask, value)

            k.vectors(0, args.channels, lanes, vector)
        # The transforms smear a NaN over its patch and turn an infinity into one, so such data takes the direct sum.
        k.fault(residue.value.differs(0.0))
