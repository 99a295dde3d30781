"""What a net reads and what it produces. A NetDef says little of either, so this goes by how blobs are used."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.formats.caffe2 import operators
from opruntime.formats.caffe2.arguments import Arguments
from opruntime.formats.caffe2.translator import blaming, checked_translation
from opruntime.ir.types import FLOAT32


@dataclass(frozen=True)
class Use:
    """What a blob's readers imply about it."""

    reader: str = ""
    """The type of the first."""
    rank: int | None = None
    dtype: np.dtype = FLOAT32
    is_weight: bool = False
    is_data: bool = False
    """Whether it reaches a place that only images, features or labels go to."""


def needed_blobs(net: Any) -> dict[str, Use]:
    """The blobs that the net reads before it writes them, in the order of first reading."""
    for position, op in enumerate(net.op):  # forwards, so that the first fault is the one reported
        with blaming(position, op):
            checked_translation(op)
    uses: dict[str, Use] = {}
    for position, op in reversed(list(enumerate(net.op))):
        result = uses.get(op.output[0], Use()) if op.output else Use()
        for blob in op.output:
            uses.pop(blob, None)
        with blaming(position, op):
            for blob, use in reversed(list(zip(op.input, _input_uses(op, result)))):
                uses[blob] = _combined(use, uses.pop(blob, use))
    return dict(reversed(uses.items()))


def _input_uses(op: Any, result: Use) -> list[Use]:
    translation, args = operators.lookup(op.type), Arguments(op.arg)
    ranks = dict(enumerate(translation.ranks(op.type, args) if translation.ranks else ()))
    weighted = translation.takes_weights(args)
    uses = []
    for position in range(len(op.input)):
        use = Use(op.type, ranks.get(position), np.dtype(translation.dtypes.get(position, FLOAT32)))
        if weighted and position > 0:
            use = dataclasses.replace(use, is_weight=True)
        elif translation.keeps_rank:
            use = dataclasses.replace(use, rank=result.rank or use.rank, is_data=result.is_data and position == 0)
        else:
            use = dataclasses.replace(use, is_data=weighted or use.rank is not None)
        uses.append(use)
    return uses


def _combined(first: Use, later: Use) -> Use:
    dtype = later.dtype if first.dtype == FLOAT32 else first.dtype
    is_weight, is_data = first.is_weight or later.is_weight, first.is_data or later.is_data
    return Use(first.reader, first.rank or later.rank, dtype, is_weight, is_data)


def unread_results(net: Any) -> list[str]:
    """The blobs that the net writes and does not read afterwards, by-products aside."""
    unread: dict[str, None] = {}
    for op in net.op:
        for blob in (*op.input, *op.output) if op.output else ():  # printing a result leaves it one
            unread.pop(blob, None)
        unread.update(dict.fromkeys(op.output[:1] if operators.lookup(op.type).by_products else op.output))
    return list(unread)
