"""A workspace's arrays, some of which are computed only when they are asked for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from opruntime.errors import Error, did_you_mean
from opruntime.ir.schema import frozen_array
from opruntime.runtime import Session


@dataclass
class Skipped:
    """The blobs that a run left out, so that its plan could fuse them away. The same feeds give them when asked."""

    session: Session
    feeds: dict[str, np.ndarray]
    value_names: dict[str, str]
    wanted: dict[str, None]
    """The net's own list of the blobs that each run computes. A blob that is asked for once joins it."""
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def compute(self, blob: str) -> np.ndarray:
        self.wanted[blob] = None
        self.arrays = self.arrays or run_for_blobs(self.session, self.feeds, self.value_names)
        return self.arrays[blob]


def run_for_blobs(session: Session, feeds: Mapping[str, Any], value_names: Mapping[str, str]) -> dict[str, np.ndarray]:
    arrays = [np.asarray(array) for array in session.run(list(value_names.values()), feeds)]
    for array in arrays:
        array.flags.writeable = False
    return dict(zip(value_names, arrays))


class Blobs:
    """Arrays by name. None of them is ever written to, so plans may keep them."""

    def __init__(self, folder: Path = Path()) -> None:
        self.folder = folder
        """Where operators write their logs."""
        self.stored: dict[str, np.ndarray | Skipped] = {}

    def feed(self, blob: str, data: Any) -> None:
        try:
            self.stored[blob] = frozen_array(np.array(data))
        except (Error, TypeError, ValueError) as error:
            raise Error(f"the blob {blob!r} cannot hold this {type(data).__name__}: {error}") from None

    def require(self, blobs: Iterable[str]) -> None:
        if missing := [blob for blob in blobs if blob not in self.stored]:
            others = f", nor {len(missing) - 1} more that are needed" * (len(missing) > 1)
            raise Error(f"the workspace has no blob {missing[0]!r}{others}.{did_you_mean(missing[0], self.stored)}")

    def fetch(self, blob: str) -> np.ndarray:
        self.require([blob])
        held = self.stored[blob]
        return held.compute(blob) if isinstance(held, Skipped) else held
