"""Saving a model so that an interruption leaves the old one whole.

The model file is replaced in one step. Its external data goes first, to a file that the old model does not use, and
the old model's data is removed last.
"""

import contextlib
import re
import secrets
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from opruntime.errors import Error
from opruntime.formats import files
from opruntime.formats.onnx import structure
from opruntime.formats.onnx.exporter import export_model
from opruntime.formats.onnx.reading import format_of, read_model
from opruntime.formats.onnx.tensors import DataFile
from opruntime.ir import Graph

_MOST_INLINE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes


def save_model(graph: Graph, path: Path, opset: int | None, external_data: bool | None) -> None:
    if external_data is None:
        external_data = _tensor_bytes(graph) > _MOST_INLINE_BYTES
    stale = _own_data_files(path)
    if external_data:
        _save_with_data_file(graph, path, opset)
    else:
        _write_model(export_model(graph, opset), path)
    for data_path in stale:
        with contextlib.suppress(OSError):
            data_path.unlink()


def _save_with_data_file(graph: Graph, path: Path, opset: int | None) -> None:
    data_path = path.parent / f"{path.name}.data"
    if data_path.exists():
        data_path = path.parent / f"{path.name}.{secrets.token_hex(4)}.data"
    with files.replacing(data_path) as stream:
        model = export_model(graph, opset, DataFile(stream, data_path.name))
    try:
        _write_model(model, path)
    except BaseException:
        if data_path not in _own_data_files(path):  # an interrupt may also come just after the model is in place
            data_path.unlink()
        raise


def _write_model(model: onnx.ModelProto, path: Path) -> None:
    try:
        data = onnx.serialization.registry.get(format_of(path)).serialize_proto(model)
    except (ValueError, EncodeError) as error:
        raise Error(f"the model does not fit in one file; save it with external_data=True ({error})") from None
    with files.replacing(path) as stream:
        stream.write(data)


def _tensor_bytes(graph: Graph) -> int:
    arrays = [*graph.defaults.values(), *(value.const for value in graph.constants if value.const is not None)]
    inner = sum(_tensor_bytes(body) for node in graph.nodes for body in node.subgraphs.values())
    return inner + sum(array.nbytes for array in arrays)


def _own_data_files(path: Path) -> list[Path]:
    """The data files that the model now at `path` uses and that are named after it, as ours are."""
    pattern = re.compile(re.escape(path.name) + r"(\.[0-9a-f]{8})?\.data")
    try:
        candidates = [file for file in path.parent.iterdir() if pattern.fullmatch(file.name)]
        used = _locations(read_model(path)[0].graph) if candidates else set()
    except (Error, OSError):
        return []
    return [file for file in candidates if file.name in used]


def _locations(graph: onnx.GraphProto) -> set[str]:
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    found = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return found.union(*(_locations(body) for node in graph.node for body in structure.subgraphs(node)))
