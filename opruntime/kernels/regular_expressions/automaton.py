"""Matching by Thompson's construction. The sets of states that texts reach are kept, as a deterministic automaton."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

from opruntime.errors import Error
from opruntime.kernels.regular_expressions import syntax
from opruntime.kernels.regular_expressions.syntax import Boundary, Character, Choice, Repeat, Series, Tree

_MOST_STATES = 200_000
_MOST_KEPT = 1 << 20  # states in the sets that are kept, and moves between those; past it, all are forgotten
_MATCHED = 0


class Automaton:
    def __init__(self, pattern: str) -> None:
        self._by_bytes = r"\C" in pattern
        self._states: list[tuple[Character | Boundary | None, list[int]]] = [(None, [])]
        """What each state asks of the text, and the states that follow it."""
        try:
            self._first = frozenset([self._add(syntax.parse(pattern, self._by_bytes), _MATCHED)])
        except RecursionError:
            raise Error("its groups are nested too deeply") from None
        self._forget()

    def matches(self, text: str) -> bool:
        """Whether the whole text does."""
        if self._by_bytes:
            text = "".join(c.ljust(len(c.encode(errors="replace")), syntax.CONTINUATION) for c in text)
        return functools.reduce(operator.getitem, text, self._start)[""]

    def spans(self, text: str, shortest: int) -> Iterator[tuple[int, int]]:
        """The leftmost match at its longest, then the next after it. One under `shortest` counts as none."""
        fruitless: set[tuple[frozenset[int], int]] = set()  # states and positions that no match ends after
        start = 0
        while start <= len(text):
            moves, end, trail = self._moves(self._first, text[start - 1 : start]), -1, []
            for position in range(start, len(text) + 1):
                if not moves.states or (moves.states, position) in fruitless:
                    break
                character = text[position : position + 1]
                trail.append((moves.states, position))
                if moves[character,]:
                    end, trail = position, []
                moves = moves[character]
            fruitless.update(trail[1:])
            if is_match := end - start >= shortest:
                yield start, end
            start = max(end, start + 1) if is_match else start + 1

    def move(self, states: frozenset[int], before: str, character: str, ends: bool = False) -> _Moves | bool:
        """Where the character leads, or for "" or with `ends`, whether a match may end before it."""
        seen, waiting, reached = set(states), list(states), set()
        while waiting:
            asks, following = self._states[waiting.pop()]
            if isinstance(asks, Character):
                if character and asks.test(character):
                    reached.update(following)
            elif asks is None or asks.holds(before, character):
                waiting += set(following) - seen
                seen.update(following)
        self._kept += len(reached) + 8
        if self._kept > _MOST_KEPT:
            self._forget()
        return _MATCHED in seen if ends or not character else self._moves(frozenset(reached), character)

    def _moves(self, states: frozenset[int], before: str) -> Any:
        key = states, before if before in ("", "\n") else "a" if syntax.is_word(before) else " "
        known = self._known  # another thread may replace it
        return known[key] if key in known else known.setdefault(key, _Moves(self, *key))

    def _forget(self) -> None:
        self._known: dict[tuple[frozenset[int], str], _Moves] = {}
        self._start: Any = _Moves(self, self._first, "")
        self._kept = 0

    def _add(self, tree: Tree, then: int) -> int:
        """The state from which the tree is matched, and after it whatever `then` matches."""
        match tree:
            case Series(parts):
                return functools.reduce(lambda state, part: self._add(part, state), reversed(parts), then)
            case Choice(parts):
                return self._state(None, [self._add(part, then) for part in parts])
            case Repeat(part, least, most):
                first = then
                if most is None:
                    loop = self._state(None, [then])
                    body = self._add(part, loop)
                    self._states[loop][1].append(body)
                    first, least = (body, least - 1) if least else (loop, 0)
                for _ in range(0 if most is None else most - least):
                    first = self._state(None, [self._add(part, first), then])
                for _ in range(least):
                    first = self._add(part, first)
                return self._state(None, [first])
        return self._state(tree, [then])

    def _state(self, asks: Character | Boundary | None, following: list[int]) -> int:
        if len(self._states) == _MOST_STATES:
            raise Error(f"it needs more than {_MOST_STATES:,} states")
        self._states.append((asks, following))
        return len(self._states) - 1


class _Moves(dict[str | tuple[str], Any]):
    """The moves from one set of states, each worked out when a text first takes it.

    A character in a tuple gives whether a match may end before that character.
    """

    def __init__(self, automaton: Automaton, states: frozenset[int], before: str) -> None:
        self.states = states
        self._move = functools.partial(automaton.move, states, before)

    def __missing__(self, key: str | tuple[str]) -> Any:
        return self.setdefault(key, self._move(key) if isinstance(key, str) else self._move(*key, ends=True))
