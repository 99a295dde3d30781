"""Model files, in and out."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import Message
from onnx import ModelProto

from opruntime.errors import Error
from opruntime.formats.caffe2.reading import read_net, recognised_net
from opruntime.formats.files import Bytes, FilePath
from opruntime.formats.onnx.exporter import export_model
from opruntime.formats.onnx.importer import import_model
from opruntime.formats.onnx.reading import read_model
from opruntime.formats.onnx.saving import save_model
from opruntime.ir import Graph, collector

__all__ = ["load", "save", "to_onnx"]


@collector.paused()
def load(
    model: FilePath | Bytes | Message,
    init: FilePath | Bytes | Message | None = None,
    shapes: Mapping[str, Sequence[Any]] | FilePath | None = None,
) -> Graph:
    """Read an ONNX model of any opset, or a Caffe2 net. A path's extension tells a text format from the binary one.

    A Caffe2 net takes its weights from the net `init`. `shapes` maps its inputs' names to their shapes, or is the path
    of a value_info.json; by default that is the one beside the net, if there is one.
    """
    net = recognised_net(model) if init is None and shapes is None else read_net(model)
    if net is None:
        return import_model(*read_model(model))
    from opruntime.formats.caffe2.importer import import_net  # an ONNX model need not wait for this to load

    return import_net(net, None if init is None else read_net(init), model, shapes)


def to_onnx(graph: Graph, opset: int | None = None) -> ModelProto:
    """The graph in standard ONNX operators: in the given opset, or else in 21 or the lowest later one that it needs."""
    _check_graph(graph)
    return export_model(graph, opset)


def save(graph: Graph, path: FilePath, opset: int | None = None, *, external_data: bool | None = None) -> None:
    """Write `to_onnx(graph, opset)` to a file, in a text format if its extension names one.

    Weights go to a second file beside it when they pass 2 GB, or with `external_data=True`.
    """
    _check_graph(graph)
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a model is saved to a path, not to {type(path).__name__}")
    save_model(graph, Path(path), opset, external_data)


def _check_graph(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise Error(f"only a Graph can be exported, not {type(graph).__name__}; use opruntime.load or Builder.build")
