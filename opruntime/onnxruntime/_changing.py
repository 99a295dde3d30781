"""A model as its SessionOptions change it."""

import os

import onnx
from onnx import external_data_helper

from opruntime.errors import Error
from opruntime.formats.onnx.reading import read_model
from opruntime.onnxruntime._options import SessionOptions


def changed(source: str | bytes, options: SessionOptions, folder: str) -> onnx.ModelProto:
    """`folder` holds the external data of a model that is given as bytes."""
    read_model(source)  # for its messages
    if isinstance(source, str):
        model, folder = onnx.load(source, load_external_data=False), os.path.dirname(os.path.abspath(source))
    else:
        model = onnx.load_model_from_string(source)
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
