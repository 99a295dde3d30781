"""Decoders for GGUF's quantisation blocks. Each takes a [blocks, bytes] array and gives a row of floats per block."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opruntime.kernels import memory
from opruntime.kernels.pool import parallel_for

_CHUNK = 1 << 16  # elements decoded at a time, so that temporaries stay in cache
_NONLINEAR_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
_DOUBLED_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)


def _number(blocks: np.ndarray, offset: int, dtype: str = "<f2") -> np.ndarray:
    """The float at this offset of each block, as a column."""
    return blocks[:, offset : offset + np.dtype(dtype).itemsize].copy().view(dtype).astype(np.float32)


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each run of bytes holds the lowest `bits` bits of that many codes, then the next bits of the next codes."""
    runs = data.reshape(len(data), -1, 1, run)
    planes = (runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]) & ((1 << bits) - 1)
    return planes.reshape(len(data), -1).view(np.int8)


def _by_group(codes: np.ndarray, scales: np.ndarray, offsets: np.ndarray | None = None) -> np.ndarray:
    """codes * scale - offset, where a block's codes split evenly among its scales."""
    values = codes.reshape(*scales.shape, -1) * scales[..., None]
    return (values if offsets is None else values - offsets[..., None]).reshape(len(codes), -1)


def _five_bits(data: np.ndarray) -> np.ndarray:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4


def _q2_k(blocks: np.ndarray) -> np.ndarray:
    scales, offsets = _number(blocks, 80) * (blocks[:, :16] & 15), _number(blocks, 82) * (blocks[:, :16] >> 4)
    return _by_group(_fields(blocks[:, 16:80], 2, 32), scales, offsets)


def _q3_k(blocks: np.ndarray) -> np.ndarray:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return _by_group(codes - 4, _number(blocks, 108) * (scales - 32))


def _q4_k(blocks: np.ndarray, fifth_bit: bool = False) -> np.ndarray:
    codes = _fields(blocks[:, -128:], 4, 32)
    if fifth_bit:
        codes |= _fields(blocks[:, 16:48], 1, 32) << 4
    # Twelve bytes hold eight 6-bit scales and eight 6-bit offsets; the last four of each are split in two.
    first, second, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([first & 63, rest & 15 | first >> 6 << 4])
    offsets = np.hstack([second & 63, rest >> 4 | second >> 6 << 4])
    return _by_group(codes, _number(blocks, 0) * scales, _number(blocks, 2) * offsets)


def _q6_k(blocks: np.ndarray) -> np.ndarray:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return _by_group(codes - 32, _number(blocks, 208) * blocks[:, 192:208].view(np.int8))


def _iq4_xs(blocks: np.ndarray) -> np.ndarray:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return _by_group(_NONLINEAR_LEVELS[_fields(blocks[:, 8:], 4, 16)], _number(blocks, 0) * (scales - 32))


def _ternary_digits(data: np.ndarray, count: int) -> np.ndarray:
    """Each byte is a base-3 fraction. Multiplying by 3, with overflow, brings its next digit to the top."""
    shifted = data[:, None, :] * 3 ** np.arange(count, dtype=np.uint8)[:, None]
    return (shifted.astype(np.int16) * 3 >> 8).reshape(len(data), -1)


def _tq1_0(blocks: np.ndarray) -> np.ndarray:
    parts = ((blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4))
    return _number(blocks, 52) * (np.hstack([_ternary_digits(*part) for part in parts]) - 1)


def _mxfp4(blocks: np.ndarray) -> np.ndarray:
    halved_scale = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return halved_scale * _DOUBLED_FLOAT4[_fields(blocks[:, 1:], 4, 16)]


def _nvfp4(blocks: np.ndarray) -> np.ndarray:
    import ml_dtypes

    scales = (blocks[:, :4] & 127).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    scales[np.isnan(scales)] = 0
    scales[blocks[:, :4] == 255] = 480  # only 127 stands for NaN here
    return _by_group(_DOUBLED_FLOAT4[_fields(blocks[:, 4:], 4, 8)], scales / 2)


class Format(NamedTuple):
    elements: int
    bytes: int
    decode: Callable[[np.ndarray], np.ndarray]


FORMATS = {
    "gguf:q4_0": Format(32, 18, lambda x: _number(x, 0) * (_fields(x[:, 2:], 4, 16) - 8)),
    "gguf:q4_1": Format(32, 20, lambda x: _number(x, 0) * _fields(x[:, 4:], 4, 16) + _number(x, 2)),
    "gguf:q5_0": Format(32, 22, lambda x: _number(x, 0) * (_five_bits(x[:, 2:]) - 16)),
    "gguf:q5_1": Format(32, 24, lambda x: _number(x, 0) * _five_bits(x[:, 4:]) + _number(x, 2)),
    "gguf:q8_0": Format(32, 34, lambda x: _number(x, 0) * x[:, 2:].view(np.int8)),
    "gguf:q8_1": Format(32, 36, lambda x: _number(x, 0) * x[:, 4:].view(np.int8)),
    "gguf:q2_k": Format(256, 84, _q2_k),
    "gguf:q3_k": Format(256, 110, _q3_k),
    "gguf:q4_k": Format(256, 144, _q4_k),
    "gguf:q5_k": Format(256, 176, functools.partial(_q4_k, fifth_bit=True)),
    "gguf:q6_k": Format(256, 210, _q6_k),
    "gguf:q8_k": Format(256, 292, lambda x: _number(x, 0, "<f4") * x[:, 4:260].view(np.int8)),
    "gguf:iq4_nl": Format(32, 18, lambda x: _number(x, 0) * _NONLINEAR_LEVELS[_fields(x[:, 2:], 4, 16)]),
    "gguf:iq4_xs": Format(256, 136, _iq4_xs),
    "gguf:tq1_0": Format(256, 54, _tq1_0),
    "gguf:tq2_0": Format(256, 66, lambda x: _number(x, 64) * (_fields(x[:, :64], 2, 32) - 1)),
    "gguf:mxfp4": Format(32, 17, _mxfp4),
    "gguf:nvfp4": Format(64, 36, _nvfp4),
    "gguf:q1_0": Format(128, 18, lambda x: _number(x, 0) * (_fields(x[:, 2:], 1, 1) * 2 - 1)),
    "gguf:q2_0": Format(64, 18, lambda x: _number(x, 0) * (_fields(x[:, 2:], 2, 1) - 1)),
}


def decode(payload: np.ndarray, format_: Format, dtype: np.dtype) -> np.ndarray:
    blocks = np.ascontiguousarray(payload).reshape(-1, format_.bytes)
    out = memory.empty((len(blocks), format_.elements), dtype)

    def decode_part(part: slice) -> None:
        out[part] = format_.decode(blocks[part])

    parallel_for(len(blocks), decode_part, out.size, _CHUNK // format_.elements)
    return out
