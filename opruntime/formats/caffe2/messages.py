"""Caffe2's protobuf messages, built at run time from one description so that nothing needs protoc.

`python -m opruntime.formats.caffe2.messages > schemas/caffe2.proto` writes the same description for other tools.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


class Field(NamedTuple):
    number: int
    name: str
    type: str
    label: str = "optional"
    """Or required, repeated, or packed: repeated, and written as one run."""
    default: str | None = None


@dataclass(frozen=True)
class Enum:
    name: str
    values: dict[str, int]


@dataclass(frozen=True)
class Message:
    name: str
    doc: str
    members: "tuple[Field | Enum | Message, ...]" = ()


_DATA_TYPE = Enum(
    "DataType",
    {
        "UNDEFINED": 0,
        "FLOAT": 1,
        "INT32": 2,
        "BYTE": 3,
        "STRING": 4,
        "BOOL": 5,
        "UINT8": 6,
        "INT8": 7,
        "UINT16": 8,
        "INT16": 9,
        "INT64": 10,
        "FLOAT16": 12,
        "DOUBLE": 13,
        "ZERO_COLLISION_HASH": 14,
    },
)
_UNREAD = "opruntime does not look inside. A binary file's fields survive as unknown ones."

MESSAGES = (
    Message(
        "NetDef",
        "Operators that run in order, on blobs that they name. A .pb file is one bare NetDef.",
        (
            Field(1, "name", "string"),
            Field(2, "op", "OperatorDef", "repeated"),
            Field(3, "type", "string"),
            Field(4, "num_workers", "int32"),
            Field(5, "device_option", "DeviceOption"),
            Field(6, "arg", "Argument", "repeated"),
            Field(7, "external_input", "string", "repeated"),
            Field(8, "external_output", "string", "repeated"),
            Field(9, "partition_info", "PartitionInfo", "repeated"),
        ),
    ),
    Message(
        "OperatorDef",
        "One use of an operator. An output may overwrite any blob, one of its own inputs included.",
        (
            Field(1, "input", "string", "repeated"),
            Field(2, "output", "string", "repeated"),
            Field(3, "name", "string"),
            Field(4, "type", "string"),
            Field(5, "arg", "Argument", "repeated"),
            Field(6, "device_option", "DeviceOption"),
            Field(7, "engine", "string"),
            Field(8, "control_input", "string", "repeated"),
            Field(9, "is_gradient_op", "bool", default="false"),
            Field(10, "debug_info", "string"),
            Field(11, "domain", "string"),
            Field(12, "op_version", "int64"),
        ),
    ),
    Message(
        "Argument",
        "A named setting. The field that is present gives its type, and a name alone is an empty list.",
        (
            Field(1, "name", "string"),
            Field(2, "f", "float"),
            Field(3, "i", "int64"),
            Field(4, "s", "bytes"),
            Field(5, "floats", "float", "repeated"),
            Field(6, "ints", "int64", "repeated"),
            Field(7, "strings", "bytes", "repeated"),
            Field(8, "n", "NetDef"),
            Field(9, "nets", "NetDef", "repeated"),
            Field(10, "t", "TensorProto"),
            Field(11, "tensors", "TensorProto", "repeated"),
            Field(12, "qtensors", "QTensorProto", "repeated"),
        ),
    ),
    Message(
        "DeviceOption",
        "Where an operator was meant to run. Old text files call device_id cuda_gpu_id.",
        (
            Field(1, "device_type", "int32", default="0"),
            Field(2, "device_id", "int32"),
            Field(3, "random_seed", "uint32"),
            Field(4, "node_name", "string"),
            Field(5, "numa_node_id", "int32"),
            Field(6, "extra_info", "string", "repeated"),
        ),
    ),
    Message(
        "TensorProto",
        "A stored tensor. DataType's numbers are not ONNX's.",
        (
            _DATA_TYPE,
            Enum("StorageType", {"TYPED": 1, "RAW": 2, "EXTERNAL": 3, "NO_CONTENT": 4}),
            Message(
                "Segment",
                "The part of a large tensor that this message holds.",
                (Field(1, "begin", "int64", "required"), Field(2, "end", "int64", "required")),
            ),
            Field(1, "dims", "int64", "repeated"),
            Field(2, "data_type", "TensorProto.DataType", default="FLOAT"),
            Field(3, "float_data", "float", "packed"),
            Field(4, "int32_data", "int32", "packed"),
            Field(5, "byte_data", "bytes"),
            Field(6, "string_data", "bytes", "repeated"),
            Field(7, "name", "string"),
            Field(8, "device_detail", "DeviceOption"),
            Field(9, "double_data", "double", "packed"),
            Field(10, "int64_data", "int64", "packed"),
            Field(11, "segment", "TensorProto.Segment"),
            Field(12, "storage_type", "TensorProto.StorageType", default="TYPED"),
            Field(13, "raw_data", "bytes"),
            Field(14, "external_data", "ExternalDataProto"),
        ),
    ),
    Message("TensorProtos", "Several tensors.", (Field(1, "protos", "TensorProto", "repeated"),)),
    Message(
        "TensorShape",
        "What is known of a blob's sizes and element type.",
        (
            Field(1, "dims", "int64", "repeated"),
            Field(2, "data_type", "TensorProto.DataType", default="FLOAT"),
            Field(3, "unknown_dims", "int32", "repeated"),
            Field(4, "unknown_shape", "bool", default="false"),
            Field(5, "name", "string"),
        ),
    ),
    Message("ExternalDataProto", _UNREAD),
    Message("PartitionInfo", _UNREAD),
    Message("QTensorProto", _UNREAD),
)


def _describe(message: Message, descriptor: descriptor_pb2.DescriptorProto) -> None:
    descriptor.name = message.name
    for member in message.members:
        if isinstance(member, Message):
            _describe(member, descriptor.nested_type.add())
        elif isinstance(member, Enum):
            values = [{"name": name, "number": number} for name, number in member.values.items()]
            descriptor.enum_type.add(name=member.name, value=values)
        else:
            packed, is_scalar = member.label == "packed", member.type.islower()
            descriptor.field.add(
                name=member.name,
                number=member.number,
                label="LABEL_REPEATED" if packed else f"LABEL_{member.label.upper()}",
                type=f"TYPE_{member.type.upper()}" if is_scalar else None,
                type_name=None if is_scalar else f".caffe2.{member.type}",
                default_value=member.default,
                options={"packed": True} if packed else None,
            )


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="caffe2.proto", package="caffe2", syntax="proto2")
    for message in MESSAGES:
        _describe(message, file.message_type.add())
    # A pool of our own, so that a real Caffe2 in the same process does not clash with these names.
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


def _lines(member: Field | Enum | Message) -> list[str]:
    if isinstance(member, Message):
        body = [f"  {line}" for inner in member.members for line in _lines(inner)]
        return [f"// {member.doc}", f"message {member.name} {{", *body, "}"]
    if isinstance(member, Enum):
        return [f"enum {member.name} {{", *(f"  {name} = {number};" for name, number in member.values.items()), "}"]
    if member.label == "packed":
        return [f"repeated {member.type} {member.name} = {member.number} [packed = true];"]
    default = "" if member.default is None else f" [default = {member.default}]"
    return [f"{member.label} {member.type} {member.name} = {member.number}{default};"]


def proto_source() -> str:
    """The messages as a .proto file."""
    header = "// Wire-compatible with Caffe2's nets. Generated by `python -m opruntime.formats.caffe2.messages`."
    blocks = [header, 'syntax = "proto2";', "package caffe2;", *("\n".join(_lines(message)) for message in MESSAGES)]
    return "\n\n".join(blocks) + "\n"


_CLASSES = _message_classes()
NetDef: Any = _CLASSES["caffe2.NetDef"]
OperatorDef: Any = _CLASSES["caffe2.OperatorDef"]
Argument: Any = _CLASSES["caffe2.Argument"]
DeviceOption: Any = _CLASSES["caffe2.DeviceOption"]
TensorProto: Any = _CLASSES["caffe2.TensorProto"]
TensorProtos: Any = _CLASSES["caffe2.TensorProtos"]
TensorShape: Any = _CLASSES["caffe2.TensorShape"]

if __name__ == "__main__":
    print(proto_source(), end="")
