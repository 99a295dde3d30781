"""The translation of each Caffe2 operator, by family. Importing a module fills its part of the table."""

from collections.abc import Mapping

from opruntime.errors import Error, did_you_mean
from opruntime.formats.caffe2 import table
from opruntime.formats.caffe2.operators import arithmetic, fillers, images, layers, movement, stylizer, training  # noqa: F401


def translations() -> Mapping[str, table.Translation]:
    return table.registered()


def lookup(type_: str) -> table.Translation:
    if type_ not in translations():
        raise Error(f"opruntime has no Caffe2 operator {type_!r}.{did_you_mean(type_, translations())}")
    return translations()[type_]
