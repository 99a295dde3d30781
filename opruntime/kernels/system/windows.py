"""Windows's answers, from kernel32."""

import ctypes
import functools
import os
import struct
from typing import Any

_CORE, _CACHE = 0, 2  # kinds of record that GetLogicalProcessorInformationEx gives
_ARM_NUMBERS = {"dotprod": 43, "i8mm": 66}  # PF_ARM_V82_DP_ and PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE


def usable_cpus() -> int:
    return sum(mask.bit_count() for mask, _ in _performance_cores()) or os.cpu_count() or 1


def cache_bytes(level: int) -> int | None:
    for core_mask, core_group in _performance_cores()[:1]:
        for record in _records(_CACHE):
            found, size, mask, group = struct.unpack_from("<B3xI24xQH", record)
            if found == level and group == core_group and mask & core_mask:
                return size or None
    return None


def arm_features() -> set[str]:
    return {feature for feature, number in _ARM_NUMBERS.items() if kernel32().IsProcessorFeaturePresent(number)}


def processor_identity() -> str | None:
    """LLVM links the kernels here, so it is at hand to be asked."""
    return None


def yielder() -> Any:
    return kernel32().SwitchToThread


@functools.cache
def kernel32() -> Any:
    return ctypes.WinDLL("kernel32")  # type: ignore[attr-defined]


def _performance_cores() -> list[tuple[int, int]]:
    """Each one's mask of CPUs, and their group. Faster cores have a higher efficiency class."""
    cores = [struct.unpack_from("<xB22xQH", record) for record in _records(_CORE)]
    fastest = max((rank for rank, _, _ in cores), default=0)
    return [(mask, group) for rank, mask, group in cores if rank == fastest]


def _records(kind: int) -> list[bytes]:
    """The system's records of one kind, less the kind and length that start each."""
    ask, size = kernel32().GetLogicalProcessorInformationEx, ctypes.c_uint32()
    ask(kind, None, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    rest, records = buffer.raw if ask(kind, buffer, ctypes.byref(size)) else b"", []
    while rest:
        (length,) = struct.unpack_from("<4xI", rest)
        records.append(rest[8:length])
        rest = rest[length:]
    return records
