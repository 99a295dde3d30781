"""The processor that code is generated for."""

import functools
import hashlib
import os
import pickle
import warnings
from dataclasses import dataclass

import numpy as np

from opruntime import cache
from opruntime.codegen import executable_memory
from opruntime.codegen.generator import GENERATOR
from opruntime.errors import Error
from opruntime.kernels import system

CACHE_LINE = 64


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: frozenset[str]
    level2_bytes: int = 1 << 19
    level3_bytes: int = 1 << 24

    @property
    def identity(self) -> str:
        """Text that differs for any other machine, and is the same in every process."""
        return repr((type(self), vars(self) | {"features": sorted(self.features)}))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def takes_images(self) -> bool:
        """Whether code is linked by `elf`, so that loading it needs no LLVM."""
        return "linux" in self.triple

    @property
    def has_avx512(self) -> bool:
        return self.features >= {"avx512f", "avx512bw", "avx512dq", "avx512vl"}

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if self.is_x86 else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has_avx512 else 32

    def masks(self, dtype: np.dtype) -> bool:
        """Whether one instruction loads or stores some lanes of a vector and leaves the others."""
        return self.has_avx512 or (self.is_x86 and dtype.itemsize >= 4)

    def lanes(self, dtype: np.dtype) -> int:
        """Elements in a vector. Narrow types count as 32 bits wide, since they meet floats in one program."""
        return self.vector_bytes // max(dtype.itemsize, 4)


def current() -> Machine:
    """The host, narrowed to AVX2 if OPRUNTIME_ISA says so."""
    return _machine(os.environ.get("OPRUNTIME_ISA", ""))


def why_unsupported(machine: Machine) -> str | None:
    """Why generated code cannot run in this process now, if it cannot. Then the NumPy tier runs alone."""
    if not machine.is_x86 and not machine.triple.startswith(("aarch64", "arm64")):
        return f"code is generated for x86-64 and AArch64, and this processor is {machine.triple.partition('-')[0]}"
    if machine.is_x86 and (missing := [name for name in ("avx2", "fma", "f16c") if name not in machine.features]):
        return f"the processor lacks {', '.join(missing).upper()}"
    return None if executable_memory.is_allowed() else executable_memory.DENIED


@functools.cache
def warn_of_fallback(reason: str) -> None:
    """Once for each reason."""
    warnings.warn(f"{reason}, so opruntime computes with NumPy, which is several times slower", RuntimeWarning, 1)


@functools.cache
def _machine(isa: str) -> Machine:
    if isa not in ("", "avx2"):
        raise Error(f"OPRUNTIME_ISA may be 'avx2' or unset, not {isa!r}")
    triple, cpu, listed = _as_llvm_sees_it()
    features = frozenset(listed)
    if triple.startswith(("aarch64", "arm64")):
        features |= system.arm_features()  # LLVM does not report these
    if isa == "avx2" and "avx2" in features:
        cpu, features = "x86-64-v3", features & {"avx", "avx2", "fma", "f16c", "bmi", "bmi2"}
    level2, level3 = system.cache_bytes(2) or Machine.level2_bytes, system.cache_bytes(3) or Machine.level3_bytes
    return Machine(triple, cpu, features, level2, level3)


def _as_llvm_sees_it() -> tuple[str, str, list[str]]:
    """Loading LLVM is slow, so its answer is kept in the cache, under all that the system says of the processor."""
    identity = system.processor_identity()
    key = identity and "h" + hashlib.sha256(f"{GENERATOR}{identity}".encode()).hexdigest()
    if key and (stored := cache.read(key)):
        return pickle.loads(stored)
    from opruntime.codegen import llvm

    answer = llvm.host()
    if key:
        cache.write(key, pickle.dumps(answer))
    return answer
