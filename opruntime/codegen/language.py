"""The vector language: Python expressions and `with` blocks that write LLVM IR.

    with k.loop(0, count, lanes) as i:
        (y + i).store((x + i).load(lanes) * 2.0)

Python numbers take the type of the other operand, and a scalar next to a vector is repeated across its lanes. Only
numbers ever reach the source, never a model's text.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opruntime.codegen.machine import Machine
from opruntime.ir.types import HALVES

BOOL, U8, I32, I64, F32, F64 = map(np.dtype, (np.bool_, np.uint8, np.int32, np.int64, np.float32, np.float64))
F16, BF16 = HALVES
_PAGE = 4096  # the smallest that any system protects


@functools.cache
def type_text(dtype: np.dtype, lanes: int = 0) -> str:
    scalar = "i1" if dtype == BOOL else {F16: "half", F32: "float", F64: "double"}.get(dtype, f"i{dtype.itemsize * 8}")
    return f"<{lanes} x {scalar}>" if lanes else scalar


def _operator(on_floats: str, on_signed: str, on_unsigned: str = "") -> tuple[Any, Any]:
    def apply(left: Any, right: Any) -> Expr:
        k = (left if isinstance(left, Expr) else right).k
        a, b = k.alike(left, right)
        opcode = {"f": on_floats, "i": on_signed}.get(a.dtype.kind, on_unsigned or on_signed)
        return k.compute(f"{opcode} {a.typed}, {b.ref}", BOOL if "cmp" in opcode else a.dtype, a.lanes)

    return apply, lambda right, left: apply(left, right)


class Expr:
    """A scalar, or a vector when `lanes` is not zero. `//` and `%` are for numbers that are not negative."""

    __slots__ = ("dtype", "k", "lanes", "ref")

    def __init__(self, k: Function, ref: str, dtype: np.dtype, lanes: int = 0) -> None:
        self.k, self.ref, self.dtype, self.lanes = k, ref, dtype, lanes

    __add__, __radd__ = _operator("fadd", "add")
    __sub__, __rsub__ = _operator("fsub", "sub")
    __mul__, __rmul__ = _operator("fmul", "mul")
    __truediv__, __rtruediv__ = _operator("fdiv", "")
    __floordiv__, __rfloordiv__ = _operator("", "udiv")
    __mod__, __rmod__ = _operator("", "urem")
    __and__, __rand__ = _operator("", "and")
    __or__, __ror__ = _operator("", "or")
    __xor__, __rxor__ = _operator("", "xor")
    __lshift__, __rlshift__ = _operator("", "shl")
    __rshift__, __rrshift__ = _operator("", "ashr", "lshr")
    __lt__, __gt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__, __ge__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    equals, _ = _operator("fcmp oeq", "icmp eq")
    differs, _ = _operator("fcmp une", "icmp ne")
    within, _ = _operator("", "icmp ult")  # 0 <= self < other, in one comparison

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known yet; use `when` or `select`")

    def __neg__(self) -> Expr:
        return self.k.compute(f"fneg {self.typed}", self.dtype, self.lanes) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Expr:
        return self ^ (True if self.dtype == BOOL else -1)

    @property
    def type(self) -> str:
        return type_text(self.dtype, self.lanes)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.ref}"

    @property
    def suffix(self) -> str:
        """The type as the names of LLVM's intrinsics spell it."""
        scalar = f"f{self.dtype.itemsize * 8}" if self.dtype.kind == "f" else type_text(self.dtype)
        return f"v{self.lanes}{scalar}" if self.lanes else scalar

    def to(self, dtype: np.dtype) -> Expr:
        """Convert as C does."""
        source, grows = self.dtype, dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if source != dtype and BF16 in (source, dtype):
            return self._from_bfloat16().to(dtype) if source == BF16 else self.to(F32)._to_bfloat16()
        if dtype == BOOL and source != BOOL:
            return self.differs(0)
        if type_text(source) == type_text(dtype):
            return Expr(self.k, self.ref, dtype, self.lanes)
        if F16 in (source, dtype) and F32 not in (source, dtype):
            return self.to(F32).to(dtype)
        if source.kind == "f" and dtype.kind != "f" and dtype.itemsize < 4:
            return self.to(I32).to(dtype)
        if source.kind == "f":
            opcode = {"f": "fpext" if grows else "fptrunc", "i": "fptosi", "u": "fptoui"}[dtype.kind]
        elif dtype.kind == "f":
            opcode = "sitofp" if source.kind == "i" else "uitofp"
        else:
            opcode = "trunc" if not grows else "sext" if source.kind == "i" else "zext"
        result = self.k.compute(f"{opcode} {self.typed} to {type_text(dtype, self.lanes)}", dtype, self.lanes)
        # A float out of the integer's range gives some number, rather than poisoning all that follows.
        return self.k.compute(f"freeze {result.typed}", dtype, self.lanes) if opcode.startswith("fpto") else result

    def _from_bfloat16(self) -> Expr:
        """A bfloat16 is held as its bits, which are the upper half of a float32's."""
        return (self.reinterpret(np.dtype(np.uint16)).to(I32) << 16).reinterpret(F32)

    def _to_bfloat16(self) -> Expr:
        bits = self.reinterpret(I32)
        nearest = self.k.select(self.differs(self), bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1))  # ties to even
        return (nearest >> 16).to(np.dtype(np.uint16)).reinterpret(BF16)

    def reinterpret(self, dtype: np.dtype) -> Expr:
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.k.compute(f"bitcast {self.typed} to {type_text(dtype, lanes)}", dtype, lanes)

    def splat(self, lanes: int) -> Expr:
        if self.lanes or not lanes:
            return self
        first = self.k.compute(f"insertelement {type_text(self.dtype, 1)} poison, {self.typed}, i32 0", self.dtype, 1)
        return first.shuffle([0] * lanes)

    def lane(self, index: int) -> Expr:
        return self.k.compute(f"extractelement {self.typed}, i32 {index}", self.dtype)

    def shuffle(self, picks: Sequence[int], other: Expr | None = None) -> Expr:
        """Lanes picked from this vector, followed by `other`."""
        order = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        second = self if other is None else other
        return self.k.compute(f"shufflevector {self.typed}, {second.typed}, {order}", self.dtype, len(picks))

    def permute(self, picks: Expr) -> Expr:
        """A whole vector's 32-bit words, picked by run-time indices. One out of range gives some number."""
        k, machine, words = self.k, self.k.machine, self.reinterpret(I32)
        if machine.is_x86:
            name = "x86.avx512.permvar.si.512" if machine.has_avx512 else "x86.avx2.permd"
            return k.intrinsic(name, words, words, picks).reinterpret(self.dtype)
        table, places = self.reinterpret(U8), (picks * 0x04040404 + 0x03020100).reinterpret(U8)
        return k.intrinsic("aarch64.neon.tbl1.v16i8", table, table, places).reinterpret(self.dtype)

    def any(self) -> Expr:
        """Whether any lane of a mask is set."""
        return self.k.intrinsic(f"vector.reduce.or.{self.suffix}", self.k.constant(False, BOOL), self)

    def fold(self, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """The lanes combined pairwise into a scalar."""
        assert self.lanes.bit_count() == 1
        value = self
        while value.lanes > 1:
            half = value.lanes // 2
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value.lane(0)


class Pointer:
    """An address of elements of one dtype. Adding to it counts elements. A bool is a byte in memory."""

    __slots__ = ("dtype", "k", "ref")

    def __init__(self, k: Function, ref: str, dtype: np.dtype) -> None:
        self.k, self.ref, self.dtype = k, ref, dtype

    @property
    def typed(self) -> str:
        return f"ptr {self.ref}"

    @property
    def _stored(self) -> np.dtype:
        return U8 if self.dtype == BOOL else self.dtype

    def __add__(self, offset: Expr | int) -> Pointer:
        step = f"getelementptr {type_text(self._stored)}, {self.typed}, {self.k.index(offset).typed}"
        return Pointer(self.k, self.k.assign(step), self.dtype)

    def __getitem__(self, offset: Expr | int) -> Expr:
        return (self + offset).load()

    def __setitem__(self, offset: Expr | int, value: Any) -> None:
        (self + offset).store(value)

    def of(self, dtype: np.dtype) -> Pointer:
        return Pointer(self.k, self.ref, dtype)

    @property
    def address(self) -> Expr:
        return self.k.compute(f"ptrtoint {self.typed} to i64", I64)

    def load(self, lanes: int = 0, mask: Expr | None = None, otherwise: Any = 0) -> Expr:
        """Lanes outside the mask never fault, and read as `otherwise`."""
        k, rest = self.k, self.k.constant(otherwise, self._stored, lanes)
        if mask is None:
            value = k.compute(f"load {rest.type}, {self.typed}, align {self.dtype.itemsize}", rest.dtype, lanes)
        else:
            value = self._load_some(mask, rest)
        return value.to(self.dtype)

    def _load_some(self, mask: Expr, rest: Expr) -> Expr:
        """Without an instruction for it, LLVM branches on every lane. But a vector that lies in one page, of which
        some lane is wanted, cannot fault, so nearly always all of it is loaded and the rest dropped.
        """
        k, itemsize = self.k, self.dtype.itemsize

        def exactly() -> Expr:
            return k.intrinsic(f"masked.load.{rest.suffix}.p0", rest, self, mask, rest)

        def widely() -> Expr:  # volatile, so that LLVM concludes nothing from the lanes past the end
            whole = k.compute(f"load volatile {rest.type}, {self.typed}, align {itemsize}", rest.dtype, rest.lanes)
            return k.select(mask, whole, rest)

        if k.machine.masks(self.dtype):
            return exactly()
        value, in_one_page = k.variable(rest), (self.address & _PAGE - 1) <= _PAGE - rest.lanes * itemsize
        k.either(
            in_one_page & mask.any(),
            lambda: setattr(value, "value", widely()),
            lambda: setattr(value, "value", exactly()),
            likely=True,
        )
        return value.value

    def store(self, value: Any, mask: Expr | None = None, stream: bool = False) -> None:
        """`stream` bypasses the caches. It needs a whole, aligned vector, and `fence` before the task ends."""
        value = (value if isinstance(value, Expr) else self.k.constant(value, self.dtype)).to(self._stored)
        if mask is not None:
            some = functools.partial(self.k.intrinsic, f"masked.store.{value.suffix}.p0", None, value, self, mask)
            if self.k.machine.masks(self.dtype):
                some()
            else:  # the other lanes may be another thread's, so only a full mask saves the branch on every lane
                self.k.either((~mask).any(), some, lambda: self.store(value))
        elif stream:
            alignment = value.lanes * value.dtype.itemsize
            self.k.write(f"store {value.typed}, {self.typed}, align {alignment}, !nontemporal !0")
        else:
            self.k.write(f"store {value.typed}, {self.typed}, align {self.dtype.itemsize}")

    def gather(self, offsets: Expr, mask: Expr | None = None) -> Expr:
        k, rest = self.k, self.k.constant(0, self._stored, offsets.lanes)
        name = f"masked.gather.{rest.suffix}.v{rest.lanes}p0"
        return k.intrinsic(name, rest, *self._places(offsets, mask), rest).to(self.dtype)

    def scatter(self, offsets: Expr, value: Expr, mask: Expr | None = None) -> None:
        value = value.to(self._stored)
        self.k.intrinsic(f"masked.scatter.{value.suffix}.v{value.lanes}p0", None, value, *self._places(offsets, mask))

    def _places(self, offsets: Expr, mask: Expr | None) -> tuple[str, Expr]:
        places = self.k.assign(f"getelementptr {type_text(self._stored)}, {self.typed}, {offsets.typed}")
        return f"<{offsets.lanes} x ptr> {places}", self.k.constant(True, BOOL, offsets.lanes) if mask is None else mask

    def prefetch(self, level: int = 1) -> None:
        """Ask for the line in that level of cache. Any address is safe."""
        self.k.intrinsic("prefetch.p0", None, self, "i32 0", f"i32 {4 - level}", "i32 1")


class Variable:
    """A value that changes, such as an accumulator. It ends up in a register."""

    def __init__(self, first: Expr) -> None:
        self._first, self._place = first, first.k.stack_slot(first.type)
        self.value = first

    @property
    def value(self) -> Expr:
        first = self._first
        return first.k.compute(f"load {first.type}, ptr {self._place}", first.dtype, first.lanes)

    @value.setter
    def value(self, value: Any) -> None:
        self._first.k.write(f"store {self._first.k.alike(self._first, value)[1].typed}, ptr {self._place}")


class Function:
    """One function being written. Its parameters are all 64-bit integers, and it returns nothing."""

    def __init__(self, machine: Machine, parameter_count: int) -> None:
        self.machine = machine
        self.parameters = [Expr(self, f"%p{i}", I64) for i in range(parameter_count)]
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._serials = itertools.count()

    def source(self, name: str) -> str:
        header = f"define void @{name}({', '.join(parameter.typed for parameter in self.parameters)}) #0 {{"
        # Without the width, LLVM splits 512-bit vectors in two on processors that prefer 256.
        footer = 'attributes #0 = { nounwind "no-builtins" "min-legal-vector-width"="512" }'
        metadata = '!0 = !{i32 1}\n!1 = !{!"branch_weights", i32 100, i32 1}'
        return "\n".join([header, *self._entry, *self._lines, "ret void", "}", *self._declarations, footer, metadata])

    # Instructions

    def write(self, line: str) -> None:
        self._lines.append(line)

    def assign(self, instruction: str) -> str:
        ref = f"%v{next(self._serials)}"
        self._lines.append(f"{ref} = {instruction}")
        return ref

    def compute(self, instruction: str, dtype: np.dtype, lanes: int = 0) -> Expr:
        return Expr(self, self.assign(instruction), dtype, lanes)

    def intrinsic(self, name: str, like: Expr | None, *arguments: Expr | Pointer | str) -> Any:
        """Call `llvm.<name>`, whose result has the type of `like`."""
        typed = [argument if isinstance(argument, str) else argument.typed for argument in arguments]
        types = [a.type if isinstance(a, Expr) else text.rsplit(" ", 1)[0] for a, text in zip(arguments, typed)]
        result = "void" if like is None else like.type
        self._declarations[f"declare {result} @llvm.{name}({', '.join(types)})"] = None
        call = f"call {result} @llvm.{name}({', '.join(typed)})"
        return self.write(call) if like is None else self.compute(call, like.dtype, like.lanes)

    def math(self, name: str, *operands: Any) -> Expr:
        """An intrinsic whose operands and result share one type, such as sqrt or fma."""
        alike = self.alike(*operands)
        return self.intrinsic(f"{name}.{alike[0].suffix}", alike[0], *alike)

    def call(self, address: Expr, *arguments: Expr | Pointer | int) -> None:
        """Call another generated function."""
        values = [self.index(a.address if isinstance(a, Pointer) else a).typed for a in arguments]
        self.write(f"call void {self.at(address, U8).ref}({', '.join(values)})")

    def fence(self) -> None:
        """Make streamed stores visible to other threads."""
        if self.machine.is_x86:
            self.intrinsic("x86.sse.sfence", None)

    # Values

    def constant(self, number: Any, dtype: np.dtype, lanes: int = 0) -> Expr:
        if dtype.kind == "f":
            text = "0x" + struct.pack(">d", float(dtype.type(number))).hex()
        else:
            text = str(bool(number)).lower() if dtype == BOOL else str(int(number))
        return Expr(self, f"splat ({type_text(dtype)} {text})" if lanes else text, dtype, lanes)

    def vector(self, numbers: Sequence[Any], dtype: np.dtype) -> Expr:
        return Expr(self, f"<{', '.join(self.constant(n, dtype).typed for n in numbers)}>", dtype, len(numbers))

    def index(self, value: Expr | int) -> Expr:
        return value.to(I64) if isinstance(value, Expr) else self.constant(value, I64)

    def alike(self, *operands: Any) -> list[Expr]:
        """The operands in one type."""
        known = [operand for operand in operands if isinstance(operand, Expr)]
        dtype, lanes = known[0].dtype if known else I64, max((operand.lanes for operand in known), default=0)
        assert all(operand.dtype == dtype for operand in known), [operand.dtype for operand in known]
        return [x.splat(lanes) if isinstance(x, Expr) else self.constant(x, dtype, lanes) for x in operands]

    def at(self, address: Expr, dtype: np.dtype) -> Pointer:
        return Pointer(self, self.assign(f"inttoptr {address.typed} to ptr"), dtype)

    def stack_slot(self, type_: str) -> str:
        ref = f"%v{next(self._serials)}"
        self._entry.insert(0, f"{ref} = alloca {type_}, align 64")
        return ref

    def array(self, count: int, dtype: np.dtype) -> Pointer:
        """A small array on the stack."""
        return Pointer(self, self.stack_slot(f"[{count * dtype.itemsize} x i8]"), dtype)

    def variable(self, first: Expr | int) -> Variable:
        return Variable(first if isinstance(first, Expr) else self.index(first))

    def select(self, condition: Expr, a: Any, b: Any) -> Any:
        if isinstance(a, Pointer):
            return Pointer(self, self.assign(f"select {condition.typed}, {a.typed}, {b.typed}"), a.dtype)
        a, b = (value.splat(condition.lanes) for value in self.alike(a, b))
        return self.compute(f"select {condition.typed}, {a.typed}, {b.typed}", a.dtype, a.lanes)

    def fma(self, a: Any, b: Any, c: Any) -> Expr:
        return self.math("fma", a, b, c)

    def at_most(self, value: Any, limit: Any) -> Expr:
        """The smaller of the two, in one instruction. A NaN in `value` stays, and one in `limit` is ignored."""
        value, limit = self.alike(value, limit)
        return self.select(limit < value, limit, value)

    def at_least(self, value: Any, limit: Any) -> Expr:
        value, limit = self.alike(value, limit)
        return self.select(limit > value, limit, value)

    def first_lanes(self, count: Expr, lanes: int) -> Expr:
        """The mask of the first `count` lanes."""
        return self.vector(range(lanes), I32) < self.at_most(count, lanes).to(I32)

    def unravel(self, flat: Expr, sizes: Sequence[Expr | int]) -> list[Expr]:
        """The coordinates of a row-major index."""
        coordinates = []
        for size in reversed(sizes[1:]):
            coordinates.append(flat % size)
            flat = flat // size
        return [flat, *reversed(coordinates)][: len(sizes)]

    def dot(self, coordinates: Sequence[Any], strides: Sequence[Any]) -> Expr:
        return sum((coordinate * stride for coordinate, stride in zip(coordinates, strides)), self.index(0))

    # Control flow

    @contextlib.contextmanager
    def at_entry(self) -> Iterator[None]:
        """Write at the top of the function, where the results are visible everywhere."""
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    @contextlib.contextmanager
    def when(self, condition: Expr, rarely: bool = False) -> Iterator[None]:
        """With `rarely`, the body's loops do not compete for registers with the code around them."""
        body, after = self._labels(2)
        odds = ', !prof !{!"branch_weights", i32 1, i32 1000000000}' if rarely else ""
        self.write(f"br {condition.typed}, label %{body}, label %{after}{odds}\n{body}:")
        yield
        self.write(f"br label %{after}\n{after}:")

    def either(
        self, condition: Expr, then: Callable[[], object], otherwise: Callable[[], object], likely: bool = False
    ) -> None:
        """With `likely`, the other branch is moved out of the way."""
        yes, no, after = self._labels(3)
        self.write(f"br {condition.typed}, label %{yes}, label %{no}{', !prof !1' if likely else ''}\n{yes}:")
        then()
        self.write(f"br label %{after}\n{no}:")
        otherwise()
        self.write(f"br label %{after}\n{after}:")

    def switch(self, index: Expr, cases: Sequence[Callable[[], object]]) -> None:
        """Run `cases[index]`."""
        *labels, after = self._labels(len(cases) + 1)
        table = " ".join(f"{index.type} {number}, label %{label}" for number, label in enumerate(labels[:-1]))
        self.write(f"switch {index.typed}, label %{labels[-1]} [{table}]")
        for label, case in zip(labels, cases):
            self.write(f"{label}:")
            case()
            self.write(f"br label %{after}")
        self.write(f"{after}:")

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Expr]) -> Iterator[None]:
        """A while loop."""
        test, body, after = self._labels(3)
        self.write(f"br label %{test}\n{test}:")
        self.write(f"br {condition().typed}, label %{body}, label %{after}\n{body}:")
        yield
        self.write(f"br label %{test}\n{after}:")

    @contextlib.contextmanager
    def loop(self, start: Expr | int, stop: Expr | int, step: Expr | int = 1) -> Iterator[Expr]:
        counter = self.variable(start)
        with self.repeat(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = self.compute(f"add nsw {index.typed}, {self.index(step).ref}", I64)

    @contextlib.contextmanager
    def nest(self, sizes: Sequence[Expr | int]) -> Iterator[list[Expr]]:
        """One loop for each size, outermost first."""
        with contextlib.ExitStack() as loops:
            yield [loops.enter_context(self.loop(0, size)) for size in sizes]

    @contextlib.contextmanager
    def walk(self, start: Expr, stop: Expr, sizes: Sequence[Expr]) -> Iterator[tuple[Expr, list[Expr]]]:
        """A loop over a range of row-major indices, with their coordinates kept by carrying rather than dividing."""
        counters = [self.variable(coordinate) for coordinate in self.unravel(start, sizes)]
        with self.loop(start, stop) as flat:
            yield flat, [counter.value for counter in counters]
            carry: Any = 1
            for axis in reversed(range(len(sizes))):
                following = counters[axis].value + carry
                wraps = following.equals(sizes[axis])
                counters[axis].value = self.select(wraps, 0, following) if axis else following
                carry = wraps.to(I64)

    def vectors(self, start: Expr | int, stop: Expr, lanes: int, body: Callable[[Expr, Expr | None], object]) -> None:
        """Call `body(index, mask)` for each vector in the range. The mask is None but for a last, partial one."""
        whole = stop - (stop - start) % lanes
        with self.loop(start, whole, lanes) as index:
            body(index, None)
        with self.when(whole < stop):
            body(whole, self.first_lanes(stop - whole, lanes))

    def _labels(self, count: int) -> list[str]:
        return [f"l{next(self._serials)}" for _ in range(count)]
