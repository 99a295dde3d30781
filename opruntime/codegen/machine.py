"""The processor that code is generated for."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opruntime.errors import Error

CACHE_LINE = 64


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: frozenset[str]
    level2_bytes: int = 1 << 19
    level3_bytes: int = 1 << 24

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_avx512(self) -> bool:
        return self.features >= {"avx512f", "avx512bw", "avx512dq", "avx512vl"}

    @property
    def is_supported(self) -> bool:
        """Whether the kernels' vector operations are all instructions here. Elsewhere the NumPy tier runs alone."""
        return self.features >= {"avx2", "fma"} or self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if self.is_x86 else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has_avx512 else 32

    def lanes(self, dtype: np.dtype) -> int:
        """Elements in a vector. Narrow types count as 32 bits wide, since they meet floats in one program."""
        return self.vector_bytes // max(dtype.itemsize, 4)


def current() -> Machine:
    """The host, narrowed to AVX2 if OPRUNTIME_ISA says so."""
    return _machine(os.environ.get("OPRUNTIME_ISA", ""))


@functools.cache
def _machine(isa: str) -> Machine:
    from llvmlite import binding

    if isa not in ("", "avx2"):
        raise Error(f"OPRUNTIME_ISA may be 'avx2' or unset, not {isa!r}")
    triple, cpu = binding.get_process_triple(), binding.get_host_cpu_name()
    features = frozenset(name for name, present in binding.get_host_cpu_features().items() if present)
    if isa == "avx2" and "avx2" in features:
        cpu, features = "x86-64-v3", features & {"avx", "avx2", "fma", "f16c", "bmi", "bmi2"}
    return Machine(triple, cpu, features, _cache_bytes(2, Machine.level2_bytes), _cache_bytes(3, Machine.level3_bytes))


def _cache_bytes(level: int, usual: int) -> int:
    size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{level}/size")
    try:
        return int(size.read_text().strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return usual
