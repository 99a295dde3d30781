"""The shapes of a net's inputs, from an argument or from the model zoo's value_info.json."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opruntime.errors import Error
from opruntime.formats import files
from opruntime.formats.caffe2.arguments import dtype_of


class Declared(NamedTuple):
    shape: Sequence[Any]
    dtype: np.dtype | None


Declarations: TypeAlias = dict[str, Declared]


def beside(net: Any) -> Declarations:
    """What a value_info.json in the net's own folder says, if there is one."""
    path = Path(net).with_name("value_info.json") if isinstance(net, str | os.PathLike) else None
    return read(path) if path is not None and path.is_file() else {}


def read(shapes: Mapping[str, Any] | files.FilePath) -> Declarations:
    """Each entry is a shape, or the pair [DataType, shape]."""
    label, entries = "`shapes`", shapes
    if isinstance(shapes, str | os.PathLike):
        label = files.describe(shapes)
        with files.opened(shapes) as stream:
            try:
                entries = json.load(stream)
            except (ValueError, RecursionError) as error:
                raise Error(f"{label} is not valid JSON: {error}") from None
    if not isinstance(entries, Mapping):
        raise Error(f'{label} must map input names to shapes, as in {{"data": [1, 3, 224, 224]}}')
    return {name: _declared(entry, f"the entry for {name!r} in {label}") for name, entry in entries.items()}


def _declared(entry: Any, label: str) -> Declared:
    if not isinstance(entry, list | tuple):
        raise Error(f"{label} must be a shape or [DataType, shape], not {entry!r:.80}")
    if len(entry) == 2 and isinstance(entry[1], list | tuple):
        try:
            return Declared(entry[1], dtype_of(entry[0]))
        except Error as error:
            raise Error(f"{label}: {error}") from None
    return Declared(entry, None)
