"""Matching by Thompson's construction. The sets of states that texts reach are kept, as a deterministic automaton."""

from __future__ import annotations

import functools
import operator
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

    def move(self, states: frozenset[int], before: str, character: str) -> _Moves | bool:
        """Where the character leads, or for "", whether the text may end here."""
        seen, waiting, reached = set(states), list(states), set()
        while waiting:
            asks, following = self._states[waiting.pop()]
            if isinstance(asks, Character):
                if character and asks.test(character):
                    reached.update(following)
            elif asks is None or asks.holds(before, character):
                waiting += set(following) - seen
                seen.update(following)
        if not character:
            return _MATCHED in seen
        self._kept += len(reached) + 8
        if self._kept > _MOST_KEPT:
            self._forget()
        key = frozenset(reached), "\n" if character == "\n" else "a" if syntax.is_word(character) else " "
        return self._known.setdefault(key, _Moves(self, *key))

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


class _Moves(dict[str, Any]):
    """The moves from one set of states, each worked out when a text first takes it."""

    def __init__(self, automaton: Automaton, states: frozenset[int], before: str) -> None:
        self._move = functools.partial(automaton.move, states, before)

    def __missing__(self, character: str) -> Any:
        return self.setdefault(character, self._move(character))
