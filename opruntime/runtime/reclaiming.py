"""Giving back the weights of dropped graphs.

A Session's own memory goes when it does. A graph is full of reference cycles, though, and Python's collector goes by
counts of objects, not by their bytes. Left to it, a server that swaps models would hold the weights of many.
"""

import contextlib
import gc
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

_WORTH_COLLECTING = 1 << 26  # bytes; a collection takes about as long as planning a model of that size

_weight_bytes: dict[weakref.ref[Any], int] = {}
_dropped: list[weakref.ref[Any]] = []
_waiting = 0


def watch(session: object, weights: Iterable[np.ndarray]) -> None:
    _weight_bytes[weakref.ref(session, _dropped.append)] = sum(weight.nbytes for weight in weights)


def collect_if_due() -> None:
    """Before a new Session takes its memory, collect if the graphs of dropped ones may hold enough."""
    global _waiting
    while _dropped:
        with contextlib.suppress(IndexError):  # another thread was quicker
            _waiting += _weight_bytes.pop(_dropped.pop())
    if _waiting >= _WORTH_COLLECTING:
        _waiting = 0
        gc.collect()
