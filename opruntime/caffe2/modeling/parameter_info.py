"""What a ModelHelper knows of a parameter."""

from collections.abc import Sequence
from dataclasses import dataclass

from opruntime.caffe2.core import BlobReference

__all__ = ["ParameterInfo", "ParameterTags"]


class ParameterTags:
    WEIGHT, BIAS, COMPUTED_PARAM = "WEIGHT", "BIAS", "COMPUTED_PARAM"


@dataclass
class ParameterInfo:
    blob: BlobReference
    shape: Sequence[int] | None = None
    grad: BlobReference | None = None

    def __str__(self) -> str:
        return str(self.blob)
