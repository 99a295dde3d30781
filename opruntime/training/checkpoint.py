"""A Trainer's state, and the .npz file that holds it.

The file has a JSON `header`, and one array for each slot, named by its position: a model's names never become paths.
Version 2 added the gradients of an unfinished accumulation as further slots, and the last three counts of `Position`.
"""

import dataclasses
import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.formats import files
from opruntime.training.updating import Slot

FORMAT, VERSION = "opruntime checkpoint", 2
_SUM = "sum of gradients"
_DAMAGE = (ValueError, KeyError, TypeError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclasses.dataclass(frozen=True)
class Position:
    """How far training has come. Shuffles and Dropout masks follow from these numbers alone."""

    seed: int
    steps: int = 0
    epochs: int = 0
    rows: int = 0
    """Examples of the current epoch that are done."""
    fit_epochs: int = 0
    """Epochs that are done of a `fit` that has not returned."""
    batches: int = 0
    """Like `rows`, for data that comes in batches."""
    updates: int = 0
    accumulated: int = 0
    """Steps since the last update."""


@dataclasses.dataclass(frozen=True)
class State:
    """It is replaced whole, so that neither an error nor Ctrl-C leaves half a step."""

    arrays: list[np.ndarray]
    position: Position
    sums: Sequence[np.ndarray] = ()
    """For each tuned weight, its gradients since the last update, if there are any."""


def fingerprint(weights: Mapping[str, np.ndarray]) -> int:
    """A checksum that tells whether the weights which a checkpoint leaves out are the same."""
    return sum(zlib.crc32(array.tobytes(), zlib.crc32(name.encode())) for name, array in weights.items()) % 2**32


def write(path: files.FilePath, state: State, slots: Sequence[Slot], tuned: Sequence[str], frozen: int) -> None:
    header = {
        "format": FORMAT,
        "version": VERSION,
        "position": dataclasses.asdict(state.position),
        "slots": [*slots, *((name, _SUM) for name, _ in zip(tuned, state.sums))],
        "frozen": frozen,
    }
    arrays: dict[str, Any] = {str(index): array for index, array in enumerate([*state.arrays, *state.sums])}
    with files.replacing(Path(path)) as stream:
        np.savez(stream, header=np.array(json.dumps(header)), **arrays)


def read(path: files.FilePath, current: State, slots: Sequence[Slot], tuned: Sequence[str], frozen: int) -> State:
    """The state in the file, if it is like the current one."""
    label = files.describe(path)
    with files.opened(path) as stream:
        try:
            with np.lib.npyio.NpzFile(stream) as archive:
                header = json.loads(archive["header"].item())
                _check_format(header, label)
                saved = {tuple(slot): archive[str(index)] for index, slot in enumerate(header["slots"])}
            position = Position(**{"updates": header["position"]["steps"], **header["position"]})
            if not all(type(number) is int and 0 <= number < 2**63 for number in dataclasses.astuple(position)):
                raise ValueError("its counts are not whole numbers")
            wanted = dict(zip(slots, current.arrays))
            wanted |= {Slot(name, _SUM): wanted[Slot(name)] for name in tuned if position.accumulated}
            reason = _mismatch(saved, wanted)
            if reason is None and header["frozen"] != frozen:
                reason = "the weights that are not tuned differ, so it was made from another model"
        except _DAMAGE as error:
            raise Error(f"{label} is damaged, or is not a checkpoint ({error})") from error
    if reason is not None:
        raise Error(f"{label} does not fit this Trainer: {reason}")
    arrays = [saved[key] for key in wanted]
    return State(arrays[: len(slots)], position, arrays[len(slots) :])


def _check_format(header: Mapping[str, Any], label: str) -> None:
    if header["format"] != FORMAT:
        raise ValueError("its header names another format")
    if header["version"] > VERSION:
        raise Error(
            f"{label} is a checkpoint of version {header['version']}, and this release reads up to version {VERSION}; "
            "upgrade opruntime"
        )


def _mismatch(saved: Mapping[Any, np.ndarray], wanted: Mapping[Any, np.ndarray]) -> str | None:
    for (name, role), array in wanted.items():
        if (found := saved.get((name, role))) is None:
            return f"it lacks the {role} of {name!r}, so it was made with other weights or another optimizer"
        if (found.dtype, found.shape) != (array.dtype, array.shape):
            return f"its {name!r} is {found.dtype}{list(found.shape)}, not {array.dtype}{list(array.shape)}"
    for name, role in saved.keys() - wanted.keys():
        return f"it also has the {role} of {name!r}, so it was made with other weights or another optimizer"
    return None
