"""Pack and Unpack: small codes, alone or in groups, as a stream of bits in 8-bit or 32-bit words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Dim, NoGradient, TensorType, Value, dims, proofs, register, shapes, types
from opruntime.kernels import memory

_INTEGERS_ONLY = NoGradient("it takes and gives only integers", zero=True)
_UINT8 = np.dtype(np.uint8)


@dataclass(frozen=True)
class _Code:
    """`group` codes below `radix` make one number, the first code being its lowest digit."""

    radix: int
    group: int

    @classmethod
    def of(cls, bits: int | None, radix: int | None, group_size: int | None) -> "_Code":
        if bits is not None and radix is None and group_size is None:
            if not 1 <= bits <= 8:
                raise Error(f"bits must be between 1 and 8, not {bits}")
            return cls(2**bits, 1)
        if bits is not None or radix is None or group_size is None:
            raise Error("give either bits, or both radix and group_size")
        if not (2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 2**63):
            raise Error("radix must be between 2 and 256, group_size positive, and radix**group_size below 2**63")
        return cls(radix, group_size)

    @property
    def width(self) -> int:
        """The bits that a group takes."""
        return (self.radix**self.group - 1).bit_length()

    @property
    def holder(self) -> np.dtype:
        """The narrowest little-endian type that holds a group."""
        return np.min_scalar_type(self.radix**self.group - 1).newbyteorder("<")

    def groups(self, count: Dim) -> Any:
        return dims.ceil_divide(count, self.group)

    def words(self, count: Dim, storage: np.dtype) -> Any:
        return dims.ceil_divide(self.groups(count) * self.width, 8 * storage.itemsize)


def _with_length(shape: Sequence[Dim], axis: int, length: Dim | None) -> list[Any]:
    axis = shapes.axis_index(axis, len(shape))
    return [*shape[:axis], length, *shape[axis + 1 :]]


def _extended(rows: np.ndarray, length: int) -> np.ndarray:
    """The rows, contiguous, with zeros added up to this length."""
    extended = memory.zeros((*rows.shape[:-1], length), rows.dtype)
    extended[..., : rows.shape[-1]] = rows
    return extended


def _infer_pack(x: Value, *, axis: int, output_type: int, **layout: Any) -> TensorType:
    code, storage = _Code.of(**layout), types.as_dtype(output_type)
    if storage not in (np.uint8, np.uint32):
        raise Error("output_type must be uint8 or uint32")
    return TensorType(storage, _with_length(x.dims, axis, code.words(x.dims[shapes.axis_index(axis, x.rank)], storage)))


def _pack(x: np.ndarray, *, axis: int, output_type: int, **layout: Any) -> np.ndarray:
    code, storage = _Code.of(**layout), types.as_dtype(output_type)
    if (greatest := int(x.max(initial=0))) >= code.radix:
        raise Error(f"codes must be below {code.radix}, but one is {greatest}")
    rows = np.moveaxis(x, axis, -1)
    *leading, count = rows.shape
    groups = code.groups(count)
    digits = _extended(rows, groups * code.group).reshape(*leading, groups, code.group)
    numbers = digits @ np.array([code.radix**place for place in range(code.group)], code.holder)
    bits = np.unpackbits(numbers.astype(code.holder)[..., None].view(_UINT8), -1, code.width, "little")
    stream = np.packbits(bits.reshape(*leading, groups * code.width), -1, "little")
    words = _extended(stream, code.words(count, storage) * storage.itemsize).view(storage.newbyteorder("<"))
    return np.moveaxis(words.astype(storage, copy=False), -1, axis)


register("Pack", infer=_infer_pack, kernel=_pack, gradient=_INTEGERS_ONLY)


def _check_count(code: _Code, count: Dim, words: Dim, storage: np.dtype) -> None:
    if dims.below(count, 0) or dims.differ(code.words(count, storage), words):
        raise Error(f"{words} words of {storage} do not hold exactly {count} codes")


def _infer_unpack(x: Value, count: Value, *, axis: int, **layout: Any) -> TensorType:
    code = _Code.of(**layout)
    length = count.items[0] if count.items and proofs.plausible(count.items[0]) else None
    sizes = _with_length(x.dims, axis, length)
    if length is not None:
        _check_count(code, length, x.dims[axis], x.dtype)
    return TensorType(_UINT8, sizes)


def _unpack(x: np.ndarray, count: np.ndarray, *, axis: int, **layout: Any) -> np.ndarray:
    code, length = _Code.of(**layout), count.item()
    rows = np.ascontiguousarray(np.moveaxis(x, axis, -1), x.dtype.newbyteorder("<"))
    _check_count(code, length, rows.shape[-1], x.dtype)
    leading, groups = rows.shape[:-1], code.groups(length)
    bits = np.unpackbits(rows.view(_UINT8), -1, groups * code.width, "little").reshape(*leading, groups, code.width)
    numbers = _extended(np.packbits(bits, -1, "little"), code.holder.itemsize).view(code.holder)
    if code.group > 1:
        numbers = numbers // np.array([code.radix**place for place in range(code.group)], code.holder) % code.radix
    return np.moveaxis(numbers.astype(_UINT8).reshape(*leading, groups * code.group)[..., :length], -1, axis)


register("Unpack", infer=_infer_unpack, kernel=_unpack, gradient=_INTEGERS_ONLY)
