"""Col2Im: adding each tap's plane of patches into an image, tap after tap."""

from collections.abc import Sequence

import numpy as np

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.language import Expr, Pointer
from opruntime.codegen.schedules import own_units


class FoldedAxis(Arguments[S, P]):
    length: S
    size: S
    count: S
    stride: S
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
    rank: int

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
                firsts, starts, counts = zip(*map(_inside, axes, taps))
                source = args.x.of(self.dtype) + k.dot([plane, *taps, *firsts], x_strides)
                target = image + k.dot(starts, y_strides[1:])
                steps = [axis.stride * stride for axis, stride in zip(axes, y_strides[1:])]
                with k.nest(counts[:-1]) as row:
                    line = source + k.dot(row, x_strides[1 + self.rank :])
                    _add_line(k, line, target + k.dot(row, steps), counts[-1], axes[-1].stride, lanes)


def _inside(axis: FoldedAxis, tap: Expr) -> tuple[Expr, Expr, Expr]:
    """The first window whose tap lies in the image, the cell there, and how many windows' do."""
    k, origin = tap.k, tap * axis.dilation - axis.begin
    first, stop = ((k.at_least(edge - origin, 0) + axis.stride - 1) // axis.stride for edge in (0, axis.length))
    return first, origin + first * axis.stride, k.at_most(stop, axis.count) - first


def _add_line(k: Task, source: Pointer, target: Pointer, count: Expr, step: Expr, lanes: int) -> None:
    def by_vectors() -> None:
        """The last vector overlaps the one before, so it is summed first and stored last."""
        last = count - lanes
        tail = (target + last).load(lanes) + (source + last).load(lanes)
        with k.loop(0, last, lanes) as at:
            (target + at).store((target + at).load(lanes) + (source + at).load(lanes))
        (target + last).store(tail)

    def singly() -> None:
        with k.loop(0, count) as at:
            target[at * step] += source[at]

    k.either(step.equals(1) & (count >= lanes), by_vectors, singly)
