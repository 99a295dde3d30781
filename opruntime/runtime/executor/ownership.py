"""Making sure that callers own what a run gives back. NumPy kernels are free to return views of their inputs."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from opruntime.kernels import memory


def owned(outputs: Sequence[Any], feeds: Sequence[Any], exempt: Collection[int] = ()) -> list[Any]:
    """The outputs as row-major arrays that share memory with no feed, constant or other output.

    Those at the `exempt` positions stay as they are.
    """
    taken: set[int] = set()

    def note(data: Any) -> None:
        if isinstance(data, np.ndarray):
            taken.add(id(_owner(data)))
        elif isinstance(data, list):
            for item in data:
                note(item)

    def own(data: Any) -> Any:
        if isinstance(data, list):
            return [own(item) for item in data]
        if not isinstance(data, np.ndarray):
            return dict(data) if isinstance(data, dict) else data
        flags, owner = data.flags, id(_owner(data))
        if flags.writeable and flags.c_contiguous and owner not in taken:  # constants are read-only
            taken.add(owner)
            return data
        copy = memory.empty(data.shape, data.dtype)
        copy[...] = data
        return copy

    note([*feeds, *(outputs[position] for position in exempt)])
    return [output if position in exempt else own(output) for position, output in enumerate(outputs)]


def _owner(array: Any) -> object:
    while getattr(array, "base", None) is not None:
        array = array.base
    return array
