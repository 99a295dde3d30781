"""From a path, bytes or a message to a NetDef, and telling a Caffe2 net from an ONNX model."""

import json
import os
import re
from typing import Any

from google.protobuf import message, text_format

from opruntime.errors import Error
from opruntime.formats import files
from opruntime.formats.caffe2.messages import NetDef
from opruntime.formats.recognition import NET_STARTS, has_net_text_extension, is_net_message

_NOT_FOR_ONNX = "if it is an ONNX model, give neither an init net nor shapes"
_OPERATOR_FIELD = re.compile(r"\bop\s*:?\s*[{<\[]")
# Strings and comments are matched too, so that a name inside one is passed over.
_OLD_FIELD = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|#.*|\b(?P<old>cuda_gpu_id|hip_gpu_id)\b""")


def recognised_net(source: Any) -> Any:
    """The net in a source that `may_be_caffe2`, or None if it holds none."""
    if is_net_message(source):
        return read_net(source)
    with files.opened(source) as stream:
        if has_net_text_extension(source):
            text = _decoded(stream.read())
            return read_net(source) if _OPERATOR_FIELD.search(text) and "ir_version" not in text else None
        start = stream.read(1)
    try:
        net = read_net(source)
    except Error:
        if start != NET_STARTS[0]:  # an ONNX model that lacks its version starts with the other tag
            return None
        label = files.describe(source)
        raise Error(f"{label} is not an ONNX model. If it is a Caffe2 net, it is truncated or damaged") from None
    return net if net.op and all(op.type for op in net.op) else None


def read_net(source: Any) -> Any:
    """A path's extension tells the text format from the binary one."""
    if isinstance(source, NetDef):
        return source
    if is_net_message(source):
        return NetDef.FromString(source.SerializeToString())
    if not isinstance(source, str | os.PathLike | files.Bytes):
        raise Error(f"a Caffe2 net is a path, bytes or a NetDef, not {type(source).__name__}")
    if source == b"":  # what a net with no name and no operators serialises to
        return NetDef()
    with files.opened(source) as stream:
        data = stream.read()
    try:
        if has_net_text_extension(source):
            return text_format.Parse(_with_new_field_names(_decoded(data)), NetDef())
        net = NetDef.FromString(data)
    except (message.Error, text_format.Error, ValueError, RecursionError) as error:
        cause = f"{error!s:.300}" if has_net_text_extension(source) or data.startswith(NET_STARTS) else _NOT_FOR_ONNX
        raise Error(f"{files.describe(source)} is not a Caffe2 net, or is truncated or damaged: {cause}") from None
    if not net.op and not data.startswith(NET_STARTS):
        raise Error(f"{files.describe(source)} is not a Caffe2 net: {_NOT_FOR_ONNX}")
    return net


def _decoded(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), errors="replace")


def _with_new_field_names(text: str) -> str:
    if "_gpu_id" not in text:
        return text
    return _OLD_FIELD.sub(lambda match: "device_id" if match["old"] else match[0], text)
