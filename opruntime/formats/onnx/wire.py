"""Reading a binary model so that its weights are in memory once.

Protobuf would hold the file's bytes, its own copy of them, and a third copy for each tensor that is asked for. So
large tensor data goes from the file straight into arrays, and protobuf parses what remains.
"""

import os
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from opruntime.kernels import memory

_LARGE = 1 << 14
_DEEPEST = 100  # as deep as protobuf itself goes
_VARINT, _DELIMITED = 0, 2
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


def split_model(stream: BinaryIO) -> tuple[bytes, dict[bytes, np.ndarray]]:
    """The serialised model with a random key as each large tensor's `raw_data`, and the bytes for each key."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    lifted: dict[bytes, np.ndarray] = {}
    return _strip(stream, size, "model", lifted, 0), lifted


def _strip(stream: BinaryIO, size: int, message: str, lifted: dict[bytes, np.ndarray], depth: int) -> bytes:
    if size < _LARGE or depth > _DEEPEST:
        return stream.read(size)
    kept, end = bytearray(), stream.tell() + size
    while stream.tell() < end:
        tag = _read_varint(stream)
        number, wire_type = tag >> 3, tag & 7
        if wire_type == _VARINT:
            kept += _varint(tag) + _varint(_read_varint(stream))
        elif wire_type in _FIXED_SIZES:
            kept += _varint(tag) + stream.read(_FIXED_SIZES[wire_type])
        elif wire_type == _DELIMITED and (length := _read_varint(stream)) <= end - stream.tell():
            inner = _ROUTES[message].get(number) if length >= _LARGE else None
            if inner == "data":
                number, payload = _RAW_DATA, _lift(stream, length, lifted)
            else:
                payload = _strip(stream, length, inner, lifted, depth + 1) if inner else stream.read(length)
            kept += _varint(number << 3 | _DELIMITED) + _varint(len(payload))
            kept += payload
        else:
            raise DecodeError("a field is malformed, or runs past the end")
    if stream.tell() != end:
        raise DecodeError("a field runs past the end")
    return bytes(kept)


def _lift(stream: BinaryIO, size: int, lifted: dict[bytes, np.ndarray]) -> bytes:
    key, data = os.urandom(16), memory.permanent(size, huge_pages=False)
    if stream.readinto(data) != size:  # type: ignore[attr-defined]
        raise DecodeError("the data ends early")
    data.flags.writeable = False
    lifted[key] = data
    return key


def _read_varint(stream: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise DecodeError("a number is malformed, or runs past the end")


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
