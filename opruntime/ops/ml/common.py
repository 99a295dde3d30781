"""What the ai.onnx.ml records share: rows of features, and lists that may hold either strings or integers."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Dim, register
from opruntime.ir.types import STRING
from opruntime.ops.batching import Batch, folded

register_ml = functools.partial(register, domain="ai.onnx.ml")


def rows_and_features(shape: Sequence[Dim]) -> tuple[Any, Any]:
    """A vector is one row."""
    if len(shape) not in (1, 2):
        raise Error("X must be [rows, features] or [features]")
    return shape[0] if len(shape) == 2 else 1, shape[-1]


def batch_rows(batch: Batch) -> Any:
    """The examples are just more rows."""
    return folded()(batch) if batch.node.operands[0].rank == 2 else None


def as_rows(x: np.ndarray) -> np.ndarray:
    return x.reshape(rows_and_features(x.shape))


def strings_or_integers(attributes: Mapping[str, Any], strings: str, integers: str) -> np.ndarray:
    """The one of these two attributes that is set."""
    if bool(attributes[strings]) == bool(attributes[integers]):
        raise Error(f"it needs exactly one of {strings} and {integers}")
    return np.array(attributes[strings], STRING) if attributes[strings] else np.array(attributes[integers], np.int64)
