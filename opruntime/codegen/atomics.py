"""Operations on 64-bit words that threads share. All threads see them in one order."""

import ctypes
from collections.abc import Callable
from typing import Any

from opruntime.codegen.language import I64, Expr, Function, Pointer
from opruntime.kernels import system

LINE = 16
"""Words between two that different threads write: two cache lines, since processors fetch them in pairs."""

_PATIENT_SPINS = 2_000  # then the awaited thread has probably lost its core, and is given this one


def load(word: Pointer) -> Expr:
    return word.k.compute(f"load atomic i64, {word.typed} seq_cst, align 8", I64)


def store(word: Pointer, value: Any) -> None:
    word.k.write(f"store atomic {word.k.index(value).typed}, {word.typed} seq_cst, align 8")


def add(word: Pointer, amount: Any) -> Expr:
    """Gives what the word held before."""
    return word.k.compute(f"atomicrmw add {word.typed}, {word.k.index(amount).typed} seq_cst", I64)


def swap_if(word: Pointer, expected: Expr, value: Expr) -> Expr:
    """Gives whether the word held what was expected, and so was replaced."""
    pair = word.k.assign(f"cmpxchg {word.typed}, {expected.typed}, {value.typed} seq_cst seq_cst")
    return word.k.compute(f"extractvalue {{ i64, i1 }} {pair}, 0", I64).equals(expected)


def pause(k: Function) -> None:
    """One turn of a spinning wait."""
    if k.machine.is_x86:
        k.intrinsic("x86.sse2.pause", None)
    else:
        k.intrinsic("aarch64.isb", None, "i32 15")


def yielder() -> int:
    """The address of the system's function that yields the core."""
    return ctypes.cast(system.yielder(), ctypes.c_void_p).value or 0


def wait_until(k: Function, yielder: Expr, ready: Callable[[], Expr]) -> None:
    spins = k.variable(0)
    with k.repeat(lambda: ~ready()):
        pause(k)
        spins.value += 1
        with k.when(spins.value > _PATIENT_SPINS):
            k.call(yielder)
