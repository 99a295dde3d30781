"""Linux's read leases: whoever opens a leased file for writing waits until its holder has answered.

The kernel tells the holder by a signal. It goes to one thread of ours alone, and is one that is ignored by default, so
the program's own handlers and system calls never see it.
"""

import contextlib
import fcntl
import os
import signal
import struct
import threading
import weakref
from collections.abc import Callable

from opruntime.errors import Error

_SIGNAL = signal.SIGURG
_F_SETOWN_EX, _F_OWNER_TID = 15, 0

_lock = threading.RLock()
_leases: "weakref.WeakSet[Lease]" = weakref.WeakSet()
_for_child: list[tuple["Lease", int | None]] = []
_watcher: int | None = None  # the kernel's number for the thread


class Lease:
    """It ends when it is dropped."""

    def __init__(self, descriptor: int, answer: Callable[[int], None]) -> None:
        self.descriptor, self._answer = descriptor, weakref.WeakMethod(answer)
        self.was_answered = False
        weakref.finalize(self, os.close, descriptor).atexit = False

    def protects(self) -> bool:
        """Whether no writer has come, or the answer was given before it wrote."""
        if self.was_answered or fcntl.fcntl(self.descriptor, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
            return True
        with _lock:
            if not self.was_answered and (answer := self._answer()) is not None:
                with contextlib.suppress(OSError, Error):
                    answer(self.descriptor)
                    self.was_answered = True
            self._end()
        return self.was_answered

    def _end(self) -> None:
        with contextlib.suppress(OSError):  # it has ended already
            fcntl.fcntl(self.descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def take(descriptor: int, answer: Callable[[int], None]) -> Lease | None:
    """Call the method `answer`, with a descriptor of the file, before anyone writes to it.

    There is no lease on another user's file, on one that is open for writing, or on some file systems.
    """
    with _lock:
        if (leased := _reopened_with_lease(descriptor)) is None:
            return None
        _leases.add(lease := Lease(leased, answer))
        return lease


def _reopened_with_lease(descriptor: int) -> int | None:
    """A lease lasts as long as the opening that it is on, so it gets one that no mapping keeps alive."""
    own = None
    try:
        own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        fcntl.fcntl(own, fcntl.F_SETSIG, _SIGNAL)
        _direct_to_watcher(own)
        fcntl.fcntl(own, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except (OSError, RuntimeError):  # the latter if no thread can be started
        if own is not None:
            os.close(own)
        return None
    return own


def _direct_to_watcher(descriptor: int) -> None:
    global _watcher
    if _watcher is None:
        thread = threading.Thread(target=_watch, name="opruntime-leases", daemon=True)
        # The thread inherits this mask, so it loses no early signal and takes none of the program's.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _watcher = thread.native_id
    fcntl.fcntl(descriptor, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, _watcher))


def _watch() -> None:
    while True:
        _answer_writers()
        signal.sigwait([_SIGNAL])


def _answer_writers() -> None:
    with _lock:
        for lease in _leases:
            lease.protects()


def _before_fork() -> None:
    """A child needs leases of its own, and they must be there before the parent can go on to write."""
    _lock.acquire()
    for lease in _leases:
        if not lease.was_answered:
            _for_child.append((lease, _reopened_with_lease(lease.descriptor)))
            lease.protects()


def _after_fork_in_parent() -> None:
    for _, descriptor in _for_child:
        if descriptor is not None:
            os.close(descriptor)
    _for_child.clear()
    _lock.release()


def _after_fork_in_child() -> None:
    global _lock, _watcher
    _lock, _watcher = threading.RLock(), None
    with _lock:  # the new watcher's first look, which finds writers that came meanwhile, waits for all of this
        for lease, descriptor in _for_child:
            with contextlib.suppress(OSError):
                own = os.open(f"/proc/self/fd/{lease.descriptor}", os.O_RDONLY) if descriptor is None else descriptor
                os.dup2(own, lease.descriptor, inheritable=False)
                os.close(own)
                try:
                    _direct_to_watcher(lease.descriptor)
                except RuntimeError:
                    lease._end()
        _for_child.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
