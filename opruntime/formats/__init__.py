"""Model files, in and out. Each function imports what it needs, since a file in the cache loads without onnx."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opruntime import interrupts
from opruntime.errors import Error
from opruntime.formats import files, load_cache
from opruntime.formats.files import Bytes, FilePath
from opruntime.ir import Graph, collector
from opruntime.kernels import mapped_files

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from onnx import ModelProto

__all__ = ["load", "save", "to_onnx"]


@collector.paused()
@interrupts.kept()
def load(
    model: FilePath | Bytes | Message,
    init: FilePath | Bytes | Message | None = None,
    shapes: Mapping[str, Sequence[Any]] | FilePath | None = None,
) -> Graph:
    """Read an ONNX model of any opset, or a Caffe2 net. A path's extension tells a text format from the binary one.

    A Caffe2 net takes its weights from the net `init`. `shapes` maps its inputs' names to their shapes, or is the path
    of a value_info.json; by default that is the one beside the net, if there is one.
    """
    try:
        file = None
        if init is None and shapes is None and isinstance(model, str | os.PathLike | Bytes):
            file = files.mapped_model(model)
            if (graph := load_cache.recall(None if isinstance(model, Bytes) else Path(model), file)) is not None:
                return graph
        from opruntime.formats import recognition

        if init is None and shapes is None and not recognition.may_be_caffe2(model):
            return _load_onnx(model, file)
        from opruntime.formats.caffe2.importer import import_net
        from opruntime.formats.caffe2.reading import read_net, recognised_net

        net = recognised_net(model) if init is None and shapes is None else read_net(model)
        if net is None:
            return _load_onnx(model, file)
        return import_net(net, None if init is None else read_net(init), model, shapes)
    except MemoryError:
        raise Error("there is not enough memory to load the model") from None


def _load_onnx(source: Any, file: mapped_files.MappedFile | None) -> Graph:
    """A save removes the data of the model that it replaces, so data is only gone if a second reading says so too."""
    from opruntime.formats.onnx.importer import import_model
    from opruntime.formats.onnx.reading import read_model

    failed = None
    while True:
        model, tensors = read_model(source, file)
        try:
            graph = import_model(model, tensors)
            break
        except Error:
            if tensors.external.failed in (None, failed):
                raise
            failed, file = tensors.external.failed, None
    if tensors.files:
        load_cache.remember(graph, tensors.files[0], tensors.external.by_location)
    for file in tensors.files:
        file.check()
        mapped_files.evict(file.bytes)  # reading a tensor's header brings in the pages around it
    return graph


def to_onnx(graph: Graph, opset: int | None = None) -> ModelProto:
    """The graph in standard ONNX operators: in the given opset, or else in 21 or the lowest later one that it needs."""
    from opruntime.formats.onnx.exporter import export_model  # a program that only loads need not wait for this

    _check_graph(graph)
    try:
        return export_model(graph, opset)
    except MemoryError:
        raise Error("there is not enough memory to export the model") from None


def save(graph: Graph, path: FilePath, opset: int | None = None, *, external_data: bool | None = None) -> None:
    """Write `to_onnx(graph, opset)` to a file, in a text format if its extension names one.

    Weights go to a second file beside it when they pass 2 GB, or with `external_data=True`.
    """
    from opruntime.formats.onnx.saving import save_model

    _check_graph(graph)
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a model is saved to a path, not to {type(path).__name__}")
    save_model(graph, Path(path), opset, external_data)


def _check_graph(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise Error(f"only a Graph can be exported, not {type(graph).__name__}; use opruntime.load or Builder.build")
