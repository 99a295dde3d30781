"""Running a table of launches as one native call on each thread, synchronised inside.

The caller leads, and never waits for a worker to arrive. Each thread owns an even range of every launch's tasks, which
keeps data in the cache that wrote it, and steals from the others once its own range is done. Between tables a worker
spins briefly, then goes back to sleep in the pool.
"""

import ctypes
import functools
import os
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.codegen import atomics, compiler
from opruntime.codegen.kernel import ADDRESS, LENGTH, TASKS, Routine
from opruntime.codegen.language import I64, Expr, Function, Pointer
from opruntime.codegen.machine import Machine
from opruntime.kernels import memory, pool

MOST_THREADS = 256
_LINE = atomics.LINE

# The words that the team shares. Those that different threads write at the same time have lines of their own.
_OPEN = 0  # the epoch of the table that workers may join, or 0
_BUSY = _LINE  # workers that are inside the table, or about to be
_JOINED = _BUSY + 1  # the member number of the next worker to join; the leader is 0
_DONE = 2 * _LINE  # finished tasks
_AWAKE = 3 * _LINE  # workers that the leader believes to be spinning
_WANTED = _AWAKE + 1  # counts the times that a leader has relied on that
_JOB = 4 * _LINE  # the six arguments of `Runner.run`
_THREADS = _JOB + 5  # the last of them
_EPOCH = _JOB + 8  # counts the tables
_YIELD = _JOB + 9  # the address of the system's function that yields the core
_CURSORS = 5 * _LINE  # a line for each member, with the next task of its range

_IDLE_SPINS = 20_000  # some 400 microseconds: long enough to bridge the NumPy steps and calls between two tables


def _work(k: Function, team: Pointer, member: Expr) -> None:
    """Tasks are numbered through the whole table, so the cursors and the count of finished tasks only ever grow."""
    start, stop, bases, scratch, scratch_bytes, threads = (team[_JOB + i] for i in range(6))
    place, first = k.variable(start), k.variable(0)
    with k.repeat(lambda: place.value < stop):
        record = k.at(place.value, I64)
        tasks, finished = record[TASKS], k.variable(0)
        # A lone task is the leader's: it is too small to be worth moving its data.
        with k.loop(0, k.select(tasks > 1, threads, member.equals(0).to(I64))) as distance:
            owner = (member + distance) % threads  # its own range first, then the others' in turn
            low, high = (first.value + (tasks * rank + threads - 1) // threads for rank in (owner, owner + 1))
            cursor, seen = team + (_CURSORS + owner * _LINE), k.variable(0)

            def any_left() -> Expr:
                seen.value = atomics.load(cursor)
                return k.at_least(seen.value, low) < high

            with k.repeat(any_left):
                task = k.at_least(seen.value, low)
                with k.when(atomics.swap_if(cursor, seen.value, task + 1)):
                    k.call(record[ADDRESS], record, bases, task - first.value, scratch + member * scratch_bytes, 0)
                    finished.value += 1
        with k.when(finished.value > 0):
            atomics.add(team + _DONE, finished.value)
        first.value += tasks
        atomics.wait_until(k, team[_YIELD], lambda: atomics.load(team + _DONE) >= first.value)
        place.value += record[LENGTH] * 8


@dataclass(frozen=True)
class Lead(Routine):
    """The caller's part: open the table, work on it, close it, and wait for the workers to leave."""

    parameter_count = 7

    def emit(self, k: Function) -> None:
        address, *job = k.parameters
        team, threads = k.at(address, I64), job[-1]
        for position, word in enumerate(job):
            team[_JOB + position] = word
        with k.loop(0, threads) as member:
            team[_CURSORS + member * _LINE] = 0
        team[_DONE], team[_JOINED], team[_EPOCH] = 0, 1, team[_EPOCH] + 1
        atomics.store(team + _OPEN, team[_EPOCH])
        _work(k, team, k.index(0))
        atomics.store(team + _OPEN, 0)
        atomics.wait_until(k, team[_YIELD], lambda: atomics.load(team + _BUSY).equals(0))


@dataclass(frozen=True)
class Follow(Routine):
    """A worker's part: join each table that opens, until it has idled too long or the pool has other work for it."""

    parameter_count = 3

    def emit(self, k: Function) -> None:
        team, submissions, ticket = k.at(k.parameters[0], I64), k.at(k.parameters[1], I64), k.parameters[2]
        served, idle, wanted = k.variable(0), k.variable(0), k.variable(atomics.load(team + _WANTED))
        with k.repeat(lambda: (idle.value < _IDLE_SPINS) & atomics.load(submissions).equals(ticket)):
            epoch = atomics.load(team + _OPEN)
            with k.when(epoch.differs(0) & epoch.differs(served.value)):
                atomics.add(team + _BUSY, 1)
                with k.when(atomics.load(team + _OPEN).equals(epoch)):  # still open, and now it cannot close without us
                    member = atomics.add(team + _JOINED, 1)
                    wanted.value = atomics.load(team + _WANTED)
                    with k.when(member < team[_THREADS]):
                        _work(k, team, member)
                atomics.add(team + _BUSY, -1)
                served.value, idle.value = epoch, 0
            atomics.pause(k)
            idle.value += 1
            with k.when(idle.value.equals(_IDLE_SPINS)):
                atomics.store(team + _AWAKE, 0)
                latest = atomics.load(team + _WANTED)
                with k.when(latest.differs(wanted.value)):  # a leader has just counted on us
                    wanted.value, idle.value = latest, 0


@dataclass(frozen=True)
class Alone(Routine):
    """A table on one thread, with nothing shared."""

    parameter_count = 4

    def emit(self, k: Function) -> None:
        start, stop, bases, scratch = k.parameters
        place = k.variable(start)
        with k.repeat(lambda: place.value < stop):
            record = k.at(place.value, I64)
            with k.loop(0, record[TASKS]) as task:
                k.call(record[ADDRESS], record, bases, task, scratch, 0)
            place.value += record[LENGTH] * 8


def routines(threads: int) -> list[Routine]:
    """What a Runner loads, for a caller that compiles it together with its kernels."""
    return [Alone(), Lead(), Follow()] if threads > 1 else [Alone()]


@functools.cache
def _callable(routine: Routine, machine: Machine) -> Any:
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * routine.parameter_count)
    return signature(compiler.load(routine, machine).address)


class _Team:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.ticket = -1
        array = memory.permanent((_CURSORS + MOST_THREADS * _LINE) * 8).view(np.int64)
        array[:] = 0
        array[_YIELD] = atomics.yielder()
        self.words, self.address = array.data, array.ctypes.data


_team = _Team()


class Runner:
    """Runs tables whose kernels were compiled for one machine."""

    def __init__(self, machine: Machine, threads: int) -> None:
        self._alone = _callable(Alone(), machine)
        if threads > 1:
            self._lead, self._follow = _callable(Lead(), machine), _callable(Follow(), machine)

    def run(self, start: int, stop: int, bases: int, scratch: int, scratch_bytes: int, threads: int) -> None:
        """Run the records between two addresses. If another caller has the workers, this one does without."""
        team = _team
        if threads == 1 or team.lock.locked():
            self._alone(start, stop, bases, scratch)
            return
        with team.lock:
            team.words[_WANTED] += 1
            # Workers need waking if they have gone to sleep, or have left for other work in the pool.
            if team.words[_AWAKE] < threads - 1 or team.ticket != pool.submissions.value:
                team.words[_AWAKE], team.ticket = threads - 1, pool.submissions.value + 1
                follow = functools.partial(self._follow, team.address, ctypes.addressof(pool.submissions), team.ticket)
                pool.submit(follow, threads - 1)
            self._lead(team.address, start, stop, bases, scratch, scratch_bytes, threads)


def _start_afresh() -> None:
    global _team
    _team = _Team()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
