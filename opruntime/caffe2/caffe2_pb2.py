"""Caffe2's protobuf messages, under the module name that scripts know them by."""

from opruntime.formats.caffe2.messages import (
    Argument,
    DeviceOption,
    NetDef,
    OperatorDef,
    TensorProto,
    TensorProtos,
    TensorShape,
)

__all__ = [
    "CPU",
    "CUDA",
    "Argument",
    "DeviceOption",
    "NetDef",
    "OperatorDef",
    "TensorProto",
    "TensorProtos",
    "TensorShape",
]

CPU, CUDA = 0, 1
