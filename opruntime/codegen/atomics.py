"""Operations on 64-bit words that threads share. All threads see them in one order."""

from typing import Any

from opruntime.codegen.language import I64, Expr, Function, Pointer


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
