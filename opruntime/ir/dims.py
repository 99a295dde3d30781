"""Symbolic sizes.

A size is an int or a `Size`: a polynomial over symbols and a few opaque calls. Sizes are kept in one normal form, so
`==` means "provably equal", and arithmetic gives a plain int as soon as the symbols cancel. Code written with `+`, `*`,
`//` and the functions here serves shape rules, where sizes may be symbolic, and kernels, where they are ints.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import numbers
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from opruntime.ir.real_sizes import RealSize, SymbolicNumber

LARGEST = 2**48  # no axis is longer, which lets min(n, INT64_MAX) simplify to n
_serials = itertools.count()


class Atom:
    """A factor that arithmetic cannot look into: a symbol, or a call such as a floor division."""

    __slots__ = ("__weakref__", "arguments", "depth", "function", "high", "low", "name", "serial", "symbols")

    def __init__(self, name: str | None, function: str | None = None, arguments: tuple[Dim, ...] = ()) -> None:
        self.name, self.function, self.arguments = name, function, arguments
        self.serial = next(_serials)
        self.depth: int = 1 + max(map(depth, arguments), default=0)
        self.symbols: frozenset[Atom] = frozenset().union(*map(symbols, arguments))
        self.low, self.high = _call_bounds(function, arguments) if function else (0, LARGEST)

    def __str__(self) -> str:
        if self.function == "//":
            return "({}//{})".format(*(f"({a})" if " " in str(a) else a for a in self.arguments))
        if self.function:
            return f"{self.function}({', '.join(map(str, self.arguments))})"
        return "?" if self.name is None else self.name


Monomial: TypeAlias = tuple[Atom, ...]


class Size(SymbolicNumber):
    """A size that depends on symbols. It has no order: ask `below` what can be proved."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Size):
            return self is other or self.terms == other.terms
        return NotImplemented if type(other) is not int and _takes_over(other) else False

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int and not other:
            return self
        if type(other) is not Size and type(other) is not int and _takes_over(other):
            return NotImplemented
        total = dict(self.terms)
        for monomial, factor in _terms(other).items():
            total[monomial] = total.get(monomial, 0) + factor
        return _normal(total)

    def __mul__(self, other: Dim) -> Dim:
        if type(other) is not Size and type(other) is not int:
            if _takes_over(other):
                return NotImplemented
            other = _normal(_terms(other))
        return self if type(other) is int and other == 1 else _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return NotImplemented if _takes_over(other) else self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return NotImplemented if _takes_over(other) else _floor_divide(self, _normal(_terms(other)))

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return NotImplemented if _takes_over(other) else self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        parts = []
        for monomial, factor in sorted(self.terms.items(), key=_term_order, reverse=True):
            factors = [str(abs(factor))] * (abs(factor) != 1 or not monomial) + [str(atom) for atom in monomial]
            parts.append(("- " if factor < 0 else "+ ") + "*".join(factors))
        return " ".join(parts).removeprefix("+ ")


Dim: TypeAlias = int | Size


def _on_size(name: str) -> Callable[[Any, Any], Any]:
    def method(named: NamedSize, other: Any) -> Any:
        other = other.size if isinstance(other, NamedSize) else other
        if isinstance(other, Size | int | numbers.Integral):
            return getattr(named.size, name)(other)
        if isinstance(other, float) and hasattr(RealSize, name):
            return getattr(named / 1, name)(other)
        return getattr(str, name)(named, other) if isinstance(other, str) and hasattr(str, name) else NotImplemented

    return method


class NamedSize(SymbolicNumber, str):
    """A size as `Value.shape` has it: its name or formula, which in arithmetic with numbers and sizes is the size."""

    size: Size

    __add__, __radd__, __sub__, __rsub__ = map(_on_size, ["__add__", "__radd__", "__sub__", "__rsub__"])
    __mul__, __rmul__, __mod__, __rmod__ = map(_on_size, ["__mul__", "__rmul__", "__mod__", "__rmod__"])
    __floordiv__, __rfloordiv__ = map(_on_size, ["__floordiv__", "__rfloordiv__"])

    def __neg__(self) -> Dim:
        return -self.size

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        return getattr(ufunc, method)(*(x.size if isinstance(x, NamedSize) else x for x in inputs), **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


# A WeakValueDictionary would run Python code whenever an atom dies, and Ctrl-C is lost if it lands there.
_interned: dict[Any, weakref.KeyedRef[Any, Atom]] = {}
_dead: list[weakref.KeyedRef[Any, Atom]] = []
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "//": operator.floordiv,
    "min": min,
    "max": max,
    "broadcast": lambda a, b: b if a == 1 else a,
}


def named(name: str) -> Size:
    """The size that every use of this name shares."""
    return Size({(_intern(name, name),): 1})


def unknown() -> Size:
    """A new size that equals no other."""
    return Size({(Atom(None),): 1})


def next_serial() -> int:
    """One more than at the last call, if no atom has been made since."""
    return next(_serials)


def as_symbol(size: Dim) -> Atom | None:
    """The symbol, when the size is nothing more than one."""
    atom = _as_atom(size)
    return atom if atom is not None and atom.function is None else None


def symbols(size: Dim) -> frozenset[Atom]:
    """Every symbol that the size depends on."""
    if not isinstance(size, Size):
        return frozenset()
    return frozenset().union(*(a.symbols if a.function else (a,) for monomial in size.terms for a in monomial))


def symbols_in(sizes: Iterable[Any]) -> set[Atom]:
    return set().union(*map(symbols, sizes))


def depth(size: Dim) -> int:
    """How deeply calls nest in the size."""
    return max(atom.depth for monomial in size.terms for atom in monomial) if isinstance(size, Size) else 0


def evaluate(size: Dim, values: Mapping[Atom, int]) -> int:
    """The size's value, given its symbols'."""
    return _evaluate(size, values, {}) if isinstance(size, Size) else size


def evaluate_all(sizes: Iterable[Dim], values: Mapping[Atom, int]) -> list[int]:
    """Several sizes' values, working out the calls that they share once."""
    atoms: dict[Atom, int] = {}
    return [_evaluate(size, values, atoms) if isinstance(size, Size) else size for size in sizes]


def evaluator(sizes: Iterable[Dim]) -> Callable[[Mapping[Atom, int]], list[int]]:
    """`evaluate_all` for these sizes as straight-line Python, which holds numbers and none of their names."""
    places: dict[Atom, int] = {}
    lines, given = ["def evaluate(values):"], list[Any]()

    def atom_text(atom: Atom) -> str:
        if atom not in places:
            arguments = ", ".join(map(text, atom.arguments))
            places[atom] = place = len(given)
            given.append(_FUNCTIONS[atom.function] if atom.function else atom)
            lines.append(f" a{place} = " + (f"given[{place}]({arguments})" if arguments else f"values[given[{place}]]"))
        return f"a{places[atom]}"

    def text(size: Dim) -> str:
        terms = _terms(size).items()
        return "+".join(
            "*".join([f"{factor:d}"] * (factor != 1 or not m) + list(map(atom_text, m))) for m, factor in terms
        )

    result = f" return [{', '.join(map(text, sizes))}]"
    scope: dict[str, Any] = {"given": given}
    exec("\n".join([*lines, result]), scope)
    return scope.pop("evaluate")


def _evaluate(size: Size, values: Mapping[Atom, int], atoms: dict[Atom, int]) -> int:
    total = 0
    for monomial, product in size.terms.items():
        for atom in monomial:
            if atom not in atoms:
                if atom.function:
                    arguments = [_evaluate(x, values, atoms) if isinstance(x, Size) else x for x in atom.arguments]
                    atoms[atom] = _FUNCTIONS[atom.function](*arguments)
                else:
                    atoms[atom] = values[atom]
            product *= atoms[atom]
        total += product
    return total


def public(size: Dim) -> int | str | None:
    """The size as users see it: a number, a name or formula, or None where nothing names it."""
    if not isinstance(size, Size):
        return size
    return repr(size) if all(symbol.name is not None for symbol in symbols(size)) else None


def in_shape(size: Dim) -> int | str | None:
    """`public`, with a name that still works in arithmetic."""
    if not isinstance(size, Size) or (name := public(size)) is None:
        return public(size)
    named = NamedSize(name)
    named.size = size
    return named


def bounds(size: Dim) -> tuple[int, int]:
    """The least and the greatest value that the size can take."""
    if not isinstance(size, Size):
        return size, size
    least = greatest = 0
    for monomial, factor in size.terms.items():
        low = high = factor
        for atom in monomial:
            corners = (low * atom.low, low * atom.high, high * atom.low, high * atom.high)
            low, high = min(corners), max(corners)
        least, greatest = least + low, greatest + high
    return least, greatest


def below(a: Dim, b: Dim) -> bool:
    """Whether a < b whatever the symbols are. False means "not proved", so use it to report errors."""
    return bounds(a - b)[1] < 0


def at_least(a: Dim, b: Dim) -> bool:
    """Whether a >= b whatever the symbols are."""
    return bounds(a - b)[0] >= 0


def differ(a: Dim, b: Dim) -> bool:
    """Whether a != b whatever the symbols are."""
    return below(a, b) or below(b, a)


def minimum(a: Dim, b: Dim) -> Dim:
    return b if at_least(a, b) else a if at_least(b, a) else call("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return a if at_least(a, b) else b if at_least(b, a) else call("max", a, b)


def either_unless_one(a: Dim, b: Dim) -> Dim:
    """What two symbolic sizes broadcast to when either may turn out to be 1."""
    for whole, part in ((a, b), (b, a)):
        atom = _as_atom(whole)
        if atom is not None and atom.function == "broadcast" and part in atom.arguments:
            return whole
    return call("broadcast", *sorted((a, b), key=lambda size: sorted(map(_term_order, _terms(size).items()))))


def ceil_divide(a: Dim, b: Dim) -> Dim:
    """a / b rounded up, for a positive b."""
    return (a + b - 1) // b


def total(sizes: Iterable[Dim]) -> Dim:
    """Their sum, in linear time."""
    terms: dict[Monomial, int] = {}
    for size in sizes:
        for monomial, factor in _terms(size).items():
            terms[monomial] = terms.get(monomial, 0) + factor
    return _normal(terms)


def product(sizes: Iterable[Dim]) -> Dim:
    return math.prod(sizes)  # type: ignore[arg-type]


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """a / b where the division leaves no remainder whatever the symbols are, else None."""
    if b == 0:
        return None
    lead, lead_factor = max(_terms(b).items(), key=_term_order)
    quotient: Dim = 0
    while a != 0:
        monomial, factor = max(_terms(a).items(), key=_term_order)
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % lead_factor:
            return None
        step = _normal({tuple(rest): factor // lead_factor})
        quotient, a = quotient + step, a - step * b
    return quotient


@functools.lru_cache(maxsize=1024)  # planning multiplies the same few sizes for every node
def _multiply(size: Size, other: Dim) -> Dim:
    product: dict[Monomial, int] = {}
    for (left, a), (right, b) in itertools.product(size.terms.items(), _terms(other).items()):
        monomial = tuple(sorted(left + right, key=_serial))
        product[monomial] = product.get(monomial, 0) + a * b
    return _normal(product)


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, Size):
        return call("//", a, b)
    b = int(b)
    if b < 0:
        return -a // -b
    whole = _normal({m: factor // b for m, factor in _terms(a).items() if not m or factor % b == 0})
    rest = a - whole * b
    if not isinstance(rest, Size):
        return whole
    # (n//c + k) // b is (n + k*c) // (c*b), which keeps a stack of strided layers one call deep.
    offset = rest.terms.get((), 0)
    inner = _as_atom(rest - offset)
    if inner is not None and inner.function == "//" and isinstance(divisor := inner.arguments[1], int):
        return whole + (inner.arguments[0] + offset * divisor) // (divisor * b)
    return whole + call("//", rest, b)


def call(function: str, *arguments: Dim) -> Size:
    """The opaque call as it stands, with no attempt to simplify it."""
    arguments = tuple(a if isinstance(a, Size) else int(a) for a in arguments)
    return Size({(_intern((function, arguments), None, function, arguments),): 1})


def _intern(key: Any, *fields: Any) -> Atom:
    """The one living atom with this key."""
    if (held := _interned.get(key)) is None or (atom := held()) is None:
        with contextlib.suppress(LookupError):  # another thread was quicker
            while _dead:
                if _interned.get((gone := _dead.pop()).key) is gone:
                    del _interned[gone.key]
        atom = Atom(*fields)
        _interned[key] = weakref.KeyedRef(atom, _dead.append, key)
    return atom


def _call_bounds(function: str, arguments: tuple[Dim, ...]) -> tuple[int, int]:
    (a_low, a_high), (b_low, b_high) = map(bounds, arguments)
    if function == "broadcast":
        return 0, max(a_high, b_high)
    if function != "//":
        return _FUNCTIONS[function](a_low, b_low), _FUNCTIONS[function](a_high, b_high)
    if b_low < 0:
        return -max(-a_low, a_high), max(-a_low, a_high)
    corners = [a // max(b, 1) for a in (a_low, a_high) for b in (b_low, b_high)]
    return min(corners), max(corners)


def _as_atom(size: Dim) -> Atom | None:
    if isinstance(size, Size) and len(size.terms) == 1:
        ((monomial, factor),) = size.terms.items()
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def _takes_over(operand: object) -> bool:
    """A Value or a RealSize, whose own reflected method does the arithmetic."""
    return hasattr(operand, "builder") or isinstance(operand, RealSize)


def _terms(size: Dim) -> dict[Monomial, int]:
    if isinstance(size, NamedSize):
        return size.size.terms
    return size.terms if isinstance(size, Size) else {(): operator.index(size)}


def _normal(terms: dict[Monomial, int]) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Size(terms) if any(terms) else terms.get((), 0)


def _serial(atom: Atom) -> int:
    return atom.serial


def _term_order(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    return len(term[0]), [atom.serial for atom in reversed(term[0])]
