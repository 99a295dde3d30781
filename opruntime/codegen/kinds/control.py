"""Loops and branches: one task that runs the launches of a body, whose records follow its own.

A loop that has run for a while pauses, so that timeouts and Ctrl-C can land. It and the launches around it note where
they were and return with `PAUSED` set, and calling the outermost again goes on from there.
"""

from collections.abc import Sequence
from typing import ClassVar

from opruntime.codegen.arguments import Arguments, P, S
from opruntime.codegen.kernel import ADDRESS, FAULT, LENGTH, PAUSED, SPENT, TASKS, Kernel, Task
from opruntime.codegen.language import BOOL, I32, I64, U8, Expr, Pointer
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import BoundCut, Count, Cut, Schedule

TURN, _MEMBER, POSITION_WORDS = range(3)
"""The words of a position: the turn's number, and the word at which the paused member's record starts, or 0."""

_WORK_BETWEEN_PAUSES = 5 * 10**8  # in flops: some tens of milliseconds


class ControlArguments(Arguments[S, P]):
    position: P
    condition: P
    limit: P | None = None
    """The most turns."""


class ControlCut(Cut[S, P]):
    members: Sequence[Cut[S, P]]
    work: S


class ControlSchedule(Schedule):
    members: tuple[Schedule, ...]
    work: Count
    """Of one turn, in flops."""

    def cut(self, machine: Machine, threads: int) -> BoundCut:
        members = [member.cut(machine, 1) for member in self.members]
        scratch = max((member.scratch for member in members), default=0)
        return ControlCut(tasks=1, scratch=scratch, members=members, work=min(self.work, _WORK_BETWEEN_PAUSES))


class Repeat(Kernel):
    """Runs its members while the condition holds and the turn is below the limit."""

    may_pause: ClassVar[bool] = True

    def emit(self, k: Task) -> None:
        args, work = k.arguments(ControlArguments), k.cut(ControlCut).work
        assert args.limit is not None
        position, condition, limit = _position(k), args.condition.of(BOOL), args.limit.of(I64)[0]
        with k.when(position[_MEMBER].equals(0)):  # if a loop has paused, it is this one
            k.bases[PAUSED] = 0
        stop = k.variable(k.bases[FAULT])  # after a fault the condition means nothing, and might hold for ever

        def goes_on() -> Expr:
            return stop.value.equals(0) & (position[_MEMBER].differs(0) | (condition[0] & (position[TURN] < limit)))

        with k.repeat(goes_on):
            _run_members(k, position)
            with k.when(k.bases[PAUSED].equals(0)):
                position[TURN] += 1
                k.bases[SPENT] += work
                with k.when(k.bases[SPENT] >= _WORK_BETWEEN_PAUSES):
                    k.bases[SPENT], k.bases[PAUSED] = 0, 1
            stop.value = k.bases[PAUSED] | k.bases[FAULT]


class Branch(Kernel):
    """Runs its members if the condition has this value. An If is two of them, which write to the same buffers."""

    taken_on: bool

    def emit(self, k: Task) -> None:
        position, condition = _position(k), k.arguments(ControlArguments).condition.of(BOOL)[0]
        with k.when((condition if self.taken_on else ~condition) & k.bases[FAULT].equals(0)):
            _run_members(k, position)


def _position(k: Task) -> Pointer:
    position = k.arguments(ControlArguments).position.of(I64)
    with k.when(k.bases[PAUSED].equals(0)):
        position[TURN], position[_MEMBER] = 0, 0
    return position


def _run_members(k: Task, position: Pointer) -> None:
    """To the last, or to one that pauses. The kernel must have read all its parameters, which tells where they end."""
    word, end = k.variable(k.at_least(position[_MEMBER], k.words)), k.record[LENGTH]
    position[_MEMBER] = 0
    with k.repeat(lambda: word.value < end):
        record = k.record + word.value
        with k.loop(0, record[TASKS]) as task:
            k.call(record[ADDRESS], record, k.bases, task, k.scratch, 0)
        with k.when(k.bases[PAUSED].differs(0), rarely=True):
            position[_MEMBER], word.value = word.value, end
        word.value += record[LENGTH]


class MoveArguments(Arguments[S, P]):
    """Lengths and steps count bytes."""

    source: P
    target: P
    length: S
    position: P
    source_step: S
    target_step: S


class Move(Kernel):
    """Copies a dense block between places that may shift with each turn: a slice in, a row out or a carried value."""

    def emit(self, k: Task) -> None:
        args = k.arguments(MoveArguments)
        turn = args.position.of(I64)[TURN]
        source, target = args.source.of(U8) + turn * args.source_step, args.target.of(U8) + turn * args.target_step
        done = k.index(0)
        for dtype, lanes in ((I32, k.machine.lanes(I32)), (I32, 0), (U8, 0)):
            step = dtype.itemsize * max(lanes, 1)
            whole = args.length & -step
            with k.loop(done, whole, step) as at:
                (target + at).of(dtype).store((source + at).of(dtype).load(lanes))
            done = whole
