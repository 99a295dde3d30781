"""A first look at a source, which tells most ONNX models from Caffe2 nets without loading Caffe2's code."""

import os
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from opruntime.formats import files
from opruntime.formats.onnx.reading import BINARY, format_of

NET_STARTS = (b"\x0a", b"\x12")  # the tags of a NetDef's name and operators; an ONNX model starts with 0x08
_NET_TEXT_EXTENSIONS = (".pbtxt", ".prototxt", ".textproto", ".txtpb", ".txt")


def may_be_caffe2(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike | files.Bytes):
        return is_net_message(source)
    if has_net_text_extension(source):
        return True
    # ONNX's JSON and its own syntax may start with a line break, which is also the tag of a net's name.
    if not isinstance(source, files.Bytes) and format_of(Path(source)) != BINARY:
        return False
    with files.opened(source) as stream:
        return stream.read(1) in NET_STARTS


def is_net_message(source: Any) -> bool:
    return isinstance(source, Message) and source.DESCRIPTOR.full_name == "caffe2.NetDef"


def has_net_text_extension(source: files.FilePath | files.Bytes) -> bool:
    return not isinstance(source, files.Bytes) and Path(source).suffix.lower() in _NET_TEXT_EXTENSIONS
