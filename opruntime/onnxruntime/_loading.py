"""Loading a model as its SessionOptions change it, and failing with the exception that ONNX Runtime would."""

import os

import onnx
from onnx import external_data_helper

import opruntime
from opruntime.errors import Error
from opruntime.formats.onnx.reading import read_model
from opruntime.ir import Graph
from opruntime.onnxruntime import _errors
from opruntime.onnxruntime._options import SessionOptions

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def load(source: str | bytes, options: SessionOptions) -> Graph:
    changes = options._initializers or options._data_files or options._sizes or _DATA_FOLDER in options._entries
    try:
        return opruntime.load(_changed(source, options) if changes else source)
    except Error as error:
        raise _exception_for(source)(str(error)) from None


def _exception_for(source: str | bytes) -> type[Error]:
    if isinstance(source, str) and not os.path.exists(source):
        return _errors.NoSuchFile
    try:
        read_model(source)
    except Error:
        return _errors.InvalidProtobuf
    return _errors.GraphError


def _changed(source: str | bytes, options: SessionOptions) -> onnx.ModelProto:
    read_model(source)  # for its messages
    if isinstance(source, str):
        model, folder = onnx.load(source, load_external_data=False), os.path.dirname(os.path.abspath(source))
    else:
        model, folder = onnx.load_model_from_string(source), options._entries.get(_DATA_FOLDER, "")
    for size in (size for info in model.graph.input for size in info.type.tensor_type.shape.dim):
        for (field, label), fixed in options._sizes.items():
            if getattr(size, field) == label and not size.HasField("dim_value"):
                size.dim_value = fixed
    for tensor in model.graph.initializer:
        if tensor.name in options._initializers:
            _replace(tensor, onnx.numpy_helper.from_array(options._initializers[tensor.name].numpy(), tensor.name))
        elif external_data_helper.uses_external_data(tensor):
            _fill_from_memory(tensor, options._data_files)
    if folder:
        try:
            onnx.load_external_data_for_model(model, folder)
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise Error(f"the model's external data cannot be read: {error}") from None
    return model


def _replace(tensor: onnx.TensorProto, new: onnx.TensorProto) -> None:
    if (tensor.data_type, list(tensor.dims)) != (new.data_type, list(new.dims)):
        raise Error(f"the value given for the initializer {tensor.name!r} has another type or shape than the model's")
    tensor.CopyFrom(new)


def _fill_from_memory(tensor: onnx.TensorProto, files: dict[str, memoryview]) -> None:
    place = external_data_helper.ExternalDataInfo(tensor)
    if place.location in files:
        tensor.raw_data = bytes(files[place.location][place.offset or 0 :][: place.length or None])
        tensor.data_location = onnx.TensorProto.DEFAULT
