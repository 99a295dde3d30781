"""Model files, in and out."""

import os
from pathlib import Path

from onnx import ModelProto

from opruntime.errors import Error
from opruntime.formats.files import Bytes, FilePath
from opruntime.formats.onnx.exporter import export_model
from opruntime.formats.onnx.importer import import_model
from opruntime.formats.onnx.reading import read_model
from opruntime.formats.onnx.saving import save_model
from opruntime.ir import Graph

__all__ = ["load", "save", "to_onnx"]


def load(model: FilePath | Bytes | ModelProto) -> Graph:
    """Read an ONNX model of any opset. A path's extension tells a text format from the binary one."""
    return import_model(*read_model(model))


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
