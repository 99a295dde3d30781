"""The process's one thread pool, which NumPy kernels and generated code share."""

import contextlib
import ctypes
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import numpy as np

from opruntime.kernels import system

GRAIN = 1 << 17  # elements below which handing work to another thread costs more than it saves
_CHUNKS_PER_THREAD = 4  # cores drift in speed, so threads claim several smaller chunks as they go
_THREAD_BYTES = 1 << 27  # a stack, a heap and a BLAS buffer. OpenBLAS ends the process if it cannot get the last

threads: ContextVar[int] = ContextVar("threads", default=1)
"""How many threads the current run may use, the caller's included."""

submissions = ctypes.c_int64()
"""Counts the jobs handed out. Workers that idle in generated code watch it, and come back when it moves."""

_jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
_workers: list[threading.Thread] = []
_growing = threading.Lock()
_current_cpu = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None
_avoided: tuple[int, int] | None = None


def default_threads() -> int:
    return system.usable_cpus()


@contextlib.contextmanager
def using(count: int) -> Iterator[None]:
    """Let the work inside use that many threads."""
    token = threads.set(count)
    try:
        yield
    finally:
        threads.reset(token)


def submit(job: Callable[[], object], copies: int) -> None:
    """Ask that many workers to call `job`. They may come late or never, so the caller must be able to finish alone."""
    if len(_workers) < copies:
        with _growing, contextlib.suppress(RuntimeError, MemoryError):  # the system has no more threads to give
            while len(_workers) < copies and system.spare_address_space() > (len(_workers) + 2) * _THREAD_BYTES:
                worker = threading.Thread(target=_serve, args=(_jobs,), name="opruntime", daemon=True)
                worker.start()
                _workers.append(worker)
    _keep_off_this_cpu()
    submissions.value += 1
    for _ in range(min(copies, len(_workers))):
        _jobs.put(job)


def _keep_off_this_cpu() -> None:
    """Linux often wakes a thread on its waker's CPU and leaves it there for milliseconds, which halves the speed."""
    global _avoided
    if _current_cpu is None or _avoided == (placement := (_current_cpu(), len(_workers))):
        return
    _avoided, allowed = placement, os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        for worker in _workers:
            os.sched_setaffinity(worker.native_id or 0, allowed - {placement[0]} or allowed)


def parallel_for(count: int, body: Callable[[slice], object], cost: int, chunk: int | None = None) -> None:
    """Call `body` on slices that cover range(count). `cost` is about how many elements the whole job touches.

    Give `chunk`, the length of a slice, to keep temporaries in cache or where rounding depends on the split.
    """
    helpers = min(threads.get(), cost // GRAIN + 1, count) - 1
    chunk = chunk or max(1, -(-count // (_CHUNKS_PER_THREAD * (helpers + 1))) if helpers > 0 else count)
    parts = [slice(start, min(start + chunk, count)) for start in range(0, count, chunk)]
    if helpers < 1 or len(parts) < 2:
        for part in parts:
            body(part)
        return
    job = _SharedJob(body, parts)
    submit(job.work, helpers)
    job.work()
    job.wait()


class _SharedJob:
    def __init__(self, body: Callable[[slice], object], parts: list[slice]) -> None:
        self._bodies, self._count = [body], len(parts)
        self._parts, self._has_failed = iter(parts), False
        self._finished: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def work(self) -> None:
        for part in self._parts:
            try:
                if not self._has_failed:
                    self._bodies[0](part)
                self._finished.put(None)
            except BaseException as error:  # raised again by `wait`, once nobody writes to the arrays any more
                self._has_failed = True  # so that Ctrl-C does not wait for the other parts
                self._finished.put(error)

    def wait(self) -> None:
        outcomes = [self._finished.get() for _ in range(self._count)]
        self._bodies.clear()  # a worker that has yet to see the job must not keep its arrays alive
        for error in outcomes:
            if error is not None:
                raise error


def _serve(jobs: queue.SimpleQueue[Callable[[], object]]) -> None:
    np.seterr(all="ignore")
    with system.blas_on_this_thread():
        while True:
            jobs.get()()


def _forget_workers() -> None:
    """Threads do not survive a fork."""
    global _jobs, _growing, _avoided
    _jobs, _growing, _avoided = queue.SimpleQueue(), threading.Lock(), None
    _workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
