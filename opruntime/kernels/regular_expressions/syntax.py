"""Parsing a pattern into a tree. Only whole matches are asked for, so groups and greed make no difference."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from opruntime.errors import Error
from opruntime.kernels.regular_expressions import characters
from opruntime.kernels.regular_expressions.characters import Test

CONTINUATION = "\udc80"
r"""For a pattern with \C, which matches one byte, this follows a character once for each further byte in its UTF-8."""

_MOST_REPEATS = 1000
_CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v"))
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
is_word = characters.in_ranges(characters.PERL["w"])


class Character(NamedTuple):
    test: Test


class Boundary(NamedTuple):
    holds: Callable[[str, str], bool]
    """Of the characters before and after, with "" at an end of the text."""


class Series(NamedTuple):
    parts: list[Tree]


class Choice(NamedTuple):
    parts: list[Tree]


class Repeat(NamedTuple):
    part: Tree
    least: int
    most: int | None


Tree: TypeAlias = Character | Boundary | Series | Choice | Repeat

_BOUNDARIES = {
    r"\A": Boundary(lambda before, _: not before),
    r"\z": Boundary(lambda _, after: not after),
    r"\b": Boundary(lambda before, after: is_word(before) != is_word(after)),
    r"\B": Boundary(lambda before, after: is_word(before) == is_word(after)),
    "^": Boundary(lambda before, _: before in ("", "\n")),
    "$": Boundary(lambda _, after: after in ("", "\n")),
}
_REST_OF_CHARACTER: list[Tree] = [
    Repeat(Character(CONTINUATION.__eq__), 0, None),
    Boundary(lambda _, after: after != CONTINUATION),
]


def parse(pattern: str, by_bytes: bool) -> Tree:
    parser = _Parser(pattern, by_bytes)
    tree = parser.choice(set())
    if parser.take(r"\)"):
        raise Error("a ) closes nothing")
    return tree


class _Parser:
    def __init__(self, pattern: str, by_bytes: bool) -> None:
        self._pattern, self._by_bytes, self._position = pattern, by_bytes, 0
        self._flags: set[str] = set()

    def take(self, token: str) -> re.Match[str] | None:
        if found := re.compile(token, re.DOTALL).match(self._pattern, self._position):
            self._position = found.end()
        return found

    def choice(self, flags: set[str]) -> Tree:
        """Up to the end of the group, which is also as far as a change of flags reaches."""
        outer, self._flags = self._flags, flags
        options = [self._series()]
        while self.take(r"\|"):
            options.append(self._series())
        self._flags = outer
        return Choice(options)

    def _series(self) -> Tree:
        parts: list[Tree] = []
        repeated = False
        while not self.take(r"(?=[|)])|\Z"):
            count = self.take(r"(?:([*+?])|\{(0|[1-9][0-9]{0,8})(,?)((?<=,)(?:0|[1-9][0-9]{0,8}))?\})\??")
            if count is None:
                parts += self._atoms()
            elif repeated or not parts:
                raise Error(f"{count[0]} has nothing to repeat")
            else:
                sign, least, comma, most = count.groups()
                low, high = (
                    _COUNTS[sign] if sign else (int(least), int(most) if most else None if comma else int(least))
                )
                if not low <= (low if high is None else high) <= _MOST_REPEATS:
                    raise Error(f"the counts of {count[0]} must rise, and to at most {_MOST_REPEATS}")
                parts[-1] = Repeat(parts[-1], low, high)
            repeated = count is not None
        return Series(parts)

    def _atoms(self) -> list[Tree]:
        if opening := self.take(r"\(\?([imsU]*)(?:-([imsU]+))?([:)])"):
            flags = (self._flags | set(opening[1])) - set(opening[2] or "")
            if opening[3] == ":":
                return [self._group(flags)]
            self._flags = flags
            return []
        if self.take(r"\((?:\?P?<\w+>|(?!\?))"):
            return [self._group(self._flags)]
        if self.take(r"\("):
            raise Error("there is no such kind of group")
        if boundary := self.take(r"[$^]|\\[AzbB]"):
            in_text = {} if "m" in self._flags else {"^": r"\A", "$": r"\z"}
            return [_BOUNDARIES[in_text.get(boundary[0], boundary[0])]]
        if self.take(r"\\C"):
            return [Character(lambda _: True)]
        if quoted := self.take(r"\\Q(.*?)(?:\\E|\Z)"):
            return [self._character(self._cased(character.__eq__)) for character in quoted[1]]
        if self.take(r"\."):
            return [self._character((lambda _: True) if "s" in self._flags else "\n".__ne__)]
        if self.take(r"\["):
            return [self._character(self._bracketed())]
        return [self._character(self._named_class() or self._cased(self._literal().__eq__))]

    def _group(self, flags: set[str]) -> Tree:
        tree = self.choice(flags)
        if not self.take(r"\)"):
            raise Error("a ( is not closed")
        return tree

    def _character(self, test: Test) -> Tree:
        if self._by_bytes:
            return Series([Character(lambda first: first != CONTINUATION and test(first)), *_REST_OF_CHARACTER])
        return Character(test)

    def _cased(self, test: Test, negated: bool = False) -> Test:
        test = characters.in_any_case(test) if "i" in self._flags else test
        return (lambda character: not test(character)) if negated else test

    def _bracketed(self) -> Test:
        negated, tests = bool(self.take(r"\^")), list[Test]()
        while not (tests and self.take(r"\]")):
            if posix := self.take(r"\[:(\^?)(.{0,40}?):\]"):
                if posix[2] not in characters.POSIX:
                    raise Error(f"there is no class {posix[0]!r}")
                tests.append(self._cased(characters.in_ranges(characters.POSIX[posix[2]]), bool(posix[1])))
            elif named := self._named_class():
                tests.append(named)
            else:
                low = self._literal()
                high = self._literal() if self.take(r"-(?!\])") else low
                if high < low:
                    raise Error(f"the range from {low!r} to {high!r} runs backwards")
                tests.append(self._cased(characters.in_ranges(low + high)))
        return lambda character: any(test(character) for test in tests) != negated

    def _named_class(self) -> Test | None:
        if perl := self.take(r"\\([dswDSW])"):
            return self._cased(characters.in_ranges(characters.PERL[perl[1].lower()]), perl[1].isupper())
        if found := self.take(r"\\([pP])(?:\{(\^?)(\w+)\}|(\w))"):
            return self._cased(characters.unicode_class(found[3] or found[4]), (found[1] == "P") != bool(found[2]))
        return None

    def _literal(self) -> str:
        if plain := self.take(r"[^\\]"):
            return plain[0]
        if octal := self.take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return chr(int(octal[1], 8))
        if hexadecimal := self.take(r"\\x(?:([0-9a-fA-F]{2})|\{0*((?:10|[0-9a-fA-F])?[0-9a-fA-F]{1,4})\})"):
            return chr(int(hexadecimal[1] or hexadecimal[2], 16))
        if escaped := self.take(r"\\([afnrtv]|[\0-/:-@\[-`{-\x7f])"):
            return _CONTROLS.get(escaped[1], escaped[1])
        rest = self._pattern[self._position : self._position + 2]
        raise Error(f"{rest!r} is not an escape" if rest else "a [ is not closed")
