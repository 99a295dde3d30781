"""Making sure that Ctrl-C lands."""

import _thread
import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

_DELAY = 0.001  # seconds; raised at once, it would be lost in the hook itself


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Python drops an exception in a finalizer or a weak reference's callback. Raise a KeyboardInterrupt again."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    outer, timers = sys.unraisablehook, list[threading.Timer]()

    def hook(dropped: Any) -> None:
        if isinstance(dropped.exc_value, KeyboardInterrupt):
            timers.append(threading.Timer(_DELAY, _thread.interrupt_main))
            timers[-1].start()
        else:
            outer(dropped)

    sys.unraisablehook = hook
    try:
        yield
        for timer in timers:
            timer.join()
    finally:
        sys.unraisablehook = outer
