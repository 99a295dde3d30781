"""DequantizePacked: weights stored as GGUF blocks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Dim, NoGradient, TensorType, Value, register, shapes, types
from opruntime.kernels import packed_blocks

_OUTPUT_CODES = tuple(map(types.onnx_code, ("float32", "float16", "bfloat16", "float64")))


def _checked_format(payload: Sequence[Dim], name: str, shape: Sequence[int]) -> packed_blocks.Format:
    if name not in packed_blocks.FORMATS:
        raise Error(f"format {name!r} is not supported; the supported ones are {', '.join(packed_blocks.FORMATS)}")
    format_ = packed_blocks.FORMATS[name]
    if not shape or min(shape) < 0 or shape[-1] % format_.elements:
        raise Error(f"shape must list sizes, the last a multiple of {format_.elements}, not {list(shape)}")
    length = math.prod(shape) // format_.elements * format_.bytes
    shapes.same_shape(payload, [length], "the payload's shape and the bytes that `shape` needs")
    return format_


def _infer(x: Value, *, format: str, shape: Sequence[int], output_dtype: int) -> TensorType:
    _checked_format(x.dims if x.has_rank else shapes.unknown(1), format, shape)
    return TensorType(output_dtype, shape)


def _dequantise(x: np.ndarray, *, format: str, shape: Sequence[int], output_dtype: Any) -> np.ndarray:
    return packed_blocks.decode(x, _checked_format(x.shape, format, shape), types.as_dtype(output_dtype)).reshape(shape)


register(
    "DequantizePacked",
    attributes={"output_dtype": Attribute("int", _OUTPUT_CODES[0], choices=_OUTPUT_CODES)},
    infer=_infer,
    kernel=_dequantise,
    gradient=NoGradient("its input is raw bytes", zero=True),
)
