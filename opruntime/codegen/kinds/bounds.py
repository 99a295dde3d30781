"""Copying a few integers, such as positions, of which one outside its bounds is a fault."""

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.language import I64
from opruntime.codegen.schedules import own_units


class CheckBoundsArguments(Arguments[S, P]):
    x: P
    y: P
    limit: P


class CheckBounds(Kernel):
    def emit(self, k: Task) -> None:
        args = k.arguments(CheckBoundsArguments)
        with k.loop(*own_units(k)) as at:
            args.y.of(I64)[at] = entry = args.x.of(I64)[at]
            k.fault((entry < 0) | (entry > args.limit.of(I64)[0]))
