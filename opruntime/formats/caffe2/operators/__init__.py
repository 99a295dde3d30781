"""The translation of each Caffe2 operator, by family. Importing a module fills its part of the table."""

from collections.abc import Mapping

from opruntime.errors import Error, did_you_mean
from opruntime.formats.caffe2 import table
from opruntime.formats.caffe2.operators import (  # noqa: F401
    arithmetic,
    control,
    effects,
    fillers,
    images,
    layers,
    movement,
    stylizer,
    training,
)

_READERS = ("CreateDB", "TensorProtosDBInput", "ImageInput", "VideoInput")
_STORERS = ("Checkpoint", "Load", "Save")


def translations() -> Mapping[str, table.Translation]:
    return table.registered()


def lookup(type_: str) -> table.Translation:
    if type_ in _READERS:
        raise Error(
            f"opruntime reads no databases, so it has no {type_}; feed each batch's blobs with workspace.FeedBlob"
        )
    if type_ in _STORERS:
        raise Error(
            f"opruntime keeps no databases, so it has no {type_}; fetch and feed blobs with workspace.FetchBlob and "
            "FeedBlob, or save a model with mobile_exporter.Export"
        )
    if type_ not in translations():
        raise Error(f"opruntime has no Caffe2 operator {type_!r}.{did_you_mean(type_, translations())}")
    return translations()[type_]
