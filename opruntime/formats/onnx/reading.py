"""From a path, bytes or a message to the parsed model and the reader of its tensors."""

import os
from pathlib import Path

import onnx
from google.protobuf import json_format, message, text_format

from opruntime.errors import Error
from opruntime.formats import files
from opruntime.formats.onnx import wire
from opruntime.formats.onnx.structure import text
from opruntime.formats.onnx.tensors import TensorReader
from opruntime.kernels.mapped_files import MappedFile

BINARY = "protobuf"
_PARSE_FAULTS = (message.Error, text_format.Error, json_format.Error, onnx.parser.ParseError)
_NATIVE_PARSE_FAULTS = (ValueError, IndexError, RuntimeError)


def format_of(path: Path) -> str:
    """onnx's name for the format that the extension stands for."""
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or BINARY


def read_model(
    source: files.FilePath | files.Bytes | onnx.ModelProto, file: MappedFile | None = None
) -> tuple[onnx.ModelProto, TensorReader]:
    """`file` is the source's, if it is open already."""
    if isinstance(source, onnx.ModelProto):
        model, tensors, label = source, TensorReader(), "the given ModelProto"
    elif isinstance(source, str | os.PathLike | files.Bytes):
        label = files.describe(source)
        try:
            model, tensors = _parse(source, file)
        except (*_PARSE_FAULTS, *_NATIVE_PARSE_FAULTS) as error:
            reason = text(error.args[0]) if isinstance(error, onnx.parser.ParseError) else str(error)
            raise Error(f"{label} is not an ONNX model, or is truncated or damaged: {reason:.300}") from None
    else:
        raise Error(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    if not model.HasField("graph"):
        raise Error(f"{label} is not an ONNX model: it holds no graph")
    return model, tensors


def _parse(source: files.FilePath | files.Bytes, file: MappedFile | None) -> tuple[onnx.ModelProto, TensorReader]:
    path, file = None if isinstance(source, files.Bytes) else Path(source), file or files.mapped_model(source)
    file_format = format_of(file.path)
    if file_format == BINARY:
        remainder, lifted = wire.split_model(file.bytes)
        return onnx.ModelProto.FromString(remainder), TensorReader(path, lifted, file)
    source_text, tensors = str(file.bytes.data, "utf-8-sig"), TensorReader(path, model_file=file)
    if file_format == "onnxtxt":  # onnx's own entry for this format warns that it is experimental
        return onnx.parser.parse_model(source_text), tensors
    return onnx.load_model_from_string(source_text, file_format), tensors
