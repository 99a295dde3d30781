"""Routines that wait for LLVM. The pool's threads compile them while the caller goes on in Python."""

import contextlib
import pickle
import queue
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping

from opruntime import cache
from opruntime.codegen import elf, llvm
from opruntime.codegen.kernel import Routine, Task
from opruntime.codegen.machine import Machine
from opruntime.kernels import pool

_SWITCH_SECONDS = 1e-4
_MANY = 8  # routines; after fewer, more are likely to follow soon


class _Job:
    """Making it writes the source, which is Python's part. Whichever thread comes first does LLVM's."""

    def __init__(self, name: str, routine: Routine, machine: Machine) -> None:
        function = routine.function(machine)
        self._name, self._machine, self._lock = name, machine, threading.RLock()
        self._interface = (tuple(function.interface), function.may_fault) if isinstance(function, Task) else ((), False)
        self.source, self.entry = function.source(name), b""

    def run(self, wait: bool) -> None:
        if self._lock.acquire(wait):
            try:
                if self.source:
                    self.entry, self.source = self._compile(), ""
            finally:
                self._lock.release()

    def cancel(self) -> None:
        with self._lock:
            self.source = ""

    def _compile(self) -> bytes:
        source, machine = self.source, self._machine
        image = elf.link(llvm.compile_object(source, machine, movable=True)) if machine.takes_images else None
        entry = pickle.dumps((self._interface, image is not None, image or llvm.compile_object(source, machine)))
        cache.write(self._name, entry)
        return entry


class Backlog:
    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}
        self._waiting: queue.PriorityQueue[tuple[bool, int, str]] = queue.PriorityQueue()
        self._helpers = pool.default_threads() - 1

    def add(self, named: Mapping[str, Routine], machine: Machine, is_guess: bool = False) -> None:
        """What is needed goes before what is only likely to be, and the longest first."""
        for name, routine in named.items():
            if name not in self._jobs:
                self._jobs[name] = _Job(name, routine, machine)
            self._waiting.put((is_guess, -len(self._jobs[name].source), name))
            pool.submit(self._work, min(self._helpers, self._waiting.qsize()))

    def entries(self, names: Iterable[str]) -> dict[str, bytes]:
        """Each a pickle of the routine's interface, whether it is an image, and that or else its object code."""
        jobs = {name: self._jobs[name] for name in names}
        for wait in (False, True):
            for job in sorted(jobs.values(), key=lambda job: -len(job.source)):
                job.run(wait)
        self._clear()  # the caller goes on to pack weights, and needs the cores and the memory
        return {name: job.entry for name, job in jobs.items()}

    def _work(self) -> None:
        with contextlib.suppress(Exception):  # the queue is empty, or else `entries` will meet the same fault
            while True:
                if (job := self._jobs.get(self._waiting.get_nowait()[-1])) is not None:
                    job.run(wait=False)

    def _clear(self) -> None:
        jobs, self._jobs = self._jobs, {}
        for job in jobs.values():
            job.cancel()
        if len(jobs) >= _MANY:
            llvm.give_back_pages()


_open: list[Backlog] = []


@contextlib.contextmanager
def opened() -> Iterator[Backlog]:
    """The one that is open, or a new one. Use it under the planning lock: once it is closed, no thread is in LLVM."""
    if _open:
        yield _open[0]
        return
    interval, backlog = sys.getswitchinterval(), Backlog()
    try:
        _open.append(backlog)
        # A helper needs the interpreter between its calls into LLVM, and would wait 5 ms for it each time.
        sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
        yield backlog
    finally:
        _open.clear()
        sys.setswitchinterval(interval)
        backlog._clear()
