"""Col2Im: adding each tap's plane of patches into an image, tap after tap."""

import functools
from collections.abc import Sequence

import numpy as np

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.language import I64, Expr, Pointer
from opruntime.codegen.schedules import own_units

_WIDEST_STRIDE = 4  # at which vectors still pay


class FoldedAxis(Arguments[S, P]):
    length: S
    size: S
    count: S
    dilation: S
    begin: S


class FoldArguments(Arguments[S, P]):
    x: P
    """[planes, *sizes, *counts], dense."""
    y: P
    """[planes, *lengths], dense."""
    axes: Sequence[FoldedAxis[S, P]]


class FoldPatches(Kernel):
    """A unit is a plane."""

    dtype: np.dtype
    strides: tuple[int, ...]

    @property
    def rank(self) -> int:
        return len(self.strides)

    def emit(self, k: Task) -> None:
        args, lanes = k.arguments(FoldArguments), k.machine.lanes(self.dtype)
        axes, zero = args.axes[: self.rank], k.constant(0, self.dtype, lanes)
        x_strides, y_strides = args.x.strides[: 1 + 2 * self.rank], args.y.strides[: 1 + self.rank]
        cells = k.index(1)
        for axis in axes:
            cells *= axis.length
        with k.loop(*own_units(k)) as plane:
            image = args.y.of(self.dtype) + plane * y_strides[0]
            k.vectors(0, cells, lanes, lambda at, mask: (image + at).store(zero, mask))
            with k.nest([axis.size for axis in axes]) as taps:
                firsts, starts, counts = zip(*map(_inside, axes, self.strides, taps))
                source = args.x.of(self.dtype) + k.dot([plane, *taps, *firsts], x_strides)
                target = image + k.dot(starts, y_strides[1:])
                steps = [step * stride for step, stride in zip(self.strides, y_strides[1:])]
                pitches = x_strides[1 + self.rank :]

                def add(width: int) -> None:
                    with k.nest(counts[:-1]) as row:
                        line = source + k.dot(row, pitches)
                        _add_line(k, line, target + k.dot(row, steps), counts[-1], self.strides[-1], width)

                widths = [0] if self.strides[-1] > _WIDEST_STRIDE else [0, lanes // 2, lanes]
                # With a stride, the last vector starts before its first window's cell, so another must come first.
                choice = k.dot([(counts[-1] >= width + (self.strides[-1] > 1)).to(I64) for width in widths[1:]], [1, 1])
                k.switch(choice, [functools.partial(add, width) for width in widths])


def _inside(axis: FoldedAxis, stride: int, tap: Expr) -> tuple[Expr, Expr, Expr]:
    """The first window whose tap lies in the image, the cell there, and how many windows' do."""
    k, origin = tap.k, tap * axis.dilation - axis.begin
    first, stop = ((k.at_least(edge - origin, 0) + stride - 1) // stride for edge in (0, axis.length))
    return first, origin + first * stride, k.at_most(stop, axis.count) - first


def _add_line(k: Task, source: Pointer, target: Pointer, count: Expr, step: int, lanes: int) -> None:
    """The last vector overlaps the one before, so it is summed first and stored last."""
    if not lanes:
        with k.loop(0, count) as at:
            target[at * step] += source[at]
        return

    def summed(at: Expr, shift: int) -> Expr:
        """Adding -0 leaves the cells between the windows' as they are."""
        terms = (source + at).load(lanes)
        picks = [cell // step if cell % step == shift else lanes for cell in range(lanes * step)]
        spread = terms.shuffle(picks, k.constant(-0.0, terms.dtype, lanes))
        return (target + (at * step - shift)).load(lanes * step) + spread

    last, shift = count - lanes, step - 1  # the last vector ends at the last cell
    tail = summed(last, shift)
    with k.loop(0, last, lanes) as at:
        (target + at * step).store(summed(at, 0))
    (target + (last * step - shift)).store(tail)
