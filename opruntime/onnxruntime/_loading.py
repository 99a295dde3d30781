"""Loading a model as its SessionOptions change it, and failing with the exception that ONNX Runtime would."""

import os

import opruntime
from opruntime.errors import Error
from opruntime.ir import Graph
from opruntime.onnxruntime import _errors
from opruntime.onnxruntime._options import SessionOptions

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def load(source: str | bytes, options: SessionOptions) -> Graph:
    changes = options._initializers or options._data_files or options._sizes or _DATA_FOLDER in options._entries
    try:
        if not changes:
            return opruntime.load(source)
        from opruntime.onnxruntime._changing import changed  # a model in the cache loads without onnx

        return opruntime.load(changed(source, options, options._entries.get(_DATA_FOLDER, "")))
    except Error as error:
        raise _exception_for(source)(str(error)) from None


def _exception_for(source: str | bytes) -> type[Error]:
    from opruntime.formats.onnx.reading import read_model

    if isinstance(source, str) and not os.path.exists(source):
        return _errors.NoSuchFile
    try:
        read_model(source)
    except Error:
        return _errors.InvalidProtobuf
    return _errors.GraphError
