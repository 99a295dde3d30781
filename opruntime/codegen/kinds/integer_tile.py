"""The matrix tile for 8-bit products. Its elements are 32-bit words, each holding neighbours along the depth."""

import functools
from typing import Literal

import numpy as np

from opruntime.codegen.kinds.tile import Tile, choose_tile
from opruntime.codegen.language import I32, U8, Expr
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import (
    Count,
    Recipe,
)

I8, I16 = np.dtype(np.int8), np.dtype(np.int16)

Instruction = Literal["vpdpbusd", "sdot", "vpmaddubsw", "vpmaddwd", "portable"]

# x86's older byte product, vpmaddubsw, saturates at 16 bits, unless `b` is this small, as quantisers' `reduce_range`
# makes it. Otherwise, without VNNI the bytes are widened, and go in pairs.
REDUCED_RANGE = 64
_OPERAND_DTYPES: dict[Instruction, tuple[np.dtype, np.dtype]] = {
    "vpdpbusd": (U8, I8),
    "sdot": (I8, I8),
    "vpmaddubsw": (U8, I8),
    "vpmaddwd": (I16, I16),
    "portable": (I16, I16),
}


class IntegerTile(Tile):
    """Each multiply-add is the exact dot product of two words' quantised values. Sums wrap at 32 bits."""

    instruction: Instruction

    @property
    def operand_dtypes(self) -> tuple[np.dtype, np.dtype]:
        """What the words of `a` and of `b` hold."""
        return _OPERAND_DTYPES[self.instruction]

    @property
    def needs_reduced_range(self) -> bool:
        return self.instruction == "vpmaddubsw"

    @property
    def products_per_element(self) -> int:
        return I32.itemsize // self.operand_dtypes[0].itemsize

    def multiply_add(self, a: Expr, b: Expr, total: Expr) -> Expr:
        k, bits = a.k, self.lanes * 32
        match self.instruction:
            case "vpdpbusd":
                return k.intrinsic(f"x86.avx512.vpdpbusd.{bits}", total, total, a, b)
            case "sdot":
                return k.intrinsic("aarch64.neon.sdot.v4i32.v16i8", total, total, a.reinterpret(I8), b.reinterpret(I8))
            case "vpmaddubsw":
                return total + self.widened(self.pair_sums(a, b))
            case "vpmaddwd":
                return total + self._pairs_of_16_bits(a.reinterpret(I16), b.reinterpret(I16))
        return total + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)

    def pair_sums(self, a: Expr, b: Expr) -> Expr:
        """The products of neighbouring bytes, added in 16 bits."""
        name = "x86.avx512.pmaddubs.w.512" if self.lanes == 16 else "x86.avx2.pmadd.ub.sw"
        return a.k.intrinsic(name, a.k.constant(0, I16, 2 * self.lanes), a.reinterpret(I8), b.reinterpret(I8))

    def widened(self, halves: Expr) -> Expr:
        return self._pairs_of_16_bits(halves, halves.k.constant(1, I16, halves.lanes))

    def _pairs_of_16_bits(self, a: Expr, b: Expr) -> Expr:
        name = "x86.avx512.pmaddw.d.512" if self.lanes == 16 else "x86.avx2.pmadd.wd"
        return a.k.intrinsic(name, a.k.constant(0, I32, self.lanes), a, b)


class WordsOfOnes(Recipe):
    """The words of `depth` ones of this dtype, and then zeros."""

    depth: Count
    dtype: np.dtype

    def make(self) -> np.ndarray:
        return np.pad(np.ones(self.depth, self.dtype), (0, -self.depth % (I32.itemsize // self.dtype.itemsize))).view(
            I32
        )


def dot_instruction(machine: Machine) -> Instruction:
    if not machine.is_x86:
        return "sdot" if "dotprod" in machine.features else "portable"
    return "vpdpbusd" if ("avx512vnni" if machine.has_avx512 else "avxvnni") in machine.features else "vpmaddwd"


@functools.cache
def choose_integer_tile(machine: Machine, columns: int, reduced_range: bool = False) -> IntegerTile:
    """`reduced_range` promises that no value of `b`, as an int8, is larger in size than `REDUCED_RANGE`."""
    instruction, lanes = dot_instruction(machine), machine.lanes(I32)
    instruction = "vpmaddubsw" if reduced_range and instruction == "vpmaddwd" else instruction
    shape = choose_tile(machine, I32, columns)
    # A pair's product waits in a register of its own before it is added. A narrower tile leaves one free.
    if instruction not in ("vpdpbusd", "sdot") and (shape.rows + 1) * shape.vectors + 2 > machine.registers:
        shape = choose_tile(machine, I32, 2 * lanes)
    return IntegerTile(I32, shape.rows, shape.vectors, lanes, instruction)
