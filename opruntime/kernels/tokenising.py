"""Cutting texts into tokens by regular expressions, where the leftmost match is taken at its longest."""

from collections.abc import Callable, Iterator, Sequence

from opruntime.errors import Error
from opruntime.kernels.regular_expressions import Automaton, syntax
from opruntime.kernels.regular_expressions.syntax import Character, Choice, Repeat, Series


class Pattern:
    """Its methods take a batch's distinct characters, and give a function that cuts any text of that batch."""

    def __init__(self, pattern: str) -> None:
        if r"\C" in pattern:
            raise Error(rf"pattern {pattern!r:.80} uses \C, which could cut a character in two")
        try:
            self._automaton, self._tree = Automaton(pattern), syntax.parse(pattern, by_bytes=False)
        except Error as error:
            raise Error(f"pattern {pattern!r:.80} is not valid RE2 syntax: {error}") from None

    def finder(self, alphabet: set[str], shortest: int) -> Callable[[str], list[str]]:
        """For the matches of at least that length."""
        if (members := self._as_class(alphabet, needs_repeat=True)) is not None:
            return _splitter_at(alphabet - members, shortest)
        return lambda text: [text[start:end] for start, end in self._automaton.spans(text, shortest)]

    def splitter(self, alphabet: set[str], shortest: int) -> Callable[[str], list[str]]:
        """For what lies between the matches, and has at least that length."""
        if (members := self._as_class(alphabet, needs_repeat=False)) is not None:
            return _splitter_at(members, shortest)
        return lambda text: [piece for piece in self._between(text) if len(piece) >= shortest]

    def _between(self, text: str) -> Iterator[str]:
        position = 0
        for start, end in self._automaton.spans(text, 0):
            yield text[position:start]
            position = max(end, start + 1)  # as in ONNX Runtime, an empty separator swallows a character
        yield text[position:]

    def _as_class(self, alphabet: set[str], needs_repeat: bool) -> set[str] | None:
        """Most patterns are one class of characters, or runs of it. Those need no automaton."""
        match self._tree:
            case Choice([Series([Repeat(Character(test), 1, None)])]):
                pass
            case Choice([Series([Character(test)])]) if not needs_repeat:
                pass
            case _:
                return None
        return set(filter(test, alphabet))


def _splitter_at(separators: set[str], shortest: int) -> Callable[[str], list[str]]:
    """All of them become one, which `str.split` then finds."""
    one = min(separators, default="")
    table = dict.fromkeys(map(ord, separators - {one}), one)

    def split(text: str) -> list[str]:
        pieces = (text.translate(table) if table else text).split(one) if one else [text]
        if shortest > 1:
            return [piece for piece in pieces if len(piece) >= shortest]
        return pieces if all(pieces) else list(filter(None, pieces))

    return split


def tokenise(
    texts: Sequence[str], token: Pattern | None, separators: Sequence[Pattern], shortest: int
) -> list[list[str]]:
    """Each text's matches of `token`, or its pieces after each separator in turn. With neither, its characters."""
    joined = "".join(texts)
    alphabet = set(map(chr, range(128)) if joined.isascii() else joined)
    if token is not None:
        return list(map(token.finder(alphabet, shortest), texts))
    rows = [[text] if separators else list(text) for text in texts]
    for split in (separator.splitter(alphabet, shortest) for separator in separators):
        rows = [split(row[0]) if len(row) == 1 else [piece for text in row for piece in split(text)] for row in rows]
    return rows
