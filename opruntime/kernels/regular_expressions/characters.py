"""Sets of characters, each as a test of one character."""

import collections
import functools
import unicodedata
from collections.abc import Callable
from typing import TypeAlias

from opruntime.errors import Error

Test: TypeAlias = Callable[[str], bool]

# Each is the first and last characters of its ranges. Only the classes under \p reach beyond ASCII.
PERL = {"d": "09", "s": "\t\n\f\r  ", "w": "09AZ__az"}
POSIX = {
    "alnum": "09AZaz", "alpha": "AZaz", "ascii": "\0\x7f", "blank": "\t\t  ", "cntrl": "\0\x1f\x7f\x7f", "digit": "09",
    "graph": "!~", "lower": "az", "print": " ~", "punct": "!/:@[`{~", "space": "\t\r  ", "upper": "AZ",
    "word": PERL["w"], "xdigit": "09AFaf",
}  # fmt: skip
_MINOR = {"C": "cfos", "L": "lmotu", "M": "cen", "N": "dlo", "P": "cdefios", "S": "ckmo", "Z": "lps"}
_CATEGORIES = [major + minor for major, minors in _MINOR.items() for minor in minors]
_CASED_END = 0x1F000  # no character from here on has a case


def in_ranges(ends: str) -> Test:
    ranges = list(zip(ends[::2], ends[1::2]))
    return lambda character: any(low <= character <= high for low, high in ranges)


def unicode_class(name: str) -> Test:
    """A general category or a script."""
    if name == "Any":
        return lambda _: True
    if categories := {category for category in _CATEGORIES if name in (category, category[0])}:
        return lambda character: unicodedata.category(character) in categories
    import regex  # the standard library does not know scripts

    try:
        script = regex.compile(rf"\p{{Script={regex.escape(name)}}}")
    except regex.error:
        raise Error(f"there is no Unicode class {name!r:.40}") from None
    return lambda character: script.match(character) is not None


def in_any_case(test: Test) -> Test:
    return lambda character: any(map(test, _cases().get(_folded(character), "") + character))


def _folded(character: str) -> str:
    """Unicode's simple case folding, which never makes two characters of one."""
    return next(form for form in (character.casefold(), character.lower(), character) if len(form) == 1)


@functools.cache
def _cases() -> dict[str, str]:
    cases: dict[str, str] = collections.defaultdict(str)
    for character in map(chr, range(_CASED_END)):
        if character.casefold() != character:
            cases[_folded(character)] += character + _folded(character)
    return cases
