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
    _note(feeds, taken)
    for position in exempt:
        _note([outputs[position]], taken)
    return [output if position in exempt else _own(output, taken) for position, output in enumerate(outputs)]


def _note(items: Sequence[Any], taken: set[int]) -> None:
    for data in items:
        if isinstance(data, np.ndarray):
            taken.add(id(data if data.base is None else _owner(data)))
        elif isinstance(data, list):
            _note(data, taken)


def _own(data: Any, taken: set[int]) -> Any:
    if not isinstance(data, np.ndarray):
        if isinstance(data, list):
            return [_own(item, taken) for item in data]
        return dict(data) if isinstance(data, dict) else data
    flags, owner = data.flags, id(data if data.base is None else _owner(data))
    if owner not in taken and flags.c_contiguous and flags.writeable:  # constants are read-only
        taken.add(owner)
        return data
    copy = memory.empty(data.shape, data.dtype)
    copy[...] = data
    return copy


def _owner(array: Any) -> object:
    while getattr(array, "base", None) is not None:
        array = array.base
    return array
