"""TopK along dense rows. Only the cells that beat the worst of the best so far are looked at singly."""

import numpy as np

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import Kernel, Task
from opruntime.codegen.kinds.ranking import Candidates, each_passing, key_dtype, key_of
from opruntime.codegen.language import I32, I64, Expr, Pointer, Variable
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import BoundCut, Count, Schedule, UnitCut, own_units, share_evenly

MOST_IN_REGISTERS = 64


class TopArguments(Arguments[S, P]):
    x: P
    values: P
    positions: P
    length: S
    count: S


class TopCut(UnitCut[S, P]):
    room: S


class Top(Kernel):
    dtype: np.dtype
    largest: bool
    count: int
    """How many to find if they are few enough to be kept in order in registers, and else 0."""

    def emit(self, k: Task) -> None:
        args, keys = k.arguments(TopArguments), key_dtype(self.dtype)
        best, lowest = Candidates(k, keys, k.cut(TopCut).room), k.constant(np.iinfo(keys).min, keys)
        with k.loop(*own_units(k)) as unit:
            row = args.x.of(self.dtype) + unit * args.length
            (self._by_insertion if self.count else self._by_sorting)(k, row, k.variable(lowest), best)
            # Cells with the lowest key of all beat nothing, so they may have to fill up the list.
            with (
                k.when(best.count.value < args.count, rarely=True),
                k.loop(0, args.length) as at,
                k.when(key_of(row[at], self.largest).equals(lowest) & (best.count.value < args.count)),
            ):
                best.append(lowest, at)
            with k.loop(0, args.count) as i:
                position = best.positions[i].to(I64)
                args.positions.of(I64)[unit * args.count + i] = position
                args.values.of(self.dtype)[unit * args.count + i] = row[position]

    def _by_insertion(self, k: Task, row: Pointer, worst: Variable, best: Candidates) -> None:
        lowest, lanes = worst.value, max(4, 1 << (self.count - 1).bit_length())
        keys, positions = k.variable(lowest.splat(lanes)), k.variable(k.constant(0, I32, lanes))
        later = [lanes, *range(lanes - 1)]

        def insert(at: Expr) -> None:
            key, position, old = key_of(row[at], self.largest), at.to(I32), keys.value
            moved = old.shuffle(later, key.splat(lanes))
            following = k.select(key > moved, positions.value.shuffle(later, positions.value), position)
            positions.value = k.select(key > old, following, positions.value)
            keys.value = k.at_least(old, k.at_most(moved, key))
            worst.value = keys.value.lane(self.count - 1)

        each_passing(k, row, k.arguments(TopArguments).length, lambda x: key_of(x, self.largest) > worst.value, insert)
        best.positions.store(positions.value)
        best.count.value = (keys.value > lowest).to(I32).fold(Expr.__add__).to(I64)

    def _by_sorting(self, k: Task, row: Pointer, worst: Variable, best: Candidates) -> None:
        args, best.count.value = k.arguments(TopArguments), 0

        def append(at: Expr) -> None:
            with k.when(best.count.value.equals(k.cut(TopCut).room), rarely=True):
                best.sort()
                best.count.value, worst.value = args.count, best.keys[args.count - 1]
            best.append(key_of(row[at], self.largest), at)

        each_passing(k, row, args.length, lambda x: key_of(x, self.largest) > worst.value, append)
        best.sort()


class TopSchedule(Schedule):
    dtype: np.dtype
    rows: Count
    length: Count
    count: Count

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        room = max(min(3 * self.count + 256, self.length), MOST_IN_REGISTERS)
        cycles = self.length / 2 + 60 * self.count + 200
        scratch = Candidates.bytes_for(key_dtype(self.dtype), room)
        return TopCut(**vars(share_evenly(threads, self.rows, cycles, scratch)), room=room)
