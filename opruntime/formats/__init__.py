"""Model files, in and out."""

from onnx import ModelProto

from opruntime.formats.files import Bytes, FilePath
from opruntime.formats.onnx.importer import import_model
from opruntime.formats.onnx.reading import read_model
from opruntime.ir import Graph

__all__ = ["load"]


def load(model: FilePath | Bytes | ModelProto) -> Graph:
    """Read an ONNX model of any opset. A path's extension tells a text format from the binary one."""
    return import_model(*read_model(model))
