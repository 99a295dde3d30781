"""The processes of an MPI job, and the exchanges among them.

Before each exchange the ranks tell each other what they are about to do, and a rank that exits says so too. Ranks that
are out of step, or that wait for one which has failed, therefore get an Error instead of wrong sums or a hang.
"""

import atexit
import functools
import sys
import time
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.kernels import memory
from opruntime.kernels.precision import accumulator

_LEAVING = -1
_SECONDS_BEFORE_ABORT = 5.0
_MOST_ELEMENTS = 1 << 30  # MPI counts are 32-bit


class World:
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._channel = mpi.COMM_WORLD.Dup()  # our own, so that the program's messages never mix with ours
        self.rank: int = self._channel.rank
        self.size: int = self._channel.size
        self._lost: int | None = None
        atexit.register(self._leave)

    def sum(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each array summed over the ranks. Arrays of one dtype travel together."""
        self.meet("Allreduce", arrays)
        results = list(arrays)
        for dtype in dict.fromkeys(accumulator(array.dtype) for array in arrays):
            members = [i for i, array in enumerate(arrays) if accumulator(array.dtype) == dtype]
            ends = np.cumsum([arrays[i].size for i in members])
            packed = memory.empty([ends[-1]], dtype)
            np.concatenate([arrays[i].ravel() for i in members], out=packed, casting="unsafe")
            for piece in _pieces(packed):
                self._channel.Allreduce(self._mpi.IN_PLACE, piece)
            for i, part in zip(members, np.split(packed, ends[:-1])):
                results[i] = part.reshape(arrays[i].shape).astype(arrays[i].dtype, copy=False)
        return results

    def broadcast(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Rank 0's arrays."""
        self.meet("broadcast", arrays)
        copies = [array.copy() for array in arrays]
        for copy in copies:
            for piece in _pieces(copy.reshape(-1).view(np.uint8)):
                self._channel.Bcast(piece)
        return copies

    def meet(self, action: str, arrays: Sequence[np.ndarray] = ()) -> None:
        """Wait for every rank, and check that all have come to do the same with arrays of the same types."""
        if self._lost is None:
            intent = zlib.crc32(repr([action, *((array.dtype.name, array.shape) for array in arrays)]).encode())
            request, intents = self._announce(intent)
            request.Wait()
            if (intents == intent).all():
                return
            if _LEAVING not in intents:
                raise Error(
                    f"the ranks are out of step: rank {self.rank} has come to {action}, and rank "
                    f"{np.argmax(intents != intent)} to something else, or with other shapes or dtypes"
                )
            self._lost = int(np.argmax(intents == _LEAVING))
        raise Error(f"rank {self._lost} has failed or exited, so rank {self.rank} cannot go on")

    def _announce(self, intent: int) -> tuple[Any, np.ndarray]:
        intents = np.full(self.size, intent, np.int64)
        return self._channel.Iallgather(self._mpi.IN_PLACE, intents), intents

    def _leave(self) -> None:
        if self._mpi.Is_finalized():
            return
        deadline = time.monotonic() + _SECONDS_BEFORE_ABORT if hasattr(sys, "last_value") else np.inf
        if self._lost is None:
            request, _intents = self._announce(_LEAVING)
            while not request.Test():
                if time.monotonic() > deadline:  # this rank has raised, and the others wait somewhere else
                    print(f"opruntime: rank {self.rank} has failed, which ends the job", file=sys.stderr, flush=True)
                    self._mpi.COMM_WORLD.Abort(1)
                time.sleep(0.005)


def _pieces(vector: np.ndarray) -> list[np.ndarray]:
    return [vector[start : start + _MOST_ELEMENTS] for start in range(0, vector.size, _MOST_ELEMENTS)]


@functools.cache
def world() -> World:
    """The job that this process is part of. Outside `mpiexec` it is the only rank."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Error(f"working across ranks needs the mpi extra: pip install 'opruntime[mpi]' ({error})") from error
    return World(MPI)
