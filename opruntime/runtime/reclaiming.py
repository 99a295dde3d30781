"""Giving back the memory of dropped sessions.

Graphs and plans are full of reference cycles, and Python's collector goes by counts of objects, not by their bytes.
Left to it, a server that swaps models would hold the weights of many.
"""

import gc
import sys

_WORTH_COLLECTING = 1 << 26  # bytes; a collection takes about as long as planning a model of that size

_waiting = 0


def note_garbage(size: int) -> None:
    """Cycles that hold about this many bytes have just become unreachable."""
    global _waiting
    _waiting += size
    if _waiting >= _WORTH_COLLECTING and not sys.is_finalizing():
        _waiting = 0
        gc.collect()
