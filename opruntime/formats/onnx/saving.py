"""Saving a model so that a load finds one whole model, whoever else saves and whenever one of them is killed.

Replacing the model file is the one step that commits. Its external data goes first, under a name of its own, and no
saver waits for another. Before a data file may come to be unused, as one that is about to be written or one whose model
is about to be replaced, its saver leaves a marker for it. Each save ends by removing the marked files that the model
does not use. Data without a marker is never touched: it may be that of a model which was renamed.
"""

import contextlib
import os
import re
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from opruntime.errors import Error
from opruntime.formats import drafts, files
from opruntime.formats.onnx import structure
from opruntime.formats.onnx.exporter import export_model
from opruntime.formats.onnx.external_data import DataFile
from opruntime.formats.onnx.reading import format_of, read_model
from opruntime.ir import Graph

_MOST_INLINE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes
_DATA_ENDING = r"(?P<ending>(?:\.[0-9a-f]{8})?\.data)"
_MARKER = re.compile(rf"\.(?P<token>[0-9a-f]{{16}})\.(?P<key>[0-9a-f]{{8}}){_DATA_ENDING}-marker")


def save_model(graph: Graph, path: Path, opset: int | None, external_data: bool | None) -> None:
    if external_data is None:
        external_data = _tensor_bytes(graph) > _MOST_INLINE_BYTES
    try:
        with files.writing(path) as token:
            model = _export_with_data_file(graph, path, opset, token) if external_data else export_model(graph, opset)
            data = _serialised(model, path)
            with files.committing(path, token, before=lambda: _mark_old_data(path, token)) as stream:
                stream.write(data)
    finally:
        with contextlib.suppress(Error, OSError, ValueError, MemoryError):  # the markers stay, for the next save
            _remove_unused_data(path)


def _export_with_data_file(graph: Graph, path: Path, opset: int | None, token: str) -> onnx.ModelProto:
    # Only a first save takes the plain name, so that a copy of an earlier model cannot come to refer to this data.
    is_alone = drafts.writers(path) == {token} and not _markers(path)
    is_first = is_alone and not os.path.lexists(path) and not os.path.lexists(f"{path}.data")
    ending = ".data" if is_first else f".{os.urandom(4).hex()}.data"
    _mark(path, token, ending)
    with files.replacing(path.with_name(path.name + ending)) as stream:
        data_file = DataFile(stream, path.name + ending)
        model = export_model(graph, opset, data_file)
        data_file.finish()
    return model


def _serialised(model: onnx.ModelProto, path: Path) -> bytes:
    try:
        return onnx.serialization.registry.get(format_of(path)).serialize_proto(model)
    except (ValueError, EncodeError) as error:
        raise Error(
            f"the model does not fit in one file, or in memory; save it with external_data=True ({error})"
        ) from None


def _tensor_bytes(graph: Graph) -> int:
    return sum(array.nbytes for array in graph.arrays)


def _mark(path: Path, token: str, ending: str) -> None:
    path.with_name(f".{token}.{drafts.key(path.name)}{ending}-marker").touch()


def _markers(path: Path) -> list[re.Match[str]]:
    matches = map(_MARKER.fullmatch, os.listdir(path.parent))
    return [match for match in matches if match and match["key"] == drafts.key(path.name)]


def _mark_old_data(path: Path, token: str) -> None:
    """Those of the old model's data files that are named after it, as ours are."""
    pattern = re.compile(re.escape(path.name) + _DATA_ENDING)
    with contextlib.suppress(Error, OSError):
        candidates = list(filter(None, map(pattern.fullmatch, os.listdir(path.parent))))
        used = _used_locations(path) if candidates else set()
        for match in candidates:
            if match[0] in used:
                _mark(path, token, match["ending"])


def _remove_unused_data(path: Path) -> None:
    # The order of these three looks matters: a saver that had ended at the second cannot commit after the third.
    if not (markers := _markers(path)):
        return
    savers = drafts.writers(path)
    used = _used_locations(path)
    for marker in markers:
        name = path.name + marker["ending"]
        # One who is still saving may replace this model without having seen it, and then needs the marker.
        if marker["token"] in savers or (name in used and savers):
            continue
        with contextlib.suppress(OSError):  # Windows keeps a file that is mapped, until a later save
            if name not in used and os.path.lexists(path.with_name(name)):
                path.with_name(name).unlink(missing_ok=True)
            path.with_name(marker[0]).unlink()


def _used_locations(path: Path) -> set[str]:
    try:
        path.stat()
    except FileNotFoundError:
        return set()
    return _locations(read_model(path)[0].graph)


def _locations(graph: onnx.GraphProto) -> set[str]:
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    found = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return found.union(*(_locations(body) for node in graph.node for body in structure.subgraphs(node)))
