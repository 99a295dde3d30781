"""Tasks of one launch that go through phases together, where each phase needs all of the one before.

A phase is cut into shares. A task does its own, and then any that nobody has begun, so it waits only for work that is
under way. The tasks may therefore still run in any order, or one after another on a single thread.
"""

import contextlib
from collections.abc import Iterator

from opruntime.codegen import atomics
from opruntime.codegen.language import Expr, Function, Pointer

MOST_SHARES = 8  # each task looks at every share in every phase
WORDS = MOST_SHARES * atomics.LINE
"""What a group of tasks needs to keep in step. They must be zeros when the launch starts."""


class Lockstep:
    """A share's word is twice the number of its finished phases, and one more while a task is working on it."""

    def __init__(self, k: Function, words: Pointer, shares: Expr, own: Expr, yielder: Expr) -> None:
        self._k, self._words, self._shares, self._own, self._yielder = k, words, shares, own, yielder
        self._free = k.variable(0)

    @contextlib.contextmanager
    def phase(self) -> Iterator[Expr]:
        """A loop over the shares that fall to this task. After it, all are finished. A lone share touches no word."""
        k, free, is_shared = self._k, self._free.value, self._shares > 1
        with k.loop(self._own, self._own + self._shares) as turn:
            share = k.select(turn < self._shares, turn, turn - self._shares)
            word, is_mine = self._words + share * atomics.LINE, k.variable(~is_shared)

            def is_settled() -> Expr:
                seen = atomics.load(word)
                with k.when(seen.equals(free)):
                    is_mine.value = atomics.swap_if(word, free, free + 1)
                return is_mine.value | (seen > free + 1)

            with k.when(is_shared):
                atomics.wait_until(k, self._yielder, is_settled)
            with k.when(is_mine.value):
                yield share
                with k.when(is_shared):
                    atomics.store(word, free + 2)
        self._free.value = free + 2
