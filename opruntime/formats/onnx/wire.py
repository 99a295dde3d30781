"""Reading a binary model without copying its weights.

Protobuf would make its own copy of the file's bytes, and another for each tensor that is asked for. So large tensor
data is lifted out as views of the file, and protobuf parses what remains.
"""

import os

import numpy as np
from google.protobuf.message import DecodeError

LARGE = 1 << 14
_DEEPEST = 100  # as deep as protobuf itself goes
_VARINT, _DELIMITED, _GROUP_START, _GROUP_END = 0, 2, 3, 4
_FIXED_SIZES = {1: 8, 5: 4}
_FLOAT_DATA, _RAW_DATA = 4, 9  # packed floats have the same bytes as raw ones

# For each message on the way to a tensor: its field numbers that lead on, and the messages that they hold.
_ROUTES: dict[str, dict[int, str]] = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {_FLOAT_DATA: "data", _RAW_DATA: "data"},
}


def split_model(data: np.ndarray) -> tuple[bytes, dict[bytes, np.ndarray]]:
    """The serialised model with a random key as each large tensor's `raw_data`, and the bytes for each key."""
    lifted: dict[bytes, np.ndarray] = {}
    return _strip(data, "model", lifted, 0), lifted


def _strip(data: np.ndarray, message: str, lifted: dict[bytes, np.ndarray], depth: int) -> bytes:
    view, routes = data.data, _ROUTES[message]
    if len(view) < LARGE or depth > _DEEPEST:
        return bytes(view)
    large, routed, position = [], 0, 0
    while position < len(view):
        start = position
        tag, position = _read_varint(view, position)
        number, wire_type = tag >> 3, tag & 7
        routed += number in routes
        if wire_type == _DELIMITED:
            length, position = _read_varint(view, position)
            if length >= LARGE and number in routes:
                large.append((number, start, position, position + length))
            position += length
        elif wire_type == _VARINT:
            _, position = _read_varint(view, position)
        elif wire_type in _FIXED_SIZES:
            position += _FIXED_SIZES[wire_type]
        elif wire_type in (_GROUP_START, _GROUP_END):
            return bytes(view)
        else:
            raise DecodeError("a field is malformed")
        if message == "tensor" and routed > 1:  # the data comes in chunks, which protobuf joins
            return bytes(view)
    if position != len(view):
        raise DecodeError("a field runs past the end")
    kept, done = list[bytes | memoryview](), 0
    for number, start, first, end in large:
        if routes[number] == "data":
            number, payload = _RAW_DATA, os.urandom(16)
            lifted[payload] = data[first:end]
        else:
            payload = _strip(data[first:end], routes[number], lifted, depth + 1)
        kept += view[done:start], _varint(number << 3 | _DELIMITED), _varint(len(payload)), payload
        done = end
    return b"".join([*kept, view[done:]])


def _read_varint(view: memoryview, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    number = shift = 0
    while position < len(view) and shift < 70:
        byte = view[position]
        number |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return number, position
    raise DecodeError("a number is malformed, or runs past the end")


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
